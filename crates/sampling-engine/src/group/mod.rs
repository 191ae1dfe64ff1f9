//! A request that runs as several sequences.

mod beams;
mod samples;
pub(crate) mod step;

use std::sync::Arc;

use crate::chunked::Chunked;
use crate::{Logprobs, ParamsError, Sample, Sequence};
use beams::Search;

/// All the sequences of one request: `n` or `best_of` samples, a beam search, or just one.
/// Made by [`Sampler::group`](crate::Sampler::group), or from a [`Sequence`].
///
/// It starts as one running sequence, so the prompt is read once. Each step says which sequences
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
    /// How many completions are returned.
    wanted: usize,
    running: Vec<Completion>,
    /// In the order in which they are returned.
    finished: Vec<Completion>,
}

#[derive(Clone, Copy, Debug)]
enum Method {
    Samples {
        /// How many more start from the first one's first row.
        unforked: usize,
        /// Whether the likeliest are returned.
        is_ranked: bool,
    },
    Beams(Search),
}

/// One finished answer of a [`Group`].
#[derive(Clone, Debug)]
pub struct Completion {
    sequence: Sequence,
    /// Its number among the samples.
    index: usize,
    /// A beam's running sum, and its score once it has finished.
    score: Option<f64>,
    /// Shared, as beams copy them at every step.
    logprobs: Chunked<Arc<Logprobs>>,
}

/// What one step did to a [`Group`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GroupStep {
    /// For each sequence that is now running, the index of the one that it continues, among those
    /// that ran before the step. Reorder the caches by it: some are copied, and some dropped.
    pub parents: Vec<usize>,
    /// The new tokens, each after the number of its sample. A beam search has none, as no token is
    /// certain until it ends. With `best_of` above `n`, most belong to samples that will be dropped.
    pub samples: Vec<(usize, Sample)>,
    /// As in a [`BatchRow`](crate::BatchRow).
    pub prompt_logprobs: Vec<(usize, Logprobs)>,
}

impl From<Sequence> for Group {
    /// A group of this one sequence, so that it can share a batch with others.
    fn from(sequence: Sequence) -> Self {
        let method = Method::Samples { unforked: 0, is_ranked: false };
        let only = Completion { sequence, index: 0, score: None, logprobs: Chunked::default() };
        let (finished, running) = [only].into_iter().partition(Completion::is_finished);
        Self { method, wanted: 1, running, finished }
    }
}

impl Group {
    pub(crate) fn new(first: Sequence) -> Result<Self, ParamsError> {
        let wanted = first.params().filled().n;
        let method = match Search::new(&first)? {
            Some(search) => Method::Beams(search),
            None => Method::Samples {
                unforked: first.params().best_of.unwrap_or(wanted) - 1,
                is_ranked: first.request().is_ranked(),
            },
        };
        Ok(Self { method, wanted, ..first.into() })
    }

    /// The sequences to push to the next [`Batch`](crate::Batch), all of them and in this order.
    pub fn running(&self) -> impl ExactSizeIterator<Item = &Sequence> {
        self.running.iter().map(Completion::sequence)
    }

    /// As [`running`](Self::running), to change their settings, or add processors or stoppers. Later sequences inherit those.
    pub fn running_mut(&mut self) -> impl ExactSizeIterator<Item = &mut Sequence> {
        self.running.iter_mut().map(|member| &mut member.sequence)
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
    /// Its tokens, text and finish reason.
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// For a beam, its logprob after masks and penalties, over its length to the power `length_penalty`.
    pub fn score(&self) -> Option<f64> {
        self.score
    }

    /// With `logprobs`, those of each token that it got in this group.
    pub fn logprobs(&self) -> impl ExactSizeIterator<Item = &Logprobs> {
        self.logprobs.iter().map(|logprobs| &**logprobs)
    }

    fn is_finished(&self) -> bool {
        self.sequence.finish_reason().is_some()
    }

    fn apply(&mut self, sample: &Sample) {
        self.sequence.apply(sample);
        sample
            .rewind
            .inspect(|count| self.logprobs.truncate(self.logprobs.len().saturating_sub(*count)));
        sample.logprobs.iter().for_each(|logprobs| self.logprobs.push(Arc::new(logprobs.clone())));
    }
}
