//! A grammar at the very start of a text, where a tokenizer's decoder drops the first token's space.

use super::guided::Guided;
use super::{Constraint, allow};
use crate::BoxError;

#[derive(Clone)]
pub(super) struct Opening {
    guided: Guided,
    tokens: usize,
}

impl Opening {
    pub(super) fn new(guided: Guided) -> Self {
        Self { guided, tokens: 0 }
    }
}

impl Constraint for Opening {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        if self.tokens > 0 {
            return self.guided.fill_mask(words);
        }
        let index = self.guided.index();
        self.guided.mask(words, Some(index.openings()))?;
        let is_only_space = |&id: &u32| {
            index.table.opening_bytes_of(id).is_empty() && !index.table.bytes_of(id).is_empty()
        };
        (0..index.vocab_size).filter(is_only_space).for_each(|id| allow(words, id, true));
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        let table = &self.guided.index().table;
        match table.opening_bytes_of(token) {
            bytes
                if self.tokens == 0
                    && bytes != table.bytes_of(token)
                    && !table.is_special(token) =>
            {
                self.guided.accept_bytes(bytes)?
            }
            _ => self.guided.accept(token)?,
        }
        self.tokens += 1;
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError> {
        self.tokens = self.tokens.saturating_sub(tokens);
        self.guided.roll_back(if self.tokens == 0 { self.guided.taken() } else { tokens })
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.guided.is_finished()
    }
}
