//! XTC, "exclude top choices", by Philipp Emanuel Weidmann, from text-generation-webui.

use candle_core::{DType, Tensor};

use super::rows::{
    column_indices, count, filter_rows, keep_only, log_from_zero, only_in_rows, per_token,
    row_minimum, survivors, where_or,
};
use super::softmax::Softmax;
use super::{PerRow, kind};
use crate::Error;

/// Of the tokens with p ≥ `threshold`, removes all but the last-ranked, unless fewer than
/// `min_keep` tokens would remain.
///
/// XTC is meant to run on a random share of the steps: give a threshold of 1 to the rows that sit
/// this one out.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `threshold` or `min_keep` is on another device, or has neither one
/// value nor one for each row.
pub fn xtc(
    logits: &Tensor,
    threshold: &PerRow<kind::XtcThreshold>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let threshold = threshold.column(logits)?;
        let softmax = Softmax::of(logits)?;
        let is_survivor = survivors(logits)?;
        let least_depth = log_from_zero(&(&threshold * &softmax.total)?)?;
        let is_top = softmax.depths.broadcast_ge(&least_depth)?.minimum(&is_survivor)?;

        // The last-ranked top choice has the lowest logit among them, and of equal ones the highest id.
        let lowest = row_minimum(&where_or(&is_top, logits, f32::INFINITY)?)?;
        let ids = column_indices(logits)?.broadcast_as(logits.shape())?;
        let last = where_or(&logits.broadcast_eq(&lowest)?, &ids, -1.0)?.max_keepdim(1)?;
        let stays = is_top.lt(&is_survivor)?.maximum(&ids.broadcast_eq(&last)?)?;

        let mut is_off = threshold.gt(0.5f32)?;
        if let Some(least) = min_keep {
            is_off = is_off.maximum(&count(&stays)?.lt(&least.column(logits)?)?)?;
        }
        Ok(keep_only(logits, &stays.broadcast_maximum(&is_off)?)?)
    })
}

/// As [`xtc`], but leaves a row as it is if that would remove a token where `spared` is not 0.
///
/// `spared` is u8, with one row for all or one for each.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `threshold` or `min_keep` is on another device, or has neither one
/// value nor one for each row. `spared` must be a u8 tensor on the same device, of shape `[vocab]`,
/// `[1, vocab]` or `[rows, vocab]`.
pub fn xtc_sparing(
    logits: &Tensor,
    threshold: &PerRow<kind::XtcThreshold>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
    spared: &Tensor,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_spared = per_token("spared", spared, DType::U8, logits)?.ne(0u8)?;
        let kept = xtc(logits, threshold, min_keep)?;
        let is_removed = survivors(&kept)?.lt(&survivors(logits)?)?;
        let loses_spared = is_removed.minimum(&is_spared)?.max_keepdim(1)?;
        Ok(only_in_rows(&loses_spared, logits, &kept)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn only_the_last_top_choice_stays() {
        let kept = kept(xtc(&four_tokens(4), &per_row(&[0.15, 0.35, 0.45, 1.0]), None));
        assert_eq!(kept, [vec![0, 2], vec![0, 1, 2, 3], vec![0, 1, 2, 3], vec![0, 1, 2, 3]]);
    }

    #[test]
    fn an_infinite_logit_can_be_the_last_top_choice() {
        let certain = f32::INFINITY;
        let logits = tensor(&[[1.0, certain, 2.0], [certain, certain, f32::MAX]]);
        assert_eq!(kept(xtc(&logits, &per_row(&[0.1]), None)), [vec![0, 1, 2], vec![1, 2]]);
    }

    #[test]
    fn nothing_goes_if_too_few_would_remain() {
        let kept = kept(xtc(&four_tokens(2), &per_row(&[0.15]), Some(&per_row(&[2, 3]))));
        assert_eq!(kept, [vec![0, 2], vec![0, 1, 2, 3]]);
    }
}
