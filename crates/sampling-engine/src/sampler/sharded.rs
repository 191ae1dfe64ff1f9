//! The calls of one rank among several.

use std::fmt;
use std::ops::Range;

use candle_core::Tensor;
use sampling_ops::backend::{Wire, project};
use sampling_ops::{Collective, Traffic};

use super::call::Call;
use crate::sharded::agreement;
use crate::speculation::{Draft, Verified};
use crate::{
    Batch, BatchRow, Distribution, Error, Generator, Group, GroupStep, Logits, ParamsError,
    Pending, PendingBatch, PendingGroups, RowEdits, RowError, Sample, Sampler, SamplingParams,
    Seed, Sequence,
};

/// One rank's sampler. A call that takes logits is collective: it returns once every rank has made it.
///
/// If the call fails on one rank, or the ranks have different batches, it fails on all and changes nothing.
pub struct ShardedSampler<'a> {
    sampler: Sampler,
    wire: Wire<'a>,
    /// The same on every rank, for requests without a seed.
    seeds: Generator,
    unseeded: u32,
}

impl<'a> ShardedSampler<'a> {
    /// This rank has these `columns` of the whole logits. Every rank calls it.
    ///
    /// The ranks' columns must hold each token once, and can be of any sizes, in any order. Those
    /// at or past the sampler's vocabulary size are padding.
    ///
    /// # Errors
    ///
    /// The columns overlap or leave a gap, the ranks' vocabulary sizes differ, or the collective fails.
    pub fn new(
        sampler: Sampler,
        collective: impl Collective + 'a,
        columns: Range<usize>,
    ) -> Result<Self, Error> {
        let mut wire = Wire::open(Box::new(collective), columns, sampler.vocab_size())?;
        let of_first_rank = wire.exchange(&rand::random::<[u32; 2]>())?.swap_remove(0);
        let seed = u64::from(of_first_rank[0]) << 32 | u64::from(of_first_rank[1]);
        let seeds = Generator::new(seed, 0, 0, Generator::FIRST_FREE_PURPOSE);
        Ok(Self { sampler, wire, seeds, unseeded: 0 })
    }

    /// The sampler that it was made from.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// What this rank has exchanged so far.
    pub fn traffic(&self) -> Traffic {
        self.wire.traffic
    }

    /// As [`Sampler::sequence`]. Requests without a seed get the same random one on every rank,
    /// if all ranks make them in the same order. Nothing is exchanged.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn sequence(
        &mut self,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Sequence, ParamsError> {
        let params = self.seeded(params);
        self.sampler.sequence(&params, prompt)
    }

    /// As [`Sampler::group`], with a seed as for [`sequence`](Self::sequence).
    ///
    /// # Errors
    ///
    /// As there.
    pub fn group(&mut self, params: &SamplingParams, prompt: &[u32]) -> Result<Group, ParamsError> {
        let params = self.seeded(params);
        self.sampler.group(&params, prompt)
    }

    /// As [`Sampler::sample_with`].
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn sample<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.sample(sequences, |_, _| ()))
    }

    /// As [`Sampler::step_with`].
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn step<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.sample(sequences, Sequence::apply))
    }

    /// As [`Sampler::sample_batch`]. [Commit](Sequence::commit) the samples on every rank.
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn sample_batch<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.sample_batch(batch, sequences, |_, _| ()))
    }

    /// As [`Sampler::step_groups`].
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn step_groups<'g, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.step_groups(batch, groups))
    }

    /// As [`Sampler::submit`], but the ranks' rounds go through the host, so it waits for the device.
    /// Waiting for the result exchanges nothing.
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn submit<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Pending, Error> {
        self.together(logits.into(), edits, |call| call.submit(sequences))
    }

    /// As [`Sampler::submit_batch`], and it waits as [`submit`](Self::submit) does.
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn submit_batch<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<PendingBatch, Error> {
        self.together(logits.into(), edits, |call| call.submit_batch(batch, sequences))
    }

    /// As [`Sampler::submit_groups`], and it waits as [`submit`](Self::submit) does.
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn submit_groups<'g, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<PendingGroups, Error> {
        self.together(logits.into(), edits, |call| call.submit_groups(batch, groups))
    }

    /// As [`Sampler::verify_with`]. Every rank has the same drafts, with whole rows of any probabilities.
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn verify<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        drafts: &[Draft],
        edits: &[RowEdits<'_>],
    ) -> Result<Verified, Error> {
        self.together(logits.into(), edits, |call| call.verify(batch, sequences, drafts))
    }

    /// As [`Sampler::distribution`]. Every rank gets whole rows, which are gathered for it.
    ///
    /// # Errors
    ///
    /// As there, on any rank. Also, the ranks disagree or the collective fails.
    pub fn distribution<'s>(
        &mut self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Distribution, Error> {
        let rows = self.together(logits.into(), edits, |call| call.filtered_rows(sequences))?;
        Distribution::new(rows, self.sampler.vocab_size(), logits.device())
    }

    /// As [`Sampler::project`], from this rank's own rows of the embedding and of the bias to its own
    /// columns of the logits. Nothing is exchanged.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn project(
        &self,
        hidden: &Tensor,
        embedding: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        project(hidden, embedding, bias, self.wire.own().len())
    }

    fn seeded(&mut self, params: &SamplingParams) -> SamplingParams {
        let mut params = params.clone();
        if !matches!(params.seed, Some(Seed::Fixed(_))) {
            params.seed = Some(Seed::Fixed(self.seeds.child_seed(self.unseeded)));
            self.unseeded = self.unseeded.wrapping_add(1);
        }
        params
    }

    fn together<T>(
        &mut self,
        logits: Logits<'_>,
        edits: &[RowEdits<'_>],
        run: impl FnOnce(&mut Call<'_, '_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self { sampler, wire, .. } = self;
        let logits = logits.checked(wire.own().len());
        let result =
            logits.and_then(|logits| run(&mut Call::new(sampler, logits, edits, Some(wire))));
        if !matches!(result, Ok(_) | Err(Error::RanksDisagree { .. } | Error::Collective(_))) {
            // The others are waiting at the start of a phase. This rank keeps its own error.
            agreement::announce_failure(wire);
        }
        result
    }
}

impl fmt::Debug for ShardedSampler<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, own) = (self.wire.rank(), self.wire.own());
        f.debug_struct("ShardedSampler").field("rank", &rank).field("tokens", &own).finish()
    }
}
