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
//! The `yaml` and `toml` features, which are on by default, read those formats. With the `candle`
//! feature, errors convert to candle's with `?`.

#![warn(clippy::missing_errors_doc)]
#![forbid(unsafe_code)]

mod dialect;
mod document;
mod error;
mod params;

pub use dialect::Dialect;
pub use dialect::layer::{Layer, Parsed};
pub use document::Format;
pub use error::ParamsError;
pub use params::declared::{ParamsBuilder, SamplingParams, Stage};
pub use params::modes::{EarlyStopping, JsonSchema, LogprobsMode, Seed, TopCount};
pub use params::records::RepetitionDetection;
pub use params::tools::{JsonText, ToolChoice};
pub use params::warning::Warning;
pub use params::watermarks::{ContextScope, GreenList, KeyedGumbel, SynthId, WatermarkingConfig};
// For the other two crates only, and outside the stability promise.
#[doc(hidden)]
pub use params::{declared::RANGES, grammar::Grammar, plan, range};
