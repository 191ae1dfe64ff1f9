//! Submitting a [`Batch`], whose sequences can be several steps ahead.

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal, Token};

use super::super::batched::batch_row;
use super::super::call::{Call, tasks_of};
use super::{InFlight, PLACEHOLDER, Stamp};
use crate::batch::{CallKind, FittedBatch};
use crate::rules::needs::Need;
use crate::{Batch, BatchRow, Error, Logits, RowEdits, RowError, Sampler, Sequence};

/// A [`Batch`]'s draws, queued on the logits' device. Dropping it discards them.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Batch, Sampler, SamplingParams};
/// # let sampler = Sampler::new(4);
/// # let table = Tensor::randn(0f32, 1.0, (4, 4), &Device::Cpu)?;
/// # let forward = |tokens: &Tensor| table.index_select(tokens, 0);
/// let mut sequence = sampler.sequence(&SamplingParams::default(), &[1])?;
/// sampler.check_ahead(&sequence)?;
///
/// // Three steps are queued before the host waits for any.
/// let mut tokens = Tensor::new(&[1u32], &Device::Cpu)?;
/// let mut queued = Vec::new();
/// for ahead in 0..3 {
///     let mut batch = Batch::new();
///     if ahead == 0 { batch.push(&sequence, 0..1)? } else { batch.push_ahead(&sequence, ahead)? }
///     let pending = sampler.submit_batch(&forward(&tokens)?, &batch, [&sequence], &[])?;
///     tokens = pending.tokens().clone();
///     queued.push(pending);
/// }
/// for pending in queued {
///     let row = pending.wait([&sequence])?.remove(0)?;
///     sequence.commit(&row.sample.unwrap())?;
/// }
/// assert_eq!(sequence.output().len(), 3);
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct PendingBatch {
    batch: KeptBatch,
    /// A stamp for each sequence, in the order pushed.
    stamps: Few<Stamp>,
    in_flight: InFlight,
}

/// A copy of a submitted batch, with the sizes that it was checked against. The caller is free to clear and reuse the
/// batch itself before waiting.
#[derive(Debug)]
pub(super) struct KeptBatch {
    pub(super) batch: Batch,
    /// How many rows the call's logits had.
    rows: usize,
    vocab_size: usize,
}

impl KeptBatch {
    pub(super) fn new(batch: &Batch, call: &Call<'_, '_>) -> Self {
        Self {
            batch: batch.clone(),
            rows: call.logits.rows(),
            vocab_size: call.sampler.vocab_size(),
        }
    }

    /// Fits the batch to the call's logits again, in order to read the results of its tasks.
    pub(super) fn fit(&self) -> Result<FittedBatch<'_>, Error> {
        let sequences = self.batch.entries.len();
        FittedBatch::new(&self.batch, self.rows, sequences, self.vocab_size, CallKind::Submitting)
    }
}

impl Sampler {
    /// Queues the draws of `batch`, whose sequences can be [ahead](Batch::push_ahead), and changes nothing. This call
    /// and [`PendingBatch::wait`] are the two halves of [`sample_batch`](Self::sample_batch).
    ///
    /// With a GPU kernel this call does not wait for the device, unless a row has a processor or a stage of the
    /// caller's.
    ///
    /// # Errors
    ///
    /// The whole call fails in these cases:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - The batch has a draft.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and [`PendingBatch::wait`] reports it.
    pub fn submit_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<PendingBatch, Error> {
        self.call(logits.into(), edits)?.submit_batch(batch, sequences)
    }

    /// Checks that a token of `sequence` can be drawn before the host knows those before it, so that
    /// it can be [pushed ahead](Batch::push_ahead).
    ///
    /// # Errors
    ///
    /// [`RowError::NeedsLastToken`] names a setting that looks at the latest tokens. `docs/needs.md` lists all such
    /// settings.
    pub fn check_ahead(&self, sequence: &Sequence) -> Result<(), RowError> {
        match self.setting_with(Need::LastToken, sequence) {
            None => Ok(()),
            Some(setting) => Err(RowError::NeedsLastToken { setting }),
        }
    }
}

impl Call<'_, '_> {
    /// Queues the tasks of `batch`, with one element of the tensor of tokens for each sequence.
    pub(in crate::sampler) fn submit_batch<'s>(
        &mut self,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
    ) -> Result<PendingBatch, Error> {
        let entries: Few<(usize, &Sequence)> = sequences.into_iter().enumerate().collect();
        let fitted = self.fit(batch, entries.len(), CallKind::Submitting)?;
        let (tasks, counts) =
            tasks_of(&entries, |&(entry, sequence), tasks| fitted.ask(entry, sequence, &[], tasks));

        let mut tokens: Few<Token> = entries.iter().map(|_| PLACEHOLDER).collect();
        for (index, task) in tasks.iter().enumerate() {
            if !task.only_scores() {
                tokens[task.entry] = Token::OfJob(index);
            }
        }
        let stamp_of = |&(entry, sequence): &(usize, &Sequence)| {
            Stamp::after(batch.entries[entry].ahead, sequence)
        };
        Ok(PendingBatch {
            batch: KeptBatch::new(batch, self),
            stamps: entries.iter().map(stamp_of).collect(),
            in_flight: self.queue(Goal::Token, &tasks, counts, tokens)?,
        })
    }
}

impl PendingBatch {
    /// A token for each sequence, in the order pushed, in u32 on the logits' device.
    ///
    /// A sequence whose row fails, or that draws nothing yet, has token 0. Only [`wait`](Self::wait) says which
    /// sequences those are.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// Waits for the device, and returns the rows, whose samples are for you to [commit](Sequence::commit).
    ///
    /// `sequences` must be those that were submitted, in the same order. A sequence that was ahead must have had its
    /// earlier steps committed, and the others must be unchanged.
    ///
    /// # Errors
    ///
    /// The outer error means that the sequences are not as many as were submitted, or that the device has failed.
    ///
    /// Any other fault fails one row. A sequence that does not stand where its draw expects fails with
    /// [`RowError::Finished`] if it has ended on the way, and otherwise with [`RowError::StaleSample`].
    pub fn wait<'a>(
        self,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        let sequences: Few<&Sequence> = sequences.into_iter().collect();
        let fitted = self.batch.fit()?;
        let draws_of_entries = self.in_flight.wait("the number of sequences", sequences.len())?;
        let mut rows = Vec::with_capacity(sequences.len());
        for (entry, draws) in draws_of_entries.enumerate() {
            let sequence = sequences[entry];
            let draws = self.stamps[entry].check_draws(sequence, draws);
            rows.push(
                draws.and_then(|draws| batch_row(&fitted, entry, sequence, &mut draws.into_iter())),
            );
        }
        Ok(rows)
    }
}
