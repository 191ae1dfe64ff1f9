//! Submitting a [`Batch`], whose sequences can be several steps ahead.

use candle_core::Tensor;
use sampling_ops::backend::{Few, Token};

use super::super::batched::batch_row;
use super::super::call::{Call, tasks_of};
use super::{InFlight, Stamp};
use crate::batch::{Layout, Purpose};
use crate::rules::needs::Need;
use crate::{Batch, BatchRow, Error, Logits, RowEdits, RowError, Sampler, Sequence};

/// A [`Batch`]'s draws, queued on the logits' device. Dropping it discards them.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Batch, Sampler, SamplingParams};
/// # let (sampler, table) = (Sampler::new(4), Tensor::randn(0f32, 1.0, (4, 4), &Device::Cpu)?);
/// # let forward = |tokens: &Tensor| table.index_select(tokens, 0);
/// let mut sequence = sampler.sequence(&SamplingParams::default(), &[1])?;
/// sampler.check_ahead(&sequence)?;
///
/// // Three steps are queued before the host waits for any.
/// let (mut tokens, mut queued) = (Tensor::new(&[1u32], &Device::Cpu)?, Vec::new());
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
    shape: Shape,
    stamps: Few<Stamp>,
    in_flight: InFlight,
}

/// All that it takes to lay a batch out again, once the caller has reused it.
#[derive(Debug)]
pub(super) struct Shape {
    pub(super) batch: Batch,
    rows: usize,
    vocab_size: usize,
}

impl Shape {
    pub(super) fn of(batch: &Batch, call: &Call<'_, '_>) -> Self {
        Self {
            batch: batch.clone(),
            rows: call.logits.rows(),
            vocab_size: call.sampler.vocab_size(),
        }
    }

    pub(super) fn layout(&self) -> Result<Layout<'_>, Error> {
        Layout::new(
            &self.batch,
            self.rows,
            self.batch.entries.len(),
            self.vocab_size,
            Purpose::Submitting,
        )
    }
}

impl Sampler {
    /// The first half of [`sample_batch`](Self::sample_batch), which waits no more than
    /// [`submit`](Self::submit) does. Its sequences can be [ahead](Batch::push_ahead).
    ///
    /// # Errors
    ///
    /// As `sample_batch`.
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
    /// [`RowError::NeedsLastToken`], which names the setting that looks at the latest tokens.
    pub fn check_ahead(&self, sequence: &Sequence) -> Result<(), RowError> {
        match self.setting_with(Need::LastToken, sequence) {
            None => Ok(()),
            Some(setting) => Err(RowError::NeedsLastToken { setting }),
        }
    }
}

impl Call<'_, '_> {
    pub(in crate::sampler) fn submit_batch<'s>(
        &mut self,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
    ) -> Result<PendingBatch, Error> {
        let entries: Few<(usize, &Sequence)> = sequences.into_iter().enumerate().collect();
        let layout = self.layout(batch, entries.len(), Purpose::Submitting)?;
        let (tasks, counts) =
            tasks_of(&entries, |&(entry, sequence), tasks| layout.ask(entry, sequence, &[], tasks));
        let mut tokens: Few<Token> = entries.iter().map(|_| Token::Known(0)).collect();
        for (index, task) in tasks.iter().enumerate().filter(|(_, task)| !task.only_scores()) {
            tokens[task.entry] = Token::OfJob(index);
        }
        let stamp = |&(entry, sequence): &(usize, &Sequence)| {
            Stamp::after(batch.entries[entry].ahead, sequence)
        };
        let (shape, stamps) = (Shape::of(batch, self), entries.iter().map(stamp).collect());
        Ok(PendingBatch { shape, stamps, in_flight: self.queue(&tasks, counts, tokens)? })
    }
}

impl PendingBatch {
    /// A token for each sequence, in the order pushed, in u32 on the logits' device.
    ///
    /// One that fails, or that draws nothing yet, holds token 0. Only [`wait`](Self::wait) tells.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// The rows, whose samples are to be [committed](Sequence::commit). `sequences` are those
    /// submitted. One that was ahead has had its earlier steps committed, and the others are unchanged.
    ///
    /// # Errors
    ///
    /// They are not as many, or the device has failed. One that stands elsewhere fails its own row,
    /// with [`RowError::Finished`] if it has ended on the way.
    pub fn wait<'a>(
        self,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        let (sequences, layout) = (Few::from_iter(sequences), self.shape.layout()?);
        let draws = self.in_flight.wait("the number of sequences", sequences.len())?;
        let rows = draws.zip(self.stamps).zip(sequences).enumerate().map(
            |(entry, ((draws, stamp), sequence))| {
                let draws = draws?;
                // A row that was refused for being ahead says so, wherever its sequence stands.
                if !matches!(draws[..], [Err(RowError::NeedsLastToken { .. })]) {
                    stamp
                        .check(sequence)
                        .or_else(|stale| sequence.check_unfinished().and(Err(stale)))?;
                }
                batch_row(&layout, entry, sequence, &mut draws.into_iter())
            },
        );
        Ok(rows.collect())
    }
}
