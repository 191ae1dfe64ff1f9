//! DRY, "don't repeat yourself", by Philipp Emanuel Weidmann, from text-generation-webui.

use std::collections::HashSet;

use candle_core::{DType, Device, Tensor};
use sampling_params::range;

use super::repeats::unbroken_continuations;
use super::rows::{edit_finite, filter_rows, per_token, where_or};
use super::{PerRow, kind};
use crate::Error;
use crate::device::upload;

/// Makes the `lengths` for [`dry`], a u32 tensor of shape `[rows, vocab_size]`.
///
/// A token's entry is the length of the longest suffix of the row's history that has occurred
/// before with that token after it. A suffix holds none of the `breakers`, and a breaker's own
/// entry is 0. Ids past the vocabulary have no entry, but match like any other inside a suffix.
///
/// # Errors
///
/// Fails if `vocab_size` is 0 or above 2²⁴, or if a breaker is not below it.
pub fn repeat_lengths(
    histories: &[impl AsRef<[u32]>],
    breakers: &[u32],
    vocab_size: usize,
    device: &Device,
) -> Result<Tensor, Error> {
    range::check_vocab_size(vocab_size)?;
    for &id in breakers {
        range::check_token("breakers", id, vocab_size)?;
    }
    let breakers: HashSet<u32> = breakers.iter().copied().collect();
    let mut lengths = vec![0u32; histories.len() * vocab_size];
    for (row, history) in lengths.chunks_mut(vocab_size).zip(histories) {
        let repeats = unbroken_continuations(history.as_ref(), 1, |id| breakers.contains(&id));
        for (id, length) in repeats {
            if let Some(slot) = row.get_mut(id as usize) {
                *slot = length;
            }
        }
    }
    Ok(upload(lengths, (histories.len(), vocab_size), device)?)
}

/// Penalises the tokens that would continue a repeat, the more the longer that repeat is.
///
/// A token whose length L is at least `allowed` loses `multiplier` · `base`^(L − `allowed`) from
/// its logit. `lengths` comes from [`repeat_lengths`], and has one row for all rows of logits or
/// one for each.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `multiplier`, `base` or `allowed` is on another device, or has neither
/// one value nor one for each row. `lengths` must be a u32 tensor on the same device, of shape
/// `[vocab]`, `[1, vocab]` or `[rows, vocab]`.
pub fn dry(
    logits: &Tensor,
    lengths: &Tensor,
    multiplier: &PerRow<kind::DryMultiplier>,
    base: &PerRow<kind::DryBase>,
    allowed: &PerRow<kind::DryAllowedLength>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let lengths = per_token("lengths", lengths, DType::U32, logits)?.to_dtype(DType::F32)?;
        let excess = lengths.broadcast_sub(&allowed.column(logits)?)?;
        let log_base = base.column(logits)?.log()?;
        let growth = excess.broadcast_mul(&log_base)?.exp()?.minimum(f32::MAX)?;
        // An excess of 0 gives a growth of exactly 1, whatever the logarithm of the base is.
        let growth = where_or(&excess.gt(0f32)?, &growth, 1.0)?;
        let penalty = growth.broadcast_mul(&multiplier.column(logits)?)?.minimum(f32::MAX)?;
        let penalty = where_or(&excess.ge(0f32)?, &penalty, 0.0)?;
        Ok(edit_finite(logits, &(logits - penalty)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn longer_repeats_cost_more_and_breakers_end_them() {
        let history = [0, 1, 2, 3, 1, 2, 1, 0, 1, 2];
        let penalize = |breakers: &[u32]| {
            let lengths = repeat_lengths(&[history], breakers, 4, &crate::test_device()).unwrap();
            dry(&tensor(&[[0.0; 4]]), &lengths, &per_row(&[0.5]), &per_row(&[3.0]), &per_row(&[2]))
        };
        assert_close(penalize(&[]), &[&[0.0, -0.5, 0.0, -1.5]]);
        assert_close(penalize(&[0]), &[&[0.0, -0.5, 0.0, -0.5]]);
        assert_close(penalize(&[3]), &[&[0.0, -0.5, 0.0, 0.0]]);
    }
}
