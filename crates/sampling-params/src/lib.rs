//! The settings of a sampling request: their types, their validation, and the dialects of other
//! engines. `sampling-engine` re-exports these types, so a program that samples needs only that
//! crate.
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
//! The `yaml` and `toml` features, which are on by default, read those formats. With the `candle`
//! feature, errors convert to candle's with `?`.

#![warn(clippy::missing_errors_doc)]
#![forbid(unsafe_code)]

mod dialect;
mod document;
mod error;
mod params;
mod redact;

pub use dialect::Dialect;
pub use dialect::layer::{Layer, Parsed};
pub use document::{Format, Modelfile};
pub use error::ParamsError;
pub use params::declared::{AnswerSettings, ParamsBuilder, SamplingParams, Stage};
pub use params::json::{JsonSchema, JsonText};
pub use params::modes::{EarlyStopping, LogprobsMode, Seed, TopCount};
pub use params::repetition::RepetitionDetection;
pub use params::tools::ToolChoice;
pub use params::warning::Warning;
pub use params::watermarks::{ContextScope, GreenList, KeyedGumbel, SynthId, WatermarkingConfig};
// These items are public only so that `sampling-ops` and `sampling-engine` can use them. They can
// change in any release.
#[doc(hidden)]
pub use dialect::{request_body::RequestBody, spellings::Spellings};
#[doc(hidden)]
pub use params::{declared::RANGES, grammar::Grammar, plan, range};
#[doc(hidden)]
pub use redact::in_message as without_watermark_keys;

/// Runs the README's example as a doctest.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ParamsReadme;
