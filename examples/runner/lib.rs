//! A small model runner for the examples: everything around the sampler that a real one has.

pub mod answer;
pub mod chat;
pub mod files;
pub mod flags;
pub mod generation;
pub mod gguf;
mod hub;
pub mod job;
pub mod llama;
pub mod logits_file;
pub mod model;
pub mod network;
pub mod printer;
pub mod report;
pub mod serving;
pub mod source;
pub mod stock;

/// Compiles and runs the Rust in the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../crates/sampling-engine/README.md")]
#[doc = include_str!("../../docs/embedding.md")]
#[doc = include_str!("../../docs/filters.md")]
#[doc = include_str!("../../docs/logits-processor.md")]
#[doc = include_str!("../../docs/gpu.md")]
#[doc = include_str!("../../docs/guided.md")]
#[doc = include_str!("../../docs/openai.md")]
#[doc = include_str!("../../docs/parameters.md")]
#[doc = include_str!("../../docs/serving.md")]
#[doc = include_str!("../../docs/sharding.md")]
#[doc = include_str!("../../docs/speculation.md")]
#[doc = include_str!("../../docs/tools.md")]
struct Manual;
