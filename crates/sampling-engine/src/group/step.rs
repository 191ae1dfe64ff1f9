//! One step of a batch of groups. Everything that can fail comes before any change.

use super::{Group, GroupStep, Method, beams};
use crate::sampler::{Reading, RowReader, settled};
use crate::{Batch, Error, Logits, RowEdits, RowError, Sample, Sampler, Sequence};

/// What a step will do to a group.
enum Update {
    /// For each running sequence and then each new fork, its token if it drew one.
    Samples(Vec<Option<Sample>>),
    Beams(Vec<beams::Extension>),
    /// The model has not read the beams to their ends yet.
    None,
}

impl Update {
    fn tokens(&self) -> Vec<u32> {
        match self {
            Self::Samples(samples) => samples.iter().flatten().map(|sample| sample.token).collect(),
            Self::Beams(extensions) => {
                extensions.iter().flat_map(beams::Extension::parent_and_token).collect()
            }
            Self::None => Vec::new(),
        }
    }
}

impl Sampler {
    /// As [`step_batch`](Self::step_batch), for a batch of each group's [running](Group::running)
    /// sequences. `edits` has one entry for each of those sequences, or none.
    ///
    /// If any row of a group fails, that group is unchanged.
    pub fn step_groups<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a mut Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        self.step_groups_from(&mut self.whole(logits.into())?, batch, groups, edits)
    }

    pub(crate) fn step_groups_from<'a>(
        &self,
        reader: &mut dyn RowReader,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a mut Group>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<GroupStep, RowError>>, Error> {
        let groups: Vec<&mut Group> = groups.into_iter().collect();
        let forks: Vec<Vec<Sequence>> = groups.iter().map(|group| group.forks()).collect();
        let readers: Vec<(&Sequence, &[Sequence])> = (groups.iter().zip(&forks))
            .flat_map(|(group, forks)| group.running().map(|sequence| (sequence, forks.as_slice())))
            .collect();
        let mut readings = self.read(reader, batch, &readers, edits)?.into_iter();

        let mut plans = Vec::with_capacity(groups.len());
        for (group, forks) in groups.iter().zip(&forks) {
            let own: Vec<_> = readings.by_ref().take(group.running.len()).collect();
            plans.push(match own.into_iter().collect::<Result<Vec<Reading>, RowError>>() {
                Ok(mut own) => {
                    let scored =
                        own.first_mut().map(|first| std::mem::take(&mut first.prompt_logprobs));
                    let update = plan(reader, group, forks, own)?;
                    update.map(|update| (update, scored.unwrap_or_default()))
                }
                Err(error) => Err(error),
            });
        }

        let plans = settled(reader, plans, |(update, _)| update.tokens())?;
        let steps = groups.into_iter().zip(forks).zip(plans).map(|((group, forks), plan)| {
            let (update, prompt_logprobs) = plan?;
            let step = match (update, group.method) {
                (Update::Samples(samples), _) => group.add_samples(forks, samples),
                (Update::Beams(extensions), Method::Beams(search)) => {
                    search.extend(group, extensions)
                }
                _ => GroupStep {
                    parents: (0..group.running.len()).collect(),
                    ..GroupStep::default()
                },
            };
            Ok(GroupStep { prompt_logprobs, ..step })
        });
        Ok(steps.collect())
    }
}

fn plan(
    reader: &mut dyn RowReader,
    group: &Group,
    forks: &[Sequence],
    readings: Vec<Reading>,
) -> Result<Result<Update, RowError>, Error> {
    if readings.iter().all(|reading| reading.row.is_none()) {
        return Ok(Ok(Update::None));
    }
    Ok(match group.method {
        Method::Samples { .. } => group.samples(forks, readings).map(Update::Samples),
        Method::Beams(search) => search.plan(reader, group, readings)?.map(Update::Beams),
    })
}
