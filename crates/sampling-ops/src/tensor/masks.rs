//! Turning the jobs' masks into tensors and filter calls.

use candle_core::Tensor;

use crate::Error;
use crate::batch::{Job, Masks, is_allowed};
use crate::filters::rows::{only_in_rows, where_or};
use crate::filters::softmax::log_softmax;
use crate::filters::{self, TokenBias};

pub(super) fn apply(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let (device, vocab_size) = (logits.device(), logits.dim(1)?);
    let mut logits = logits.clone();
    if jobs.iter().any(|job| job.starts_normalized) {
        let is_on =
            Tensor::from_iter(jobs.iter().map(|job| u8::from(job.starts_normalized)), device)?;
        let normalized = log_softmax(&logits)?;
        logits = only_in_rows(&is_on.unsqueeze(1)?, &normalized, &logits)?;
    }

    let is_free = |job: &Job<'_>| !matches!(job.masks, Masks::Forced(_));
    if !jobs.iter().all(is_free) {
        let is_free = Tensor::from_iter(jobs.iter().map(|job| u8::from(is_free(job))), device)?;
        logits = where_or(&is_free.unsqueeze(1)?, &logits, 0.0)?;
    }
    let allows_all =
        |job: &Job<'_>| matches!(job.masks, Masks::Edits { allowed: None, bitmask: None, .. });
    if !jobs.iter().all(allows_all) {
        let allowed: Vec<Vec<u32>> =
            jobs.iter().map(|job| allowed_tokens(job, vocab_size)).collect();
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

fn allowed_tokens(job: &Job<'_>, vocab_size: usize) -> Vec<u32> {
    match job.masks {
        Masks::Forced(token) => Vec::from_iter(token),
        Masks::Edits { allowed, bitmask, .. } => {
            let mut ids = allowed.map_or_else(|| (0..vocab_size as u32).collect(), <[u32]>::to_vec);
            ids.retain(|&id| is_allowed(bitmask, id));
            ids
        }
    }
}
