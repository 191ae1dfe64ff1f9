//! The penalty that favours the tokens of an encoder's input.

use candle_core::{DType, Tensor};

use super::rows::{edit_finite, filter_rows, per_token, quotient};
use super::{PerRow, kind};
use crate::Error;

/// For each token whose count is not 0: z · r if z > 0, and otherwise z / r. Above 1, this favours those tokens.
///
/// `counts` is u32, with one row for all or one for each, and covers the source text.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `penalty` is on another device, or has neither one value nor one for
/// each row. `counts` must be a u32 tensor on the same device, of shape `[vocab]`, `[1, vocab]` or
/// `[rows, vocab]`.
pub fn encoder_repetition_penalty(
    logits: &Tensor,
    counts: &Tensor,
    penalty: &PerRow<kind::EncoderRepetitionPenalty>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_in_source = per_token("counts", counts, DType::U32, logits)?.gt(0u32)?;
        // Metal reads a subnormal divisor as 0, and 0 / 0 would be NaN.
        let penalty = penalty.column(logits)?.maximum(f32::MIN_POSITIVE)?;
        let favoured = logits
            .gt(0f32)?
            .where_cond(&logits.broadcast_mul(&penalty)?, &quotient(logits, &penalty)?)?;
        Ok(edit_finite(logits, &is_in_source.where_cond(&favoured, logits)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::token_counts;
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_sources_tokens_rise_by_their_sign() {
        let counts = token_counts(&[[0, 0, 1, 3]], 4, &crate::test_device()).unwrap();
        let logits = tensor(&[[4.0, -4.0, 4.0, GONE]; 2]);
        let changed = encoder_repetition_penalty(&logits, &counts, &per_row(&[2.0, 1.0]));
        assert_eq!(values(changed), [[8.0, -2.0, 4.0, GONE], [4.0, -4.0, 4.0, GONE]]);
    }
}
