//! The sampler through its public surface, on both paths, and on a GPU if the build has one.

mod batches;
mod beams;
mod compat;
mod draws;
mod edits;
mod engine;
mod filters;
mod groups;
mod guided;
mod kernels;
mod limits;
mod logprobs;
mod masks;
mod properties;
mod selectors;
mod sharded;
mod simulation;
mod snapshots;
mod speculation;
mod state;
mod stateless;
mod stops;
mod text;
mod toy;

use candle_core::Tensor;
use sampling_engine::{Dialect, Sampler, SamplingParams, SamplingPath};
use sampling_ops::test_device;

/// With the `emulator` feature, every test runs on the GPU kernel and then the CPU's.
#[cfg(feature = "emulator")]
const PATHS: [SamplingPath; 2] = [SamplingPath::Emulated, SamplingPath::Host];
#[cfg(not(feature = "emulator"))]
const PATHS: [SamplingPath; 2] = [SamplingPath::Fused, SamplingPath::Tensor];
const FUSED: SamplingPath = PATHS[0];
const GONE: f32 = f32::NEG_INFINITY;

fn samplers(vocab_size: usize) -> [Sampler; 2] {
    PATHS.map(|path| Sampler::builder(vocab_size).path(path).build())
}

fn params(yaml: &str) -> SamplingParams {
    SamplingParams::parse(yaml, Dialect::Native).unwrap().params
}

fn tensor(values: impl candle_core::NdArray) -> Tensor {
    Tensor::new(values, &test_device()).unwrap()
}

fn real_logits(name: &str) -> Tensor {
    let path = format!("{}/tests/data/logits/{name}.safetensors", env!("CARGO_MANIFEST_DIR"));
    runner::logits_file::read(path.as_ref()).unwrap().to_device(&test_device()).unwrap()
}
