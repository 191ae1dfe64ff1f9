//! The ways of running jobs. None of them knows another: the [`router`] chooses among them.

pub(crate) mod cpu;
pub(crate) mod gpu;
pub(crate) mod router;
pub(crate) mod sharded;
mod tensor;
mod weighing;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
