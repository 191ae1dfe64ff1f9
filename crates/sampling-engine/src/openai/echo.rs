//! What a response says of its prompt: the text and logprobs for `echo`, and vLLM's `prompt_logprobs`.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, json};

use super::logprobs::{CharacterCount, CompletionLogprobs, PlacedToken, listed};
use crate::sequence::logprobs::finite;
use crate::{Logprobs, Vocabulary};

/// One prompt's tokens, with their logprobs as far as those have arrived.
#[derive(Clone, Debug)]
pub(super) struct ScoredPrompt {
    tokens: Vec<u32>,
    /// The prompt's text, if the request gave one and not tokens.
    text: Option<String>,
    /// The logprobs by position. The list is empty unless the request asks for them, and the first token has none.
    logprobs: Vec<Option<Logprobs>>,
}

/// What stands before each of a prompt's completions, under `echo`.
#[derive(Clone, Debug, Default)]
pub(super) struct Echo {
    pub(super) text: String,
    pub(super) logprobs: CompletionLogprobs,
}

impl ScoredPrompt {
    pub(super) fn new(tokens: Vec<u32>, text: Option<String>) -> Self {
        Self { tokens, text, logprobs: Vec::new() }
    }

    pub(super) fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// Keeps the logprobs of these positions. A model that reads the prompt again scores it again, which replaces them.
    pub(super) fn add(&mut self, scored: Vec<(usize, Logprobs)>) {
        for (position, logprobs) in scored {
            self.logprobs.resize(self.tokens.len(), None);
            if let Some(slot) = self.logprobs.get_mut(position) {
                *slot = Some(logprobs);
            }
        }
    }

    fn logprobs_at(&self, position: usize) -> Option<&Logprobs> {
        self.logprobs.get(position)?.as_ref()
    }

    /// The prompt's text, and its tokens' logprobs if it is `with_logprobs`.
    pub(super) fn echo(&self, with_logprobs: bool, vocabulary: &dyn Vocabulary) -> Echo {
        let bytes = match &self.text {
            Some(text) => text.clone().into_bytes(),
            None => spell(&self.tokens, vocabulary),
        };
        let mut logprobs = CompletionLogprobs::default();
        if with_logprobs {
            let mut characters = CharacterCount::default();
            let mut counted = 0;
            for (position, (start, spelling)) in
                places(&bytes, &self.tokens, vocabulary).enumerate()
            {
                characters.pass(&bytes[counted..start]);
                counted = start;
                let token = PlacedToken {
                    id: self.tokens[position],
                    spelling,
                    logprobs: self.logprobs_at(position),
                };
                logprobs.push(token, characters.pass(&[]), vocabulary);
            }
        }
        Echo { text: String::from_utf8_lossy(&bytes).into_owned(), logprobs }
    }

    /// The list that vLLM gives for `prompt_logprobs`. Each position but the first has a map from token ids to their
    /// logprobs.
    pub(super) fn to_vllm(&self, vocabulary: &dyn Vocabulary) -> Option<Box<RawValue>> {
        let of_position = |logprobs: &Logprobs| {
            let own = (logprobs.token, logprobs.logprob);
            let mut entries = Map::new();
            for (place, (id, logprob)) in listed(logprobs).chain([own]).enumerate() {
                // The rank of a token that is listed only by `logprob_token_ids` is not known.
                let top_rank = (place < logprobs.top.len()).then_some(place + 1);
                let rank =
                    if id == logprobs.token { Some(logprobs.rank as usize) } else { top_rank };
                let text = String::from_utf8_lossy(vocabulary.token_bytes(id).unwrap_or_default());
                entries.insert(
                    id.to_string(),
                    json!({"logprob": finite(logprob), "rank": rank, "decoded_token": text}),
                );
            }
            entries
        };
        // Each position becomes text at once, which is far smaller than its map. Writing these values cannot fail.
        let as_text =
            |position: usize| to_raw_value(&self.logprobs_at(position).map(of_position)).ok();
        to_raw_value(&(0..self.tokens.len()).map(as_text).collect::<Vec<_>>()).ok()
    }
}

/// The bytes of the text that `tokens` spell, with their special tokens.
fn spell(tokens: &[u32], vocabulary: &dyn Vocabulary) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &id in tokens {
        let spelling = if bytes.is_empty() {
            vocabulary.opening_bytes(id)
        } else {
            vocabulary.token_bytes(id)
        };
        bytes.extend_from_slice(spelling.unwrap_or_default());
    }
    bytes
}

/// Finds the byte of `text` at which each of its `tokens` starts, and the token's spelling there.
///
/// A tokenizer adds special tokens that the text lacks, and spaces before words. It drops some white space and control
/// characters, so a token is also looked for past those. It can change letters too, as by making them small, and such a
/// token is taken to be as long as its own bytes.
fn places<'a>(
    text: &[u8],
    tokens: &[u32],
    vocabulary: &'a dyn Vocabulary,
) -> impl Iterator<Item = (usize, &'a [u8])> {
    /// The most bytes in a row that are taken to have been dropped.
    const LONGEST_GAP: usize = 64;
    let mut end = 0;
    tokens.iter().map(move |&id| {
        let usual = vocabulary.token_bytes(id).unwrap_or_default();
        let bare = usual.strip_prefix(b" ").unwrap_or(usual);
        let gap = text[end..]
            .iter()
            .take(LONGEST_GAP)
            .take_while(|byte| !byte.is_ascii_graphic())
            .count();
        let found_at = |start: usize| {
            [usual, bare]
                .into_iter()
                .find(|spelling| text[start..].starts_with(spelling))
                .map(|spelling| (start, spelling))
        };
        let (start, spelling) = match (end..=end + gap).find_map(found_at) {
            Some(found) => found,
            None if vocabulary.is_special(id) => (end, &[][..]),
            None if text[end..].starts_with(b" ") => (end, usual),
            None => (end, bare),
        };
        end = text.len().min(start + spelling.len());
        (start, spelling)
    })
}
