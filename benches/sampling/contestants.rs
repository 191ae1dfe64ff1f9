//! The sampler as something to time.

use std::hint::black_box;

use anyhow::{Result, bail};
use candle_core::{CpuStorage, Storage, Tensor};
use sampling_engine::{RowEdits, Sampler, SamplingParams, Sequence};

use crate::timing::Contestant;
use crate::workloads;

/// The public call, with new noise each time.
pub fn fused(params: &SamplingParams, row: Tensor, history: &[u32]) -> Result<Contestant<'static>> {
    edited(params, row, history, None)
}

/// As [`fused`], with the caller's edits if there are any.
pub fn edited<'a>(
    params: &SamplingParams,
    row: Tensor,
    history: &[u32],
    edits: Option<RowEdits<'a>>,
) -> Result<Contestant<'a>> {
    let sampler = Sampler::new(row.elem_count());
    let mut sequence = sequence_after(&sampler, params, history)?;
    Ok(Box::new(move || {
        sequence.set_stream(sequence.stream().wrapping_add(1));
        let mut samples = match edits {
            None => sampler.sample(&row, [&sequence])?,
            Some(edits) => sampler.sample_with(&row, [&sequence], &[edits])?,
        };
        black_box(samples.remove(0)?);
        Ok(())
    }))
}

/// One call for all of `logits`, whose rows take turns at these settings.
pub fn batch<'a>(logits: &'a Tensor, settings: &[SamplingParams]) -> Result<Contestant<'a>> {
    let (rows, vocab_size) = logits.dims2()?;
    let sampler = Sampler::new(vocab_size);
    let sequence = |row: usize| {
        // The batch repeats a few real rows, and each must meet every setting.
        let params = &settings[(row + row / settings.len()) % settings.len()];
        let history = workloads::history(&logits.get(row)?.to_vec1()?);
        Ok(sequence_after(&sampler, params, &history)?.fork(row as u32))
    };
    let sequences: Vec<Sequence> = (0..rows).map(sequence).collect::<Result<_>>()?;
    Ok(Box::new(move || {
        let samples = sampler.sample(logits, &sequences)?;
        Ok(samples.into_iter().try_for_each(|sample| sample.map(drop))?)
    }))
}

/// One call for all of `logits`, whose rows take turns at the common settings.
pub fn mixed_batch(logits: &Tensor) -> Result<Contestant<'_>> {
    let settings: Vec<SamplingParams> =
        workloads::all()?.into_iter().map(|workload| workload.params).collect();
    batch(logits, &settings)
}

/// How many tokens the draw is among.
pub fn survivors(params: &SamplingParams, row: &Tensor, history: &[u32]) -> Result<usize> {
    let sampler = Sampler::new(row.elem_count());
    let sequence = sequence_after(&sampler, params, history)?;
    let logits: Vec<f32> = sampler.filtered_logits(row, [&sequence])?.remove(0)?.to_vec1()?;
    Ok(logits.into_iter().filter(|logit| logit.is_finite()).count())
}

pub fn sequence_after(
    sampler: &Sampler,
    params: &SamplingParams,
    history: &[u32],
) -> Result<Sequence> {
    let mut sequence = sampler.sequence(params, &[])?;
    history.iter().try_for_each(|&token| sequence.push(token))?;
    Ok(sequence)
}

/// Lends the very memory that the sampler reads: a copy could be aligned or cached differently.
pub fn with_values<T>(row: &Tensor, borrow: impl FnOnce(&[f32]) -> Result<T>) -> Result<T> {
    match &*row.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::F32(values)) => borrow(values),
        _ => bail!("the row is not f32 on the CPU"),
    }
}
