//! A sequence's next draw, as a back end sees it.

use candle_core::Tensor;
use sampling_ops::backend::{
    CustomStage, Drawn, Few, Job, KeyedNoise, Listing, Masks, TokenSets, Trial, View, Wants,
};

use super::shaping::{Outlook, Shaping};
use super::{Role, RowError, Sequence};
use crate::callbacks::{Callback, contained};
use crate::masks::StepMasks;
use crate::{RowEdits, Stopper};

/// A sequence that reads a row of the logits.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub(crate) sequence: &'a Sequence,
    pub(crate) row: usize,
    /// The row after its negative prompt.
    pub(crate) unconditional: Option<usize>,
    /// Which of the call's edits are its own.
    pub(crate) entry: usize,
    pub(crate) pick: Pick<'a>,
    pub(crate) moment: Moment<'a>,
}

/// How a task comes by its token.
#[derive(Clone, Copy)]
pub(crate) enum Pick<'a> {
    Draw,
    /// A draw with rejection sampling's own noise.
    Residual,
    /// Rejection sampling, with this drafted token and perhaps the probabilities that it was drawn from.
    Rejection(u32, Option<&'a Tensor>),
    /// This one, which is in the vocabulary, with its standing after the request's stages.
    Weighed(u32),
    /// These two only score a token on the model's own row: one of the prompt, or of the output.
    ScorePrompt(u32),
    ScoreOutput(u32),
}

/// Which of its sequence's tokens a task is for.
#[derive(Clone, Copy)]
pub(crate) enum Moment<'a> {
    Next,
    /// The one after this many more, which only the device knows yet. The sampler checks that it can be.
    Ahead(usize),
    /// The one after some drafted tokens.
    Drafted(&'a Outlook<'a>),
}

/// A result for each of some tasks.
pub(crate) type Draws = Few<Result<Drawn, RowError>>;

/// What a task's job borrows that is worked out anew at each step.
#[derive(Default)]
pub(crate) struct Prepared<'a> {
    shaping: Shaping<'a>,
    custom: Vec<CustomStage<'a>>,
    keyed: Option<KeyedNoise>,
}

impl<'a> Prepared<'a> {
    /// Works out this step's masks. A task that only scores has none. `width` is that of its row, with any padding.
    #[inline]
    pub(crate) fn fill(
        &mut self,
        task: &Task<'a>,
        vocab_size: usize,
        width: impl FnOnce() -> usize,
        edits: RowEdits<'a>,
    ) -> Result<(), RowError> {
        let ahead = match task.moment {
            _ if task.only_scores() => return Ok(()),
            Moment::Drafted(_) => return Ok(()),
            Moment::Next => 0,
            Moment::Ahead(steps) => steps,
        };
        self.shaping.fill(task.sequence, vocab_size, edits, ahead)?;
        if task.sequence.has_host_stages() {
            let sequence @ Sequence { request, history, .. } = task.sequence;
            self.custom =
                sequence.host_stages(width(), matches!(self.shaping.masks, StepMasks::Forced(_)));
            self.keyed = request
                .mark
                .as_ref()
                .filter(|_| sequence.attempt() == 0)
                .and_then(|mark| mark.noise(history));
        }
        Ok(())
    }
}

impl<'a> Task<'a> {
    /// A draw from the row with the sequence's own number in the batch.
    pub(crate) fn own_row(row: usize, sequence: &'a Sequence) -> Self {
        Self {
            sequence,
            row,
            unconditional: None,
            entry: row,
            pick: Pick::Draw,
            moment: Moment::Next,
        }
    }

    pub(crate) fn only_scores(&self) -> bool {
        matches!(self.pick, Pick::ScorePrompt(_) | Pick::ScoreOutput(_))
    }

    #[inline]
    pub(crate) fn job<'j>(&'j self, prepared: &'j Prepared<'j>) -> Job<'j> {
        let (sequence @ Sequence { request, .. }, row) = (self.sequence, self.row);
        let (shaping, counts, key) = match self.moment {
            Moment::Next => (&prepared.shaping, sequence.counts.as_slice(), sequence.key),
            Moment::Ahead(steps) => (&prepared.shaping, &[][..], sequence.key_after(steps)),
            Moment::Drafted(outlook) => (&outlook.shaping, outlook.counts.as_slice(), outlook.key),
        };
        let (key, given, trial) = match self.pick {
            Pick::Draw => (key, None, None),
            Pick::Residual => (key.for_residual(), None, None),
            Pick::Rejection(token, draft) => (key, None, Some(Trial::Rejection(token, draft))),
            Pick::Weighed(token) => (key, Some(token), Some(Trial::Standing)),
            Pick::ScorePrompt(id) => {
                return Job::scoring(row, id, request.prompt_wants().unwrap_or_default());
            }
            Pick::ScoreOutput(id) => return Job::scoring(row, id, request.wants()),
        };
        let (allowed, bitmask) = (request.plan.allowed.as_deref(), shaping.bitmask());
        Job {
            row,
            starts_normalized: request.is_beam(),
            masks: match &shaping.masks {
                StepMasks::Nothing => Masks::Edits { allowed, bitmask, bias: &request.plan.bias },
                StepMasks::Biases(bias) => Masks::Edits { allowed, bitmask, bias },
                StepMasks::Forced(token) => Masks::Forced(*token),
            },
            steps: &request.plan.steps,
            custom: &prepared.custom,
            counts,
            repeats: &shaping.repeats,
            sets: sequence.sets.as_deref().unwrap_or(TokenSets::NONE),
            growth: shaping.growth.unwrap_or(1.0),
            keyed: prepared.keyed.as_ref(),
            choice: sequence.memory().choice(request.plan.selector),
            key,
            given,
            trial,
            wants: sequence.wants(),
        }
    }
}

impl Sequence {
    /// What its job finds out besides the token.
    #[inline]
    pub(crate) fn wants(&self) -> Wants<'_> {
        if self.request.wants_only_tokens
            && self.stoppers.is_empty()
            && matches!(self.role, Role::Output)
        {
            return Wants::default();
        }
        self.further_wants()
    }

    #[inline(never)]
    fn further_wants(&self) -> Wants<'_> {
        let processed = |top: usize, is_normalized: bool| {
            let top = top.min(self.request.plan.vocab_size);
            Listing { view: View::Processed, is_normalized, top, named: &[] }
        };
        if let Some(candidates) = self.request.candidates_of_each_beam() {
            return Wants {
                listing: Some(processed(
                    candidates,
                    self.params().renormalize_logits == Some(true),
                )),
                ..Wants::default()
            };
        }
        let mut wants = self.request.wants();
        if let Role::Draft { logprobs } = self.role {
            (wants.raw_logprob, wants.listing) = (false, logprobs.map(|top| processed(top, true)));
            (wants.entropy, wants.survivors) = (None, false);
        }
        // One that panics here does so again when it judges the token, which fails the row.
        let reads = |stopper: &Callback<dyn Stopper>| {
            contained(|| Ok(stopper.0.reads_probabilities())) == Ok(true)
        };
        wants.untruncated_logprob |= self.stoppers.iter().any(reads);
        wants
    }

    pub(crate) fn check_vocab_size(&self, sampler: usize) -> Result<(), RowError> {
        match self.request.plan.vocab_size {
            sequence if sequence == sampler => Ok(()),
            sequence => Err(RowError::VocabMismatch { sequence, sampler }),
        }
    }

    pub(crate) fn check_unfinished(&self) -> Result<(), RowError> {
        self.finish_reason.clone().map_or(Ok(()), |reason| Err(RowError::Finished(reason)))
    }
}
