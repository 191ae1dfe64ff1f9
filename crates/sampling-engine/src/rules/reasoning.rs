//! The thinking that can come before an answer: its markers, whether a prompt has opened it, and how it is cut short.
//!
//! Where an output's thinking opens and ends is a part of its [reading](crate::reading).

use std::sync::Arc;

use memchr::memmem;
use sampling_params::{ParamsError, SamplingParams, Warning, range, require};
use smallvec::SmallVec;

use super::needs::{Need, Setting, Switch};
use crate::reading::ThinkingMarkers;
use crate::text::whole_characters;
use crate::vocabulary::TokenTable;

/// On while a sequence can think and its thinking can be cut short, because that must see the tokens so far.
pub(crate) const CUT: Setting = Setting {
    name: "thinking_budget, or repetition_detection with thinking",
    needs: &[Need::LastToken],
    switch: Switch::Elsewhere,
};

/// On while a sequence with other settings for its answer can think, because the tokens so far choose the settings.
pub(crate) const ANSWER_SETTINGS: Setting = Setting {
    name: "answer_settings",
    needs: &[Need::LastToken, Need::EachStep],
    switch: Switch::Elsewhere,
};

/// The most tokens in a marker, and in the message before the end marker. A step compares them with the output's end.
const LONGEST_MARKER: usize = 256;

/// Bytes that need no allocation while they are about as few as a marker's.
type ShortText = SmallVec<[u8; 64]>;

/// The compiled form of a request's markers for the start and end of its thinking, and of its thinking budget.
#[derive(Debug)]
pub(crate) struct Reasoning {
    pub(crate) markers: ThinkingMarkers,
    /// The tokens that are forced to cut the thinking short: those of the closing message, and then the end marker's.
    closing: Vec<u32>,
    /// How many tokens of thinking can come before it is cut short. `usize::MAX` means no limit.
    pub(crate) budget: usize,
    table: Option<Arc<TokenTable>>,
}

/// What cutting the thinking short demands of the next token.
pub(crate) enum Pressure {
    /// The next token must be the one at this place in the [closing](Reasoning::closing).
    Closing(usize),
    /// The next token must be in this bitmask, whose tokens only continue the thinking's unfinished last character.
    Character(Vec<u32>),
}

impl Reasoning {
    /// `defaults` are the sampler's markers for the start and the end, which apply if the request has no end marker.
    pub(crate) fn new(
        params: &SamplingParams,
        defaults: Option<&(String, String)>,
        table: Option<&Arc<TokenTable>>,
        vocab_size: usize,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self, ParamsError> {
        let has_own_end =
            params.reasoning_end.is_some() || params.reasoning_end_token_ids.is_some();
        let (default_start, default_end) =
            defaults.cloned().filter(|_| !has_own_end).unwrap_or_default();
        let start = params.reasoning_start.clone().unwrap_or(default_start);
        let end = params.reasoning_end.clone().unwrap_or(default_end);

        let encode = |field: &'static str, text: &str| match table {
            _ if text.is_empty() => Ok(Vec::new()),
            Some(table) => checked(field, table.encode(field, text)?, vocab_size),
            None => Err(ParamsError::no_vocabulary(field)),
        };
        // The start marker is found as text, and is encoded only to limit its length.
        encode("reasoning_start", &start)?;
        let end_tokens = match &params.reasoning_end_token_ids {
            Some(ids) => checked("reasoning_end", ids.clone(), vocab_size)?,
            None => encode("reasoning_end", &end)?,
        };
        let message = params.thinking_budget_message.as_deref().unwrap_or_default();
        let closing = [encode("thinking_budget_message", message)?, end_tokens.clone()].concat();

        if end_tokens.is_empty() {
            for (field, is_set) in [
                ("reasoning_start", !start.is_empty()),
                ("thinking_budget", params.filled().thinking_budget < usize::MAX),
                ("thinking_budget_message", !message.is_empty()),
            ] {
                if is_set {
                    warnings.push(Warning::no_effect(
                        field,
                        "neither reasoning_end nor reasoning_end_token_ids is set",
                    ));
                }
            }
        }
        Ok(Self {
            markers: ThinkingMarkers { start, end, end_tokens },
            closing,
            budget: params.filled().thinking_budget,
            table: table.cloned(),
        })
    }

    /// The tokens that are forced, one at a step, to cut the thinking short.
    pub(crate) fn closing(&self) -> &[u32] {
        &self.closing
    }

