//! One step of a group. Everything that can fail comes before any change.

use std::borrow::Borrow;

use sampling_ops::backend::{Drawn, Few};

use super::{Group, GroupStep, Method, beams};
use crate::batch::{Layout, Reading};
use crate::sequence::{Draws, Task};
use crate::{Batch, Logprobs, RowError, Sample, Sequence};

/// A group in a batch.
pub(crate) struct Member<G> {
    group: G,
    /// The entry of its first running sequence.
    pub(crate) first_entry: usize,
    forks: Vec<Sequence>,
}

/// What a step will do to a group.
pub(crate) struct Update(Change, Vec<(usize, Logprobs)>);

enum Change {
    /// For each running sequence and then each new fork, its token if it drew one.
    Samples(Vec<Option<Sample>>),
    Beams(beams::Search, Vec<beams::Extension>),
    /// The model has not read the sequences to their ends yet.
    None,
}

impl Update {
    /// The parent and the token of each beam that goes on.
    pub(crate) fn running_beams(&self) -> impl Iterator<Item = [u32; 2]> {
        let chosen = if let Change::Beams(_, chosen) = &self.0 { &chosen[..] } else { &[] };
        chosen.iter().filter(|it| it.goes_on()).map(beams::Extension::parent_and_token)
    }

    pub(crate) fn chosen(&self) -> Vec<u32> {
        match &self.0 {
            Change::Samples(samples) => samples.iter().flatten().map(|it| it.token).collect(),
            Change::Beams(_, chosen) => {
                chosen.iter().flat_map(|it| it.parent_and_token()).collect()
            }
            Change::None => Vec::new(),
        }
    }
}

impl<G: Borrow<Group>> Member<G> {
    /// The groups of a batch, and how many entries they take.
    pub(crate) fn of(batch: &Batch, groups: impl IntoIterator<Item = G>) -> (Few<Self>, usize) {
        let mut entries = 0;
        let member = |group: G| {
            let first_entry = entries;
            entries += group.borrow().running.len();
            Self::new(batch, group, first_entry)
        };
        (groups.into_iter().map(member).collect(), entries)
    }

    pub(crate) fn new(batch: &Batch, group: G, first_entry: usize) -> Self {
        let draws = batch.entries.get(first_entry).is_some_and(|entry| entry.draws_from.is_some());
        Self { forks: if draws { group.borrow().forks() } else { Vec::new() }, group, first_entry }
    }

    pub(crate) fn group(&self) -> &Group {
        self.group.borrow()
    }

    pub(crate) fn has_beams(&self) -> bool {
        matches!(self.group().method, Method::Beams(_))
    }

    pub(crate) fn ask<'t>(
        &'t self,
        layout: &Layout<'_>,
        tasks: &mut Few<Task<'t>>,
    ) -> Result<(), RowError> {
        // New settings can have ended a member since the last step.
        let mut entries = (self.first_entry..)
            .zip(self.group().running())
            .filter(|(_, it)| it.finish_reason().is_none());
        entries.try_for_each(|(entry, sequence)| layout.ask(entry, sequence, &self.forks, tasks))
    }

    /// `score` runs further tasks, which beams with logprobs need.
    pub(crate) fn decide<E: From<RowError>>(
        &self,
        layout: &Layout<'_>,
        draws: &mut impl Iterator<Item = Result<Drawn, RowError>>,
        score: impl FnOnce(&[Task<'_>]) -> Result<Draws, E>,
    ) -> Result<Update, E> {
        let group = self.group();
        let read = |(entry, sequence): (usize, &Sequence)| match sequence.finish_reason() {
            None => layout.read(entry, sequence, self.forks.len(), draws),
            Some(_) => Ok(Reading::default()),
        };
        let mut readings: Vec<Reading> =
            (self.first_entry..).zip(group.running()).map(read).collect::<Result<_, _>>()?;
        let scored = readings.first_mut().map(|first| std::mem::take(&mut first.prompt_logprobs));
        let change = match group.method {
            _ if readings.iter().all(|reading| reading.row.is_none())
                && !group.running.iter().any(|it| it.is_finished()) =>
            {
                Change::None
            }
            Method::Samples { .. } => Change::Samples(group.samples(&self.forks, readings)?),
            Method::Beams(search) => Change::Beams(search, search.plan(group, readings, score)?),
        };
        Ok(Update(change, scored.unwrap_or_default()))
    }
}

impl Member<&mut Group> {
    pub(crate) fn commit(self, Update(change, prompt_logprobs): Update) -> GroupStep {
        let step = match change {
            Change::Samples(samples) => self.group.add_samples(self.forks, samples),
            Change::Beams(search, chosen) => search.extend(self.group, chosen),
            Change::None => GroupStep {
                parents: (0..self.group.running.len()).collect(),
                ..GroupStep::default()
            },
        };
        GroupStep { prompt_logprobs, ..step }
    }
}
