//! Temperature, and greedy decoding as its limit.

use candle_core::Tensor;
use sampling_params::range::GREEDY_BELOW;

use super::rows::{edit_finite, filter_rows, first_rank, is_finite, keep_only, quotient, where_or};
use super::{PerRow, kind};
use crate::Error;

/// Divides each logit z by the temperature T. A row with T below 0.00001 keeps only its first rank,
/// as with [`greedy`].
///
/// If dividing a row's maximum would overflow, the row becomes (z − max) / T, which is the same
/// distribution.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `temperature` is on another device, or has neither one value nor one
/// for each row.
pub fn temperature(
    logits: &Tensor,
    temperature: &PerRow<kind::Temperature>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let column = temperature.column(logits)?;
        if temperature.all(|value| value >= 1.0) {
            // No quotient is larger than its logit, so none can overflow.
            Ok(quotient(logits, &column)?)
        } else if temperature.all(|value| value >= GREEDY_BELOW) {
            Ok(divide(logits, &column)?)
        } else {
            Ok(divide_or_choose(logits, &column)?)
        }
    })
}

/// Divides each row by its value in the column `divisor`, and keeps the finite logits finite.
fn divide(logits: &Tensor, divisor: &Tensor) -> candle_core::Result<Tensor> {
    let max = logits.max_keepdim(1)?;
    // On masks, a < b means "b and not a": the maximum is finite, and its quotient is not.
    let overflows = is_finite(&(&max / divisor)?)?.lt(&is_finite(&max)?)?;
    let shift = where_or(&overflows, &max, 0.0)?;
    edit_finite(logits, &quotient(&logits.broadcast_sub(&shift)?, divisor)?)
}

/// Divides each row by its value in the column `temperature`, or keeps only its first rank if that
/// value is greedy.
pub(super) fn divide_or_choose(
    logits: &Tensor,
    temperature: &Tensor,
) -> candle_core::Result<Tensor> {
    let is_sampled = temperature.ge(GREEDY_BELOW)?;
    let divided = divide(logits, &where_or(&is_sampled, temperature, 1.0)?)?;
    keep_only(&divided, &first_rank(logits)?.broadcast_maximum(&is_sampled)?)
}

/// Keeps only the first rank, with its logit unchanged.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn greedy(logits: &Tensor) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| Ok(keep_only(logits, &first_rank(logits)?)?))
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn each_row_is_divided_or_greedy() {
        let logits = tensor(&[[1.0, 3.0, 3.0, GONE]; 2]);
        let divided = temperature(&logits, &per_row(&[0.5, 0.0]));
        assert_eq!(values(divided), [[2.0, 6.0, 6.0, GONE], [GONE, 3.0, GONE, GONE]]);
        assert_eq!(kept(greedy(&logits)), [[1], [1]]);
    }

    #[test]
    fn huge_logits_are_shifted_and_all_survive() {
        let divided = temperature(&tensor(&[[3e38, 2e38, -3e38]]), &per_row(&[0.5]));
        assert_eq!(values(divided), [[0.0, (2e38 - 3e38) * 2.0, f32::MIN]]);
    }
}
