//! Sharing tasks between the threads that candle's own ops use.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

/// Locks `mutex`, even if a thread has panicked while holding it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `run` on each task, in parallel, and returns when all are done.
///
/// A caller that is already on a rayon thread stays on that pool. Any other caller uses candle's
/// pool. Tasks differ in cost, so each thread takes the next one from a shared queue when it is
/// free.
///
/// # Panics
///
/// If `run` panics, the panic is passed on to the caller.
pub(crate) fn for_each<T: Send>(tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
    // Once any job on candle's pool has panicked, every later use of the pool panics too. The job
    // need not have been one of this crate's. From then on, rayon runs the tasks.
    static IS_POOL_BROKEN: AtomicBool = AtomicBool::new(false);

    let queue = Mutex::new(tasks);
    // Taking a task in a closure of its own releases the lock before the task runs.
    let next_task = || lock(&queue).next();
    let drain_queue = || {
        while let Some(task) = next_task() {
            run(task);
        }
    };

    if rayon::current_thread_index().is_none() && !IS_POOL_BROKEN.load(Relaxed) {
        // A task's panic is caught on its thread and resumed here, so it does not break the pool.
        let task_panic = Mutex::new(None);
        let work = |_| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(drain_queue)) {
                *lock(&task_panic) = Some(payload);
            }
        };
        let run_on_pool = || candle_core::utils::barrier_pool().execute(work);
        if catch_unwind(AssertUnwindSafe(run_on_pool)).is_ok() {
            if let Some(payload) = lock(&task_panic).take() {
                resume_unwind(payload);
            }
            return;
        }
        IS_POOL_BROKEN.store(true, Relaxed);
    }
    (0..rayon::current_num_threads()).into_par_iter().for_each(|_| drain_queue());
}
