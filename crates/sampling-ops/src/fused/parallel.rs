//! Spreading a batch's rows over threads.

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::batch::Job;

/// With fewer logits than this in the batch, waking another thread takes longer than the work.
const PARALLEL_FROM_LOGITS: usize = 1 << 18;

/// Calls `run` with each job and its equal share of `output`.
pub(super) fn for_each_job<T: Send>(
    jobs: &[Job<'_>],
    columns: usize,
    output: &mut [T],
    run: impl Fn(&Job<'_>, &mut [T]) + Sync,
) {
    let Some(share) = output.len().checked_div(jobs.len()) else {
        return;
    };
    if jobs.len() == 1 || jobs.len().saturating_mul(columns) < PARALLEL_FROM_LOGITS {
        jobs.iter().zip(output.chunks_mut(share)).for_each(|(job, slot)| run(job, slot));
    } else if rayon::current_thread_index().is_some() {
        jobs.par_iter().zip(output.par_chunks_mut(share)).for_each(|(job, slot)| run(job, slot));
    } else {
        // Rows differ in cost, so each thread takes the next one when it is free.
        let queue = Mutex::new(jobs.iter().zip(output.chunks_mut(share)));
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        candle_core::utils::barrier_pool().execute(|_| {
            while let Some((job, slot)) = next() {
                run(job, slot);
            }
        });
    }
}
