//! A sampler's vocabulary, laid out for searching.

use std::fmt;

use memchr::memmem::Finder;
use sampling_params::ParamsError;
use sampling_params::range::MAX_VOCAB_SIZE;

use super::Vocabulary;
use crate::callbacks::contained;

pub(crate) struct TokenTable {
    pub(crate) vocabulary: Box<dyn Vocabulary>,
    /// Whether any token differs at the start of a text.
    has_openings: bool,
    /// Every token's bytes, one after the other, so that one search covers them all.
    bytes: Vec<u8>,
    /// Where each token ends in `bytes`.
    ends: Vec<usize>,
}

impl TokenTable {
    pub(crate) fn new(vocabulary: Box<dyn Vocabulary>, vocab_size: usize) -> Self {
        let mut bytes = Vec::new();
        let end_of = |id: usize| {
            bytes.extend_from_slice(vocabulary.token_bytes(id as u32).unwrap_or_default());
            bytes.len()
        };
        // A larger size is refused when a sequence is made.
        let ends: Vec<usize> = (0..vocab_size.min(MAX_VOCAB_SIZE)).map(end_of).collect();
        let has_openings = (0..ends.len() as u32)
            .any(|id| vocabulary.opening_bytes(id) != vocabulary.token_bytes(id));
        Self { vocabulary, has_openings, bytes, ends }
    }

    /// Each token with its bytes.
    pub(crate) fn tokens(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (0..self.ends.len() as u32).map(|id| (id, self.bytes_of(id)))
    }

    pub(crate) fn opening_bytes_of(&self, id: u32) -> &[u8] {
        self.vocabulary
            .opening_bytes(id)
            .filter(|_| (id as usize) < self.ends.len())
            .unwrap_or_default()
    }

    /// Whether the token after `prompt` is the first of a text, and that makes a difference.
    pub(crate) fn opens_text_after(&self, prompt: &[u32]) -> bool {
        self.has_openings
            && prompt.iter().rev().all(|&id| self.is_special(id) || self.bytes_of(id).is_empty())
    }

    /// Empty for an id with no token.
    pub(crate) fn bytes_of(&self, id: u32) -> &[u8] {
        let start = id.checked_sub(1).map_or(Some(&0), |before| self.ends.get(before as usize));
        start.zip(self.ends.get(id as usize)).map_or(&[], |(&start, &end)| &self.bytes[start..end])
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.vocabulary.is_special(id)
    }

    /// Visits each token whose bytes contain `text`, which is not empty.
    pub(crate) fn for_each_containing(&self, text: &str, mut visit: impl FnMut(u32)) {
        let finder = Finder::new(text);
        let mut from = 0;
        while let Some(start) = finder.find(&self.bytes[from..]).map(|offset| from + offset) {
            let id = self.ends.partition_point(|&end| end <= start);
            if start + text.len() <= self.ends[id] {
                visit(id as u32);
            }
            // If this match crossed the token's end, so would any later one.
            from = self.ends[id];
        }
    }

    /// The tokens of the text that `field` names: at least one.
    pub(crate) fn encode(&self, field: &str, text: &str) -> Result<Vec<u32>, ParamsError> {
        let problem = match contained(|| self.vocabulary.encode(text)) {
            Ok(ids) if !ids.is_empty() => return Ok(ids),
            Ok(_) => "it gives no tokens".to_owned(),
            Err(message) => message,
        };
        let expected = format!("text that the vocabulary can encode ({problem})");
        Err(ParamsError::invalid(field, format!("{text:?}"), expected))
    }
}

impl fmt::Debug for TokenTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenTable").field("tokens", &self.ends.len()).finish_non_exhaustive()
    }
}
