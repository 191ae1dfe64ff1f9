//! The selectors' cuts and reshaping, and the probability that they learn from.

use std::mem::{Discriminant, discriminant};

use candle_core::Tensor;

use super::per_row;
use crate::Error;
use crate::batch::{Choice, Job};
use crate::filters;
use crate::filters::rows::{column_indices, where_or};
use crate::filters::softmax::Softmax;

pub(super) fn signature(job: &Job<'_>) -> (Discriminant<Choice>, bool) {
    (discriminant(&job.choice), matches!(job.choice, Choice::Mirostat { version: 1, .. }))
}

/// `jobs` is not empty, and all have one signature.
pub(super) fn run(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let states = jobs.iter().filter_map(|job| match job.choice {
        Choice::Mirostat { mu: state, .. } | Choice::Adaptive(state) => Some(state),
        Choice::Plain => None,
    });
    match jobs[0].choice {
        Choice::Plain => Ok(logits.clone()),
        Choice::Mirostat { version: 1, .. } => {
            filters::mirostat_v1(logits, &per_row(states, logits)?)
        }
        Choice::Mirostat { .. } => filters::mirostat_v2(logits, &per_row(states, logits)?),
        Choice::Adaptive(_) => filters::adaptive_p(logits, &per_row(states, logits)?),
    }
}

/// ln p of each row's token, `before` its selector or `after`, whichever the selector asks for.
pub(super) fn log_probabilities(
    before: &Tensor,
    after: &Tensor,
    tokens: &Tensor,
    jobs: &[Job<'_>],
) -> candle_core::Result<Tensor> {
    if jobs.iter().all(|job| job.choice == Choice::Plain) {
        return tokens.zeros_like();
    }
    let is_after = |job: &Job<'_>| matches!(job.choice, Choice::Mirostat { renormalize: true, .. });
    let is_after = Tensor::from_iter(jobs.iter().map(is_after).map(u8::from), tokens.device())?;
    let logits = is_after.unsqueeze(1)?.broadcast_as(after.shape())?.where_cond(after, before)?;
    let softmax = Softmax::of(&logits)?;
    let is_token = column_indices(&logits)?.broadcast_eq(tokens)?;
    where_or(&is_token, &softmax.depths, 0.0)?.sum_keepdim(1)? - softmax.total.log()?
}
