//! `n` and `best_of`: independent samples of one prompt.

use std::cmp::Ordering;

use super::{Completion, Group, GroupStep, Method};
use crate::batch::Reading;
use crate::{RowError, Sample, Sequence};

impl Group {
    /// The samples that start at the next draw. Until then there is one running sequence.
    pub(super) fn forks(&self) -> Vec<Sequence> {
        let (Method::Samples { unforked, .. }, Some(first)) = (self.method, self.running().next())
        else {
            return Vec::new();
        };
        (1..=unforked).map(|index| first.fork(first.stream().wrapping_add(index as u32))).collect()
    }

    pub(super) fn samples(
        &self,
        forks: &[Sequence],
        readings: Vec<Reading>,
    ) -> Result<Vec<Option<Sample>>, RowError> {
        let draws = readings.into_iter().flat_map(|reading| {
            let is_idle = reading.draws.is_empty();
            reading.draws.into_iter().map(Some).chain(is_idle.then_some(None))
        });
        let sequences = self.running().chain(forks).zip(draws.chain(std::iter::repeat(None)));
        sequences
            .map(|(sequence, draw)| draw.map(|drawn| sequence.sample_of(drawn?)).transpose())
            .collect()
    }

    pub(super) fn add_samples(
        &mut self,
        forks: Vec<Sequence>,
        samples: Vec<Option<Sample>>,
    ) -> GroupStep {
        let forks = forks.into_iter().zip(1..).map(|(sequence, index)| {
            (0, Completion { sequence, index, score: None, logprobs: Default::default() })
        });
        let members = std::mem::take(&mut self.running).into_iter().enumerate().chain(forks);
        let (mut step, already_finished) = (GroupStep::default(), self.finished.len());
        for ((parent, mut member), sample) in members.zip(samples) {
            if let Some(sample) = sample {
                member.apply(&sample);
                step.samples.push((member.index, sample));
            }
            if member.is_finished() {
                self.finished.push(member);
            } else {
                step.parents.push(parent);
                self.running.push(member);
            }
        }

        let is_ranked = !self.can_stream();
        self.method = Method::Samples { unforked: 0, is_ranked };
        if self.finished.len() > already_finished {
            self.finished.sort_by(|a, b| {
                let by_logprob = if is_ranked { likelier_first(a, b) } else { Ordering::Equal };
                by_logprob.then(a.index.cmp(&b.index))
            });
            self.finished.truncate(self.wanted);
        }
        step
    }
}

fn likelier_first(a: &Completion, b: &Completion) -> Ordering {
    b.sequence.known_logprob().total_cmp(&a.sequence.known_logprob())
}
