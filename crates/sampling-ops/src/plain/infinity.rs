//! Rows with +∞, which have no softmax.

use candle_core::Tensor;

use super::rows::{below_max, filter_rows, keep_only};
use crate::Error;

/// Gives each row that has a logit of +∞ to the tokens that have one. Their logits become 0, and
/// the row's other tokens are removed. Rows without +∞ are unchanged.
///
/// The sampler runs this filter after the masks and the bias, and before any other stage.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn resolve_infinities(logits: &Tensor) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_infinite = logits.eq(f32::INFINITY)?;
        // The depth of a token at the maximum is 0, even when the maximum is +∞.
        let resolved = keep_only(&below_max(logits)?, &is_infinite)?;
        let has_infinity = is_infinite.max_keepdim(1)?.broadcast_as(logits.shape())?;
        Ok(has_infinity.where_cond(&resolved, logits)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn infinite_logits_share_the_row() {
        let logits = tensor(&[[1.0, f32::INFINITY, 3.0, f32::INFINITY], [1.0, 2.0, 3.0, GONE]]);
        assert_eq!(
            values(resolve_infinities(&logits)),
            [[GONE, 0.0, GONE, 0.0], [1.0, 2.0, 3.0, GONE]]
        );
    }
}
