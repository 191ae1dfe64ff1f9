//! Verifying the drafts of [groups](Group).
//!
//! A call has two parts. The first makes the draws that no draft concerns, and changes nothing: the whole step of a
//! group that takes no drafts, and the first token of each sample that starts here. The second runs a [`Check`] for
//! each running sequence of the other groups.

use sampling_ops::backend::{Few, Goal};
use sampling_params::require;

use super::Sampler;
use super::call::{Call, Decision};
use crate::batch::FittedBatch;
use crate::group::step::{BatchedGroup, GroupUpdate};
use crate::sequence::Task;
use crate::speculation::check::{Check, OwnEdits, check_draft};
use crate::speculation::{Draft, Verdict};
use crate::{
    Batch, Error, Group, GroupStep, Logits, ParamsError, RowEdits, RowError, Sample, Sequence,
};

/// What a group has drawn apart from its drafts.
enum Undrafted {
    /// The group takes no drafts, and this is its whole step.
    Step(GroupUpdate),
    /// The group's running sequences are yet to be verified. These are the first tokens of the samples that start here.
    ForkSamples(Vec<Sample>),
}

/// A call's batch, with the draft and the edits of each of its entries.
struct DraftedBatch<'a> {
    batch: &'a Batch,
    fitted: FittedBatch<'a>,
    drafts: &'a [Draft],
    edits: Vec<OwnEdits<'a>>,
}

impl Sampler {
    /// Takes each group through one step, in which each running sequence keeps the accepted tokens of its draft and one
    /// more. `drafts` has the draft that was [pushed](Batch::push_draft) with each running sequence, and an empty draft
    /// for one that was pushed without. Afterwards, reorder the caches by [`GroupStep::parents`], and cut each to all of
    /// its sequence's tokens but the last.
    ///
    /// Any group can be in the batch. One whose sequences do not [take drafts](Sequence::takes_drafts), such as a beam
    /// search, must have empty ones, and takes a plain step. The samples that start at a group's first draw do not
    /// share the first one's draft, which would make them alike, so each of them gets one token.
    ///
    /// `edits` are as in [`verify_with`](Self::verify_with): none, one for each running sequence, or one for each position.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no group has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The groups' running sequences are not as many as were pushed, or there is not one draft for each.
    /// - `edits` is not empty, and has neither one for each running sequence nor one for each position.
    /// - The batch has a sequence that is ahead.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one group. If any of a group's sequences fails, the whole group is unchanged.
    pub fn verify_groups<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a mut Group>,
        drafts: &[Draft],
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.call(logits.into(), edits)?.verify_groups(batch, groups, drafts)
    }
}

impl Call<'_, '_> {
    /// Takes each group through one step with its drafts, where `batch` holds the groups' running sequences.
    pub(super) fn verify_groups<'g>(
        &mut self,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g mut Group>,
        drafts: &[Draft],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        let (mut groups, sequence_count) = BatchedGroup::locate_all(batch, groups);
        let (fitted, edits) = self.fit_drafts(batch, sequence_count, drafts)?;
        let drafted = DraftedBatch { batch, fitted, drafts, edits };

        let undrafted = self.draw_undrafted(&drafted, &groups)?;
        let verdicts = self.check_members(&drafted, &mut groups, &undrafted)?;

        let mut steps = Vec::with_capacity(groups.len());
        for ((group, undrafted), verdicts) in groups.into_iter().zip(undrafted).zip(verdicts) {
            steps.push(match (undrafted, verdicts) {
                (Err(error), _) | (_, Err(error)) => Err(error),
                (Ok(Undrafted::Step(update)), _) => Ok(group.commit(update)),
                (Ok(Undrafted::ForkSamples(samples)), Ok(verdicts)) => {
                    Ok(group.commit_verdicts(verdicts, samples))
                }
            });
        }
        Ok(steps)
    }

    /// Makes each group's draws that no draft concerns, and changes nothing.
    fn draw_undrafted(
        &mut self,
        drafted: &DraftedBatch<'_>,
        groups: &[BatchedGroup<&mut Group>],
    ) -> Result<Few<Result<Undrafted, RowError>>, Error> {
        let drawing = drafted.fitted.for_drawing();
        self.decide(
            Goal::Token,
            groups,
            |group, tasks| drafted.ask_undrafted(group, tasks),
            |group, draws, call| {
                if !takes_drafts(group) {
                    return Ok(Undrafted::Step(call.decide_for_group(group, &drawing, draws)?));
                }
                let mut samples = Vec::with_capacity(group.forks.len());
                for (fork, drawn) in group.forks.iter().zip(draws) {
                    samples.push(fork.sample_of(drawn?)?);
                }
                Ok(Undrafted::ForkSamples(samples))
            },
        )
    }

    /// Verifies the running sequences of the groups that are still to be verified, and commits their tokens. It returns
    /// each such group's verdicts, one for each running sequence, and an empty list for any other group.
    fn check_members(
        &mut self,
        drafted: &DraftedBatch<'_>,
        groups: &mut [BatchedGroup<&mut Group>],
        undrafted: &[Result<Undrafted, RowError>],
    ) -> Result<Vec<Result<Vec<Verdict>, RowError>>, Error> {
        let vocab_size = self.sampler.vocab_size();
        // A sequence that has ended since the last step has no check, and only leaves the running ones.
        let mut checks_of_groups: Vec<Vec<Option<(usize, Check<'_>)>>> = Vec::new();
        for (group, undrafted) in groups.iter_mut().zip(undrafted) {
            let mut checks = Vec::new();
            if let Ok(Undrafted::ForkSamples(_)) = undrafted {
                for (entry, sequence) in group.entries_mut() {
                    let is_running = sequence.finish_reason().is_none();
                    checks.push(
                        is_running.then(|| (entry, drafted.check(entry, sequence, vocab_size))),
                    );
                }
            }
            checks_of_groups.push(checks);
        }

        let all_checks = checks_of_groups.iter_mut().flatten().flatten();
        let mut numbered: Vec<_> = all_checks.map(|(entry, check)| (*entry, check)).collect();
        // The checks commit tokens as they go, so they must be finished even if the call has failed.
        let outcome = self.run_checks(&drafted.fitted, &mut numbered, true);
        let finish = |checks| finish_together(checks, outcome.is_err());
        let verdicts = checks_of_groups.into_iter().map(finish).collect();
        outcome?;
        Ok(verdicts)
    }
}

