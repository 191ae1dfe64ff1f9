//! A sequence's grammar and constraint.

use std::sync::Arc;

use sampling_ops::backend::is_allowed;

use super::Sequence;
use crate::grammar::{Guide, Output};
use crate::{Constraint, FinishReason, RowError};

impl Sequence {
    /// Constrains the output from the next token on, beside any grammar in the settings. It replaces
    /// the constraint attached before. Clones and forks get their own copies.
    pub fn attach_constraint(&mut self, constraint: impl Constraint + 'static) {
        self.detach_constraint();
        self.constraint = Some(Guide::attached(Box::new(constraint), self.output().len()));
    }

    /// Removes the attached constraint. If completing it ended the sequence, that runs again.
    /// To remove a grammar in the settings, use [`set_params`](Self::set_params).
    pub fn detach_constraint(&mut self) {
        if self.constraint.take().is_some() {
            self.reopen_after_grammar();
        }
    }

    /// Whether a step would not have to wait for the grammar to compile. A scheduler can leave the
    /// sequence out until then.
    pub fn is_ready(&self) -> bool {
        self.guides().all(|(guide, tokens)| tokens.is_none() || guide.is_ready())
    }

    /// Waits for the grammar to compile, as a step would.
    ///
    /// # Errors
    ///
    /// [`RowError::Constraint`] if the grammar is invalid or too complex.
    pub fn wait_for_grammar(&self) -> Result<(), RowError> {
        self.grammar.iter().try_for_each(Guide::check).map_err(failed)
    }

    pub(crate) fn is_guided(&self) -> bool {
        self.grammar.is_some() || self.constraint.is_some()
    }

    /// The tokens that every guide that is awake allows next.
    #[inline(never)]
    pub(crate) fn constraint_mask(&self) -> Result<Option<Arc<Vec<u32>>>, RowError> {
        let mut all: Option<Arc<Vec<u32>>> = None;
        for (guide, tokens) in self.guides() {
            match (tokens, &mut all) {
                // An invalid grammar need not wait for the end of the thinking to be reported.
                (None, _) if guide.is_ready() => guide.check().map_err(failed)?,
                (None, _) => {}
                (Some(tokens), None) => all = Some(self.mask_of(guide, tokens)?),
                (Some(tokens), Some(words)) => {
                    intersect(Arc::<Vec<u32>>::make_mut(words), &self.mask_of(guide, tokens)?)
                }
            }
        }
        Ok(all)
    }

    /// Whether `token` completes a guide. One that is still compiling will see the token later.
    #[inline(never)]
    pub(super) fn completes_guide(&self, token: u32) -> Result<bool, RowError> {
        let mut is_complete = false;
        for (guide, tokens) in self.guides().filter(|(guide, _)| guide.is_ready()) {
            match tokens {
                None => {}
                Some(tokens) if !self.request.stops.ends_with(token) => {
                    is_complete |= self.ask(tokens, self.output().len(), |output| {
                        guide.is_finished_by(output, token)
                    })?
                }
                Some(tokens) if is_allowed(Some(&self.mask_of(guide, tokens)?), token) => {}
                Some(_) => Err(failed(format!(
                    "stop token {token} is refused: the output is not complete"
                )))?,
            }
        }
        Ok(is_complete)
    }

    /// Ends a stop by a grammar that is gone, unless one that remains is complete too.
    pub(super) fn reopen_after_grammar(&mut self) {
        let is_complete = |(guide, tokens): (&Guide, Option<&[u32]>)| {
            let last = tokens.and_then(<[u32]>::split_last);
            last.is_some_and(|(&last, before)| {
                self.ask(before, self.output().len() - 1, |output| {
                    guide.is_finished_by(output, last)
                }) == Ok(true)
            })
        };
        if self.finish_reason == Some(FinishReason::Grammar) && !self.guides().any(is_complete) {
            self.finish_reason = None;
            self.settle_limits();
        }
    }

    /// Finds the answer anew, and brings back any guide that starts past the output's end.
    pub(super) fn settle_guides(&mut self) {
        self.answer_start = self.request.reasoning.answer_start(self.output());
        self.pull_guides_back();
    }

    pub(super) fn pull_guides_back(&mut self) {
        for guide in self.grammar.iter_mut().chain(&mut self.constraint) {
            guide.start = guide.start.min(self.history.output.len());
        }
    }

    /// Each guide with the tokens that it governs, or `None` while the sequence is thinking.
    fn guides(&self) -> impl Iterator<Item = (&Guide, Option<&[u32]>)> {
        let governed =
            |guide: &Guide| self.answer_start.map(|start| &self.output()[start.max(guide.start)..]);
        self.grammar.iter().chain(&self.constraint).map(move |guide| (guide, governed(guide)))
    }

    fn mask_of(&self, guide: &Guide, tokens: &[u32]) -> Result<Arc<Vec<u32>>, RowError> {
        let (vocab_size, stops) =
            (self.request.plan.vocab_size, self.request.stops.ending_tokens());
        self.ask(tokens, self.output().len(), |output| guide.mask(output, vocab_size, stops))
    }

    /// Asks a guide about the `tokens` that end at `end` in the output.
    fn ask<T>(
        &self,
        tokens: &[u32],
        end: usize,
        question: impl FnOnce(Output<'_>) -> Result<T, String>,
    ) -> Result<T, RowError> {
        let fingerprint = &|count: usize| self.fingerprint_at(end - tokens.len() + count);
        question(Output { tokens, fingerprint }).map_err(failed)
    }
}

pub(super) fn intersect(words: &mut [u32], others: &[u32]) {
    words.iter_mut().zip(others).for_each(|(word, other)| *word &= other);
}

fn failed(message: String) -> RowError {
    RowError::Constraint { message }
}
