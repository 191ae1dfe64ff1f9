//! Running a batch of sequences against their logits.

use candle_core::Tensor;
use sampling_ops::backend::{Backend, Fused, Job, TensorOps, logits_matrix};
use sampling_params::{ParamsError, SamplingParams};

use crate::{Error, RowError, Sample, Sequence};

/// How a [`Sampler`] computes. The paths give the same tokens, except where rounding decides a near-tie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SamplingPath {
    /// One fused kernel that reads the logits in place on the CPU. Logits on another device are
    /// copied to the CPU first.
    #[default]
    Fused,
    /// The [`filters`](crate::filters), on the logits' own device. Far slower; it is the readable
    /// definition.
    Tensor,
}

/// Draws tokens for one vocabulary. It holds no state, so threads can share it.
#[derive(Clone, Debug)]
pub struct Sampler {
    vocab_size: usize,
    path: SamplingPath,
}

/// Builds a [`Sampler`] that differs from the default.
#[derive(Clone, Debug)]
#[must_use]
pub struct SamplerBuilder(Sampler);

impl SamplerBuilder {
    /// Chooses the path; the default is [`SamplingPath::Fused`].
    pub fn path(mut self, path: SamplingPath) -> Self {
        self.0.path = path;
        self
    }

    /// The sampler.
    pub fn build(self) -> Sampler {
        self.0
    }
}

impl Sampler {
    /// A sampler for token ids below `vocab_size`. Any further columns of the logits are padding,
    /// and are never read.
    ///
    /// The size must be from 1 to 2²⁴, which [`sequence`](Self::sequence) checks.
    pub fn new(vocab_size: usize) -> Self {
        Self { vocab_size, path: SamplingPath::default() }
    }

    /// Starts from [`Sampler::new`].
    pub fn builder(vocab_size: usize) -> SamplerBuilder {
        SamplerBuilder(Self::new(vocab_size))
    }

    /// The number of real tokens.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The path that this sampler takes.
    pub fn path(&self) -> SamplingPath {
        self.path
    }

    /// Validates and compiles a request. The prompt may be empty, and may hold ids past the vocabulary.
    pub fn sequence(
        &self,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Sequence, ParamsError> {
        Sequence::new(params, prompt, self.vocab_size)
    }

    /// Draws each sequence's next token from its row of `logits`, and changes nothing.
    ///
    /// `logits` is `[vocab]`, `[batch, vocab]` or `[batch, 1, vocab]`, in f32, bf16 or f16. The outer
    /// error is for a wrong shape or dtype, or a device fault. A row's result never depends on the
    /// other rows, on its place in the batch, or on the number of threads.
    ///
    /// Large batches run in parallel: on the current rayon pool if there is one, and otherwise on
    /// candle's barrier pool. That pool cannot be re-entered, so do not call this from a job on it.
    pub fn sample<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let sequences: Vec<&Sequence> = sequences.into_iter().collect();
        self.run(logits, &sequences, |logits, jobs| {
            let outcomes = self.backend().draw(logits, jobs)?.into_iter().zip(jobs);
            let samples = outcomes.map(|(outcome, job)| {
                let token = outcome.map_err(RowError::from_fault)?;
                Ok(Sample { token, finish_reason: sequences[job.row].finish_reason_after(token) })
            });
            Ok(samples.collect())
        })
    }

    /// As [`sample`](Self::sample), and then appends each token to its sequence.
    /// A sequence whose row fails is unchanged.
    pub fn step<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        let samples = self.sample(logits, sequences.iter().map(|sequence| &**sequence))?;
        let commit = |(sample, sequence): (Result<Sample, RowError>, &mut Sequence)| {
            let sample = sample?;
            sequence.push(sample.token)?;
            Ok(sample)
        };
        Ok(samples.into_iter().zip(sequences).map(commit).collect())
    }

    /// The logits that [`sample`](Self::sample) would draw from, after every mask and stage.
    ///
    /// Each is f32 of shape `[vocab]` on the logits' device, with −∞ for removed tokens. This is for
    /// looking at what settings do, and costs much more than drawing.
    pub fn filtered_logits<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        let sequences: Vec<&Sequence> = sequences.into_iter().collect();
        self.run(logits, &sequences, |logits, jobs| {
            let (filtered, outcomes) = self.backend().filter_and_draw(logits, jobs)?;
            outcomes
                .into_iter()
                .enumerate()
                .map(|(index, outcome)| match outcome {
                    Ok(_) => filtered.get(index).map(Ok),
                    Err(fault) => Ok(Err(RowError::from_fault(fault))),
                })
                .collect()
        })
    }

    fn backend(&self) -> &dyn Backend {
        match self.path {
            SamplingPath::Fused => &Fused,
            SamplingPath::Tensor => &TensorOps,
        }
    }

    /// Gives `work` the sequences that can be sampled, and puts its results, one for each job,
    /// among the errors of those that cannot.
    fn run<T>(
        &self,
        logits: &Tensor,
        sequences: &[&Sequence],
        work: impl FnOnce(&Tensor, &[Job<'_>]) -> candle_core::Result<Vec<Result<T, RowError>>>,
    ) -> Result<Vec<Result<T, RowError>>, Error> {
        let logits = logits_matrix(logits, sequences.len(), self.vocab_size)?;
        let rows: Vec<Result<Job<'_>, RowError>> = sequences
            .iter()
            .enumerate()
            .map(|(row, sequence)| sequence.job(row, self.vocab_size))
            .collect();
        let jobs: Vec<Job<'_>> = rows.iter().flatten().copied().collect();
        let mut results =
            if jobs.is_empty() { Vec::new() } else { work(&logits, &jobs)? }.into_iter();
        let result_of = |row: Result<Job<'_>, RowError>| {
            row.map_or_else(|error| Some(Err(error)), |_| results.next())
        };
        Ok(rows.into_iter().filter_map(result_of).collect())
    }
}
