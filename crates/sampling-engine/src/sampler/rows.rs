//! The calls that take one row of logits for each sequence.

use std::borrow::Borrow;

use candle_core::{DType, Device, Tensor};
use sampling_ops::backend::{Few, Goal, Job, Wants, empty};
use sampling_params::refuse;

use super::Sampler;
use super::call::{Call, Decision, only_draw};
use crate::sequence::Task;
use crate::{Error, Logits, RowEdits, RowError, Sample, Sequence, filters};

/// The distributions that a batch's tokens would be drawn from, on the logits' device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Distribution {
    /// The logits after every mask and stage, as `[batch, vocab]` in f32. A removed token has −∞.
    pub logits: Tensor,
    /// The softmax of each row of `logits`.
    pub probabilities: Tensor,
    /// For each row, why it has no distribution, if it has none. Such a row's logits are all −∞, and its
    /// probabilities are 0.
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
    /// The outer error fails the whole call:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row.
    pub fn sample<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.sample_with(logits, sequences, &[])
    }

    /// Draws each sequence's next token and changes nothing, as [`sample`](Self::sample) does. It takes any form of
    /// [`Logits`], and the caller's own edits: one for each sequence, or none.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row.
    pub fn sample_with<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample(sequences, |_, _| ())
    }

    /// Draws each sequence's next token from its row of `logits`, and appends the token to the sequence.
    /// [`sample`](Self::sample) describes the logits, and the threads that do the work.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no sequence has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and leaves its sequence unchanged.
    pub fn step<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.step_with(logits, sequences, &[])
    }

    /// Draws each sequence's next token and appends it, as [`step`](Self::step) does. It takes any form of [`Logits`],
    /// and the caller's own edits: one for each sequence, or none.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no sequence has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and leaves its sequence unchanged.
    pub fn step_with<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample(sequences, Sequence::apply)
    }

    /// Computes what [`sample_with`](Self::sample_with) would draw from, as tensors for the whole batch.
    ///
    /// Nothing is drawn and nothing changes. This call writes every token's value, so it costs much more
    /// than drawing.
    ///
    /// # Errors
    ///
    /// The whole call fails in these cases:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and is in [`Distribution::errors`].
    pub fn distribution<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Distribution, Error> {
        let rows = self.filtered_logits_with(logits, sequences, edits)?;
        Distribution::new(rows, self.vocab_size(), logits.device())
    }

    /// Computes the logits that each sequence would draw from, as a `[vocab]` row in f32 with −∞ for removed tokens.
    /// These are the rows of [`Distribution::logits`]. Nothing is drawn and nothing changes.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row.
    pub fn filtered_logits<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        self.filtered_logits_with(logits, sequences, &[])
    }

    /// Computes Whisper's chance that a clip has no speech. `logits` is the one row that Whisper's decoder gives at the
    /// start-of-transcript token, and `sequence` has the model's `no_timestamps_token_id`.
    ///
    /// # Errors
    ///
    /// - `no_timestamps_token_id` is not set, or the id before it is not in the vocabulary.
    /// - `logits` has a wrong shape or dtype, does not have exactly one row, or has a NaN.
    /// - The device fails.
    pub fn no_speech_probability<'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequence: &Sequence,
    ) -> Result<f32, Error> {
        let no_timestamps = sequence.params().no_timestamps_token_id;
        // In Whisper's vocabulary, the token for no speech comes just before that for no timestamps.
        let no_speech = no_timestamps.and_then(|id| id.checked_sub(1));
        let Some(no_speech) = no_speech.filter(|&id| (id as usize) < self.vocab_size()) else {
            refuse!(
                "no_timestamps_token_id",
                no_timestamps.map_or("not set".into(), |id| id.to_string()),
                "the token after that for no speech"
            )
        };
        let logits = logits.into().checked(self.vocab_size())?;
        Error::check_row_count(logits.rows(), 1)?;

        let job = Job::scoring(0, no_speech, Wants { raw_logprob: true, ..Wants::default() });
        match self.router.run(&logits, &[job], Goal::Token)?.remove(0) {
            Ok(scored) => Ok(scored.raw_logprob.exp()),
            Err(fault) => Err(candle_core::Error::from(RowError::from(fault)).into()),
        }
    }

    /// Computes the logits that each sequence would draw from, as [`filtered_logits`](Self::filtered_logits) does, with
    /// the caller's own edits: one for each sequence, or none.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row.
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
    /// Stacks each sequence's filtered logits on `device`. A row that has failed gets −∞ for every token.
    pub(super) fn new(
        rows: Vec<Result<Tensor, RowError>>,
        vocab_size: usize,
        device: &Device,
    ) -> Result<Self, Error> {
        let logits = if rows.is_empty() {
            empty((0, vocab_size), DType::F32, device)?
        } else {
            let all_removed = Tensor::full(f32::NEG_INFINITY, vocab_size, device)?;
            let mut on_device = Vec::with_capacity(rows.len());
            for row in &rows {
                on_device.push(row.as_ref().unwrap_or(&all_removed).to_device(device)?);
            }
            Tensor::stack(&on_device, 0)?
        };
        let errors = rows.into_iter().map(Result::err).collect();
        Ok(Self { probabilities: filters::plain::probabilities(&logits)?, logits, errors })
    }
}

impl Call<'_, '_> {
    /// Gives the logits that each sequence would draw from, where each has one row of the call's logits.
    pub(super) fn filtered_rows<'s>(
        &mut self,
        sequences: impl IntoIterator<Item = &'s Sequence>,
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        self.run(
            Goal::Row,
            self.one_row_each(sequences)?,
            ask_own_row,
            |_, draws, _| Ok(only_draw(draws)?),
            |_, drawn| drawn?.row.ok_or(RowError::NoToken),
        )
    }

    /// Draws a token for each sequence from its own row of the logits.
    ///
    /// `apply` is called with each sequence that has got a sample. It commits the sample, or does nothing.
    pub(super) fn sample<S: Borrow<Sequence>>(
        &mut self,
        sequences: impl IntoIterator<Item = S>,
        apply: impl Fn(S, &Sample),
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let mut owners = self.one_row_each(sequences)?;
        // A single sequence goes without the lists of tasks and decisions that `run` keeps. After a forward pass, the
        // code for those lists would have to be fetched from memory, which takes longer than reading a short row.
        let is_alone = matches!(
            owners.as_slice(),
            [(row, sequence)] if self.can_draw_alone(&Task::own_row(*row, sequence.borrow()))
        );
        if is_alone && let Some((row, sequence)) = owners.pop() {
            let drawn = self.draw_alone(Goal::Token, &Task::own_row(row, sequence.borrow()))?;
            let results = vec![drawn.and_then(|drawn| sequence.borrow().sample_of(drawn))];
            if let Ok(sample) = &results[0] {
                apply(sequence, sample);
            }
            return Ok(results);
        }
        self.sample_together(owners, apply)
    }

    /// The general case of [`sample`](Self::sample), which is out of line so that one row's code lies close together.
    #[inline(never)]
    fn sample_together<S: Borrow<Sequence>>(
        &mut self,
        owners: Few<(usize, S)>,
        apply: impl Fn(S, &Sample),
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.run(
            Goal::Token,
            owners,
            ask_own_row,
            |(_, sequence), draws, _| Ok(sequence.borrow().sample_of(only_draw(draws)?)?),
            |(_, sequence), sample| {
                if let Ok(sample) = &sample {
                    apply(sequence, sample);
                }
                sample
            },
        )
    }
}

/// Adds the one task of a sequence that has been [paired with its row](Call::one_row_each).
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
