//! The calls of one rank among several, each of which has some of the logits' columns.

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
/// If a call fails on one rank, or the ranks have different batches, it fails on all and changes nothing. The rank at
/// fault gets its own error, and the others get [`Error::RanksDisagree`].
pub struct ShardedSampler<'a> {
    sampler: Sampler,
    wire: Wire<'a>,
    /// The source of seeds for requests that have none. It is the same on every rank.
    seeds: Generator,
    /// How many requests have been given a seed from `seeds`, which is also the index of the next such seed.
    unseeded: u32,
}

impl<'a> ShardedSampler<'a> {
    /// Makes the sampler of a rank that has these `columns` of the whole logits. Every rank must make this call.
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
        // Every rank proposes the two halves of a random seed, and all take those of rank 0.
        let halves = wire.exchange(&rand::random::<[u32; 2]>())?.swap_remove(0);
        let seed = u64::from(halves[0]) << 32 | u64::from(halves[1]);
        let seeds = Generator::new(seed, 0, 0, Generator::FIRST_FREE_PURPOSE);
        Ok(Self { sampler, wire, seeds, unseeded: 0 })
    }

    /// The sampler that this one was made from.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// What this rank has exchanged so far.
    pub fn traffic(&self) -> Traffic {
        self.wire.traffic
    }

    /// Validates and compiles a request for one sample, as [`Sampler::sequence`] does.
    ///
    /// A request without a seed gets the same random one on every rank, if all the ranks make their sequences and
    /// groups in the same order. Nothing is exchanged.
    ///
    /// # Errors
    ///
    /// - A value is out of range, or past one of the sampler's limits.
    /// - A parameter holds text, and the sampler has no vocabulary.
    /// - The prompt leaves no room for a token.
    /// - `n`, `best_of` or `beam_width` is above 1. Such a request needs [`group`](Self::group).
    pub fn sequence(
        &mut self,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Sequence, ParamsError> {
        let params = self.seeded(params);
        self.sampler.sequence(&params, prompt)
    }

    /// Validates and compiles any request, as [`Sampler::group`] does.
    ///
    /// A request without a seed gets the same random one on every rank, if all the ranks make their sequences and
    /// groups in the same order. Nothing is exchanged.
    ///
    /// # Errors
    ///
    /// - A value is out of range, or past one of the sampler's limits.
    /// - A parameter holds text, and the sampler has no vocabulary.
    /// - The prompt leaves no room for a token.
    /// - A beam search would never end, or has too many stop tokens for its width.
    pub fn group(&mut self, params: &SamplingParams, prompt: &[u32]) -> Result<Group, ParamsError> {
        let params = self.seeded(params);
        self.sampler.group(&params, prompt)
    }

    /// Draws each sequence's next token from this rank's columns of the logits, and changes nothing. This is the
    /// sharded form of [`Sampler::sample_with`].
    ///
    /// # Errors
    ///
    /// The outer error fails the call on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one row, on every rank.
    pub fn sample<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.sample(sequences, |_, _| ()))
    }

    /// Draws each sequence's next token from this rank's columns of the logits, and appends it to the sequence. This is
    /// the sharded form of [`Sampler::step_with`].
    ///
    /// # Errors
    ///
    /// The outer error fails the call on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one row on every rank, and leaves its sequence unchanged.
    pub fn step<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.sample(sequences, Sequence::apply))
    }

    /// Scores the prompts of `batch` and draws its tokens, and changes nothing. [Commit](Sequence::commit) the samples
    /// on every rank. This is the sharded form of [`Sampler::sample_batch`].
    ///
    /// # Errors
    ///
    /// The outer error fails the call on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - The batch has a draft, or a sequence that is ahead.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one row, on every rank.
    pub fn sample_batch<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.sample_batch(batch, sequences, |_, _| ()))
    }

    /// Takes each group through one step, where `batch` holds the groups' running sequences. This is the sharded form
    /// of [`Sampler::step_groups`].
    ///
    /// # Errors
    ///
    /// The outer error fails the call on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The groups' running sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each running sequence.
    /// - The batch has a draft, or a sequence that is ahead.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one group on every rank, and leaves that group unchanged.
    pub fn step_groups<'g, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.step_groups(batch, groups))
    }

    /// Draws each sequence's next token, and gives the tokens as a tensor on the logits' device. This is the sharded
    /// form of [`Sampler::submit`].
    ///
    /// The ranks' rounds go through the host, so this call does wait for the device. Waiting for its result exchanges
    /// nothing.
    ///
    /// # Errors
    ///
    /// The call fails on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one row on every rank, and [`Pending::wait`] reports it.
    pub fn submit<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Pending, Error> {
        self.together(logits.into(), edits, |call| call.submit(sequences))
    }

    /// Draws the tokens of `batch`, and gives them as a tensor on the logits' device. This is the sharded form of
    /// [`Sampler::submit_batch`].
    ///
    /// The ranks' rounds go through the host, so this call does wait for the device. Waiting for its result exchanges
    /// nothing.
    ///
    /// # Errors
    ///
    /// The call fails on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - The batch has a draft.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one row on every rank, and [`PendingBatch::wait`] reports it.
    pub fn submit_batch<'s, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<PendingBatch, Error> {
        self.together(logits.into(), edits, |call| call.submit_batch(batch, sequences))
    }

    /// Draws the tokens of one step of each group, and gives them as a tensor on the logits' device. This is the
    /// sharded form of [`Sampler::submit_groups`].
    ///
    /// The ranks' rounds go through the host, so this call does wait for the device. Waiting for its result exchanges
    /// nothing.
    ///
    /// # Errors
    ///
    /// The call fails on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The groups' running sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each running sequence.
    /// - The batch has a draft.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one group on every rank, and [`PendingGroups::wait`] reports it.
    pub fn submit_groups<'g, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<PendingGroups, Error> {
        self.together(logits.into(), edits, |call| call.submit_groups(batch, groups))
    }

    /// Verifies each sequence's draft, and commits the accepted tokens and one more. Every rank must have the same
    /// drafts, with whole rows of any probabilities. This is the sharded form of [`Sampler::verify_with`].
    ///
    /// # Errors
    ///
    /// The call fails on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed, or there is not one draft for each.
    /// - `edits` is not empty, and has neither one for each sequence nor one for each position.
    /// - The batch has a sequence that is ahead.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault concerns one sequence on every rank, and is in [`Verified::rows`].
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

    /// Takes each group through one step with its drafts. Every rank must have the same drafts, with whole rows of any
    /// probabilities. This is the sharded form of [`Sampler::verify_groups`].
    ///
    /// # Errors
    ///
    /// The call fails on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The groups' running sequences are not as many as were pushed, or there is not one draft for each.
    /// - `edits` is not empty, and has neither one for each running sequence nor one for each position.
    /// - The batch has a sequence that is ahead.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one group on every rank, and leaves it unchanged.
    pub fn verify_groups<'g, 'l>(
        &mut self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
        drafts: &[Draft],
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.together(logits.into(), edits, |call| call.verify_groups(batch, groups, drafts))
    }

    /// Computes what each sequence would draw from. The rows are gathered, so every rank gets them whole. This is the
    /// sharded form of [`Sampler::distribution`].
    ///
    /// # Errors
    ///
    /// The call fails on every rank, if any of these happens on one:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each sequence.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - A batch processor or the device fails.
    /// - The ranks were not given the same work, or the collective fails.
    ///
    /// Any other fault fails one row on every rank, and is in [`Distribution::errors`].
    pub fn distribution<'s>(
        &mut self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'s Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Distribution, Error> {
        let rows = self.together(logits.into(), edits, |call| call.filtered_rows(sequences))?;
        Distribution::new(rows, self.sampler.vocab_size(), logits.device())
    }

    /// Computes this rank's own columns of the logits, from the hidden states and this rank's own rows of the embedding
    /// and of the bias. Nothing is exchanged. This is the sharded form of [`Sampler::project`].
    ///
    /// # Errors
    ///
    /// The shapes, dtypes or devices do not fit each other, or the embedding or the bias has fewer rows than this rank
    /// has tokens. The other ranks are not told of the error.
    pub fn project(
        &self,
        hidden: &Tensor,
        embedding: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        project(hidden, embedding, bias, self.wire.own().len())
    }

    /// A copy of `params` with a fixed seed: the request's own, or else the next of those that the ranks share.
    fn seeded(&mut self, params: &SamplingParams) -> SamplingParams {
        let mut params = params.clone();
        if !matches!(params.seed, Some(Seed::Fixed(_))) {
            params.seed = Some(Seed::Fixed(self.seeds.child_seed(self.unseeded)));
            self.unseeded = self.unseeded.wrapping_add(1);
        }
        params
    }

    /// Runs a collective call on this rank's columns. If it fails on this rank alone, the other ranks are told.
    fn together<T>(
        &mut self,
        logits: Logits<'_>,
        edits: &[RowEdits<'_>],
        run: impl FnOnce(&mut Call<'_, '_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self { sampler, wire, .. } = self;
        let result = match logits.checked(wire.own().len()) {
            Ok(logits) => run(&mut Call::new(sampler, logits, edits, Some(wire))),
            Err(error) => Err(error),
        };
        // Every rank already knows of a disagreement, and a collective that has failed can tell them nothing.
        if let Err(error) = &result
            && !matches!(error, Error::RanksDisagree { .. } | Error::Collective(_))
        {
            // The other ranks are waiting at the start of a phase. This rank keeps its own error.
            agreement::announce_failure(wire);
        }
        result
    }
}

impl fmt::Debug for ShardedSampler<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardedSampler")
            .field("rank", &self.wire.rank())
            .field("tokens", &self.wire.own())
            .finish()
    }
}
