//! The length penalty that makes stopping likelier as the output grows.

use candle_core::{DType, Tensor};

use super::rows::{edit_finite, filter_rows, per_token};
use super::{PerRow, kind};
use crate::Error;

/// For each token where `stop_mask` is not 0: z + |z| · (`growth` − 1).
///
/// For `exponential_decay_length_penalty`, `growth` is its factor to the power of the tokens past its start.
/// `stop_mask` is u8, with one row for all or one for each.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `growth` is on another device, or has neither one value nor one for
/// each row. `stop_mask` must be a u8 tensor on the same device, of shape `[vocab]`, `[1, vocab]`
/// or `[rows, vocab]`.
pub fn length_decay(
    logits: &Tensor,
    stop_mask: &Tensor,
    growth: &PerRow<kind::LengthGrowth>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_stop = per_token("stop_mask", stop_mask, DType::U8, logits)?.ne(0u8)?;
        let rise = logits.abs()?.broadcast_mul(&(growth.column(logits)? - 1.0)?)?;
        Ok(edit_finite(logits, &is_stop.where_cond(&(logits + rise)?, logits)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::token_mask;
    use super::super::worked::*;
    use super::*;

    #[test]
    fn stop_tokens_rise_by_their_size_and_a_removed_one_stays_removed() {
        let stop_mask = token_mask(&[[0, 1, 3]], 4, &crate::test_device()).unwrap();
        let logits = tensor(&[[2.0, -2.0, 2.0, GONE]; 3]);
        let changed = length_decay(&logits, &stop_mask, &per_row(&[3.0, 1.0, f32::MAX]));
        let expected =
            [[6.0, 2.0, 2.0, GONE], [2.0, -2.0, 2.0, GONE], [f32::MAX, f32::MAX, 2.0, GONE]];
        assert_eq!(values(changed), expected);
    }
}
