//! Top-k, from Fan, Lewis and Dauphin, ["Hierarchical neural story
//! generation"](https://arxiv.org/abs/1805.04833) (2018).
//!
//! The other truncations end with the helpers here, because their `min_keep` is a top-k too.

use candle_core::Tensor;

use super::prefix::mask_first_ranks;
use super::rows::{below_max, filter_rows, first_rank, keep_only, where_or};
use super::{PerRow, kind};
use crate::Error;

/// Keeps exactly the first `k` ranks, or all survivors if there are fewer. A `k` of 0 keeps every
/// token.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `k` is on another device, or has neither one value nor one for each
/// row.
pub fn top_k(logits: &Tensor, k: &PerRow<kind::TopK>) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let k = k.column(logits)?;
        let count = where_or(&k.gt(0f32)?, &k, f32::MAX)?;
        keep_count(logits, &count, None)
    })
}

/// Keeps the tokens of `mask`, which must be a prefix of ranks, and also the first `min_keep`
/// ranks.
pub(super) fn keep_at_least(
    logits: &Tensor,
    mask: Tensor,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    let mask = match min_keep {
        Some(count) => mask.maximum(&mask_first_ranks(logits, &count.column(logits)?)?)?,
        None => mask,
    };
    Ok(keep_only(logits, &mask)?)
}

/// Keeps the first `count` ranks, where `count` is a column. It always keeps one token, or
/// `min_keep` if that is given.
pub(super) fn keep_count(
    logits: &Tensor,
    count: &Tensor,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    let count = match min_keep {
        Some(least) => count.maximum(&least.column(logits)?)?,
        None => count.maximum(1f32)?,
    };
    Ok(keep_only(logits, &mask_first_ranks(logits, &count)?)?)
}

/// Keeps the tokens whose z − max is at least `depth`, which is a column. It always keeps one
/// token, or `min_keep` if that is given.
pub(super) fn keep_down_to(
    logits: &Tensor,
    depth: &Tensor,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    let reaches_depth = below_max(logits)?.broadcast_ge(depth)?;
    let mask = reaches_depth.maximum(&first_rank(logits)?)?;
    keep_at_least(logits, mask, min_keep)
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn each_row_keeps_its_own_count() {
        let kept = kept(top_k(&four_tokens(4), &per_row(&[1, 3, 0, 9])));
        assert_eq!(kept, [vec![1], vec![0, 1, 3], vec![0, 1, 2, 3], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn ties_go_to_the_lower_id() {
        assert_eq!(kept(top_k(&tensor(&[[-0.0, 0.0, 5.0, 0.0]]), &per_row(&[2]))), [[0, 2]]);
    }
}
