//! Quadratic and cubic smoothing, by kalomaze, from text-generation-webui.

use candle_core::Tensor;

use super::rows::{below_max, edit_finite, filter_rows, only_in_rows};
use super::{PerRow, kind};
use crate::Error;

/// Smoothing raises each z − max to at least this value, so that its cube stays finite.
pub(crate) const DEEPEST: f32 = -1e12;

/// Reshapes each logit by the square and the cube of its distance from the maximum.
///
/// With d = z − max, f the `factor` and c the `curve`, the new logit is max − f·(3 − c)/2·d² + f·(c
/// − 1)/2·d³. A curve above 3 lifts close rivals above the first rank.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `factor` or `curve` is on another device, or has neither one value nor
/// one for each row.
pub fn smoothing(
    logits: &Tensor,
    factor: &PerRow<kind::SmoothingFactor>,
    curve: &PerRow<kind::SmoothingCurve>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let factor = factor.column(logits)?;
        let curve = curve.column(logits)?;
        let square_coefficient = ((&curve - 3.0)? * 0.5)?;
        let cube_coefficient = ((&curve - 1.0)? * 0.5)?;

        let depths = below_max(logits)?.maximum(DEEPEST)?;
        let linear = depths.broadcast_mul(&cube_coefficient)?.broadcast_add(&square_coefficient)?;
        let shape = (depths.sqr()? * linear)?;
        let max = logits.max_keepdim(1)?.clamp(f32::MIN, f32::MAX)?;
        let smoothed = edit_finite(logits, &shape.broadcast_mul(&factor)?.broadcast_add(&max)?)?;
        Ok(only_in_rows(&factor.gt(0f32)?, &smoothed, logits)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn distances_are_squared_or_cubed() {
        let logits = tensor(&[[5.0, 4.0, 3.0, GONE]; 3]);
        let smoothed = smoothing(&logits, &per_row(&[0.5, 0.5, 0.0]), &per_row(&[1.0, 3.0, 1.0]));
        assert_eq!(
            values(smoothed),
            [[5.0, 4.5, 3.0, GONE], [5.0, 4.5, 1.0, GONE], [5.0, 4.0, 3.0, GONE]]
        );
    }
}
