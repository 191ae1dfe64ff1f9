//! Turning the jobs' masks into tensors and filter calls.

use candle_core::Tensor;

use crate::Error;
use crate::batch::{Job, Masks, is_allowed};
use crate::filters::rows::where_or;
use crate::filters::{self, TokenBias};

pub(super) fn apply(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let (device, vocab_size) = (logits.device(), logits.dim(1)?);
    let mut logits = logits.clone();

    let is_free = |job: &Job<'_>| !matches!(job.masks, Masks::Forced(_));
    if !jobs.iter().all(is_free) {
        let is_free = Tensor::from_iter(jobs.iter().map(|job| u8::from(is_free(job))), device)?;
        logits = where_or(&is_free.unsqueeze(1)?, &logits, 0.0)?;
    }
    let allows_all = |job: &Job<'_>| {
        job.plan.allowed.is_none() && matches!(job.masks, Masks::Edits { bitmask: None, .. })
    };
    if !jobs.iter().all(allows_all) {
        let allowed: Vec<Vec<u32>> = jobs.iter().map(allowed_tokens).collect();
        logits =
            filters::allow_tokens(&logits, &filters::token_mask(&allowed, vocab_size, device)?)?;
    }
    let biases: Vec<&[(u32, f32)]> = jobs
        .iter()
        .map(|job| match job.masks {
            Masks::Edits { bias, .. } => bias,
            Masks::Forced(_) => &[],
        })
        .collect();
    if biases.iter().any(|bias| !bias.is_empty()) {
        logits = filters::logit_bias(&logits, &TokenBias::new(&biases, vocab_size, device)?)?;
    }
    filters::resolve_infinities(&logits)
}

fn allowed_tokens(job: &Job<'_>) -> Vec<u32> {
    match job.masks {
        Masks::Forced(token) => Vec::from_iter(token),
        Masks::Edits { bitmask, .. } => {
            let every_token = || (0..job.plan.vocab_size as u32).collect();
            let mut ids = job.plan.allowed.clone().unwrap_or_else(every_token);
            ids.retain(|&id| is_allowed(bitmask, id));
            ids
        }
    }
}
