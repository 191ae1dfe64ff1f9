//! The sampler as something to time.

use std::hint::black_box;

use anyhow::{Result, bail};
use candle_core::{CpuStorage, Storage, Tensor};
use sampling_engine::{RowEdits, Sampler, SamplingParams};

use crate::timing::Contestant;

/// The public call, with new noise each time.
pub fn fused<'a>(
    params: &SamplingParams,
    row: Tensor,
    history: &[u32],
    edits: RowEdits<'a>,
) -> Result<Contestant<'a>> {
    let sampler = Sampler::new(row.elem_count());
    let mut sequence = sampler.sequence(params, &[])?;
    history.iter().try_for_each(|&token| sequence.push(token))?;
    Ok(Box::new(move || {
        sequence.set_stream(sequence.stream().wrapping_add(1));
        black_box(sampler.sample_with(&row, [&sequence], &[edits])?.remove(0)?);
        Ok(())
    }))
}

/// Lends the very memory that the sampler reads: a copy could be aligned or cached differently.
pub fn with_values<T>(row: &Tensor, borrow: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
    match &*row.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::F32(values)) => borrow(values),
        _ => bail!("the row is not f32 on the CPU"),
    }
}
