//! Sampling from a vocabulary that is split by columns between the ranks of a tensor-parallel model.
//!
//! Every rank makes the same calls with the same sequences and its own columns of the logits, and
//! gets the results that a plain [`Sampler`] would give for the whole rows.

mod agreement;
mod reader;

use std::fmt;
use std::ops::Range;

#[cfg(feature = "mpi")]
pub use sampling_ops::Mpi;
#[cfg(feature = "nccl")]
pub use sampling_ops::Nccl;
use sampling_ops::backend::{Rows, Wire};
pub use sampling_ops::{Collective, Traffic};

use crate::sampler::RowReader;
use crate::{
    Batch, BatchRow, Error, Generator, Group, GroupStep, Logits, ParamsError, RowEdits, RowError,
    Sample, Sampler, SamplingParams, Seed, Sequence,
};
use agreement::{Phase, agree};
use reader::Shard;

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
    pub fn new(
        sampler: Sampler,
        collective: impl Collective + 'a,
        columns: Range<usize>,
    ) -> Result<Self, Error> {
        let mut wire = Wire::open(Box::new(collective), columns, sampler.vocab_size())?;
        let round = wire.exchange(&rand::random::<[u32; 2]>())?;
        let mut first_rank = round.readers()[0];
        let seed = u64::from(first_rank.word()) << 32 | u64::from(first_rank.word());
        Ok(Self {
            sampler,
            wire,
            seeds: Generator::new(seed, 0, 0, Generator::FIRST_FREE_PURPOSE),
            unseeded: 0,
        })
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
    pub fn sequence(
        &mut self,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Sequence, ParamsError> {
        let params = self.seeded(params);
        self.sampler.sequence(&params, prompt)
    }

    /// As [`Sampler::group`], with a seed as for [`sequence`](Self::sequence).
    pub fn group(&mut self, params: &SamplingParams, prompt: &[u32]) -> Result<Group, ParamsError> {
        let params = self.seeded(params);
        self.sampler.group(&params, prompt)
    }

    /// As [`Sampler::sample_with`].
    pub fn sample<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.together(logits.into(), |sampler, shard| sampler.sample_from(shard, sequences, edits))
    }

    /// As [`Sampler::step_with`].
    pub fn step<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        let samples = self.sample(logits, sequences.iter().map(|sequence| &**sequence), edits)?;
        for (sequence, sample) in sequences.into_iter().zip(&samples) {
            sample.iter().for_each(|sample| sequence.apply(sample));
        }
        Ok(samples)
    }

    /// As [`Sampler::sample_batch`]. [Commit](Sequence::commit) the samples on every rank.
    pub fn sample_batch<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.together(logits.into(), |sampler, shard| {
            sampler.sample_batch_from(shard, batch, sequences, edits)
        })
    }

    /// As [`Sampler::step_groups`].
    pub fn step_groups<'g, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.together(logits.into(), |sampler, shard| {
            sampler.step_groups_from(shard, batch, groups, edits)
        })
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
        call: impl FnOnce(&Sampler, &mut dyn RowReader) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self { sampler, wire, .. } = self;
        let result = Rows::new(logits, wire.own().len())
            .and_then(|rows| call(sampler, &mut Shard { sampler, wire, rows }));
        if !matches!(result, Ok(_) | Err(Error::RanksDisagree { .. } | Error::Collective(_))) {
            // The others are waiting at the start of a phase. This rank keeps its own error.
            drop(agree(wire, Phase::Failed, &[]));
        }
        result
    }
}

impl fmt::Debug for ShardedSampler<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ShardedSampler");
        fields
            .field("rank", &self.wire.rank())
            .field("tokens", &self.wire.own())
            .finish_non_exhaustive()
    }
}
