//! Logits stored in a safetensors file.

use std::path::Path;

use anyhow::{Context, Result, bail};
use candle_core::{Device, Tensor};

/// The file's tensor `logits`, as `[rows, vocab]` on the CPU.
pub fn read(path: &Path) -> Result<Tensor> {
    read_matrix(path).with_context(|| format!("cannot read {}", path.display()))
}

fn read_matrix(path: &Path) -> Result<Tensor> {
    let mut tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
    let logits = tensors.remove("logits").context("it has no tensor called logits")?;
    match logits.dims() {
        [_] => Ok(logits.unsqueeze(0)?),
        [_, _] => Ok(logits),
        dims => bail!("its logits have shape {dims:?}, but must be [vocab] or [rows, vocab]"),
    }
}
