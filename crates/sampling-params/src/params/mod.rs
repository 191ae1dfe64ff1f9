//! The native parameters: [`declared`] lists them, and the rest checks, stores and compiles them.

pub(crate) mod declared;
pub(crate) mod field;
pub(crate) mod grammar;
mod macros;
pub(crate) mod modes;
pub(crate) mod native;
mod order;
pub mod plan;
pub mod range;
pub(crate) mod records;
mod steps;
pub(crate) mod tools;
mod validate;
pub(crate) mod warning;
pub(crate) mod watermarks;
