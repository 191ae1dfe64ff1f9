//! A sampler's vocabulary, laid out for searching.

use std::fmt;

use memchr::memmem::Finder;
use sampling_params::ParamsError;
use sampling_params::range::MAX_VOCAB_SIZE;

use super::Vocabulary;
use crate::callbacks::contained;

pub(crate) struct TokenTable {
    vocabulary: Box<dyn Vocabulary>,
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
        let ends = (0..vocab_size.min(MAX_VOCAB_SIZE)).map(end_of).collect();
        Self { vocabulary, bytes, ends }
    }

    /// Empty for an id with no token.
    pub(crate) fn bytes_of(&self, id: u32) -> &[u8] {
        let start = id.checked_sub(1).map_or(Some(&0), |before| self.ends.get(before as usize));
        start.zip(self.ends.get(id as usize)).map_or(&[], |(&start, &end)| &self.bytes[start..end])
    }

    #[cfg(feature = "guided")]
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
