//! The decoding loop's step: one forward pass, then one call to the sampler.

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Tensor;
use runner::llama::KvCache;
use runner::model::Model;
use runner::text::TextStream;
use sampling_engine::{FinishReason, RowError, Sample, Sampler, Sequence};
use tokenizers::Tokenizer;

use crate::prompt_scores::{self, PromptScore};

pub struct Request {
    pub sequence: Sequence,
    pub stream: TextStream,
    pub prompt_scores: Option<Vec<PromptScore>>,
    pub error: Option<RowError>,
    cache: KvCache,
}

impl Request {
    pub fn new(sequence: Sequence) -> Self {
        Self {
            sequence,
            stream: TextStream::default(),
            prompt_scores: None,
            error: None,
            cache: KvCache::default(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.error.is_none() && self.sequence.finish_reason().is_none()
    }

    fn record(&mut self, row: Result<Sample, RowError>, tokenizer: &Tokenizer) -> Result<()> {
        match row {
            Ok(Sample { finish_reason: Some(FinishReason::StopToken(_)), .. }) => {}
            Ok(sample) => self.stream.push(tokenizer, sample.token)?,
            Err(error) => self.error = Some(error),
        }
        if self.is_running() { Ok(()) } else { self.stream.finish(tokenizer) }
    }
}

#[derive(Default)]
pub struct Timing {
    pub tokens: usize,
    pub model: Duration,
    pub sampler: Duration,
}

/// Gives each running request one more token.
pub fn advance(
    model: &Model,
    sampler: &Sampler,
    requests: &mut [Request],
    prompt_logprobs: Option<usize>,
    timing: &mut Timing,
) -> Result<()> {
    let mut running: Vec<&mut Request> =
        requests.iter_mut().filter(|request| request.is_running()).collect();

    let started = Instant::now();
    // The whole prompt at first, and then the latest token.
    let mut unread: Vec<(&[u32], &mut KvCache)> = running
        .iter_mut()
        .map(|Request { sequence, cache, .. }| (&sequence.tokens()[cache.tokens()..], cache))
        .collect();
    let states = model.llama.forward(&mut unread)?;
    let last_states = states.iter().map(|states| states.get(states.dim(0)? - 1));
    let logits =
        model.llama.logits(&Tensor::stack(&last_states.collect::<Result<Vec<_>, _>>()?, 0)?)?;
    // Otherwise a GPU's unfinished work would count as the sampler's.
    logits.device().synchronize()?;
    timing.model += started.elapsed();

    for (request, states) in running.iter_mut().zip(&states) {
        if let Some(top) = prompt_logprobs.filter(|_| request.prompt_scores.is_none()) {
            request.prompt_scores =
                Some(prompt_scores::score(model, states, request.sequence.prompt(), top)?);
        }
    }

    let started = Instant::now();
    let rows = sampler.step(&logits, running.iter_mut().map(|request| &mut request.sequence))?;
    timing.sampler += started.elapsed();

    timing.tokens += rows.iter().flatten().count();
    running
        .into_iter()
        .zip(rows)
        .try_for_each(|(request, row)| request.record(row, &model.tokenizer))
}
