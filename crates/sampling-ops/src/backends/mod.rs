//! The ways of running jobs. None of them knows another: the [`router`] chooses among them.

pub(crate) mod cpu;
pub(crate) mod gpu;
pub(crate) mod router;
pub(crate) mod sharded;
pub(crate) mod tensor;
pub(crate) mod weighing;

use crate::threads::lock;
