//! A sequence's grammar and constraint.

use std::sync::Arc;

use sampling_ops::backend::is_allowed;

use super::Sequence;
use crate::grammar::{Guide, Lead, Output};
use crate::masks::reasoning::Opening;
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
        self.guides()
            .all(|(guide, tokens)| (tokens.is_none() && !self.is_undecided()) || guide.is_ready())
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
        let vocab_size = self.request.plan.vocab_size;
        if self.is_undecided() {
            // The token either goes on towards the thinking, or shows that all so far is the answer.
            self.grammar.iter().try_for_each(Guide::check).map_err(failed)?;
            let mut words = self
                .mask_from(Some(0))
                .ok()
                .flatten()
                .unwrap_or_else(|| vec![0; vocab_size.div_ceil(32)].into());
            let goes_on = |&id: &u32| {
                self.request.reasoning.opening(self.output(), Some(id)) != Opening::Declined
            };
            (0..vocab_size as u32)
                .filter(goes_on)
                .for_each(|id| Arc::make_mut(&mut words)[id as usize / 32] |= 1 << (id % 32));
            return Ok(Some(words));
        }
        let mut all = self.mask_from(self.answer_start)?;
        if let Some(grammar) = self.grammar.as_ref().filter(|_| self.answer_start.is_none()) {
            for (id, start) in self.request.reasoning.overshooting(self.output()) {
                if !grammar.can_begin_with(start) {
                    let words =
                        all.get_or_insert_with(|| vec![u32::MAX; vocab_size.div_ceil(32)].into());
                    Arc::make_mut(words)[id as usize / 32] &= !(1 << (id % 32));
                }
            }
        }
        Ok(all)
    }

    fn mask_from(&self, answer_start: Option<usize>) -> Result<Option<Arc<Vec<u32>>>, RowError> {
        let mut all: Option<Arc<Vec<u32>>> = None;
        for (guide, tokens) in self.guides_from(answer_start) {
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
        let (mut is_complete, answer_start) =
            (false, self.answer_start_after(token).filter(|&start| start <= self.output().len()));
        for (guide, tokens) in self.guides_from(answer_start).filter(|(guide, _)| guide.is_ready())
        {
            match tokens {
                None => {}
                Some(tokens) if !self.request.stops.ends_with(token) => {
                    is_complete |= self.ask(guide, tokens, self.output().len(), |output| {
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
                self.ask(guide, before, self.output().len() - 1, |output| {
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
        self.settle_thinking();
        self.pull_guides_back();
    }

    pub(super) fn pull_guides_back(&mut self) {
        for guide in self.grammar.iter_mut().chain(&mut self.constraint) {
            guide.start = guide.start.min(self.history.output.len());
        }
    }

    /// Each guide with the tokens that it governs, or `None` while the sequence is thinking.
    fn guides(&self) -> impl Iterator<Item = (&Guide, Option<&[u32]>)> {
        self.guides_from(self.answer_start)
    }

    fn guides_from(
        &self,
        answer_start: Option<usize>,
    ) -> impl Iterator<Item = (&Guide, Option<&[u32]>)> {
        let governed =
            move |guide: &Guide| answer_start.map(|start| &self.output()[start.max(guide.start)..]);
        self.grammar.iter().chain(&self.constraint).map(move |guide| (guide, governed(guide)))
    }

    fn mask_of(&self, guide: &Guide, tokens: &[u32]) -> Result<Arc<Vec<u32>>, RowError> {
        let (vocab_size, stops) =
            (self.request.plan.vocab_size, self.request.stops.ending_tokens());
        self.ask(guide, tokens, self.output().len(), |output| guide.mask(output, vocab_size, stops))
    }

    /// Asks a guide about the `tokens` that end at `end` in the output.
    fn ask<T>(
        &self,
        guide: &Guide,
        tokens: &[u32],
        end: usize,
        question: impl FnOnce(Output<'_>) -> Result<T, String>,
    ) -> Result<T, RowError> {
        let fingerprint = &|count: usize| self.fingerprint_at(end - tokens.len() + count);
        let lead = match end - tokens.len() {
            0 if self.opens_text => Lead::OpensText,
            start if start > guide.start && !self.answer_lead(start).is_empty() => {
                Lead::Bytes(self.answer_lead(start))
            }
            _ => Lead::Plain,
        };
        question(Output { lead, tokens, fingerprint }).map_err(failed)
    }
}

pub(super) fn intersect(words: &mut [u32], others: &[u32]) {
    words.iter_mut().zip(others).for_each(|(word, other)| *word &= other);
}

fn failed(message: String) -> RowError {
    RowError::Constraint { message }
}
