//! One step of a group: asking for its draws, deciding what they mean, and committing that.
//!
//! Everything that can fail comes before the commit, so a group whose step fails is unchanged.

use std::borrow::Borrow;

use sampling_ops::backend::{Drawn, Few};

use super::beams::{Extension, Search};
use super::{Completion, Group, GroupStep, Method};
use crate::batch::{FittedBatch, Reading};
use crate::sequence::{Draws, Task};
use crate::speculation::Verdict;
use crate::{Batch, Logprobs, RowError, Sample, Sequence};

/// A group, and where its running sequences are in a batch. `G` is a shared or a mutable reference to the group.
pub(crate) struct BatchedGroup<G> {
    group: G,
    /// The batch's entry for the first running sequence. The entries of the others follow it.
    pub(crate) first_entry: usize,
    /// The further samples that start at this step, from the first sequence's row.
    pub(crate) forks: Vec<Sequence>,
    /// The further samples that an earlier step, which is still on the device, has started. Each has an entry of its
    /// own, after that of the first sequence.
    forks_ahead: Vec<Sequence>,
    /// The entries that are passed over, because their samples ended while this step was on the device.
    ended_entries: Vec<usize>,
}

/// What a step will do to a group, once it is committed.
pub(crate) struct GroupUpdate {
    tokens: NewTokens,
    /// The prompt tokens that the step has scored, each paired with its position.
    prompt_logprobs: Vec<(usize, Logprobs)>,
}

/// The tokens that a step adds to a group.
enum NewTokens {
    /// Each running sequence, and then each new fork, has a sample if it drew one.
    Samples(Vec<Option<Sample>>),
    /// These extensions replace the running beams.
    Beams(Search, Vec<Extension>),
    /// Nothing is added, because the model has not yet read any sequence to its end.
    None,
}

impl GroupUpdate {
    /// The new beams that have not finished, best first. A group of samples has none.
    pub(crate) fn running_beams(&self) -> impl Iterator<Item = &Extension> {
        let extensions = match &self.tokens {
            NewTokens::Beams(_, extensions) => &extensions[..],
            NewTokens::Samples(_) | NewTokens::None => &[],
        };
        extensions.iter().filter(|extension| extension.goes_on())
    }

    /// The step's choices, for the ranks of a sharded call to compare: each sample's token, or each new beam's parent
    /// and token.
    pub(crate) fn choices(&self) -> Vec<u32> {
        match &self.tokens {
            NewTokens::Samples(samples) => {
                samples.iter().flatten().map(|sample| sample.token).collect()
            }
            NewTokens::Beams(_, extensions) => {
                extensions.iter().flat_map(|beam| [beam.parent() as u32, beam.token()]).collect()
            }
            NewTokens::None => Vec::new(),
        }
    }
}

impl<G: Borrow<Group>> BatchedGroup<G> {
    /// Finds each of `groups` in the batch, whose entries are their running sequences, one group after another. It
    /// also returns how many entries they have together.
    pub(crate) fn locate_all(
        batch: &Batch,
        groups: impl IntoIterator<Item = G>,
    ) -> (Few<Self>, usize) {
        let groups = groups.into_iter();
        let mut located = Few::with_capacity(groups.size_hint().0);
        let mut sequence_count = 0;
        for group in groups {
            let group = Self::new(batch, group, sequence_count);
            sequence_count += group.entry_count();
            located.push(group);
        }
        (located, sequence_count)
    }

    /// A group whose running sequences start at `first_entry` of the batch.
    pub(crate) fn new(batch: &Batch, group: G, first_entry: usize) -> Self {
        // The batch has not been checked yet, so it may lack the entry.
        let entry = batch.entries.get(first_entry);
        let mut forks = Vec::new();
        let mut forks_ahead = Vec::new();
        if entry.is_some_and(|entry| entry.ahead > 0) {
            forks_ahead = group.borrow().forks();
        } else if entry.is_some_and(|entry| entry.draws_from.is_some()) {
            forks = group.borrow().forks();
        }
        Self { group, first_entry, forks, forks_ahead, ended_entries: Vec::new() }
    }

    /// Passes over these entries, whose samples have left the running ones since the step was submitted.
    pub(crate) fn without(self, ended_entries: Vec<usize>) -> Self {
        Self { ended_entries, ..self }
    }

    /// How many of the batch's entries are the group's.
    pub(crate) fn entry_count(&self) -> usize {
        self.group().running.len() + self.forks_ahead.len() + self.ended_entries.len()
    }

    pub(crate) fn group(&self) -> &Group {
        self.group.borrow()
    }

    pub(crate) fn has_beams(&self) -> bool {
        matches!(self.group().method, Method::Beams(_))
    }

