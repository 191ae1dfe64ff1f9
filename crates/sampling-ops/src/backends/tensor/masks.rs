//! Turning the jobs' masks into tensors and filter calls.

use candle_core::Tensor;

use crate::Error;
use crate::plain::softmax::log_softmax;
use crate::plain::{self, TokenBias};
use crate::program::{Job, Masks, is_allowed};

/// Applies each job's masks and biases to its row, and then resolves the infinities. The jobs share
/// a signature, so the first one says whether they are all forced, or all start normalised.
pub(super) fn apply(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let device = logits.device();
    let vocab_size = logits.dim(1)?;
    let mut logits = if let Masks::Forced(_) = jobs[0].masks {
        // A forced token's logit is 0, and the mask below removes every other token.
        logits.zeros_like()?
    } else if jobs[0].starts_normalized {
        log_softmax(logits)?
    } else {
        logits.clone()
    };

    let allows_all =
        |job: &Job<'_>| matches!(job.masks, Masks::Edits { allowed: None, bitmask: None, .. });
    if !jobs.iter().all(allows_all) {
        let allowed: Vec<Vec<u32>> =
            jobs.iter().map(|job| allowed_tokens(job, vocab_size)).collect();
        let mask = plain::token_mask(&allowed, vocab_size, device)?;
        logits = plain::allow_tokens(&logits, &mask)?;
    }

    let biases: Vec<&[(u32, f32)]> = jobs.iter().map(Job::bias).collect();
    if biases.iter().any(|bias| !bias.is_empty()) {
        logits = plain::logit_bias(&logits, &TokenBias::new(&biases, vocab_size, device)?)?;
    }
    plain::resolve_infinities(&logits)
}

/// Returns the ids that pass a job's masks, in ascending order.
fn allowed_tokens(job: &Job<'_>, vocab_size: usize) -> Vec<u32> {
    match job.masks {
        Masks::Forced(token) => Vec::from_iter(token),
        Masks::Edits { allowed, bitmask, .. } => {
            let mut ids = match allowed {
                Some(ids) => ids.to_vec(),
                None => (0..vocab_size as u32).collect(),
            };
            ids.retain(|&id| is_allowed(bitmask, id));
            ids
        }
    }
}
