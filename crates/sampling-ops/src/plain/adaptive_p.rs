//! Adaptive-p, by MrJackSpade and ddh0, from llama.cpp.

use candle_core::Tensor;

use super::rows::{edit_finite, filter_rows, times};
use super::softmax::Softmax;
use super::{PerRow, kind};
use crate::Error;

/// Adaptive-p measures a probability's distance from the target in units of this width.
pub(crate) const WIDTH: f32 = 0.3;

/// Gives the highest logits to the tokens whose probability is nearest to `target`.
///
/// With d = |p − `target`| / 0.3, each survivor's new logit is 5 − 10d² / (1 + d). This filter is
/// only the reshaping. It is the sequence that moves the target from step to step.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `target` is on another device, or has neither one value nor one for
/// each row.
pub fn adaptive_p(logits: &Tensor, target: &PerRow<kind::AdaptiveTarget>) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let probabilities = Softmax::of(logits)?.probabilities()?;
        let offsets = probabilities.broadcast_sub(&target.column(logits)?)?;
        let distances = times(&offsets.abs()?, WIDTH.recip())?;
        let falloff = (distances.sqr()? / (distances + 1.0)?)?;
        let reshaped = falloff.affine(-10.0, 5.0)?;
        Ok(edit_finite(logits, &reshaped)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_token_at_the_target_leads() {
        let reshaped = adaptive_p(&four_tokens(1), &per_row(&[0.1]));
        assert_close(reshaped, &[&[5.0 - 10.0 / 12.0, 0.0, 5.0, 5.0 - 8.0 / 3.0]]);
    }
}
