//! The calls that take one row of logits for each sequence.

use std::borrow::Borrow;

use candle_core::{DType, Device, Tensor};
use sampling_ops::backend::{Drawn, Few, Goal, Job, Wants, empty};
use sampling_params::refuse;

use super::Sampler;
use super::call::{Call, Decision, as_drawn};
use crate::sequence::Task;
use crate::{Error, Logits, RowEdits, RowError, Sample, Sequence, filters};

/// What a batch would be drawn from, on the logits' device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Distribution {
    /// `[batch, vocab]` in f32, with −∞ for removed tokens.
    pub logits: Tensor,
    /// Their softmax.
    pub probabilities: Tensor,
    /// Why a row has no distribution. Its logits are then all −∞, and its probabilities 0.
    pub errors: Vec<Option<RowError>>,
}

impl Sampler {
    /// Draws each sequence's next token from its row of `logits`, and changes nothing.
    /// [`Sequence::commit`] takes the samples that you keep.
    ///
    /// `logits` is `[vocab]`, `[batch, vocab]` or `[batch, 1, vocab]`, in f32, bf16 or f16. A row's
    /// result never depends on the other rows, on its place in the batch, or on the number of threads.
    ///
    /// Large batches run in parallel: on the current rayon pool if there is one, and otherwise on
    /// candle's barrier pool. That pool cannot be re-entered, so do not call this from a job on it.
    ///
    /// # Errors
    ///
    /// The outer error is for a wrong shape or dtype, a number of rows that is not that of the
    /// sequences, a failed batch processor, or a device fault. Any other fault fails one row.
    pub fn sample<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.sample_with(logits, sequences, &[])
    }

    /// As [`sample`](Self::sample), for any form of [`Logits`], and with the caller's own edits:
    /// one for each sequence, or none.
    ///
    /// # Errors
    ///
    /// As `sample`, or there is another number of edits.
    pub fn sample_with<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample(sequences, |_, _| ())
    }

    /// As [`sample`](Self::sample), and then appends each token to its sequence.
    /// A sequence whose row fails is unchanged.
    ///
    /// # Errors
    ///
    /// As [`sample`](Self::sample).
    pub fn step<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.step_with(logits, sequences, &[])
    }

    /// As [`sample_with`](Self::sample_with), and then appends each token to its sequence.
    ///
    /// # Errors
    ///
    /// As `sample_with`.
    pub fn step_with<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample(sequences, Sequence::apply)
    }

    /// What [`sample_with`](Self::sample_with) would draw from, as tensors for the whole batch.
    ///
    /// Nothing is drawn and nothing changes. It writes every token's value, so it costs much more
    /// than drawing.
    ///
    /// # Errors
    ///
    /// As `sample_with`.
    pub fn distribution<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Distribution, Error> {
        let rows = self.filtered_logits_with(logits, sequences, edits)?;
        Distribution::new(rows, self.vocab_size(), logits.device())
    }

    /// The logits of [`distribution`](Self::distribution), row by row.
    ///
    /// # Errors
    ///
    /// As [`sample`](Self::sample).
    pub fn filtered_logits<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        self.filtered_logits_with(logits, sequences, &[])
    }

    /// Whisper's chance that a clip has no speech. `logits` is the one row that its decoder gives at the
    /// start-of-transcript token, and `sequence` has the model's `no_timestamps_token_id`.
    ///
    /// # Errors
    ///
    /// That id is not set or is 0, the logits do not fit, or one is NaN.
    pub fn no_speech_probability<'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequence: &Sequence,
    ) -> Result<f32, Error> {
        let id = sequence.params().no_timestamps_token_id;
        let Some(no_speech) =
            id.and_then(|id| id.checked_sub(1)).filter(|&id| (id as usize) < self.vocab_size())
        else {
            refuse!(
                "no_timestamps_token_id",
                id.map_or("not set".into(), |id| id.to_string()),
                "the token after that for no speech"
            )
        };
        let (logits, wants) = (
            logits.into().checked(self.vocab_size())?,
            Wants { raw_logprob: true, ..Wants::default() },
        );
        Error::check_row_count(logits.rows(), 1)?;
        let scored =
            self.router.run(&logits, &[Job::scoring(0, no_speech, wants)], Goal::Token)?.remove(0);
        Ok(scored
            .map_err(|fault| candle_core::Error::from(RowError::from(fault)))?
            .raw_logprob
            .exp())
    }

    /// As [`filtered_logits`](Self::filtered_logits), with the caller's own edits.
    #[doc(hidden)]
    pub fn filtered_logits_with<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        self.call(logits.into(), edits)?.filtered_rows(sequences)
    }
}

impl Distribution {
    pub(super) fn new(
        rows: Vec<Result<Tensor, RowError>>,
        vocab_size: usize,
        device: &Device,
    ) -> Result<Self, Error> {
        let logits = if rows.is_empty() {
            empty((0, vocab_size), DType::F32, device)?
        } else {
            let removed = Tensor::full(f32::NEG_INFINITY, vocab_size, device)?;
            let rows = rows.iter().map(|row| row.as_ref().unwrap_or(&removed).to_device(device));
            Tensor::stack(&rows.collect::<Result<Vec<_>, _>>()?, 0)?
        };
        let errors = rows.into_iter().map(Result::err).collect();
        Ok(Self { probabilities: filters::probabilities(&logits)?, logits, errors })
    }
}

impl Call<'_, '_> {
    pub(super) fn filtered_rows<'s>(
        &mut self,
        sequences: impl IntoIterator<Item = &'s Sequence>,
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        let row = |_, drawn: Result<Drawn, RowError>| drawn?.row.ok_or(RowError::NoToken);
        self.run(Goal::Row, self.one_row_each(sequences)?, ask_own_row, as_drawn, row)
    }

    /// `apply` is what a sample does to its sequence.
    pub(super) fn sample<S: Borrow<Sequence>>(
        &mut self,
        sequences: impl IntoIterator<Item = S>,
        apply: impl Fn(S, &Sample),
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.run(
            Goal::Token,
            self.one_row_each(sequences)?,
            ask_own_row,
            |owner, draws, call| Ok(owner.1.borrow().sample_of(as_drawn(owner, draws, call)?)?),
            |(_, sequence), sample| sample.inspect(|sample| apply(sequence, sample)),
        )
    }
}

pub(super) fn ask_own_row<'t>(
    (row, sequence): &'t (usize, impl Borrow<Sequence>),
    tasks: &mut Few<Task<'t>>,
) -> Result<(), RowError> {
    tasks.push(Task::own_row(*row, sequence.borrow()));
    Ok(())
}

impl Decision for Sample {
    fn tokens(&self) -> Vec<u32> {
        vec![self.token]
    }
}
