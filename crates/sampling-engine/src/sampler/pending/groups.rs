//! Submitting a batch of [groups](Group).

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal, Token};

use super::super::call::{Call, tasks_of};
use super::batch::KeptBatch;
use super::{InFlight, Stamp};
use crate::batch::{CallKind, FittedBatch};
use crate::group::step::{BatchedGroup, GroupUpdate};
use crate::sequence::Draws;
use crate::{Batch, Error, Group, GroupStep, Logits, RowEdits, RowError, Sampler, Sequence};

/// One step of some groups, queued on the logits' device. Dropping it discards the step.
#[must_use]
pub struct PendingGroups {
    batch: KeptBatch,
    groups: Vec<QueuedGroup>,
    /// For each token, the index of its group, and the index in that group of the running sequence that it continues.
    parents: Vec<(usize, usize)>,
    /// For each token, the number of its sample.
    numbers: Vec<usize>,
    /// The tasks of the groups of samples. A beam search has none here, because its tasks have already run.
    in_flight: InFlight,
}

/// What is kept of one group between the two halves of its step.
struct QueuedGroup {
    /// What is kept of each of the group's entries in the batch.
    members: Vec<QueuedMember>,
    /// The step of a beam search, which is decided when it is submitted. `None` for a group of samples.
    beam_update: Option<Result<GroupUpdate, RowError>>,
}

/// What is kept of one sequence of a group between the two halves of its step.
struct QueuedMember {
    /// The number of the sequence's sample.
    number: usize,
    stamp: Stamp,
    /// Whether earlier steps of the sequence were on the device, in which it can have ended.
    is_ahead: bool,
    /// How many of the group's tasks are for this sequence's entry.
    task_count: usize,
}

impl Sampler {
    /// Queues one step of each group, and changes nothing. This call and [`PendingGroups::wait`] are the two halves of
    /// [`step_groups`](Self::step_groups). A group of samples can also be [ahead](Batch::push_group_ahead).
    ///
    /// Beams are chosen on the host, so this call waits for the rows of any beam search. With a GPU kernel it does not
    /// wait for the rows of samples, unless one has a processor or a stage of the
    /// caller's.
    ///
    /// # Errors
    ///
    /// The whole call fails in these cases:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The groups' running sequences are not as many as were pushed.
    /// - `edits` is not empty, and does not have one for each running sequence.
    /// - The batch has a draft.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one group, and [`PendingGroups::wait`] reports it.
    pub fn submit_groups<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<PendingGroups, Error> {
        self.call(logits.into(), edits)?.submit_groups(batch, groups)
    }
}

impl Call<'_, '_> {
    /// Decides the step of each beam search at once, and queues the draws of the other groups.
    pub(in crate::sampler) fn submit_groups<'g>(
        &mut self,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g Group>,
    ) -> Result<PendingGroups, Error> {
        let (groups, sequence_count) = BatchedGroup::locate_all(batch, groups);
        let fitted = self.fit(batch, sequence_count, CallKind::Submitting)?;
        let mut beam_updates = self.decide_for_beams(&groups, batch, &fitted)?.into_iter();
        let (tasks, counts) = tasks_of(&groups, |group, tasks| {
            if group.has_beams() {
                return Ok(());
            }
            self.sampler.check_group_ahead(group, batch)?;
            group.ask(&fitted, tasks)
        });

        let mut queued_groups = Vec::new();
        let mut parents = Vec::new();
        let mut numbers = Vec::new();
        let mut tokens = Few::new();
        let mut numbered_tasks = tasks.iter().enumerate();
        for (group_index, (group, count)) in groups.iter().zip(&counts).enumerate() {
            // A beam's token is known already, and a sample's will come from its task.
            let beam_update = if group.has_beams() { beam_updates.next() } else { None };
            if let Some(Ok(update)) = &beam_update {
                for beam in update.running_beams() {
                    parents.push((group_index, beam.parent()));
                    numbers.push(0);
                    tokens.push(Token::Known(beam.token()));
                }
            }
            let mut members = QueuedMember::all_of(group, batch);
            // The tasks that draw are those of the running samples, and then those of the samples that start here.
            let mut next_fork = 1;
            let mut last_drawing_entry = None;
            let task_count = *count.as_ref().unwrap_or(&0);
            for (task_index, task) in numbered_tasks.by_ref().take(task_count) {
                let place = task.entry - group.first_entry;
                members[place].task_count += 1;
                if task.only_scores() {
                    continue;
                }
                if last_drawing_entry.replace(task.entry) == Some(task.entry) {
                    numbers.push(next_fork);
                    next_fork += 1;
                } else {
                    numbers.push(members[place].number);
                }
                parents.push((group_index, place));
                tokens.push(Token::OfJob(task_index));
            }
            queued_groups.push(QueuedGroup { members, beam_update });
        }
        Ok(PendingGroups {
            batch: KeptBatch::new(batch, self),
            groups: queued_groups,
            parents,
            numbers,
            in_flight: self.queue(Goal::Token, &tasks, counts, tokens)?,
        })
    }

    /// Runs the tasks of the beam searches among `groups`, and gives the update of each search, in their order.
    fn decide_for_beams(
        &mut self,
        groups: &[BatchedGroup<&Group>],
        batch: &Batch,
        fitted: &FittedBatch<'_>,
    ) -> Result<Few<Result<GroupUpdate, RowError>>, Error> {
        let searches: Vec<&BatchedGroup<&Group>> =
            groups.iter().filter(|group| group.has_beams()).collect();
        let sampler = self.sampler;
        self.decide(
            Goal::Token,
            &searches,
            |search, tasks| {
                sampler.check_group_ahead(search, batch)?;
                search.ask(fitted, tasks)
            },
            |search, draws, call| call.decide_for_group(search, fitted, draws),
        )
    }
}

