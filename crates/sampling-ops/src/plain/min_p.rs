//! Min-p, from Nguyen et al., ["Turning up the heat"](https://arxiv.org/abs/2407.01082) (2024).

use candle_core::Tensor;

use super::rows::{filter_rows, log_from_zero};
use super::top_k::keep_down_to;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the tokens with p ≥ `ratio` · p_max, and at least `min_keep` tokens.
///
/// The rule is the same as z − max ≥ ln `ratio`, so it needs no softmax.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `ratio` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn min_p(
    logits: &Tensor,
    ratio: &PerRow<kind::MinP>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let least_depth = log_from_zero(&ratio.column(logits)?)?;
        keep_down_to(logits, &least_depth, min_keep)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_threshold_follows_the_likeliest_token() {
        let kept = kept(min_p(&four_tokens(3), &per_row(&[1.0, 0.6, 0.0]), None));
        assert_eq!(kept, [vec![1], vec![1, 3], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn min_keep_lowers_the_threshold() {
        assert_eq!(
            kept(min_p(&four_tokens(1), &per_row(&[1.0]), Some(&per_row(&[3])))),
            [[0, 1, 3]]
        );
    }
}
