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
    /// How many samples are yet to be forked from the first. It is 0 after the group's first draw.
    pub(super) fn unforked(&self) -> usize {
        match self.method {
            Method::Samples { unforked, .. } if !self.is_finished() => unforked,
            _ => 0,
        }
    }

    /// Makes the samples that start at the next draw. There are none after the group's first draw.
    pub(super) fn forks(&self) -> Vec<Sequence> {
        let Some(first) = self.running().next() else { return Vec::new() };
        let fork = |index: usize| first.fork(first.stream().wrapping_add(index as u32));
        (1..=self.unforked()).map(fork).collect()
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
        let ran_before = self.running.len();
        if !forks.is_empty() {
            self.running[0].sequence.set_awaits_forks(false);
            let numbered = forks.into_iter().zip(1..);
            self.running.extend(numbered.map(|(fork, index)| Completion::new(fork, index)));
        }
        let mut step = GroupStep::default();
        for (member, sample) in self.running.iter_mut().zip(samples) {
            if let Some(sample) = sample {
                member.sequence.apply(&sample);
                step.samples.push((member.index, sample));
            }
        }
        step.parents = self.retire_finished(ran_before);
        step
    }

    /// Moves the samples that have ended to the finished ones, and returns the parent of each that still runs. The
    /// first `ran_before` of the running sequences are their own parents, and any others are forks of the first.
    fn retire_finished(&mut self, ran_before: usize) -> Vec<usize> {
        let places = (0..).zip(&self.running).filter(|(_, member)| !member.is_finished());
        let parents = places.map(|(place, _)| if place < ran_before { place } else { 0 }).collect();
        let already_finished = self.finished.len();
        self.finished.extend(self.running.extract_if(.., |member| member.is_finished()));

        let is_ranked = !self.can_stream();
        self.method = Method::Samples { unforked: 0, is_ranked };
        if self.finished.len() > already_finished {
            self.finished.sort_by(|a, b| {
                let by_logprob = if is_ranked { likelier_first(a, b) } else { Ordering::Equal };
                by_logprob.then(a.index.cmp(&b.index))
            });
            self.finished.truncate(self.wanted);
        }
        parents
    }
}

/// Orders samples by the sum of their tokens' raw logprobs, from the largest.
fn likelier_first(a: &Completion, b: &Completion) -> Ordering {
    b.sequence.known_logprob().total_cmp(&a.sequence.known_logprob())
}
