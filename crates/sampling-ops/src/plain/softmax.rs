//! A row's probabilities, and the parts of them that the filters use.

use candle_core::{Result, Tensor};

use super::rows::{below_max, blocked_sum, edit_finite, exp_of_depths, filter_rows};
use crate::Error;

/// Returns the softmax of each row, in f32. A row with no survivor gives all zeros.
///
/// Each row is summed in blocks, so that small probabilities are not lost from the total.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn probabilities(logits: &Tensor) -> std::result::Result<Tensor, Error> {
    filter_rows(logits, |logits| Ok(Softmax::of(logits)?.probabilities()?))
}

/// Returns the logarithm of each row's softmax, in f32. Removed tokens stay removed, and the +∞
/// tokens of a row share all of its probability.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
#[doc(hidden)]
pub fn log_softmax(logits: &Tensor) -> Result<Tensor> {
    let resolved = super::resolve_infinities(logits)?;
    let logprobs = filter_rows(&resolved, |logits| {
        let softmax = Softmax::of(logits)?;
        let logprobs = softmax.depths.broadcast_sub(&softmax.log_total()?)?;
        Ok(edit_finite(logits, &logprobs)?)
    })?;
    Ok(logprobs)
}

/// The steps of a softmax before its division. Most filters compare depths or weights, and never
/// need the probabilities themselves.
pub(crate) struct Softmax {
    /// Each token's depth, z − max. It is no lower than `f32::MIN`, so that a removed token's
    /// weight times its depth is 0 and not NaN.
    pub(crate) depths: Tensor,
    /// Each token's weight, exp(depth).
    pub(crate) weights: Tensor,
    /// The sum of each row's weights, as a column. It equals 1 / p_max, and is 0 for a row with no
    /// survivor.
    pub(crate) total: Tensor,
}

impl Softmax {
    pub(crate) fn of(logits: &Tensor) -> Result<Self> {
        let depths = below_max(logits)?.maximum(f32::MIN)?;
        let weights = exp_of_depths(&depths)?;
        Ok(Self { total: blocked_sum(&weights)?, depths, weights })
    }

    /// Returns the logarithm of each row's total, as a column. A row with no survivor gets 0.
    pub(crate) fn log_total(&self) -> Result<Tensor> {
        self.total.maximum(1f32)?.log()
    }

    /// Returns each token's probability. A row with no survivor gets zeros.
    pub(super) fn probabilities(&self) -> Result<Tensor> {
        self.weights.broadcast_div(&self.total.maximum(1f32)?)
    }

    /// Returns Σ p · depth for each row, as a column. The entropy is ln(total) less this mean.
    pub(super) fn mean_depth(&self) -> Result<Tensor> {
        blocked_sum(&(&self.weights * &self.depths)?)? / &self.total
    }
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn rows_add_up_to_one_or_are_empty() {
        assert_close(probabilities(&four_tokens(1)), &[&[0.2, 0.4, 0.1, 0.3]]);
        let edges = tensor(&[[GONE, GONE], [f32::INFINITY, 1.0], [3e38, -3e38]]);
        assert_eq!(values(probabilities(&edges)), [[0.0, 0.0], [1.0, 0.0], [1.0, 0.0]]);
    }
}
