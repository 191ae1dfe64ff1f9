//! Sharing tasks between the threads that candle's own ops use.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

/// Locks `mutex`, even if a thread has panicked while holding it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// Whether this thread is running a task of [`for_each`].
    static IS_IN_TASK: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as running tasks, until it is dropped.
struct InTask;

impl InTask {
    fn enter() -> Self {
        IS_IN_TASK.set(true);
        Self
    }
}

impl Drop for InTask {
    fn drop(&mut self) {
        IS_IN_TASK.set(false);
    }
}

/// Calls `run` on each task, in parallel, and returns when all are done.
///
/// A caller that is already on a rayon thread stays on that pool. Any other caller uses candle's
/// pool. Tasks differ in cost, so each thread takes the next one from a shared queue when it is
/// free. A task that calls this function runs the new tasks itself, because the other threads are
/// busy and candle's pool cannot be entered twice.
///
/// # Panics
///
/// If `run` panics, the panic is passed on to the caller.
pub(crate) fn for_each<T: Send>(tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
    // Once any job on candle's pool has panicked, every later use of the pool panics too. The job
    // need not have been one of this crate's. From then on, rayon runs the tasks.
    static IS_POOL_BROKEN: AtomicBool = AtomicBool::new(false);

    if IS_IN_TASK.get() {
        return tasks.for_each(run);
    }
    let queue = Mutex::new(tasks);
    // Taking a task in a closure of its own releases the lock before the task runs.
    let next_task = || lock(&queue).next();
    let drain_queue = || {
        let _in_task = InTask::enter();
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

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_task_runs_its_own_tasks_itself() {
        let done = Mutex::new(0);
        for_each(0..8, |_| {
            let outer = thread::current().id();
            for_each(0..8, |_| {
                assert_eq!(thread::current().id(), outer);
                *lock(&done) += 1;
            });
        });
        assert_eq!(*lock(&done), 64);
    }

    #[test]
    fn a_panic_does_not_keep_later_tasks_on_one_thread() {
        assert!(catch_unwind(|| for_each(0..64, |_| panic!("a task has failed"))).is_err());
        assert!(!IS_IN_TASK.get());
    }
}
