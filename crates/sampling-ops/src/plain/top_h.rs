//! Top-h, from Baghaei Potraghloo et al., ["Top-H decoding"](https://arxiv.org/abs/2509.02510)
//! (2025).

use candle_core::Tensor;

use super::LEADING_RANKS;
use super::rows::{
    below_max, count, exp_of_depths, filter_rows, only_in_rows, quotient, running_sums, weights,
    where_or,
};
use super::sorting::largest;
use super::top_k::keep_count;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the leading ranks that make up a share `h` of the entropy.
///
/// The first 100 ranks are renormalised. The filter keeps the prefix of them whose running Σ −p ln
/// p is at most `h` times their entropy. It always keeps one token, or `min_keep` if that is given.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `h` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn top_h(
    logits: &Tensor,
    h: &PerRow<kind::TopH>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let h = h.column(logits)?;
        if logits.dim(1)? == 1 {
            return Ok(logits.clone());
        }
        let leading = largest(logits, LEADING_RANKS)?;
        let running = running_sums(&entropy_terms(&leading)?)?;
        // No term is negative, so the largest running sum is the whole entropy.
        let limit = (&h * running.max_keepdim(1)?)?;
        let ranks_within = count(&running.broadcast_le(&limit)?)?;
        let kept = keep_count(logits, &ranks_within, min_keep)?;
        let is_on = h.gt(0f32)?.minimum(&h.lt(1f32)?)?;
        Ok(only_in_rows(&is_on, &kept, logits)?)
    })
}

/// Returns −p ln p for each of two or more logits in descending order, times a factor for each row.
///
/// The factor makes the second rank's term about 1. So the terms keep their proportions even if
/// every p but the first underflows. The *rivals* are all ranks but the first, and their weights
/// are taken in units of the second rank's weight.
fn entropy_terms(sorted: &Tensor) -> candle_core::Result<Tensor> {
    let rivals = sorted.dim(1)? - 1;
    let depths = below_max(sorted)?.maximum(f32::MIN)?.narrow(1, 1, rivals)?;
    let second = depths.narrow(1, 0, 1)?;
    let weights = weights(&sorted.narrow(1, 1, rivals)?.contiguous()?)?;

    // In units of the first rank's weight, the total is 1 + excess. Rounding that sum loses the
    // digits of a small excess, and candle has no `ln_1p`. But ln(total) / (total − 1) hardly
    // changes with that rounding, so multiplying it by the excess gives an accurate ln(total).
    let rivals_weight = weights.sum_keepdim(1)?;
    let excess = (&rivals_weight * exp_of_depths(&second)?)?;
    let total = (&excess + 1.0)?;
    let log_per_excess = where_or(&total.gt(1f32)?, &(total.log()? / (&total - 1.0)?)?, 1.0)?;
    // A token's surprise, −ln p, is ln(total) less its depth.
    let surprises = (excess * &log_per_excess)?.broadcast_sub(&depths)?;

    // The scale is close to the second rank's surprise, and at least 1.
    let scale = (1.0 - second)?;
    let first_term = quotient(&(rivals_weight * log_per_excess)?, &scale)?;
    let rival_terms = (weights * quotient(&surprises, &scale)?)?;
    Tensor::cat(&[first_term, rival_terms], 1)
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_prefix_stays_within_its_share_of_the_entropy() {
        // The running shares are 0.29, 0.57, 0.82 and 1.
        let kept = kept(top_h(&four_tokens(4), &per_row(&[0.1, 0.6, 0.9, 0.0]), None));
        assert_eq!(kept, [vec![1], vec![1, 3], vec![0, 1, 3], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn rivals_whose_probability_underflows_still_share_the_entropy() {
        let logits = tensor(&[[0.0, -500.0, -500.0, -500.0]]);
        assert_eq!(kept(top_h(&logits, &per_row(&[0.5]), None)), [[0, 1]]);
    }
}
