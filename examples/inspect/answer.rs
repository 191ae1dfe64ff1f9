//! Asking the sampler.

use anyhow::Result;
use candle_core::{Device, Tensor};
use sampling_engine::{Logprobs, RowEdits, Sequence, Warning};
use serde_json::{Value, json};

use crate::request::Request;

const LISTED_TOKENS: usize = 20;

pub struct Answer {
    pub token: u32,
    pub distribution: Distribution,
    pub draws: Option<Vec<u32>>,
    pub logprobs: Option<Logprobs>,
    /// After the token is committed.
    pub mirostat_mu: Option<f32>,
}

pub struct Distribution {
    pub kept: usize,
    /// The first ranks, with their probabilities.
    pub top: Vec<(u32, f64)>,
}

impl Distribution {
    pub fn of(filtered_logits: &Tensor) -> Result<Self> {
        let logits = filtered_logits.to_vec1::<f32>()?;
        let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weight = |logit: f32| (f64::from(logit) - f64::from(max)).exp();
        let total: f64 = logits.iter().copied().map(weight).sum();
        let first_ranks = runner::report::first_ranks(&logits, LISTED_TOKENS).into_iter();
        Ok(Self {
            kept: logits.iter().filter(|logit| logit.is_finite()).count(),
            top: first_ranks.map(|(id, logit)| (id, weight(logit) / total)).collect(),
        })
    }
}

impl Answer {
    pub fn to_json(&self, id: &Value, request: &Request) -> Value {
        let warnings: Vec<String> = request.warnings().map(Warning::to_string).collect();
        let mut line = json!({
            "id": id,
            "token": self.token,
            "warnings": warnings,
            "kept": self.distribution.kept,
            "top": self.distribution.top,
        });
        if let Some(draws) = &self.draws {
            line["draws"] = json!(draws);
        }
        if let Some(logprobs) = self.logprobs.as_ref().map(|logprobs| json!(logprobs)) {
            for (key, field) in [
                ("logprob", "logprob"),
                ("rank", "rank"),
                ("top_logprobs", "top"),
                ("named_logprobs", "named"),
            ] {
                line[key] = logprobs[field].clone();
            }
        }
        if let Some(mu) = self.mirostat_mu {
            line["mirostat_mu"] = json!(mu);
        }
        line
    }
}

/// Answers requests of one width, dtype and vocabulary as one batch.
pub fn answer_together(requests: &[&Request]) -> Result<Vec<Result<Answer>>> {
    let sampler = &requests[0].sampler;
    // Stacking on the host leaves the device nothing to run but the sampler.
    let rows = requests.iter().map(|request| request.logits.to_device(&Device::Cpu));
    let logits = Tensor::stack(&rows.collect::<Result<Vec<_>, _>>()?, 0)?;
    let logits = logits.to_device(requests[0].logits.device())?;
    let mut sequences: Vec<Sequence> =
        requests.iter().map(|request| request.sequence.clone()).collect();
    let edits: Vec<RowEdits<'_>> = requests.iter().map(|request| request.edits()).collect();
    let filtered = sampler.filtered_logits_with(&logits, &sequences, &edits)?;
    let rows = sampler
        .step_with(&logits, &mut sequences, &edits)?
        .into_iter()
        .zip(filtered)
        .zip(sequences);
    let answers = rows.zip(requests).map(|(((sample, filtered), stepped), request)| {
        let sample = sample?;
        Ok(Answer {
            token: sample.token,
            logprobs: sample.logprobs,
            distribution: Distribution::of(&filtered?)?,
            draws: request.draws.map(|count| draw_streams(request, count)).transpose()?,
            mirostat_mu: stepped.mirostat_mu(),
        })
    });
    Ok(answers.collect())
}

/// The tokens of streams 0 to `count - 1`.
fn draw_streams(request: &Request, count: u32) -> Result<Vec<u32>> {
    // This bounds the tensor path's memory.
    const STREAMS_AT_ONCE: usize = 32;
    let on_stream = |stream: u32| {
        let mut sequence = request.sequence.clone();
        sequence.set_stream(stream);
        sequence
    };
    let mut tokens = Vec::new();
    for first in (0..count).step_by(STREAMS_AT_ONCE) {
        let sequences: Vec<Sequence> =
            (first..count).take(STREAMS_AT_ONCE).map(on_stream).collect();
        let (logits, edits) = (
            request.logits.broadcast_left(sequences.len())?,
            vec![request.edits(); sequences.len()],
        );
        for sample in request.sampler.sample_with(&logits, &sequences, &edits)? {
            tokens.push(sample?.token);
        }
    }
    Ok(tokens)
}