    /// Each sequence that has an entry in the batch, paired with the index of that entry.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (usize, &Sequence)> {
        let entries = (self.first_entry..).filter(|entry| !self.ended_entries.contains(entry));
        entries.zip(self.group().running().chain(&self.forks_ahead))
    }

    /// Adds the tasks of the group's running sequences and of its forks.
    pub(crate) fn ask<'t>(
        &'t self,
        batch: &FittedBatch<'_>,
        tasks: &mut Few<Task<'t>>,
    ) -> Result<(), RowError> {
        for (entry, sequence) in self.entries() {
            // The samples share one meter, unless some have been given new settings.
            sequence.request().meter.start_step();
            // New settings can have ended a running sequence since the last step.
            if sequence.finish_reason().is_none() {
                batch.ask(entry, sequence, &self.forks, tasks)?;
            }
        }
        Ok(())
    }

    /// Works out the group's update from `draws`, the results of the tasks that [`ask`](Self::ask) added.
    ///
    /// `run_tasks` runs further tasks on the same logits, which only a beam search with logprobs needs.
    pub(crate) fn decide<E: From<RowError>>(
        &self,
        batch: &FittedBatch<'_>,
        draws: &mut impl Iterator<Item = Result<Drawn, RowError>>,
        run_tasks: impl FnOnce(&[Task<'_>]) -> Result<Draws, E>,
    ) -> Result<GroupUpdate, E> {
        let group = self.group();
        let mut readings = Vec::with_capacity(group.running.len());
        for (entry, sequence) in self.entries() {
            readings.push(match sequence.finish_reason() {
                None => batch.read(entry, sequence, self.forks.len(), draws)?,
                Some(_) => Reading::default(),
            });
        }
        // The group's sequences share one prompt, so only the first one's scores of it are reported.
        let prompt_logprobs = match readings.first_mut() {
            Some(first) => std::mem::take(&mut first.prompt_logprobs),
            None => Vec::new(),
        };

        // A sequence that new settings have ended must leave the running ones, even in a step with no draw.
        let has_drawn = readings.iter().any(|reading| reading.row.is_some());
        if !has_drawn && !group.running.iter().any(Completion::is_finished) {
            return Ok(GroupUpdate { tokens: NewTokens::None, prompt_logprobs });
        }
        let tokens = match group.method {
            Method::Samples { .. } => NewTokens::Samples(group.samples(&self.forks, readings)?),
            Method::Beams(search) => {
                NewTokens::Beams(search, search.plan(group, readings, run_tasks)?)
            }
        };
        Ok(GroupUpdate { tokens, prompt_logprobs })
    }
}

impl BatchedGroup<&mut Group> {
    /// Each running sequence, paired with the index of its entry in a batch that is not ahead.
    pub(crate) fn entries_mut(&mut self) -> impl Iterator<Item = (usize, &mut Sequence)> {
        (self.first_entry..).zip(self.group.running_mut())
    }

    /// Ends a step in which drafts were verified. The running sequences already have the tokens of their `verdicts`,
    /// and each fork is yet to get its token from `fork_samples`.
    pub(crate) fn commit_verdicts(
        self,
        verdicts: Vec<Verdict>,
        fork_samples: Vec<Sample>,
    ) -> GroupStep {
        let mut step = GroupStep::default();
        for (place, (number, verdict)) in self.group.running_numbers().zip(verdicts).enumerate() {
            step.accepted += verdict.accepted;
            step.samples.extend(verdict.samples.into_iter().map(|sample| (number, sample)));
            // The group's sequences share one prompt, so only the first one's scores of it are reported.
            if place == 0 {
                step.prompt_logprobs = verdict.prompt_logprobs;
            }
        }
        if step.samples.is_empty() && !self.group.running.iter().any(Completion::is_finished) {
            // The model has only read more of the prompt, so the samples are not forked yet.
            step.parents = (0..self.group.running.len()).collect();
            return step;
        }
        let mut new_samples = vec![None; self.group.running.len()];
        new_samples.extend(fork_samples.into_iter().map(Some));
        let of_forks = self.group.add_samples(self.forks, new_samples);
        step.samples.extend(of_forks.samples);
        step.parents = of_forks.parents;
        step
    }

    /// Makes the change that [`decide`](Self::decide) has worked out.
    pub(crate) fn commit(self, update: GroupUpdate) -> GroupStep {
        let step = match update.tokens {
            NewTokens::Samples(samples) => self.group.add_samples(self.forks, samples),
            NewTokens::Beams(search, extensions) => search.extend(self.group, extensions),
            NewTokens::None => GroupStep {
                parents: (0..self.group.running.len()).collect(),
                ..GroupStep::default()
            },
        };
        GroupStep { prompt_logprobs: update.prompt_logprobs, ..step }
    }
}
