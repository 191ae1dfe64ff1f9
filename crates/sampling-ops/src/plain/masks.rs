//! Allowed and banned tokens.

use candle_core::{DType, Device, Tensor};
use sampling_params::range;

use super::rows::{filter_rows, keep_only, per_token};
use crate::Error;
use crate::device::upload;

/// Makes a mask for [`allow_tokens`] or [`ban_tokens`]. It is a u8 tensor of shape
/// `[rows, vocab_size]` that is 1 at each row's ids and 0 elsewhere.
///
/// # Errors
///
/// Fails if `vocab_size` is 0 or above 2²⁴, or if an id is not below it.
pub fn token_mask(
    rows: &[impl AsRef<[u32]>],
    vocab_size: usize,
    device: &Device,
) -> Result<Tensor, Error> {
    range::check_vocab_size(vocab_size)?;
    let mut mask = vec![0u8; rows.len() * vocab_size];
    for (row, ids) in mask.chunks_mut(vocab_size).zip(rows) {
        for &id in ids.as_ref() {
            range::check_token("the mask", id, vocab_size)?;
            row[id as usize] = 1;
        }
    }
    Ok(upload(mask, (rows.len(), vocab_size), device)?)
}

/// Removes the tokens where `mask` is 0. The mask has one row for all rows of logits, or one for
/// each.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mask` is not a u8 tensor on the same device, of shape `[vocab]`,
/// `[1, vocab]` or `[rows, vocab]`.
pub fn allow_tokens(logits: &Tensor, mask: &Tensor) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_allowed = per_token("mask", mask, DType::U8, logits)?.ne(0u8)?;
        Ok(keep_only(logits, &is_allowed)?)
    })
}

/// Removes the tokens where `mask` is not 0. The mask has one row for all rows of logits, or one
/// for each.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mask` is not a u8 tensor on the same device, of shape `[vocab]`,
/// `[1, vocab]` or `[rows, vocab]`.
pub fn ban_tokens(logits: &Tensor, mask: &Tensor) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_allowed = per_token("mask", mask, DType::U8, logits)?.eq(0u8)?;
        Ok(keep_only(logits, &is_allowed)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn a_mask_allows_or_bans_its_tokens() {
        let mask = token_mask(&[vec![0, 3], vec![2]], 4, &crate::test_device()).unwrap();
        assert_eq!(kept(allow_tokens(&four_tokens(2), &mask)), [vec![0, 3], vec![2]]);
        assert_eq!(kept(ban_tokens(&four_tokens(2), &mask)), [vec![1, 2], vec![0, 1, 3]]);
    }
}
