//! The bitmasks of the tokens that a sequence may draw.

use std::sync::Arc;

use sampling_ops::backend::is_allowed;

/// Bit `id % 32` of word `id / 32` allows a token. An enforcer shares the words with its cache until they change.
pub(super) type Bitmask = Arc<Vec<u32>>;

/// A bitmask that is being put together. It has no words for as long as it allows every token.
pub(super) struct Allowed {
    pub(super) words: Option<Bitmask>,
    vocab_size: usize,
}

impl Allowed {
    pub(super) fn all(vocab_size: usize) -> Self {
        Self { words: None, vocab_size }
    }

    pub(super) fn has(&self, token: u32) -> bool {
        is_allowed(self.words.as_deref().map(Vec::as_slice), token)
    }

    pub(super) fn clear(&mut self) {
        self.words = Some(Arc::new(vec![0; self.vocab_size.div_ceil(32)]));
    }

    pub(super) fn set(&mut self, token: u32, is_allowed: bool) {
        if self.has(token) != is_allowed {
            let words = self
                .words
                .get_or_insert_with(|| Arc::new(vec![u32::MAX; self.vocab_size.div_ceil(32)]));
            Arc::make_mut(words)[token as usize / 32] ^= 1 << (token % 32);
        }
    }

    /// Allows only the tokens that `others` allows too.
    pub(super) fn narrow_to(&mut self, others: Bitmask) {
        match &mut self.words {
            None => self.words = Some(others),
            Some(words) => intersect(Arc::<Vec<u32>>::make_mut(words), &others),
        }
    }
}

/// Clears the bits of `words` that are not set in `others`.
pub(super) fn intersect(words: &mut [u32], others: &[u32]) {
    for (word, other) in words.iter_mut().zip(others) {
        *word &= other;
    }
}
