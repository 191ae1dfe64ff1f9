//! Running a batch of sequences against their logits.

use std::sync::Arc;

use candle_core::Tensor;
use sampling_ops::backend::{Backend, Drawn, Fused, TensorOps, logits_matrix};
use sampling_params::{ParamsError, SamplingParams};

use crate::processors::{BatchProcessor, Processors};
use crate::vocabulary::lexicon::Lexicon;
use crate::{
    Distribution, Error, RowEdits, RowError, Sample, Sequence, Vocabulary, batch, filters,
};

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
    lexicon: Option<Arc<Lexicon>>,
    processors: Processors<BatchProcessor>,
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

    /// Lets requests use `bad_words` and `dry_sequence_breakers`. This reads every token once.
    pub fn vocabulary(mut self, vocabulary: impl Vocabulary + 'static) -> Self {
        self.0.lexicon = Some(Arc::new(Lexicon::new(Box::new(vocabulary), self.0.vocab_size)));
        self
    }

    /// Runs `processor` on every batch, before anything else and in the order added.
    ///
    /// It gets the logits as `[batch, vocab]` in f32, on their device, and a sequence for each row.
    /// It returns new logits of that shape. Its error fails the whole call.
    pub fn batch_processor(
        mut self,
        processor: impl Fn(&Tensor, &[&Sequence]) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.0.processors.push(Arc::new(processor));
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
        Self {
            vocab_size,
            path: SamplingPath::default(),
            lexicon: None,
            processors: Processors::new(),
        }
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
        Sequence::new(params, prompt, self.vocab_size, self.lexicon.as_deref())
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
        self.sample_with(logits, sequences, &[])
    }

    /// As [`sample`](Self::sample), with the caller's own edits: one for each sequence, or none.
    pub fn sample_with<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let sequences: Vec<&Sequence> = sequences.into_iter().collect();
        let rows = self.draw(logits, &sequences, edits)?.into_iter().zip(sequences);
        let samples = rows.map(|(drawn, sequence)| {
            let token = drawn?.token;
            Ok(Sample { token, finish_reason: sequence.finish_reason_after(token) })
        });
        Ok(samples.collect())
    }

    /// As [`sample`](Self::sample), and then appends each token to its sequence.
    /// A sequence whose row fails is unchanged.
    pub fn step<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.step_with(logits, sequences, &[])
    }

    /// As [`step`](Self::step), with the caller's own edits: one for each sequence, or none.
    pub fn step_with<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        let shared: Vec<&Sequence> = sequences.iter().map(|sequence| &**sequence).collect();
        let rows = self.draw(logits, &shared, edits)?.into_iter().zip(sequences);
        let samples = rows.map(|(drawn, sequence)| {
            let drawn = drawn?;
            sequence.commit(drawn)?;
            Ok(Sample { token: drawn.token, finish_reason: sequence.finish_reason().cloned() })
        });
        Ok(samples.collect())
    }

    /// What [`sample_with`](Self::sample_with) would draw from, as tensors for the whole batch.
    ///
    /// Nothing is drawn and nothing changes. It writes every token's value, so it costs much more
    /// than drawing.
    pub fn distribution<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Distribution, Error> {
        let rows = self.filter(logits, &sequences.into_iter().collect::<Vec<_>>(), edits)?;
        let removed = Tensor::full(f32::NEG_INFINITY, self.vocab_size, logits.device())?;
        let filtered: Vec<&Tensor> =
            rows.iter().map(|row| row.as_ref().unwrap_or(&removed)).collect();
        let logits = match filtered.as_slice() {
            [] => removed.broadcast_left(0)?,
            rows => Tensor::stack(rows, 0)?,
        };
        let errors = rows.into_iter().map(Result::err).collect();
        Ok(Distribution { probabilities: filters::probabilities(&logits)?, logits, errors })
    }

    /// The logits of [`distribution`](Self::distribution), row by row.
    pub fn filtered_logits<'a>(
        &self,
        logits: &Tensor,
        sequences: impl IntoIterator<Item = &'a Sequence>,
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        self.filter(logits, &sequences.into_iter().collect::<Vec<_>>(), &[])
    }

    fn backend(&self) -> &dyn Backend {
        match self.path {
            SamplingPath::Fused => &Fused,
            SamplingPath::Tensor => &TensorOps,
        }
    }

    fn matrix(&self, logits: &Tensor, sequences: &[&Sequence]) -> Result<Tensor, Error> {
        self.processors.run(logits_matrix(logits, sequences.len(), self.vocab_size)?, sequences)
    }

    fn draw(
        &self,
        logits: &Tensor,
        sequences: &[&Sequence],
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Drawn, RowError>>, Error> {
        let logits = self.matrix(logits, sequences)?;
        batch::run(&logits, sequences, edits, |logits, jobs| self.backend().draw(logits, jobs))
    }

    fn filter(
        &self,
        logits: &Tensor,
        sequences: &[&Sequence],
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<Tensor, RowError>>, Error> {
        batch::run(&self.matrix(logits, sequences)?, sequences, edits, |logits, jobs| {
            let (filtered, faults) = self.backend().filter(logits, jobs)?;
            let rows = faults.into_iter().enumerate();
            rows.map(|(row, fault)| {
                fault.map_or_else(|| filtered.get(row).map(Ok), |fault| Ok(Err(fault)))
            })
            .collect()
        })
    }
}
