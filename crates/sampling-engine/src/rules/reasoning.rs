//! The thinking that can come before an answer: where it opens and ends, and its budget.

use std::sync::Arc;

use memchr::memmem;
use sampling_params::{ParamsError, SamplingParams, range, require};
use smallvec::SmallVec;

use crate::text::{MOST_LEADING_SPACE, whole_characters};
use crate::vocabulary::TokenTable;

/// Each step compares the marker with the output's end, so it is kept short.
const LONGEST_MARKER: usize = 256;

#[derive(Debug)]
pub(crate) struct Reasoning {
    /// The tokens that end the thinking. Without any, there is no thinking.
    marker: Vec<u32>,
    /// Their text, and whether any other tokens with that text end it too.
    pub(crate) end: String,
    is_found_by_text: bool,
    /// Empty if the output always starts as thinking.
    pub(crate) start: String,
    /// The tokens that hold all of the end and then more.
    overlong: Vec<u32>,
    budget: usize,
    table: Option<Arc<TokenTable>>,
}

/// What the start of an output says about its thinking.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    Undecided,
    Opened,
    Declined,
}

/// What a spent budget demands of the next token.
pub(crate) enum Pressure {
    /// It is this token of the marker.
    Marker(usize),
    /// It is in this bitmask, and so only goes on with the last character.
    Character(Vec<u32>),
}

