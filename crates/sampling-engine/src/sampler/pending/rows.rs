//! Submitting one row for each sequence.

use candle_core::Tensor;
use sampling_ops::backend::{Few, Token};

use super::super::call::{Call, tasks_of};
use super::super::rows::ask_own_row;
use super::{InFlight, Stamp};
use crate::{Error, Logits, RowEdits, RowError, Sample, Sampler, Sequence};

/// A draw that has been queued on the logits' device. Dropping it discards the draw.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Sampler, SamplingParams};
/// # let (sampler, embedding) = (Sampler::new(4), Tensor::randn(0f32, 1.0, (4, 8), &Device::Cpu)?);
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
    stamps: Few<Stamp>,
    in_flight: InFlight,
}

impl Sampler {
    /// The first half of [`sample_with`](Self::sample_with). With a GPU kernel it does not wait for
    /// the device, unless a row needs the host: one with processors or stages of your own, or with
    /// tail-free sampling and no top-k of at most 1,024 before it.
    ///
    /// # Errors
    ///
    /// As `sample_with`.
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
    pub(in crate::sampler) fn submit<'s>(
        &mut self,
        sequences: impl IntoIterator<Item = &'s Sequence>,
    ) -> Result<Pending, Error> {
        let sequences = self.one_row_each(sequences)?;
        let (tasks, counts) = tasks_of(&sequences, ask_own_row);
        let in_flight = self.queue(&tasks, counts, (0..tasks.len()).map(Token::OfJob).collect())?;
        Ok(Pending {
            stamps: sequences.iter().map(|(_, sequence)| Stamp::after(0, sequence)).collect(),
            in_flight,
        })
    }
}

impl Pending {
    /// Each row's token, as `[batch]` in u32 on the logits' device.
    ///
    /// A row that fails holds token 0 so that a model can read it. Only [`wait`](Self::wait) tells.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// The samples, to [commit](Sequence::commit). `sequences` are those submitted, unchanged.
    ///
    /// # Errors
    ///
    /// They are not as many, or the device has failed. One that has changed fails its own row.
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
