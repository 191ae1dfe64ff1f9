//! The η cutoff, from Hewitt, Manning and Liang, ["Truncation sampling as language model
//! desmoothing"](https://arxiv.org/abs/2210.15191) (2022).

use candle_core::Tensor;

use super::rows::{filter_rows, log_from_zero};
use super::softmax::Softmax;
use super::top_k::keep_down_to;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the tokens with p ≥ min(η, √η · exp(−H)), where H is the row's entropy. It always keeps
/// one token, or `min_keep` if that is given.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `eta` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn eta_cutoff(
    logits: &Tensor,
    eta: &PerRow<kind::EtaCutoff>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let eta = eta.column(logits)?;
        let softmax = Softmax::of(logits)?;
        // A probability times the total is a weight, and exp(−H) times the total is the exponential
        // of the mean depth.
        let by_entropy = (eta.sqrt()? * softmax.mean_depth()?.exp()?)?;
        let by_probability = (eta * softmax.total)?;
        let least_weight = by_probability.minimum(&by_entropy)?;
        keep_down_to(logits, &log_from_zero(&least_weight)?, min_keep)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_lower_of_the_two_thresholds_counts() {
        // exp(−H) is 0.278, so the thresholds are 0.097, 0.139 and 0.249.
        let kept = kept(eta_cutoff(&four_tokens(3), &per_row(&[0.12, 0.25, 0.8]), None));
        assert_eq!(kept, [vec![0, 1, 2, 3], vec![0, 1, 3], vec![1, 3]]);
    }
}
