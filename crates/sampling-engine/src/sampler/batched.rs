//! The calls that take a [`Batch`].

use std::borrow::Borrow;

use sampling_ops::backend::{Drawn, Few, Goal};

use super::Sampler;
use super::call::{Call, Decision, DecisionError, OwnDraws};
use crate::batch::{CallKind, FittedBatch, Reading};
use crate::group::step::{BatchedGroup, GroupUpdate};
use crate::{
    Batch, BatchRow, Error, Group, GroupStep, Logits, RowEdits, RowError, Sample, Sequence,
};

impl Sampler {
    /// Computes the prompt logprobs of `batch` and draws its tokens, and changes nothing. `sequences` are those of the
    /// batch, in the order pushed. [`Sequence::commit`] takes the samples that you keep.
    ///
    /// `logits` has either all of the model's rows, or only [the needed ones](Batch::rows). `edits` has one entry for
    /// each sequence, or none.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - The batch has a [draft](Batch::push_draft), which only [`verify`](Self::verify) takes, or a sequence that was
    ///   [pushed ahead](Batch::push_ahead), which only [`submit_batch`](Self::submit_batch) takes.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one sequence's row.
    pub fn sample_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample_batch(batch, sequences, |_, _| ())
    }

    /// Scores the prompts of `batch`, draws its tokens, and appends each token to its sequence. `sequences` are those
    /// of the batch, in the order pushed.
    ///
    /// `logits` has either all of the model's rows, or only [the needed ones](Batch::rows). `edits` has one entry for
    /// each sequence, or none.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no sequence has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each sequence.
    /// - The batch has a [draft](Batch::push_draft), which only [`verify`](Self::verify) takes, or a sequence that was
    ///   [pushed ahead](Batch::push_ahead), which only [`submit_batch`](Self::submit_batch) takes.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and leaves its sequence unchanged.
    pub fn step_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample_batch(batch, sequences, Sequence::apply)
    }

    /// Takes each group through one step. `batch` holds each group's [running](Group::running) sequences, one group
    /// after another.
    ///
    /// `logits` has either all of the model's rows, or only [the needed ones](Batch::rows). `edits` has one entry for
    /// each running sequence, or none.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no group has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The groups' running sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each running sequence.
    /// - The batch has a [draft](Batch::push_draft), which [`verify_groups`](Self::verify_groups) takes, or a group that
    ///   was [pushed ahead](Batch::push_group_ahead), which [`submit_groups`](Self::submit_groups) takes.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one group. If any of a group's rows fails, the whole group is unchanged.
    pub fn step_groups<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a mut Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.call(logits.into(), edits)?.step_groups(batch, groups)
    }
}

impl Call<'_, '_> {
    /// Scores the prompts of `batch`, and draws a token for each sequence that the model has read to its end.
    ///
    /// `apply` is called with each sequence that has got a sample. It commits the sample, or does nothing.
    pub(super) fn sample_batch<S: Borrow<Sequence>>(
        &mut self,
        batch: &Batch,
        sequences: impl IntoIterator<Item = S>,
        apply: impl Fn(S, &Sample),
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        let entries: Few<(usize, S)> = sequences.into_iter().enumerate().collect();
        let fitted = self.fit(batch, entries.len(), CallKind::Drawing)?;
        self.run(
            Goal::Token,
            entries,
            // Ask: a lone sequence has no forks that would draw from its row too.
            |(entry, sequence), tasks| fitted.ask(*entry, sequence.borrow(), &[], tasks),
            // Decide: the results become prompt logprobs and a sample.
            |(entry, sequence), results, _| {
                Ok(batch_row(&fitted, *entry, sequence.borrow(), results)?)
            },
            // Commit: the sample goes to its sequence.
            |(_, sequence), row| {
                if let Ok(BatchRow { sample: Some(sample), .. }) = &row {
                    apply(sequence, sample);
                }
                row
            },
        )
    }

    /// Takes each group through one step, where `batch` holds the groups' running sequences.
    pub(super) fn step_groups<'g>(
        &mut self,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        let (groups, sequence_count) = BatchedGroup::locate_all(batch, groups);
        let fitted = self.fit(batch, sequence_count, CallKind::Drawing)?;
        self.run(
            Goal::Token,
            groups,
            |group, tasks| group.ask(&fitted, tasks),
            |group, draws, call| call.decide_for_group(group, &fitted, draws),
            |group, update| Ok(group.commit(update?)),
        )
    }

    /// Works out what a group's draws will do to it. For a beam search, that can run further tasks on the call's logits.
    pub(super) fn decide_for_group(
        &mut self,
        group: &BatchedGroup<impl Borrow<Group>>,
        batch: &FittedBatch<'_>,
        draws: &mut OwnDraws<'_>,
    ) -> Result<GroupUpdate, DecisionError> {
        group.decide(batch, draws, |tasks| {
            self.draw(Goal::Token, tasks).map_err(DecisionError::Call)
        })
    }

    /// Checks `batch` against the call's logits and edits, and against the number of `sequences` that it was given.
    pub(super) fn fit<'b>(
        &self,
        batch: &'b Batch,
        sequences: usize,
        kind: CallKind,
    ) -> Result<FittedBatch<'b>, Error> {
        let vocab_size = self.sampler.vocab_size();
        let fitted = FittedBatch::new(batch, self.logits.rows(), sequences, vocab_size, kind)?;
        RowEdits::check_count(self.edits, sequences)?;
        Ok(fitted)
    }
}

/// Makes the row of the batch's entry with this index, from the `results` of that entry's tasks.
pub(super) fn batch_row(
    batch: &FittedBatch<'_>,
    entry: usize,
    sequence: &Sequence,
    results: &mut impl Iterator<Item = Result<Drawn, RowError>>,
) -> Result<BatchRow, RowError> {
    let fork_count = 0;
    let Reading { prompt_logprobs, mut draws, .. } =
        batch.read(entry, sequence, fork_count, results)?;
    let sample = match draws.pop() {
        Some(drawn) => Some(sequence.sample_of(drawn?)?),
        None => None,
    };
    Ok(BatchRow { prompt_logprobs, sample })
}

impl Decision for BatchRow {
    fn tokens(&self) -> Vec<u32> {
        self.sample.iter().map(|sample| sample.token).collect()
    }
}

impl Decision for GroupUpdate {
    fn tokens(&self) -> Vec<u32> {
        self.choices()
    }
}
