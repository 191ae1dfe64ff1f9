//! The ε cutoff, from Hewitt, Manning and Liang, ["Truncation sampling as language model
//! desmoothing"](https://arxiv.org/abs/2210.15191) (2022).

use candle_core::Tensor;

use super::rows::{filter_rows, log_from_zero};
use super::softmax::Softmax;
use super::top_k::keep_down_to;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the tokens with p ≥ `epsilon`. It always keeps one token, or `min_keep` if that is given.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `epsilon` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn epsilon_cutoff(
    logits: &Tensor,
    epsilon: &PerRow<kind::EpsilonCutoff>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        // A token's weight is its probability times the row's total.
        let least_weight = (epsilon.column(logits)? * Softmax::of(logits)?.total)?;
        keep_down_to(logits, &log_from_zero(&least_weight)?, min_keep)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_threshold_is_a_plain_probability() {
        let kept = kept(epsilon_cutoff(&four_tokens(3), &per_row(&[0.15, 0.9, 0.0]), None));
        assert_eq!(kept, [vec![0, 1, 3], vec![1], vec![0, 1, 2, 3]]);
    }
}
