//! Submitting a batch of [groups](Group).

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal, Token};

use super::super::call::{Call, tasks_of};
use super::batch::Shape;
use super::{InFlight, Stamp};
use crate::batch::Purpose;
use crate::group::step::{Member, Update};
use crate::{Batch, Error, Group, GroupStep, Logits, RowEdits, RowError, Sampler};

/// One step of some groups, queued on the logits' device. Dropping it discards the step.
#[must_use]
pub struct PendingGroups {
    shape: Shape,
    groups: Vec<Submission>,
    parents: Vec<(usize, usize)>,
    in_flight: InFlight,
}

/// A group's running sequences' stamps, and for a beam search its step.
type Submission = (Vec<Stamp>, Option<Result<Update, RowError>>);

impl Sampler {
    /// The first half of [`step_groups`](Self::step_groups). Samples wait no more than in
    /// [`submit`](Self::submit). Beams are chosen on the host, so a batch that has any waits for those.
    ///
    /// # Errors
    ///
    /// As `step_groups`.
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
    pub(in crate::sampler) fn submit_groups<'g>(
        &mut self,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'g Group>,
    ) -> Result<PendingGroups, Error> {
        let (members, entries) = Member::of(batch, groups);
        let layout = self.layout(batch, entries, Purpose::Drawing)?;
        let searches: Vec<&Member<&Group>> =
            members.iter().filter(|member| member.has_beams()).collect();
        let mut updates = self
            .decide(
                Goal::Token,
                &searches,
                |member, tasks| member.ask(&layout, tasks),
                |member, draws, call| call.update(member, &layout, draws),
            )?
            .into_iter();
        let (tasks, counts) = tasks_of(&members, |member, tasks| {
            if member.has_beams() { Ok(()) } else { member.ask(&layout, tasks) }
        });

        let (mut groups, mut parents, mut tokens) = (Vec::new(), Vec::new(), Few::new());
        let mut numbered = tasks.iter().enumerate();
        for (number, (member, count)) in members.iter().zip(&counts).enumerate() {
            let update = member.has_beams().then(|| updates.next()).flatten();
            let beams = update.iter().flatten().flat_map(Update::running_beams);
            let beams = beams.map(|[parent, token]| (parent as usize, Token::Known(token)));
            let own = numbered
                .by_ref()
                .take(*count.as_ref().unwrap_or(&0))
                .filter(|(_, task)| !task.only_scores());
            let samples =
                own.map(|(index, task)| (task.entry - member.first_entry, Token::OfJob(index)));
            for (parent, token) in beams.chain(samples) {
                parents.push((number, parent));
                tokens.push(token);
            }
            groups.push((
                member.group().running().map(|sequence| Stamp::after(0, sequence)).collect(),
                update,
            ));
        }
        let shape = Shape::of(batch, self);
        Ok(PendingGroups { shape, groups, parents, in_flight: self.queue(&tasks, counts, tokens)? })
    }
}

impl PendingGroups {
    /// A token for each sample that draws and each beam that goes on, in u32 on the logits' device.
    /// They are in the order of the groups, and then of [`GroupStep::samples`] or of the new beams.
    ///
    /// Only [`wait`](Self::wait) tells which of the samples have ended, or have failed and hold token 0.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// For each token, the index of its group, and that of the running sequence which it continues there.
    pub fn parents(&self) -> &[(usize, usize)] {
        &self.parents
    }

    /// Takes the step, as `step_groups` would have. `groups` are those submitted, unchanged.
    ///
    /// # Errors
    ///
    /// They are not as many, or the device has failed. One that has changed fails alone.
    pub fn wait<'a>(
        self,
        groups: impl IntoIterator<Item = &'a mut Group>,
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        let (groups, layout) = (Few::from_iter(groups), self.shape.layout()?);
        let draws = self.in_flight.wait("the number of groups", groups.len())?;
        let mut entries = 0;
        let steps = draws.zip(self.groups).zip(groups).map(|((draws, (stamps, update)), group)| {
            let first_entry = entries;
            entries += stamps.len();
            if stamps.len() != group.running().len() {
                return Err(RowError::StaleSample);
            }
            stamps
                .iter()
                .zip(group.running())
                .try_for_each(|(stamp, sequence)| stamp.check(sequence))?;
            let member = Member::new(&self.shape.batch, group, first_entry);
            // Only beams take a second look at the logits.
            let of_samples =
                || member.decide(&layout, &mut draws?.into_iter(), |_| Err(RowError::StaleSample));
            let update = update.unwrap_or_else(of_samples)?;
            Ok(member.commit(update))
        });
        Ok(steps.collect())
    }
}

impl std::fmt::Debug for PendingGroups {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingGroups").field("parents", &self.parents).finish_non_exhaustive()
    }
}
