//! Functions that draw tokens in one call, for a simple loop with no sampler and no sequences.
//!
//! `logits` is `[vocab]`, `[batch, vocab]` or `[batch, 1, vocab]`, and every column is a token.
//! Each call gives a token or an error for each row. Row `i` draws what a sequence with that seed
//! would draw on stream `i` after `position` tokens, so **give each step another `position`**.
//!
//! ```
//! use sampling_engine::candle_core::{Device, Tensor};
//! use sampling_engine::stateless;
//!
//! let logits = Tensor::new(&[1f32, 9., 0., 8.], &Device::Cpu)?;
//! assert_eq!(stateless::greedy(&logits)?, [Ok(1)]);
//! for position in 0..10 {
//!     let token = stateless::top_k(&logits, 2, 0.8, 7, position)?.remove(0)?;
//!     assert!(token == 1 || token == 3);
//! }
//! # Ok::<(), sampling_engine::candle_core::Error>(())
//! ```

use candle_core::Tensor;
use sampling_ops::backend::{DrawKey, Goal, Job, Router};
use sampling_params::plan::Plan;

use crate::{Error, Logits, ParamsBuilder, RowError, SamplingParams};

/// Returns the likeliest token of each row. A tie goes to the lower id.
///
/// # Errors
///
/// The call fails if `logits` is not an f32, bf16 or f16 tensor of shape `[vocab]`,
/// `[batch, vocab]` or `[batch, 1, vocab]`, or if its device fails.
pub fn greedy(logits: &Tensor) -> Result<Vec<Result<u32, RowError>>, Error> {
    draw(logits, SamplingParams::builder().temperature(0.0), 0, 0)
}

/// Draws each row's token from its `k` likeliest tokens, at `temperature`. A `k` of 0 keeps every
/// token.
///
/// # Errors
///
/// The call fails if `logits` is not an f32, bf16 or f16 tensor of shape `[vocab]`,
/// `[batch, vocab]` or `[batch, 1, vocab]`, or if its device fails. It also fails if `temperature`
/// is negative or not finite.
pub fn top_k(
    logits: &Tensor,
    k: usize,
    temperature: f32,
    seed: u64,
    position: u32,
) -> Result<Vec<Result<u32, RowError>>, Error> {
    draw(logits, SamplingParams::builder().temperature(temperature).top_k(k), seed, position)
}

/// Draws each row's token from the smallest set of its likeliest tokens whose probabilities, at
/// `temperature`, add up to at least `p`.
///
/// # Errors
///
/// The call fails if `logits` is not an f32, bf16 or f16 tensor of shape `[vocab]`,
/// `[batch, vocab]` or `[batch, 1, vocab]`, or if its device fails. It also fails if `temperature`
/// is negative or not finite, or if `p` is not from 0 to 1.
pub fn top_p(
    logits: &Tensor,
    p: f32,
    temperature: f32,
    seed: u64,
    position: u32,
) -> Result<Vec<Result<u32, RowError>>, Error> {
    draw(logits, SamplingParams::builder().temperature(temperature).top_p(p), seed, position)
}

/// Draws a token from each row with `params`, using the row's index as its stream. There is no
/// history, so settings that depend on one are not applied.
pub(crate) fn draw(
    logits: &Tensor,
    params: ParamsBuilder,
    seed: u64,
    position: u32,
) -> Result<Vec<Result<u32, RowError>>, Error> {
    let vocab_size = logits.dims().last().copied().unwrap_or(0);
    let rows = Logits::from(logits).checked(vocab_size)?;
    // A tensor of three dimensions must have exactly one position for each sequence.
    if let [batch, _, _] = *logits.dims() {
        Error::check_row_count(rows.rows(), batch)?;
    }
    let plan = Plan::compile(&params.build()?, vocab_size)?;
    let job = |row: usize| {
        let mut key = DrawKey::new(seed, position);
        key.stream = row as u32;
        Job::plain(row, &plan.steps, key)
    };
    let jobs: Vec<_> = (0..rows.rows()).map(job).collect();
    let outcomes = Router::default().run(&rows, &jobs, Goal::Token)?;
    Ok(outcomes.into_iter().map(|outcome| Ok(outcome?.token)).collect())
}
