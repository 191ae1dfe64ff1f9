//! How models write tool calls, and which tools a request offers.
//!
//! - `format` has the public description of a model's way of writing, and `families` the built-in ones.
//! - `template` reads the templates in a description, and `notation` the syntax of its arguments.
//! - `chat_template` tells a family from a model's chat template.
//! - `offer` reads a request's `tools` and `tool_choice`.
//!
//! [`reading`](crate::reading) compiles a format and an offer into the machine that follows an output.

pub(crate) mod chat_template;
mod families;
pub(crate) mod format;
pub(crate) mod notation;
pub(crate) mod offer;
pub(crate) mod template;
