//! A request that runs as several sequences.
//!
//! [`samples`] runs `n` and `best_of`, [`beams`] runs a beam search, and [`step`] takes either through one step.
//! [`ahead`] says which samples a group has while some of its steps are still on the device.

mod ahead;
mod beams;
mod samples;
pub(crate) mod step;

use crate::{Logprobs, ParamsError, Sample, Sequence};
use beams::Search;

/// All the sequences of one request: `n` or `best_of` samples, a beam search, or just one.
/// Make one with [`Sampler::group`](crate::Sampler::group), or from a [`Sequence`].
///
/// A group starts as one running sequence, so the prompt is read once. Each step says which sequences
/// run next, and whose cache each of them continues.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Batch, Sampler, SamplingParams};
/// let sampler = Sampler::new(50);
/// let params = SamplingParams::builder().beam_width(3).n(2).max_tokens(4).build()?;
/// let mut group = sampler.group(&params, &[7, 8, 9])?;
/// let mut caches = vec![0]; // how many tokens the model has read of each running sequence
///
/// let mut batch = Batch::new();
/// while !group.is_finished() {
///     batch.clear();
///     for (sequence, cache) in group.running().zip(&mut caches) {
///         batch.push(sequence, *cache..sequence.position())?;
///         *cache = sequence.position();
///     }
///     let logits = Tensor::randn(0f32, 3.0, (batch.tokens(), 50), &Device::Cpu)?; // your model
///     let step = sampler.step_groups(&logits, &batch, [&mut group], &[])?.remove(0)?;
///     caches = step.parents.iter().map(|&parent| caches[parent]).collect();
/// }
/// let [best, second] = group.completions() else { unreachable!() };
/// assert!(best.score() >= second.score());
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Group {
    method: Method,
    /// How many completions are returned, which is the request's `n`.
    wanted: usize,
    /// The sequences that the next batch must hold, in that order. Beams are sorted best first.
    running: Vec<Completion>,
    /// The sequences that have ended and are still kept, in the order in which they are returned.
    finished: Vec<Completion>,
}

/// How a group comes by its sequences.
#[derive(Clone, Copy, Debug)]
enum Method {
    /// The sequences are independent samples.
    Samples {
        /// How many samples are yet to be forked from the first. It is 0 after the group's first draw.
        unforked: usize,
        /// Whether `best_of` is above `n`, so that only the likeliest samples are returned.
        is_ranked: bool,
    },
    /// The sequences are the beams of a search.
    Beams(Search),
}

/// One finished answer of a [`Group`].
#[derive(Clone, Debug)]
pub struct Completion {
    sequence: Sequence,
    /// The number of the sample, from 0. It is 0 for every beam.
    index: usize,
    /// The sum of a running beam's logprobs, or a finished beam's score. It is `None` for a sample, and before a
    /// search's first token.
    score: Option<f64>,
}

/// What one step did to a [`Group`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GroupStep {
    /// For each sequence that is now running, the index of the one that it continues, among those
    /// that ran before the step. Reorder the caches by it: some are copied, and some dropped.
    pub parents: Vec<usize>,
    /// The new tokens, each paired with the number of its sample. A beam search has none, as no token
    /// is certain until it ends. With `best_of` above `n`, most belong to samples that will be dropped.
    ///
    /// After [`verify_groups`](crate::Sampler::verify_groups) a sample can have several, which are then in order.
    pub samples: Vec<(usize, Sample)>,
    /// How many drafted tokens were accepted, in all the group's sequences together.
    pub accepted: usize,
    /// The prompt tokens that this step's rows predict, as pairs of a position in the prompt and that token's
    /// logprobs. It is empty unless the request has `prompt_logprobs`.
    pub prompt_logprobs: Vec<(usize, Logprobs)>,
}

impl From<Sequence> for Group {
    /// Makes a group of this one sequence, so that it can share a batch with others.
    fn from(mut sequence: Sequence) -> Self {
        sequence.join_group();
        let method = Method::Samples { unforked: 0, is_ranked: false };
        let only = Completion::new(sequence, 0);
        let (finished, running) = [only].into_iter().partition(Completion::is_finished);
        Self { method, wanted: 1, running, finished }
    }
}

impl Group {
    /// The group that the settings of its `first` sequence ask for.
    pub(crate) fn new(first: Sequence) -> Result<Self, ParamsError> {
        let wanted = first.params().filled().n;
        let method = match Search::new(&first)? {
            Some(search) => Method::Beams(search),
            None => Method::Samples {
                unforked: first.params().best_of.unwrap_or(wanted) - 1,
                is_ranked: first.request().is_ranked(),
            },
        };
        let mut group = Self { method, wanted, ..first.into() };
        let awaits_forks = group.unforked() > 0;
        for first in group.running_mut() {
            first.set_awaits_forks(awaits_forks);
        }
        Ok(group)
    }

    /// The sequences to push to the next [`Batch`](crate::Batch), all of them and in this order.
    pub fn running(&self) -> impl ExactSizeIterator<Item = &Sequence> {
        self.running.iter().map(Completion::sequence)
    }

    /// The running sequences, for changing their settings or adding processors or stoppers. A sample or a beam that
    /// later continues one of them inherits its changes.
    pub fn running_mut(&mut self) -> impl ExactSizeIterator<Item = &mut Sequence> {
        self.running.iter_mut().map(|member| &mut member.sequence)
    }

    /// The number of each running sequence's sample, as [`GroupStep::samples`] has it. Every beam has the number 0.
    pub fn running_numbers(&self) -> impl ExactSizeIterator<Item = usize> {
        self.running.iter().map(|member| member.index)
    }

    /// The sequence of the sample with this number, if it is running or is among the completions.
    pub fn sample(&self, number: usize) -> Option<&Sequence> {
        let mut members = self.running.iter().chain(self.completions());
        members.find(|member| member.index == number).map(Completion::sequence)
    }

    /// Whether nothing runs any more, so that the completions are final.
    pub fn is_finished(&self) -> bool {
        self.running.is_empty()
    }

    /// Whether every sample of a step is part of a completion, and so can be sent at once.
    pub fn can_stream(&self) -> bool {
        matches!(self.method, Method::Samples { is_ranked: false, .. })
    }

    /// Up to `n` of the sequences that have finished. They are in the order of their samples if the
    /// group [can stream](Self::can_stream), and otherwise best first.
    ///
    /// A beam search returns fewer than `n` if the masks leave fewer continuations.
    pub fn completions(&self) -> &[Completion] {
        &self.finished[..self.wanted.min(self.finished.len())]
    }
}

impl Completion {
    /// Wraps the sample with this `index`, or the first beam, before the group has given it any token.
    fn new(sequence: Sequence, index: usize) -> Self {
        Self { sequence, index, score: None }
    }

    /// The sequence, which has the answer's tokens, text and finish reason.
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// A beam's score: its logprob after masks and penalties, over its length to the power `length_penalty`. A sample
    /// has no score.
    pub fn score(&self) -> Option<f64> {
        self.score
    }

    /// The logprobs of each token that the sequence got in this group. There are none unless the request asks for them.
    pub fn logprobs(&self) -> impl ExactSizeIterator<Item = &Logprobs> {
        self.sequence.kept_logprobs(0).map(|(_, logprobs)| logprobs)
    }

    fn is_finished(&self) -> bool {
        self.sequence.finish_reason().is_some()
    }
}
