//! The arithmetic behind the engine's stand-ins for the sampling in candle-transformers.

use candle_core::{DType, Device, Result, Tensor};

use crate::device::empty;
use crate::plain::rows::quotient;
use crate::program::RowFault;

/// The softmax of a `[vocab]` row at `temperature`, on the host, or the fault of a row that holds a NaN.
///
/// # Errors
///
/// The row cannot be read from its device.
pub fn tempered_probabilities(
    row: &Tensor,
    temperature: f32,
) -> Result<std::result::Result<Vec<f32>, RowFault>> {
    let on_host = row.force_contiguous()?.to_device(&Device::Cpu)?;
    let mut values: Vec<f32> = on_host.to_dtype(DType::F32)?.to_vec1()?;
    if let Some(token) = values.iter().position(|logit| logit.is_nan()) {
        return Ok(Err(RowFault::NaN(token as u32)));
    }
    let max = values.iter().copied().fold(f32::MIN, f32::max);
    for value in &mut values {
        // The formula would give NaN for a maximum of +∞, or at a temperature of 0.
        *value = if *value == max { 1.0 } else { ((*value - max) / temperature).exp() };
    }
    let total = values.iter().copied().map(f64::from).sum::<f64>().max(1.0) as f32;
    for value in &mut values {
        *value /= total;
    }
    Ok(Ok(values))
}

/// Divides the positive logits of `tokens` by `penalty`, and multiplies the negative ones. `logits` is `[vocab]`.
///
/// Unlike the filter, which goes over the whole row, this reads and writes only those tokens.
///
/// # Errors
///
/// `logits` has another shape, or its device fails.
pub fn penalize_tokens(logits: &Tensor, penalty: f32, tokens: &[u32]) -> Result<Tensor> {
    let vocab_size = logits.dims1()?;
    if vocab_size == 0 {
        return empty(0, DType::F32, logits.device());
    }
    let logits = logits.to_dtype(DType::F32)?.contiguous()?;
    let mut ids = tokens.to_vec();
    ids.retain(|&id| (id as usize) < vocab_size);
    ids.sort_unstable();
    ids.dedup();
    if ids.is_empty() {
        return Ok(logits);
    }
    let ids = Tensor::new(ids, logits.device())?;
    let penalty = Tensor::new(&[penalty], logits.device())?;
    let seen = logits.index_select(&ids, 0)?;
    let penalized =
        seen.ge(0f32)?.where_cond(&quotient(&seen, &penalty)?, &seen.broadcast_mul(&penalty)?)?;
    logits.scatter(&ids, &penalized, 0)
}
