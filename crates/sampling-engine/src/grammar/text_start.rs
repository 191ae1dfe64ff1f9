//! A grammar that applies from the very start of a text.
//!
//! SentencePiece and WordPiece decoders drop the leading space of a text's first token. The grammar
//! has to judge the text that the user will see, so it is given the first token without that space.

use super::masks::Place;
use super::matcher::GrammarMatcher;
use super::{Constraint, set_allowed};
use crate::BoxError;

/// A matcher that reads its first token as the decoder writes it at the start of a text.
#[derive(Clone)]
pub(super) struct AtTextStart {
    matcher: GrammarMatcher,
    /// The number of tokens accepted. The matcher's own count can differ, because the first token
    /// may have been given to it as separate bytes.
    accepted: usize,
}

impl AtTextStart {
    pub(super) fn new(matcher: GrammarMatcher) -> Self {
        Self { matcher, accepted: 0 }
    }
}

impl Constraint for AtTextStart {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        if self.accepted > 0 {
            return self.matcher.fill_mask(words);
        }
        let index = self.matcher.index();
        self.matcher.mask(words, Place::TextStart)?;
        // A token that is only the dropped space adds no text, so every grammar allows it. The trie
        // cannot say so, as it holds no empty tokens.
        for id in 0..index.vocab_size {
            if index.table.opening_bytes_of(id).is_empty() && !index.table.bytes_of(id).is_empty() {
                set_allowed(words, id, true);
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        let table = &self.matcher.index().table;
        let opening_bytes = table.opening_bytes_of(token);
        let loses_its_space = self.accepted == 0
            && opening_bytes != table.bytes_of(token)
            && !table.is_special(token);
        if loses_its_space {
            self.matcher.accept_bytes(opening_bytes)?;
        } else {
            self.matcher.accept(token)?;
        }
        self.accepted += 1;
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError> {
        self.accepted = self.accepted.saturating_sub(tokens);
        // Undoing the first token has to undo each of the bytes that it was given as.
        let matcher_tokens = if self.accepted == 0 { self.matcher.taken_count() } else { tokens };
        self.matcher.roll_back(matcher_tokens)
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.matcher.is_finished()
    }
}
