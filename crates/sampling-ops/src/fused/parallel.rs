//! Spreading a batch's rows over threads.

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::batch::Job;

/// With fewer logits than this in the batch, waking another thread takes longer than the work.
const PARALLEL_FROM_LOGITS: usize = 1 << 18;

/// The jobs' records, one after the other. `run` gets each job with its record, filled with −∞.
pub(super) fn map_jobs(
    jobs: &[Job<'_>],
    columns: usize,
    record_len: impl Fn(&Job<'_>) -> usize + Sync,
    run: impl Fn(&Job<'_>, &mut [f32]) + Sync,
) -> Vec<f32> {
    let mut output = vec![f32::NEG_INFINITY; jobs.iter().map(&record_len).sum()];
    let mut unassigned = output.as_mut_slice();
    let work =
        jobs.iter().filter_map(|job| Some((job, unassigned.split_off_mut(..record_len(job))?)));

    if jobs.len() == 1 || jobs.len().saturating_mul(columns) < PARALLEL_FROM_LOGITS {
        work.for_each(|(job, record)| run(job, record));
    } else if rayon::current_thread_index().is_some() {
        work.collect::<Vec<_>>().into_par_iter().for_each(|(job, record)| run(job, record));
    } else {
        // Rows differ in cost, so each thread takes the next one when it is free.
        let queue = Mutex::new(work);
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        candle_core::utils::barrier_pool().execute(|_| {
            while let Some((job, record)) = next() {
                run(job, record);
            }
        });
    }
    output
}
