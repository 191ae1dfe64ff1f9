//! How likely the model found each token of a prompt.

use anyhow::Result;
use candle_core::{DType, Tensor};
use runner::model::Model;

pub struct PromptScore {
    pub logprob: f32,
    /// The likeliest tokens in this one's place, with their logprobs.
    pub top: Vec<(u32, f32)>,
}

/// A score for each token after the first, from the prompt's `[tokens, hidden_size]` states.
pub fn score(
    model: &Model,
    states: &Tensor,
    prompt: &[u32],
    top: usize,
) -> Result<Vec<PromptScore>> {
    // This bounds the memory that a long prompt's logits take.
    const ROWS_AT_ONCE: usize = 64;
    let mut scores = Vec::new();
    for tokens in prompt[1..].chunks(ROWS_AT_ONCE) {
        let logits = model.llama.logits(&states.narrow(0, scores.len(), tokens.len())?)?;
        let logits = logits.narrow(1, 0, model.vocab_size)?.to_dtype(DType::F32)?;
        let rows = candle_nn::ops::log_softmax(&logits, 1)?.to_vec2::<f32>()?;
        for (row, &token) in rows.iter().zip(tokens) {
            scores.push(PromptScore {
                logprob: row[token as usize],
                top: runner::report::first_ranks(row, top),
            });
        }
    }
    Ok(scores)
}