impl<'a> DraftedBatch<'a> {
    /// Adds the tasks of a group's plain step if it takes no drafts, and otherwise those of its forks.
    fn ask_undrafted<'t>(
        &self,
        group: &'t BatchedGroup<&mut Group>,
        tasks: &mut Few<Task<'t>>,
    ) -> Result<(), RowError> {
        let drawing = self.fitted.for_drawing();
        let first_task = tasks.len();
        if takes_drafts(group) {
            for (_, sequence) in group.entries() {
                sequence.request().meter.start_step();
            }
            let running_forks = group.forks.iter().filter(|fork| fork.finish_reason().is_none());
            tasks.extend(
                running_forks.filter_map(|fork| drawing.draw_task(group.first_entry, fork)),
            );
        } else {
            for (entry, sequence) in group.entries() {
                self.check_empty(entry, sequence).map_err(RowError::InvalidDraft)?;
            }
            group.ask(&drawing, tasks)?;
        }
        // A task's entry is also the index of its edits, which differs if each position has its own.
        for task in &mut tasks[first_task..] {
            task.entry = self.edits[task.entry].first;
        }
        Ok(())
    }

    /// Refuses any drafted token for a sequence whose group takes a plain step.
    fn check_empty(&self, entry: usize, sequence: &Sequence) -> Result<(), ParamsError> {
        let draft = &self.drafts[entry];
        check_draft(draft, sequence, self.batch.entries[entry].draft_len)?;
        require!(
            draft.tokens().is_empty(),
            "the draft's length",
            draft.tokens().len(),
            "0, as another sequence of its group takes no drafts"
        );
        Ok(())
    }

    /// Starts the check of the sequence that has this entry.
    fn check(&self, entry: usize, sequence: &'a mut Sequence, vocab_size: usize) -> Check<'a> {
        Check::new(
            sequence,
            &self.drafts[entry],
            &self.batch.entries[entry],
            self.edits[entry],
            vocab_size,
        )
    }
}

/// Whether all of a group's running sequences take drafts. The step of one that does not can drop earlier tokens, which
/// could not be undone if another sequence of the group failed afterwards.
fn takes_drafts(group: &BatchedGroup<&mut Group>) -> bool {
    group.group().running().all(Sequence::takes_drafts)
}

/// Gives the verdicts of one group's checks. If any has failed, or the whole call has, all the group's sequences go
/// back to where they started.
fn finish_together(
    checks: Vec<Option<(usize, Check<'_>)>>,
    has_call_failed: bool,
) -> Result<Vec<Verdict>, RowError> {
    let has_failed = checks.iter().flatten().any(|(_, check)| check.error().is_some());
    let finish = |check: Option<(usize, Check<'_>)>| match check {
        Some((_, check)) => check.finish(has_failed || has_call_failed),
        None => Ok(Verdict::default()),
    };
    // Every check is finished before the first error is returned.
    let verdicts: Vec<Result<Verdict, RowError>> = checks.into_iter().map(finish).collect();
    verdicts.into_iter().collect()
}

impl Decision for Undrafted {
    fn tokens(&self) -> Vec<u32> {
        match self {
            Self::Step(update) => update.tokens(),
            Self::ForkSamples(samples) => samples.iter().map(|sample| sample.token).collect(),
        }
    }
}
