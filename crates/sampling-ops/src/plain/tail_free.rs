//! Tail-free sampling, from Bricken, ["Tail free
//! sampling"](https://www.trentonbricken.com/Tail-Free-Sampling/) (2019).

use candle_core::Tensor;

use super::rows::{
    column_indices, count, difference, filter_rows, one_minus_exp_neg, only_in_rows, running_sums,
    survivors, weights, where_or,
};
use super::sorting::largest;
use super::top_k::keep_count;
use super::{PerRow, kind};
use crate::Error;

/// Over all ranks, with p = 0 for removed tokens, takes dᵢ = |pᵢ − 2pᵢ₊₁ + pᵢ₊₂|. Keeps one rank,
/// and one more for each running sum of d that is at most `tfs` · Σd; at least `min_keep`.
/// A row with Σd = 0 is left as it is.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `tfs` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn tail_free(
    logits: &Tensor,
    tfs: &PerRow<kind::Tfs>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let tfs = tfs.column(logits)?;
        // A second difference takes three ranks.
        if logits.dim(1)? < 3 {
            return Ok(logits.clone());
        }
        let running = running_sums(&bends(logits)?)?;
        let total = running.max_keepdim(1)?;
        let within = count(&running.broadcast_le(&(&tfs * &total)?)?)?;
        let kept = keep_count(logits, &(within + 1.0)?, min_keep)?;
        Ok(only_in_rows(&tfs.lt(1f32)?.minimum(&total.gt(0f32)?)?, &kept, logits)?)
    })
}

/// KoboldCpp's form of [`tail_free`]: d is taken over the survivors alone, and one rank fewer is kept, but at least
/// one. If no running sum after the first is past `tfs` · Σd, all are kept.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `tfs` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn survivor_tail_free(
    logits: &Tensor,
    tfs: &PerRow<kind::Tfs>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let tfs = tfs.column(logits)?;
        if logits.dim(1)? < 3 {
            return Ok(logits.clone());
        }
        let bends = bends(logits)?;
        // The last two survivors start no second difference of their own.
        let terms = (count(&survivors(logits)?)? - 2.0)?;
        let is_inside = column_indices(&bends)?.broadcast_lt(&terms)?;
        let running = running_sums(&where_or(&is_inside, &bends, 0.0)?)?;
        let limit = (tfs * running.max_keepdim(1)?)?;
        let within = count(&running.broadcast_le(&limit)?)?.maximum(1f32)?;
        Ok(only_in_rows(&within.lt(&terms)?, &keep_count(logits, &within, min_keep)?, logits)?)
    })
}

/// The size of each second difference of the sorted weights.
fn bends(logits: &Tensor) -> candle_core::Result<Tensor> {
    // Subtracting close probabilities would leave mostly rounding, so start from the logits.
    let (upper, lower) = neighbours(&largest(logits, logits.dim(1)?)?)?;
    let gaps = where_or(&survivors(&lower)?, &difference(&upper, &lower)?, f32::MAX)?;
    let (upper, lower) = neighbours(&(weights(&upper)? * one_minus_exp_neg(&gaps)?)?)?;
    (upper - lower)?.abs()
}

/// All columns but the last, and all but the first.
fn neighbours(values: &Tensor) -> candle_core::Result<(Tensor, Tensor)> {
    let pairs = values.dim(1)? - 1;
    Ok((values.narrow(1, 0, pairs)?, values.narrow(1, 1, pairs)?))
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_cut_is_where_the_curve_flattens() {
        // d is 0.3, 0.05, 0.05 and 0.05, so the running shares are 0.67, 0.78, 0.89 and 1.
        let logits = tensor(&[[0.6f32, 0.2, 0.1, 0.05, 0.05, 0.0].map(f32::ln); 4]);
        let kept = kept(tail_free(&logits, &per_row(&[0.5, 0.7, 0.95, 1.0]), None));
        assert_eq!(kept, [vec![0], vec![0, 1], vec![0, 1, 2, 3], vec![0, 1, 2, 3, 4]]);
    }

    #[test]
    fn a_flat_row_has_no_tail() {
        assert_eq!(kept(tail_free(&tensor(&[[1.0; 4]]), &per_row(&[0.5]), None)), [[0, 1, 2, 3]]);
    }
}