impl Reasoning {
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&Arc<TokenTable>>,
        vocab_size: usize,
    ) -> Result<Self, ParamsError> {
        const FIELD: &str = "reasoning_end";
        let (mut overlong, start) =
            (Vec::new(), params.reasoning_start.clone().unwrap_or_default());
        if !start.is_empty() && table.is_none() {
            return Err(ParamsError::no_vocabulary("reasoning_start"));
        }
        let marker = match &params.reasoning_end {
            Some(text) => {
                let table = table.ok_or_else(|| ParamsError::no_vocabulary(FIELD))?;
                table.for_each_containing(text, |id| overlong.push(id));
                table.encode(FIELD, text)?
            }
            None => params.reasoning_end_token_ids.clone().unwrap_or_default(),
        };
        marker.iter().try_for_each(|&id| range::check_token(FIELD, id, vocab_size))?;
        let length = marker.len();
        require!(
            length <= LONGEST_MARKER,
            "the number of tokens in reasoning_end",
            length,
            "at most {LONGEST_MARKER}"
        );
        let bytes = Vec::from_iter(
            table
                .iter()
                .flat_map(|table| marker.iter().flat_map(|&id| table.bytes_of(id)))
                .copied(),
        );
        Ok(Self {
            end: params
                .reasoning_end
                .clone()
                .unwrap_or_else(|| String::from_utf8_lossy(&bytes).into()),
            is_found_by_text: params.reasoning_end.is_some(),
            budget: params.filled().thinking_budget,
            table: table.cloned(),
            marker,
            start,
            overlong,
        })
    }

    pub(crate) fn marker(&self) -> &[u32] {
        &self.marker
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.budget < usize::MAX
    }

    fn bytes_of(&self, token: u32) -> &[u8] {
        self.table.as_ref().map_or(&[], |table| table.bytes_of(token))
    }

    /// The last `count` bytes of some tokens, or all.
    fn tail(&self, tokens: &[u32], count: usize) -> SmallVec<[u8; 64]> {
        let bytes = tokens.iter().rev().flat_map(|&token| self.bytes_of(token).iter().rev());
        let mut tail: SmallVec<[u8; 64]> = bytes.take(count).copied().collect();
        tail.reverse();
        tail
    }

    /// Whether it is up to the output to open the thinking, as the prompt's last turn has not.
    pub(crate) fn is_optional_after(&self, prompt: &[u32]) -> bool {
        let Some(table) =
            self.table.as_ref().filter(|_| !self.start.is_empty() && !self.marker.is_empty())
        else {
            return false;
        };
        let is_border = |&id: &u32| {
            table.is_special(id)
                && memmem::find(self.start.as_bytes(), table.bytes_of(id)).is_none()
        };
        let turn =
            self.tail(&prompt[prompt.iter().rposition(is_border).unwrap_or(0)..], usize::MAX);
        memmem::rfind(&turn, self.start.as_bytes()) <= memmem::rfind(&turn, self.end.as_bytes())
    }

    pub(crate) fn opening(&self, output: &[u32], next: Option<u32>) -> Opening {
        let (mut text, start) = (SmallVec::<[u8; 64]>::new(), self.start.as_bytes());
        for bytes in output.iter().copied().chain(next).map(|token| self.bytes_of(token)) {
            text.extend_from_slice(bytes);
            let trimmed = text.trim_ascii_start();
            match text.len() - trimmed.len() {
                ..=MOST_LEADING_SPACE if trimmed.starts_with(start) => return Opening::Opened,
                ..=MOST_LEADING_SPACE if start.starts_with(trimmed) && !bytes.is_empty() => {}
                _ => return Opening::Declined,
            }
        }
        Opening::Undecided
    }

    /// Where the answer starts in `output`, or `None` if that is not known yet.
    pub(crate) fn answer_start(&self, is_optional: bool, output: &[u32]) -> Option<usize> {
        let after = |at: usize| self.answer_start_after(is_optional, &output[..at], output[at]);
        if self.marker.is_empty() { Some(0) } else { (0..output.len()).find_map(after) }
    }

    /// The same, once `token` has followed an output that had no answer yet.
    pub(crate) fn answer_start_after(
        &self,
        is_optional: bool,
        before: &[u32],
        token: u32,
    ) -> Option<usize> {
        if is_optional && self.opening(before, Some(token)) == Opening::Declined {
            return Some(0);
        }
        self.bytes_after_end(before, token).map(|_| before.len() + 1)
    }

    /// If `token` ends the thinking, those of its bytes that belong to the answer.
    pub(crate) fn bytes_after_end(&self, before: &[u32], token: u32) -> Option<&[u8]> {
        let bytes = self.bytes_of(token);
        if self.is_found_by_text {
            let mut text = self.tail(before, self.end.len() - 1);
            let earlier = text.len();
            text.extend_from_slice(bytes);
            if let Some(at) = memmem::find(&text, self.end.as_bytes()) {
                return Some(&bytes[at + self.end.len() - earlier..]);
            }
        }
        self.marker
            .split_last()
            .filter(|&(&last, start)| last == token && before.ends_with(start))
            .map(|_| &[][..])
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

    /// The tokens that would end the thinking and also start the answer, each with that start.
    pub(crate) fn overshooting<'a>(&'a self, thinking: &[u32]) -> Vec<(u32, &'a [u8])> {
        let (tail, end, mut tokens) =
            (self.tail(thinking, self.end.len()), self.end.as_bytes(), self.overlong.clone());
        for begun in
            (1..end.len()).filter(|&count| self.is_found_by_text && tail.ends_with(&end[..count]))
        {
            let all = self.table.iter().flat_map(|table| table.tokens());
            tokens.extend(
                all.filter(|(_, bytes)| bytes.starts_with(&end[begun..])).map(|(id, _)| id),
            );
        }
        let with_start = |token: u32| {
            Some((token, self.bytes_after_end(thinking, token).filter(|bytes| !bytes.is_empty())?))
        };
        tokens.into_iter().filter_map(with_start).collect()
    }

    /// A marker that the model has begun is completed, and so is a character.
    pub(crate) fn pressure(&self, thinking: &[u32], vocab_size: usize) -> Option<Pressure> {
        let mut begun = (0..self.marker.len()).rev().filter(|_| thinking.len() >= self.budget);
        let place = begun.find(|&place| thinking.ends_with(&self.marker[..place]))?;
        let tail = self.tail(thinking, char::MAX_LEN_UTF8);
        let unfinished = &tail[whole_characters(&tail)..];
        let mut words = Vec::new();
        if let (0, Some(table), false) = (place, &self.table, unfinished.is_empty()) {
            for (id, bytes) in table.tokens().filter(|(_, bytes)| matches!(bytes, [0x80..0xC0, ..]))
            {
                let joined = [unfinished, bytes].concat();
                if str::from_utf8(&joined)
                    .map_or(whole_characters(&joined) == 0, |text| text.chars().count() == 1)
                {
                    words.resize(vocab_size.div_ceil(32), 0);
                    words[id as usize / 32] |= 1 << (id % 32);
                }
            }
        }
        Some(if words.is_empty() { Pressure::Marker(place) } else { Pressure::Character(words) })
    }
}
