//! `n` and `best_of`: independent samples of one prompt.
//!
//! The group runs as one sequence until the model has read the prompt. At the first draw that sequence is forked once
//! for each further sample, and the forks draw from the same row with other streams of noise. From then on each
//! sample has a row of its own.

use std::cmp::Ordering;

use super::{Completion, Group, GroupStep, Method};
use crate::batch::Reading;
use crate::{RowError, Sample, Sequence};

impl Group {
    /// Makes the samples that start at the next draw. There are none after the group's first draw.
    pub(super) fn forks(&self) -> Vec<Sequence> {
        let Method::Samples { unforked, .. } = self.method else { return Vec::new() };
        let Some(first) = self.running().next() else { return Vec::new() };
        (1..=unforked).map(|index| first.fork(first.stream().wrapping_add(index as u32))).collect()
    }

    /// The sample of each running sequence and then of each of `forks`, or `None` for one that drew nothing.
    ///
    /// `readings` has one for each running sequence. A group has forks only while one sequence runs, so their draws
    /// come last.
    pub(super) fn samples(
        &self,
        forks: &[Sequence],
        readings: Vec<Reading>,
    ) -> Result<Vec<Option<Sample>>, RowError> {
        let count = self.running.len() + forks.len();
        let mut samples = Vec::with_capacity(count);
        for (sequence, reading) in self.running().zip(readings) {
            if reading.draws.is_empty() {
                samples.push(None);
            }
            for (sequence, drawn) in [sequence].into_iter().chain(forks).zip(reading.draws) {
                samples.push(Some(sequence.sample_of(drawn?)?));
            }
        }
        // The forks of a sequence that new settings have ended draw nothing either.
        samples.resize(count, None);
        Ok(samples)
    }

    /// Starts the `forks`, commits the `samples` that [`samples`](Self::samples) gave, and moves the sequences that
    /// have ended to the finished ones.
    pub(super) fn add_samples(
        &mut self,
        forks: Vec<Sequence>,
        samples: Vec<Option<Sample>>,
    ) -> GroupStep {
        // Each sequence is paired with its parent. One that was running is its own, and a fork's is the first.
        let continued = std::mem::take(&mut self.running).into_iter().enumerate();
        let forked =
            forks.into_iter().zip(1..).map(|(fork, index)| (0, Completion::new(fork, index)));

        let mut step = GroupStep::default();
        let already_finished = self.finished.len();
        for ((parent, mut member), sample) in continued.chain(forked).zip(samples) {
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

/// Orders samples by the sum of their tokens' raw logprobs, from the largest.
fn likelier_first(a: &Completion, b: &Completion) -> Ordering {
    b.sequence.known_logprob().total_cmp(&a.sequence.known_logprob())
}
