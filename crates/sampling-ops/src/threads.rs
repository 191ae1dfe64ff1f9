//! Sharing tasks between the threads that candle's own ops use.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the tasks on the current rayon pool if there is one, and otherwise on candle's. They differ in
/// cost, so each thread takes the next one when it is free.
pub(crate) fn for_each<T: Send>(tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
    // Once a job on candle's pool has panicked, whoever's it was, every later use of the pool panics.
    static IS_POOL_BROKEN: AtomicBool = AtomicBool::new(false);
    let (queue, panic) = (Mutex::new(tasks), Mutex::new(None));
    let next = || lock(&queue).next();
    if rayon::current_thread_index().is_none() && !IS_POOL_BROKEN.load(Relaxed) {
        let work = |_| {
            let worked = catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(next).for_each(&run)));
            worked.unwrap_or_else(|payload| *lock(&panic) = Some(payload));
        };
        match catch_unwind(AssertUnwindSafe(|| candle_core::utils::barrier_pool().execute(work))) {
            Ok(()) => return lock(&panic).take().map_or((), |payload| resume_unwind(payload)),
            Err(_) => IS_POOL_BROKEN.store(true, Relaxed),
        }
    }
    (0..rayon::current_num_threads())
        .into_par_iter()
        .for_each(|_| std::iter::from_fn(next).for_each(&run));
}
