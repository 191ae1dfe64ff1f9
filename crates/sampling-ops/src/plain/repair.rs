//! The repair of invalid values, as transformers' `remove_invalid_values` does it.

use candle_core::Tensor;

use super::rows::{constant, filter_rows, is_nan};
use crate::Error;

/// Turns NaN into 0, and an infinity into the nearest finite number.
///
/// This brings back the tokens that an earlier filter removed, so run it before any mask.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn remove_invalid_values(logits: &Tensor) -> Result<Tensor, Error> {
    let clamped = filter_rows(logits, |logits| Ok(logits.clamp(f32::MIN, f32::MAX)?))?;
    // A GPU cannot launch an op on a batch with no rows.
    if clamped.elem_count() == 0 {
        return Ok(clamped);
    }
    Ok(is_nan(&clamped)?.where_cond(&constant(0.0, &clamped)?, &clamped)?)
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn only_invalid_values_change() {
        let logits = tensor(&[[f32::NAN, f32::INFINITY, GONE, -2.5]]);
        assert_eq!(values(remove_invalid_values(&logits)), [[0.0, f32::MAX, f32::MIN, -2.5]]);
    }
}