impl Sampler {
    /// Fails if the batch has a sequence of `group` ahead, whose settings do not allow that.
    fn check_group_ahead(
        &self,
        group: &BatchedGroup<&Group>,
        batch: &Batch,
    ) -> Result<(), RowError> {
        for (entry, sequence) in group.entries() {
            if batch.entries[entry].ahead > 0 {
                self.check_ahead(sequence)?;
            }
        }
        Ok(())
    }
}

impl PendingGroups {
    /// A token for each sample that draws and each beam that goes on, in u32 on the logits' device.
    /// The tokens are in the order of the groups, and within a group in that of [`GroupStep::samples`] or of the new
    /// beams.
    ///
    /// A sample that fails has token 0. Only [`wait`](Self::wait) says which samples have failed or ended.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// For each of the [`tokens`](Self::tokens), the index of its group, and the index in that group of the running
    /// sequence that it continues. For a group that is ahead, the second index is into its
    /// [`numbers_ahead`](Group::numbers_ahead).
    pub fn parents(&self) -> &[(usize, usize)] {
        &self.parents
    }

    /// For each of the [`tokens`](Self::tokens), the number of its sample. Every beam has the number 0.
    pub fn numbers(&self) -> &[usize] {
        &self.numbers
    }

    /// Waits for the device, and takes each group through its step as [`Sampler::step_groups`] would have. `groups`
    /// must be those that were submitted, in the same order. A group that was ahead must have had its earlier steps
    /// waited for, and the others must be unchanged.
    ///
    /// A sample that has ended in an earlier step gets nothing, so the step of a group that has finished on the way is
    /// empty.
    ///
    /// # Errors
    ///
    /// The outer error means that the groups are not as many as were submitted, or that the device has failed.
    ///
    /// Any other fault fails one group, and leaves it as it is. A group that has changed since it was submitted fails
    /// with [`RowError::StaleSample`].
    pub fn wait<'a>(
        self,
        groups: impl IntoIterator<Item = &'a mut Group>,
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        let groups: Few<&mut Group> = groups.into_iter().collect();
        let fitted = self.batch.fit()?;
        let draws_of_groups = self.in_flight.wait("the number of groups", groups.len())?;
        let mut steps = Vec::with_capacity(groups.len());
        let mut next_entry = 0;
        for ((group, queued), draws) in groups.into_iter().zip(self.groups).zip(draws_of_groups) {
            let first_entry = next_entry;
            next_entry += queued.members.len();
            let group = BatchedGroup::new(&self.batch.batch, group, first_entry);
            steps.push(queued.commit(group, &fitted, draws));
        }
        Ok(steps)
    }
}

impl QueuedMember {
    /// Makes a member, with no tasks yet, for each of the entries that `group` has in `batch`.
    fn all_of(group: &BatchedGroup<&Group>, batch: &Batch) -> Vec<Self> {
        let member = |((entry, sequence), number): ((usize, &Sequence), usize)| {
            let ahead = batch.entries[entry].ahead;
            Self {
                number,
                stamp: Stamp::after(ahead, sequence),
                is_ahead: ahead > 0,
                task_count: 0,
            }
        };
        group.entries().zip(group.group().numbers_ahead()).map(member).collect()
    }
}

impl QueuedGroup {
    /// Commits the step of `group`: the one that was decided for its beams, or the one that its samples' `draws` give.
    fn commit(
        self,
        group: BatchedGroup<&mut Group>,
        batch: &FittedBatch<'_>,
        draws: Result<Draws, RowError>,
    ) -> Result<GroupStep, RowError> {
        let mut draws = draws?.into_iter();
        let beam_update = self.beam_update.transpose()?;

        // Each running sequence must be a member that stands where its draw expects. The other members have ended.
        let mut running = group.group().running_numbers().zip(group.group().running()).peekable();
        let mut own_draws = Draws::new();
        let mut ended_entries = Vec::new();
        for (entry, member) in (group.first_entry..).zip(&self.members) {
            let members_draws: Draws = draws.by_ref().take(member.task_count).collect();
            if let Some((_, sequence)) = running.next_if(|(number, _)| *number == member.number) {
                member.stamp.check(sequence)?;
                own_draws.extend(members_draws);
            } else if member.is_ahead {
                ended_entries.push(entry);
            } else {
                return Err(RowError::StaleSample);
            }
        }
        if running.next().is_some() {
            return Err(RowError::StaleSample);
        }
        drop(running);

        let group = group.without(ended_entries);
        let update = match beam_update {
            Some(update) => update,
            // The logits are gone by now. Only beams run further tasks on them, so the closure is never called.
            None => {
                group.decide(batch, &mut own_draws.into_iter(), |_| Err(RowError::StaleSample))?
            }
        };
        Ok(group.commit(update))
    }
}

impl std::fmt::Debug for PendingGroups {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingGroups").field("parents", &self.parents).finish_non_exhaustive()
    }
}
