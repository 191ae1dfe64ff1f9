//! The thinking that can come before an answer: where it opens and ends, and its budget.
//!
//! [`Reasoning`] holds a request's markers and searches for them. It has no state: what one sequence has found so far
//! is kept in its [`Thinking`](super::thinking::Thinking).

use std::sync::Arc;

use memchr::memmem;
use sampling_params::{ParamsError, SamplingParams, range, require};
use smallvec::SmallVec;

use crate::text::{MOST_LEADING_SPACE, whole_characters};
use crate::vocabulary::TokenTable;

/// The most tokens in the end marker. Each step compares the marker with the output's end, so it is kept short.
const LONGEST_MARKER: usize = 256;

/// Bytes that need no allocation while they are about as few as a marker's.
type ShortText = SmallVec<[u8; 64]>;

/// The compiled form of a request's markers for the start and end of its thinking, and of its thinking budget.
#[derive(Debug)]
pub(crate) struct Reasoning {
    /// The tokens that end the thinking. If there are none, the request has no thinking.
    marker: Vec<u32>,
    /// The text of the end marker. It is empty if there is no marker, or no vocabulary to spell it with.
    pub(crate) end: String,
    /// Whether any tokens that spell `end` end the thinking, and not only those of `marker`. That is so when the
    /// request gave the marker as text.
    is_found_by_text: bool,
    /// The text that opens the thinking. If it is empty, an output with an end marker always starts as thinking.
    pub(crate) start: String,
    /// The tokens whose bytes contain all of `end`. The list is empty unless `is_found_by_text`.
    tokens_containing_end: Vec<u32>,
    /// How many tokens of thinking can come before the end marker is forced. `usize::MAX` means no limit.
    budget: usize,
    table: Option<Arc<TokenTable>>,
}

/// What the start of an output says about its thinking.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    /// The output so far could still grow into the start marker.
    Undecided,
    /// The output starts with the start marker.
    Opened,
    /// The output starts with something else, so all of it is the answer.
    Declined,
}

/// What a spent thinking budget demands of the next token.
pub(crate) enum Pressure {
    /// The next token must be the one at this place in the end marker.
    Marker(usize),
    /// The next token must be in this bitmask, whose tokens only continue the thinking's unfinished last character.
    Character(Vec<u32>),
}

