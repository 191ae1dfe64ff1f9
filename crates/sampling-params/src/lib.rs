//! The settings of a sampling request: their types, their validation, and the dialects of other
//! engines. `sampling-engine` re-exports all of it.
//!
//! ```
//! use sampling_params::{Dialect, SamplingParams};
//!
//! let parsed = SamplingParams::parse(r#"{"temperature": 0.8, "top_p": 0.95}"#, Dialect::Native)?;
//! let built = SamplingParams::builder().temperature(0.8).top_p(0.95).build()?;
//! assert_eq!(parsed.params, built);
//! # Ok::<(), sampling_params::ParamsError>(())
//! ```
//!
//! The `candle` feature adds one thing: errors convert to candle's with `?`.

#![forbid(unsafe_code)]

mod dialect;
mod document;
mod error;
mod field;
mod grammar;
mod layer;
mod modes;
mod order;
mod params;
mod stage;
mod steps;
mod stored;
mod validate;
mod value;
mod warning;

// For the other two crates only, and outside the stability promise.
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod range;

pub use dialect::Dialect;
pub use error::ParamsError;
#[doc(hidden)]
pub use grammar::Grammar;
pub use grammar::JsonSchema;
pub use layer::{Layer, Parsed};
pub use modes::{EarlyStopping, LogprobsMode, TopCount};
pub use params::{ParamsBuilder, SamplingParams, Seed};
pub use stage::Stage;
pub use warning::Warning;
