//! The calls that take a [`Batch`].

use std::borrow::Borrow;

use sampling_ops::backend::{Drawn, Few, Goal};

use super::Sampler;
use super::call::{Call, Decision, Failure, OwnDraws};
use crate::batch::{Layout, Purpose, Reading};
use crate::group::step::{Member, Update};
use crate::{
    Batch, BatchRow, Error, Group, GroupStep, Logits, RowEdits, RowError, Sample, Sequence,
};

impl Sampler {
    /// As [`sample_with`](Self::sample_with), for the sequences of `batch`, in the order pushed.
    ///
    /// `logits` has either all of the model's rows, or only [the needed ones](Batch::rows).
    ///
    /// # Errors
    ///
    /// As `sample_with`, or the sequences or the rows are not as many as the batch has, or it has drafts
    /// or sequences that are ahead.
    pub fn sample_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample_batch(batch, sequences, |_, _| ())
    }

    /// As [`sample_batch`](Self::sample_batch), and then appends each token to its sequence.
    ///
    /// # Errors
    ///
    /// As `sample_batch`.
    pub fn step_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.call(logits.into(), edits)?.sample_batch(batch, sequences, Sequence::apply)
    }

    /// As [`step_batch`](Self::step_batch), for a batch of each group's [running](Group::running)
    /// sequences. `edits` has one entry for each of those sequences, or none.
    ///
    /// # Errors
    ///
    /// As `step_batch`. If any row of a group fails, that group is unchanged.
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
    /// `apply` is what a sample does to its sequence.
    pub(super) fn sample_batch<S: Borrow<Sequence>>(
        &mut self,
        batch: &Batch,
        sequences: impl IntoIterator<Item = S>,
        apply: impl Fn(S, &Sample),
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        let entries: Few<(usize, S)> = sequences.into_iter().enumerate().collect();
        let layout = self.layout(batch, entries.len(), Purpose::Drawing)?;
        self.run(
            Goal::Token,
            entries,
            |(entry, sequence), tasks| layout.ask(*entry, sequence.borrow(), &[], tasks),
            |(entry, sequence), results, _| {
                Ok(batch_row(&layout, *entry, sequence.borrow(), results)?)
            },
            |(_, sequence), row| {
                row.inspect(|row| _ = row.sample.as_ref().map(|it| apply(sequence, it)))
            },
        )
    }

    pub(super) fn step_groups<'g>(
        &mut self,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        let (members, entries) = Member::of(batch, groups);
        let layout = self.layout(batch, entries, Purpose::Drawing)?;
        self.run(
            Goal::Token,
            members,
            |member, tasks| member.ask(&layout, tasks),
            |member, draws, call| call.update(member, &layout, draws),
            |member, update| Ok(member.commit(update?)),
        )
    }

    /// What its draws will do to a group.
    pub(super) fn update(
        &mut self,
        member: &Member<impl Borrow<Group>>,
        layout: &Layout<'_>,
        draws: &mut OwnDraws<'_>,
    ) -> Result<Update, Failure> {
        member.decide(layout, draws, |tasks| self.draw(Goal::Token, tasks).map_err(Failure::Call))
    }

    pub(super) fn layout<'b>(
        &self,
        batch: &'b Batch,
        sequences: usize,
        purpose: Purpose,
    ) -> Result<Layout<'b>, Error> {
        let layout =
            Layout::new(batch, self.logits.rows(), sequences, self.sampler.vocab_size(), purpose)?;
        RowEdits::check_count(self.edits, sequences).map(|()| layout)
    }
}

/// What an entry gets from the results of its tasks.
pub(super) fn batch_row(
    layout: &Layout<'_>,
    entry: usize,
    sequence: &Sequence,
    results: &mut impl Iterator<Item = Result<Drawn, RowError>>,
) -> Result<BatchRow, RowError> {
    let Reading { prompt_logprobs, mut draws, .. } = layout.read(entry, sequence, 0, results)?;
    let sample = draws.pop().map(|drawn| sequence.sample_of(drawn?)).transpose()?;
    Ok(BatchRow { prompt_logprobs, sample })
}

impl Decision for BatchRow {
    fn tokens(&self) -> Vec<u32> {
        self.sample.iter().map(|sample| sample.token).collect()
    }
}

impl Decision for Update {
    fn tokens(&self) -> Vec<u32> {
        self.chosen()
    }
}
