//! The sampler's view of a tokenizer, with which it turns text parameters into tokens, and tokens into text.

pub(crate) mod marker;
mod ordered;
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
    /// Returns the bytes that a token adds in the middle of a text, or `None` for an id with no
    /// token. The bytes need not be whole characters.
    fn token_bytes(&self, id: u32) -> Option<&[u8]>;

    /// Returns the bytes that a token has as the first of a text, where SentencePiece and WordPiece
    /// drop its leading space. By default they are the same as in the middle of a text.
    fn opening_bytes(&self, id: u32) -> Option<&[u8]> {
        self.token_bytes(id)
    }

    /// Returns the tokens of `text` as it would stand in the middle of a text: with no special
    /// tokens around it, and no space put before it.
    ///
    /// # Errors
    ///
    /// Returns the tokenizer's own error if it cannot encode `text`. The sampler then refuses the
    /// request that holds the text.
    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError>;

    /// Whether `id` is a control token, such as `<|im_start|>`, which a grammar never takes for text.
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
