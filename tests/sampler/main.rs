//! The sampler through its public surface, on both paths, and on a GPU if the build has one.

mod banned_strings;
mod batches;
mod beams;
mod changed_limits;
mod compat;
mod compiling;
mod custom;
mod decoders;
mod deep_grammars;
mod default_budgets;
mod draft_rows;
mod draws;
mod edits;
mod engine;
mod extras;
mod filters;
mod gbnf;
mod grammar_tokens;
mod groups;
mod groups_ahead;
mod groups_drafted;
mod guidance;
mod guided;
mod head;
mod head_bounds;
mod head_rows;
mod isolation;
mod kernels;
mod limits;
mod logprobs;
mod masks;
mod needs;
mod pending;
mod pinned;
mod properties;
mod real_text;
mod released_snapshots;
mod replay;
mod selectors;
mod sharded;
mod simulation;
mod snapshots;
mod speculation;
mod state;
mod stateless;
mod stops;
mod submitted;
mod text;
mod thinking;
mod threads;
mod tiny_tokenizer;
mod tools;
mod toy;
mod watermarks;
mod wide_rows;
mod worked_examples;

use std::borrow::Borrow;

use candle_core::{Device, NdArray, Tensor};
use sampling_engine::{Dialect, RowEdits, Sampler, SamplingParams, SamplingPath, Sequence};
use sampling_ops::{is_stand_in, test_device};

#[cfg(feature = "emulator")]
const FUSED: SamplingPath = SamplingPath::Emulated;
#[cfg(not(feature = "emulator"))]
const FUSED: SamplingPath = SamplingPath::Fused;
const GONE: f32 = f32::NEG_INFINITY;

/// Whether the GPU kernel runs on the CPU, where a test can afford fewer draws.
fn is_emulated() -> bool {
    cfg!(feature = "emulator") || is_stand_in()
}

/// Whether [`FUSED`] runs the GPU kernel, and not the CPU's.
fn has_gpu_kernel() -> bool {
    cfg!(feature = "emulator") || !test_device().is_cpu()
}

/// The kernel, and the definition in tensor ops.
fn paths() -> [SamplingPath; 2] {
    [FUSED, SamplingPath::Tensor]
}

/// A GPU kernel that does not work fails the test, where a user's sampler would use the host.
fn samplers(vocab_size: usize) -> [Sampler; 2] {
    let samplers = paths().map(|path| Sampler::builder(vocab_size).path(path).build());
    samplers[0].warm_up(&test_device()).unwrap();
    samplers
}

fn params(yaml: &str) -> SamplingParams {
    SamplingParams::parse(yaml, Dialect::Native).unwrap().params
}

/// What a sequence would draw from. All is removed if its row has no token.
fn filtered(
    sampler: &Sampler,
    logits: &Tensor,
    sequence: &Sequence,
    edits: RowEdits<'_>,
) -> Vec<f32> {
    let row = sampler.filtered_logits_with(logits, [sequence], &[edits]).unwrap().remove(0);
    row.map_or_else(|_| vec![GONE; sampler.vocab_size()], |row| row.to_vec1().unwrap())
}

/// On the test device.
fn tensor(values: impl NdArray) -> Tensor {
    uploaded(&on_host(values))
}

fn on_host(values: impl NdArray) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

/// A view keeps its offset and strides. The upload has landed, so any thread can use it.
fn uploaded(tensor: &Tensor) -> Tensor {
    let uploaded = tensor.to_device(&test_device()).unwrap();
    uploaded.device().synchronize().unwrap();
    uploaded
}

fn downloaded(tensor: &Tensor) -> Tensor {
    tensor.to_device(&Device::Cpu).unwrap()
}

fn stacked(rows: impl IntoIterator<Item = impl Borrow<Tensor>>) -> Tensor {
    let rows: Vec<Tensor> = rows.into_iter().map(|row| downloaded(row.borrow())).collect();
    uploaded(&Tensor::stack(&rows, 0).unwrap())
}

fn real_logits(name: &str) -> Tensor {
    let path = format!("tests/data/logits/{name}.safetensors");
    uploaded(&runner::logits_file::read(path.as_ref()).unwrap())
}
