//! Which bytes a token adds to an output's text.

use std::sync::Arc;

use crate::vocabulary::TokenTable;

/// One request's way of spelling tokens. Without a vocabulary, every token is spelt with no bytes.
#[derive(Debug)]
pub(crate) struct Speller {
    table: Option<Arc<TokenTable>>,
    skips_special_tokens: bool,
    /// The special tokens that are never skipped, in ascending order.
    kept: Vec<u32>,
}

impl Speller {
    /// A speller that gives special tokens their text.
    pub(crate) fn new(table: Option<Arc<TokenTable>>) -> Self {
        Self { table, skips_special_tokens: false, kept: Vec::new() }
    }

    /// Leaves special tokens out of the text, except for those that it could not be taken apart or ended without. Those
    /// are the `marker_tokens`, and each token whose text is one of the `stop_strings`.
    pub(crate) fn skip_special_tokens(
        &mut self,
        marker_tokens: impl Iterator<Item = u32>,
        stop_strings: &[String],
    ) {
        self.skips_special_tokens = true;
        self.kept = marker_tokens.collect();
        if let Some(table) = &self.table {
            for text in stop_strings {
                let token = table.special_token_starting(text.as_bytes());
                self.kept.extend(token.filter(|&id| table.bytes_of(id).len() == text.len()));
            }
        }
        self.kept.sort_unstable();
    }

    /// Whether the token after `prompt` is the first of a whole text, where some tokenizers drop its space.
    pub(crate) fn opens_text_after(&self, prompt: &[u32]) -> bool {
        self.table.as_ref().is_some_and(|table| table.opens_text_after(prompt))
    }

    /// The bytes that `token` adds after the tokens `before` it in an output. `opens_text` says whether that output
    /// is the start of a whole text.
    #[inline]
    pub(crate) fn spell(&self, opens_text: bool, before: &[u32], token: u32) -> &[u8] {
        let Some(table) = &self.table else { return &[] };
        if self.skips(table, token) {
            &[]
        } else if opens_text && before.iter().all(|&id| self.skips(table, id)) {
            table.opening_bytes_of(token)
        } else {
            table.bytes_of(token)
        }
    }

    /// The token's bytes in the middle of a text, whether or not it is special.
    pub(crate) fn usual_bytes(&self, token: u32) -> &[u8] {
        self.table.as_ref().map_or(&[], |table| table.bytes_of(token))
    }

    /// The spelling of `token` that has `length` bytes, if it has one.
    ///
    /// A token was skipped, spelt as usual, or spelt as the first of a text. The settings may have changed since, so
    /// only the length tells which.
    pub(crate) fn spelling_of_length(&self, token: u32, length: usize) -> Option<&[u8]> {
        if length == 0 {
            return Some(&[]);
        }
        let table = self.table.as_ref()?;
        if table.bytes_of(token).len() == length {
            return Some(table.bytes_of(token));
        }
        Some(table.opening_bytes_of(token)).filter(|bytes| bytes.len() == length)
    }

    #[inline]
    fn skips(&self, table: &TokenTable, token: u32) -> bool {
        self.skips_special_tokens
            && table.is_special(token)
            && self.kept.binary_search(&token).is_err()
    }
}
