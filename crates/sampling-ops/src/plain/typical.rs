//! Typical-p, from Meister et al., ["Locally typical sampling"](https://arxiv.org/abs/2202.00666)
//! (2022).

use candle_core::Tensor;

use super::prefix::{mask_first_ranks, shortest_prefix};
use super::rows::{filter_rows, keep_only, survivors, where_or};
use super::softmax::Softmax;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the tokens whose surprise, −ln p, is nearest to the row's entropy H.
///
/// The tokens are ordered by |−ln p − H|, from the smallest and with ties to the lower id. The
/// filter keeps the shortest prefix of that order whose probabilities add up to at least `mass`. It
/// always keeps one token, or `min_keep` if that is given.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mass` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn typical_p(
    logits: &Tensor,
    mass: &PerRow<kind::TypicalP>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let mass = mass.column(logits)?;
        let softmax = Softmax::of(logits)?;
        // −ln p − H equals the mean depth less the token's own depth.
        let distance = softmax.depths.broadcast_sub(&softmax.mean_depth()?)?.abs()?;
        // The closeness stands in for the logits below, so that the most typical token ranks first.
        let closeness = where_or(&survivors(logits)?, &distance.neg()?, f32::NEG_INFINITY)?;

        // A target above 0 keeps one token even for a mass of 0.
        let target = (&mass * &softmax.total)?.maximum(f32::MIN_POSITIVE)?;
        let mut mask = shortest_prefix(&closeness, &softmax.weights, &target)?;
        if let Some(least) = min_keep {
            mask = mask.maximum(&mask_first_ranks(&closeness, &least.column(logits)?)?)?;
        }
        let is_off = mass.ge(1f32)?;
        Ok(keep_only(logits, &mask.broadcast_maximum(&is_off)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_likeliest_token_need_not_be_typical() {
        // exp(−H) is 0.278, so the order is 0.3, 0.2, 0.4, 0.1.
        let kept = kept(typical_p(&four_tokens(4), &per_row(&[0.0, 0.45, 0.6, 1.0]), None));
        assert_eq!(kept, [vec![3], vec![0, 3], vec![0, 1, 3], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn min_keep_follows_the_same_order() {
        assert_eq!(
            kept(typical_p(&four_tokens(1), &per_row(&[0.1]), Some(&per_row(&[2])))),
            [[0, 3]]
        );
    }
}