    /// Returns a token's bytes, which are empty if there is no vocabulary.
    fn bytes_of(&self, token: u32) -> &[u8] {
        self.table.as_ref().map_or(&[], |table| table.bytes_of(token))
    }

    /// Returns the bytes of the text of `tokens`, from the last to the first.
    fn bytes_backwards<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = u8> + 'a {
        tokens.iter().rev().flat_map(|&token| self.bytes_of(token).iter().rev().copied())
    }

    /// Returns the last `count` bytes of the text of `tokens`, or all of it if it is shorter.
    fn tail(&self, tokens: &[u32], count: usize) -> ShortText {
        let mut tail: ShortText = self.bytes_backwards(tokens).take(count).collect();
        tail.reverse();
        tail
    }

    /// Whether the output after `prompt` starts as thinking.
    ///
    /// With a start marker, the prompt's last turn must leave that open. An earlier turn may mention a marker, and so is
    /// not searched. The turn begins at the last control token that is not itself a part of the start marker.
    pub(crate) fn is_open_after(&self, prompt: &[u32]) -> bool {
        let ThinkingMarkers { start, end, end_tokens } = &self.markers;
        if end_tokens.is_empty() || self.ends_with_end_marker(prompt) {
            return false;
        }
        let Some(table) = self.table.as_ref().filter(|_| !start.is_empty()) else { return true };
        let begins_turn = |&id: &u32| {
            table.is_special(id) && memmem::find(start.as_bytes(), table.bytes_of(id)).is_none()
        };
        let turn_start = prompt.iter().rposition(begins_turn).unwrap_or(0);
        let turn = self.tail(&prompt[turn_start..], usize::MAX);

        let Some(opened_at) = memmem::rfind(&turn, start.as_bytes()) else { return false };
        let end =
            if end.is_empty() { &self.tail(end_tokens, usize::MAX)[..] } else { end.as_bytes() };
        memmem::rfind(&turn, end).is_none_or(|closed_at| closed_at < opened_at)
    }

    /// Whether `prompt` ends with the end marker, leaving white space aside.
    fn ends_with_end_marker(&self, prompt: &[u32]) -> bool {
        let ThinkingMarkers { end, end_tokens, .. } = &self.markers;
        let end = end.trim_ascii_end();
        if !end.is_empty() {
            let text = self.bytes_backwards(prompt).skip_while(u8::is_ascii_whitespace);
            return text.take(end.len()).eq(end.bytes().rev());
        }
        let is_blank = |&&token: &&u32| {
            let bytes = self.bytes_of(token);
            !bytes.is_empty() && bytes.trim_ascii().is_empty()
        };
        let blank_count = prompt.iter().rev().take_while(is_blank).count();
        (0..=blank_count).any(|count| prompt[..prompt.len() - count].ends_with(end_tokens))
    }

    /// Returns what is demanded of the token after `output`, whose thinking has gone `overrun` tokens past the place
    /// where it was to be cut short.
    ///
    /// If the closing is under way, or the model has begun the end marker by itself, the forcing goes on from there.
    /// Otherwise an unfinished character is completed first, so that the closing does not cut it in two.
    pub(crate) fn pressure(&self, output: &[u32], overrun: usize, vocab_size: usize) -> Pressure {
        let begun_len = |tokens: &[u32], most: usize| {
            (0..tokens.len().min(most + 1))
                .rfind(|&len| output.ends_with(&tokens[..len]))
                .unwrap_or(0)
        };
        let marker = &self.markers.end_tokens;
        let of_closing = begun_len(&self.closing, overrun);
        let of_marker = begun_len(marker, marker.len());
        // The message can end like the marker's start. So a begun marker skips the message only if it began in time,
        // or if the output does not fit the closing.
        if of_marker > overrun || (of_marker > 0 && of_closing == 0) {
            return Pressure::Closing(self.closing.len() - marker.len() + of_marker);
        }
        if of_closing > 0 {
            return Pressure::Closing(of_closing);
        }
        self.tokens_continuing_character(output, vocab_size)
            .map_or(Pressure::Closing(0), Pressure::Character)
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

/// Returns the `tokens` of the parameter `field`, after checking their ids and their number.
fn checked(
    field: &'static str,
    tokens: Vec<u32>,
    vocab_size: usize,
) -> Result<Vec<u32>, ParamsError> {
    for &id in &tokens {
        range::check_token(field, id, vocab_size)?;
    }
    require!(
        tokens.len() <= LONGEST_MARKER,
        &format!("the number of tokens in {field}"),
        tokens.len(),
        "at most {LONGEST_MARKER}"
    );
    Ok(tokens)
}
