//! The native parameters. [`declared`] lists them, and the other modules check, store and compile
//! them.

mod answer;
pub(crate) mod declared;
pub(crate) mod field;
pub(crate) mod grammar;
pub(crate) mod json;
mod macros;
pub(crate) mod modes;
pub(crate) mod native;
mod order;
pub mod plan;
pub mod range;
mod records;
pub(crate) mod repetition;
mod steps;
pub(crate) mod tools;
mod validate;
pub(crate) mod warning;
pub(crate) mod watermarks;
