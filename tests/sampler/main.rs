//! The sampler through its public surface, on both paths.

mod batches;
mod beams;
mod compat;
mod draws;
mod edits;
mod engine;
mod filters;
mod groups;
mod guided;
mod judge;
mod limits;
mod logprobs;
mod masks;
mod properties;
mod reference;
mod selectors;
mod simulation;
mod snapshots;
mod speculation;
mod state;
mod stateless;
mod stops;
mod strategies;
mod text;
mod toy;

use candle_core::{Device, Tensor};
use sampling_engine::{Dialect, Sampler, SamplingParams, SamplingPath};

const PATHS: [SamplingPath; 2] = [SamplingPath::Fused, SamplingPath::Tensor];
const GONE: f32 = f32::NEG_INFINITY;

fn samplers(vocab_size: usize) -> [Sampler; 2] {
    PATHS.map(|path| Sampler::builder(vocab_size).path(path).build())
}

fn params(yaml: &str) -> SamplingParams {
    SamplingParams::parse(yaml, Dialect::Native).unwrap().params
}

fn tensor(values: impl candle_core::NdArray) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

fn real_logits(name: &str) -> Tensor {
    let path = format!("{}/tests/data/logits/{name}.safetensors", env!("CARGO_MANIFEST_DIR"));
    runner::logits_file::read(path.as_ref()).unwrap()
}
