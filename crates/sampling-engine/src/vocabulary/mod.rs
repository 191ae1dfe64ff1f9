//! Turning text parameters into tokens.

pub(crate) mod respelt;
mod table;
#[cfg(feature = "tokenizers")]
pub(crate) mod tokenizer;

use std::sync::Arc;

use crate::BoxError;
pub(crate) use table::TokenTable;

/// What the sampler needs from a tokenizer for text: `stop`, `bad_words`,
/// `dry_sequence_breakers`, and the text of samples.
/// Give it to [`SamplerBuilder::vocabulary`](crate::SamplerBuilder::vocabulary).
pub trait Vocabulary: Send + Sync {
    /// The bytes that a token adds in the middle of a text. They need not be whole characters.
    /// `None` for an id with no token.
    fn token_bytes(&self, id: u32) -> Option<&[u8]>;

    /// The bytes that it has as the first token of a text, where SentencePiece and WordPiece drop its space.
    fn opening_bytes(&self, id: u32) -> Option<&[u8]> {
        self.token_bytes(id)
    }

    /// The tokens of `text` as it would stand in the middle of a text: with no special tokens
    /// around it, and no space put before it.
    ///
    /// # Errors
    ///
    /// Whatever the tokenizer reports. The request with that text is refused.
    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError>;

    /// Whether it is a control token, such as `<|im_start|>`, which a grammar never takes for text.
    fn is_special(&self, _id: u32) -> bool {
        false
    }
}

impl<V: Vocabulary + ?Sized> Vocabulary for Arc<V> {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        (**self).token_bytes(id)
    }

    fn opening_bytes(&self, id: u32) -> Option<&[u8]> {
        (**self).opening_bytes(id)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        (**self).encode(text)
    }

    fn is_special(&self, id: u32) -> bool {
        (**self).is_special(id)
    }
}
