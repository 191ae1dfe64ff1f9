//! Submitting one row for each sequence.

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal, Token};

use super::super::call::{Call, tasks_of};
use super::super::rows::ask_own_row;
use super::{InFlight, Stamp};
use crate::{Error, Logits, RowEdits, RowError, Sample, Sampler, Sequence};

/// A draw that has been queued on the logits' device. Dropping it discards the draw.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Sampler, SamplingParams};
/// # let sampler = Sampler::new(4);
/// # let embedding = Tensor::randn(0f32, 1.0, (4, 8), &Device::Cpu)?;
/// # let logits = Tensor::randn(0f32, 1.0, (1, 4), &Device::Cpu)?;
/// let mut sequences = [sampler.sequence(&SamplingParams::default(), &[1])?];
/// let pending = sampler.submit(&logits, &sequences, &[])?;
/// let next_input = embedding.index_select(pending.tokens(), 0)?; // queue the next forward pass
///
/// for (sample, sequence) in pending.wait(&sequences)?.into_iter().zip(&mut sequences) {
///     sequence.commit(&sample?)?;
/// }
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Pending {
    /// A stamp for each sequence, in the order of the rows.
    stamps: Few<Stamp>,
    in_flight: InFlight,
}

impl Sampler {
    /// Queues a draw for each sequence from its row of `logits`, and changes nothing. This call and [`Pending::wait`]
    /// are the two halves of [`sample_with`](Self::sample_with).
    ///
    /// With a GPU kernel this call does not wait for the device, unless a row has a processor or a stage of the
    /// caller's.
    ///
    /// # Errors
    ///
    /// The whole call fails in these cases:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and [`Pending::wait`] reports it.
    pub fn submit<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Pending, Error> {
        self.call(logits.into(), edits)?.submit(sequences)
    }
}

impl Call<'_, '_> {
    /// Queues a draw for each sequence from its own row of the logits.
    pub(in crate::sampler) fn submit<'s>(
        &mut self,
        sequences: impl IntoIterator<Item = &'s Sequence>,
    ) -> Result<Pending, Error> {
        let sequences = self.one_row_each(sequences)?;
        let (tasks, counts) = tasks_of(&sequences, ask_own_row);
        let tokens = (0..tasks.len()).map(Token::OfJob).collect();
        let in_flight = self.queue(Goal::Token, &tasks, counts, tokens)?;
        let stamps = sequences.iter().map(|(_, sequence)| Stamp::after(0, sequence)).collect();
        Ok(Pending { stamps, in_flight })
    }
}

impl Pending {
    /// Each row's token, as `[batch]` in u32 on the logits' device.
    ///
    /// A row that fails holds token 0, so that a model can read it. Only [`wait`](Self::wait) says which rows failed.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// Waits for the device, and returns the samples for you to [commit](Sequence::commit). `sequences` must be those
    /// that were submitted, in the same order and unchanged.
    ///
    /// # Errors
    ///
    /// The outer error means that the sequences are not as many as were submitted, or that the device has failed.
    ///
    /// Any other fault fails one row. A sequence that has changed fails its row with [`RowError::StaleSample`].
    pub fn wait<'a>(
        self,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let sequences: Few<&Sequence> = sequences.into_iter().collect();
        let draws = self.in_flight.wait("the number of sequences", sequences.len())?;
        let rows = draws.zip(self.stamps).zip(sequences).map(|((draws, stamp), sequence)| {
            stamp.check(sequence)?;
            sequence.sample_of(draws?.remove(0)?)
        });
        Ok(rows.collect())
    }
}
