//! A sequence's next draw, as a back end sees it.

use std::borrow::Cow;

use sampling_ops::backend::{Job, Listing, View, Wants};

use super::guidance::intersect;
use super::{Role, Sequence};
use crate::masks::{Extras, StepMasks};
use crate::request::Request;
use crate::{RowEdits, RowError, Stopper};

/// What a sequence's job needs that is worked out anew at each step.
pub(crate) struct PendingJob<'a> {
    sequence: &'a Sequence,
    masks: StepMasks<'a>,
    repeats: Vec<(u32, u32)>,
}

impl PendingJob<'_> {
    pub(crate) fn job(&self, row: usize) -> Job<'_> {
        let Sequence { request, counts, key, .. } = self.sequence;
        Job {
            row,
            starts_normalized: request.is_beam(),
            masks: self.masks.borrow(),
            steps: &request.plan.steps,
            counts: counts.as_slice(),
            repeats: &self.repeats,
            choice: self.sequence.memory().choice(request.plan.selector),
            key: *key,
            given: None,
            wants: self.sequence.wants(),
        }
    }
}

impl Sequence {
    pub(crate) fn prepare<'a>(
        &'a self,
        vocab_size: usize,
        edits: RowEdits<'a>,
    ) -> Result<PendingJob<'a>, RowError> {
        self.check_unfinished()?;
        self.check_vocab_size(vocab_size)?;
        edits.validate(vocab_size).map_err(RowError::InvalidEdits)?;
        let Request { plan, masks, breakers, stops, reasoning, .. } = &*self.request;
        let mut guided = self.constraint_mask()?;
        if let Some((words, own)) = guided.as_mut().zip(edits.bitmask) {
            intersect(words, own);
        }
        let thinking = self.answer_start.is_none().then(|| self.output());
        let extras = Extras {
            bitmask: guided.map(Cow::Owned).or(edits.bitmask.map(Cow::Borrowed)),
            bias: edits.bias,
            vetoed: &self.vetoed,
            marker_place: thinking.and_then(|thinking| reasoning.forced_place(thinking)),
            awaits_grammar: thinking.is_some() && self.is_guided(),
        };
        Ok(PendingJob {
            sequence: self,
            masks: masks.at(plan, stops, &self.history, extras),
            repeats: breakers.repeats(plan, &self.history),
        })
    }

    /// What its job finds out besides the token.
    pub(crate) fn wants(&self) -> Wants<'_> {
        if let Some(candidates) = self.request.beam_candidates() {
            let top = candidates.min(self.request.plan.vocab_size);
            let listing = Listing { view: View::Processed, is_normalized: false, top, named: &[] };
            return Wants { listing: Some(listing), ..Wants::default() };
        }
        let mut wants = self.request.wants();
        if let Role::Draft { logprobs } = self.role {
            let listing = |top: usize| Listing {
                view: View::Processed,
                is_normalized: true,
                top: top.min(self.request.plan.vocab_size),
                named: &[],
            };
            (wants.raw_logprob, wants.listing) = (false, logprobs.map(listing));
        }
        wants.untruncated_logprob |= self.stoppers.iter().any(Stopper::reads_probabilities);
        wants
    }

    pub(crate) fn has_processors(&self) -> bool {
        !self.processors.is_empty()
    }

    pub(crate) fn process(&self, logits: &mut [f32]) -> Result<(), RowError> {
        self.processors.run(self.prompt(), self.output(), logits)
    }

    pub(crate) fn check_vocab_size(&self, sampler: usize) -> Result<(), RowError> {
        match self.request.plan.vocab_size {
            sequence if sequence == sampler => Ok(()),
            sequence => Err(RowError::VocabMismatch { sequence, sampler }),
        }
    }

    pub(super) fn check_unfinished(&self) -> Result<(), RowError> {
        self.finish_reason.clone().map_or(Ok(()), |reason| Err(RowError::Finished(reason)))
    }
}