impl Reasoning {
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&Arc<TokenTable>>,
        vocab_size: usize,
    ) -> Result<Self, ParamsError> {
        const FIELD: &str = "reasoning_end";
        let start = params.reasoning_start.clone().unwrap_or_default();
        if !start.is_empty() && table.is_none() {
            return Err(ParamsError::no_vocabulary("reasoning_start"));
        }

        let mut tokens_containing_end = Vec::new();
        let marker = match &params.reasoning_end {
            Some(text) => {
                let table = table.ok_or_else(|| ParamsError::no_vocabulary(FIELD))?;
                table.for_each_containing(text, |id| tokens_containing_end.push(id));
                table.encode(FIELD, text)?
            }
            None => params.reasoning_end_token_ids.clone().unwrap_or_default(),
        };
        for &id in &marker {
            range::check_token(FIELD, id, vocab_size)?;
        }
        require!(
            marker.len() <= LONGEST_MARKER,
            "the number of tokens in reasoning_end",
            marker.len(),
            "at most {LONGEST_MARKER}"
        );

        let end = if let Some(text) = &params.reasoning_end {
            text.clone()
        } else if let Some(table) = table {
            let bytes: Vec<u8> =
                marker.iter().flat_map(|&id| table.bytes_of(id)).copied().collect();
            String::from_utf8_lossy(&bytes).into_owned()
        } else {
            String::new()
        };
        Ok(Self {
            marker,
            end,
            is_found_by_text: params.reasoning_end.is_some(),
            start,
            tokens_containing_end,
            budget: params.filled().thinking_budget,
            table: table.cloned(),
        })
    }

    /// Returns the tokens that end the thinking. There are none if the request has no thinking.
    pub(crate) fn marker(&self) -> &[u32] {
        &self.marker
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.budget < usize::MAX
    }

    /// Returns a token's bytes, which are empty if there is no vocabulary.
    fn bytes_of(&self, token: u32) -> &[u8] {
        self.table.as_ref().map_or(&[], |table| table.bytes_of(token))
    }

    /// Returns the last `count` bytes of the text of `tokens`, or all of it if it is shorter.
    fn tail(&self, tokens: &[u32], count: usize) -> ShortText {
        let backwards = tokens.iter().rev().flat_map(|&token| self.bytes_of(token).iter().rev());
        let mut tail: ShortText = backwards.take(count).copied().collect();
        tail.reverse();
        tail
    }

    /// Whether it is up to the output to open the thinking, because the last turn of `prompt` has not left it open.
    /// That takes both a start marker and an end marker.
    ///
    /// Only the last turn is searched, because an earlier one may mention a marker. The turn begins at the last control
    /// token that is not itself a part of the start marker.
    pub(crate) fn is_optional_after(&self, prompt: &[u32]) -> bool {
        let Some(table) = &self.table else { return false };
        if self.start.is_empty() || self.marker.is_empty() {
            return false;
        }
        let begins_turn = |&id: &u32| {
            table.is_special(id)
                && memmem::find(self.start.as_bytes(), table.bytes_of(id)).is_none()
        };
        let turn_start = prompt.iter().rposition(begins_turn).unwrap_or(0);
        let turn = self.tail(&prompt[turn_start..], usize::MAX);

        let Some(opened_at) = memmem::rfind(&turn, self.start.as_bytes()) else { return true };
        memmem::rfind(&turn, self.end.as_bytes()).is_some_and(|closed_at| closed_at >= opened_at)
    }

    /// Says whether `output`, followed by `next`, starts with the start marker. Up to [`MOST_LEADING_SPACE`] bytes of
    /// white space can come first.
    pub(crate) fn opening(&self, output: &[u32], next: Option<u32>) -> Opening {
        let start = self.start.as_bytes();
        let mut text = ShortText::new();
        for token in output.iter().copied().chain(next) {
            let bytes = self.bytes_of(token);
            text.extend_from_slice(bytes);
            let trimmed = text.trim_ascii_start();
            if text.len() - trimmed.len() > MOST_LEADING_SPACE {
                return Opening::Declined;
            }
            if trimmed.starts_with(start) {
                return Opening::Opened;
            }
            // A token without bytes declines too, or a run of such tokens could leave the question open for ever.
            if bytes.is_empty() || !start.starts_with(trimmed) {
                return Opening::Declined;
            }
        }
        Opening::Undecided
    }

    /// Returns the place in `output` of the answer's first token, or `None` if that is not known yet. `is_optional` is
    /// the result of [`Self::is_optional_after`] for the sequence's prompt.
    pub(crate) fn answer_start(&self, is_optional: bool, output: &[u32]) -> Option<usize> {
        if self.marker.is_empty() {
            return Some(0);
        }
        (0..output.len())
            .find_map(|place| self.answer_start_after(is_optional, &output[..place], output[place]))
    }

    /// Returns the place of the answer's first token, if `token` settles it. `before` is the output before `token`, in
    /// which the answer was not yet known to have started.
    pub(crate) fn answer_start_after(
        &self,
        is_optional: bool,
        before: &[u32],
        token: u32,
    ) -> Option<usize> {
        if is_optional && self.opening(before, Some(token)) == Opening::Declined {
            return Some(0);
        }
        let ends_thinking = self.bytes_after_end(before, token).is_some();
        if ends_thinking { Some(before.len() + 1) } else { None }
    }

    /// If `token` ends the thinking after the tokens `before`, returns those of its bytes that follow the end marker
    /// and so belong to the answer. Returns `None` if the thinking goes on.
    pub(crate) fn bytes_after_end(&self, before: &[u32], token: u32) -> Option<&[u8]> {
        let bytes = self.bytes_of(token);
        if self.is_found_by_text {
            // The earlier bytes are one too few to hold the marker, so any match ends inside `token`.
            let mut text = self.tail(before, self.end.len() - 1);
            let earlier_len = text.len();
            text.extend_from_slice(bytes);
            if let Some(match_start) = memmem::find(&text, self.end.as_bytes()) {
                let match_end = match_start + self.end.len();
                return Some(&bytes[match_end - earlier_len..]);
            }
        }
        let (&last, leading) = self.marker.split_last()?;
        if token == last && before.ends_with(leading) { Some(&[]) } else { None }
    }

    /// Whether the thinking opens and ends in the same way under both, so that an answer starts at the same token.
    pub(crate) fn has_same_markers(&self, other: &Self) -> bool {
        self.marker == other.marker
            && self.start == other.start
            && self.end == other.end
            && self.is_found_by_text == other.is_found_by_text
    }

    /// The bytes of the answer that are in the last token of `thinking`, which is the token that ended it.
    pub(crate) fn answer_bytes_in_last(&self, thinking: &[u32]) -> &[u8] {
        let Some((&last, before)) = thinking.split_last() else { return &[] };
        self.bytes_after_end(before, last).unwrap_or_default()
    }

    /// Returns the tokens that would both end `thinking` and start the answer, each with its bytes of the answer. A
    /// grammar has to judge those bytes before such a token is drawn.
    ///
    /// Such a token either contains the whole end marker, or starts with the rest of a marker that the thinking has
    /// begun. Only the second kind needs a pass over the vocabulary.
    pub(crate) fn overshooting<'a>(&'a self, thinking: &[u32]) -> Vec<(u32, &'a [u8])> {
        let mut candidates = self.tokens_containing_end.clone();
        if self.is_found_by_text
            && let Some(table) = &self.table
        {
            let end = self.end.as_bytes();
            let tail = self.tail(thinking, end.len());
            for begun_len in 1..end.len() {
                let (begun, rest) = end.split_at(begun_len);
                if tail.ends_with(begun) {
                    let completing = table.tokens().filter(|(_, bytes)| bytes.starts_with(rest));
                    candidates.extend(completing.map(|(id, _)| id));
                }
            }
        }

        let mut overshooting = Vec::new();
        for token in candidates {
            if let Some(answer_bytes) = self.bytes_after_end(thinking, token)
                && !answer_bytes.is_empty()
            {
                overshooting.push((token, answer_bytes));
            }
        }
        overshooting
    }

    /// Returns what the budget demands of the token after `thinking`, or `None` while the budget is not spent.
    ///
    /// A spent budget forces the end marker, one token at a step. If the thinking already ends with a part of the
    /// marker, the forcing goes on from there. Otherwise an unfinished character is completed first, so that the marker
    /// does not cut it in two.
    pub(crate) fn pressure(&self, thinking: &[u32], vocab_size: usize) -> Option<Pressure> {
        if thinking.len() < self.budget {
            return None;
        }
        let begun_len =
            (0..self.marker.len()).rev().find(|&len| thinking.ends_with(&self.marker[..len]))?;
        if begun_len == 0
            && let Some(bitmask) = self.tokens_continuing_character(thinking, vocab_size)
        {
            return Some(Pressure::Character(bitmask));
        }
        Some(Pressure::Marker(begun_len))
    }

    /// Returns a bitmask of the tokens that continue the unfinished character at the end of `thinking`, and add nothing
    /// after it. Returns `None` if no character is unfinished, or if the vocabulary has no such token.
    fn tokens_continuing_character(&self, thinking: &[u32], vocab_size: usize) -> Option<Vec<u32>> {
        let table = self.table.as_ref()?;
        let tail = self.tail(thinking, char::MAX_LEN_UTF8);
        let unfinished = &tail[whole_characters(&tail)..];
        if unfinished.is_empty() {
            return None;
        }
        let mut bitmask = None;
        for (id, bytes) in table.tokens() {
            if only_continues_character(unfinished, bytes) {
                let words = bitmask.get_or_insert_with(|| vec![0; vocab_size.div_ceil(32)]);
                words[id as usize / 32] |= 1 << (id % 32);
            }
        }
        bitmask
    }
}

/// Whether the `unfinished` start of a UTF-8 character and then `bytes` make one character, or a longer start of one.
fn only_continues_character(unfinished: &[u8], bytes: &[u8]) -> bool {
    let starts_with_continuation_byte = matches!(bytes, [0x80..0xC0, ..]);
    if !starts_with_continuation_byte {
        return false;
    }
    let joined = [unfinished, bytes].concat();
    match str::from_utf8(&joined) {
        Ok(text) => text.chars().count() == 1,
        Err(_) => whole_characters(&joined) == 0,
    }
}
