//! Top-nσ, from Tang et al., ["Top-nσ: not all logits are you
//! need"](https://arxiv.org/abs/2411.07641) (2024).

use candle_core::Tensor;

use super::rows::{blocked_sum, count, filter_rows, quotient, survivors, where_or};
use super::top_k::keep_at_least;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the tokens whose logit is at least max − `n` · σ, and at least `min_keep` tokens. σ is the
/// population standard deviation of the survivors' logits.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `n` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn top_n_sigma(
    logits: &Tensor,
    n: &PerRow<kind::TopNSigma>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let n = n.column(logits)?;
        let is_survivor = survivors(logits)?;
        // The rule is the same at any scale. Halving the logits keeps their gaps below the maximum
        // from overflowing, and dividing by the widest gap does the same for the squares.
        let halves = (logits.clamp(f32::MIN, f32::MAX)? * 0.5)?;
        let gaps = where_or(&is_survivor, &halves.max_keepdim(1)?.broadcast_sub(&halves)?, 0.0)?;
        let widest_gap = gaps.max_keepdim(1)?.maximum(f32::MIN_POSITIVE)?;
        let gaps = quotient(&gaps, &widest_gap)?;

        let survivor_count = count(&is_survivor)?;
        let mean = (blocked_sum(&gaps)? / &survivor_count)?;
        let squares = where_or(&is_survivor, &gaps.broadcast_sub(&mean)?.sqr()?, 0.0)?;
        let deviation = (blocked_sum(&squares)? / survivor_count)?.sqrt()?;
        let is_near = gaps.broadcast_le(&(&n * deviation)?)?;
        let is_off = n.eq(0f32)?;
        keep_at_least(logits, is_near.broadcast_maximum(&is_off)?, min_keep)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn removed_tokens_do_not_count_towards_the_deviation() {
        // σ is √5.
        let logits = tensor(&[[6.0, 4.0, GONE, 2.0, 0.0]; 3]);
        let kept = kept(top_n_sigma(&logits, &per_row(&[0.8, 1.0, 0.0]), None));
        assert_eq!(kept, [vec![0], vec![0, 1], vec![0, 1, 3, 4]]);
    }

    #[test]
    fn huge_logits_do_not_overflow() {
        assert_eq!(
            kept(top_n_sigma(&tensor(&[[3e38, 2e38, -3e38]]), &per_row(&[1.0]), None)),
            [[0, 1]]
        );
    }
}
