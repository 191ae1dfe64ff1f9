//! Mirostat's cuts, from Basu et al., ["Mirostat: a neural text decoding algorithm that directly
//! controls perplexity"](https://arxiv.org/abs/2007.14966) (2021).
//!
//! The filters here cut at a given μ. It is the sequence that moves μ from step to step.

use std::f32::consts::LN_2;

use candle_core::Tensor;

use super::rows::{difference, filter_rows, one_minus_exp_neg, survivors, times, where_or};
use super::softmax::Softmax;
use super::sorting::largest;
use super::top_k::{keep_count, keep_down_to};
use super::{LEADING_RANKS, PerRow, kind};
use crate::Error;

/// Keeps the tokens whose surprise, −log₂ p, is at most `mu`. It always keeps one token.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mu` is on another device, or has neither one value nor one for each
/// row.
pub fn mirostat_v2(logits: &Tensor, mu: &PerRow<kind::MirostatMu>) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        // As ln p = depth − ln(total), the rule is depth ≥ ln(total) − μ · ln 2.
        let log_total = Softmax::of(logits)?.total.log()?;
        let least_depth = (log_total - times(&mu.column(logits)?, LN_2)?)?;
        keep_down_to(logits, &least_depth, None)
    })
}

/// Keeps as many ranks as would give a surprise of `mu` bits if the row followed Zipf's law.
///
/// Zipf's exponent s is fitted to the first 100 ranks. With e = s − 1 and V the vocabulary size,
/// the filter keeps ⌊(e · 2^μ / (1 − V⁻ᵉ))^(1/s)⌋ ranks. It always keeps one token, and it keeps
/// all of them if s is 0.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mu` is on another device, or has neither one value nor one for each
/// row.
pub fn mirostat_v1(logits: &Tensor, mu: &PerRow<kind::MirostatMu>) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let mu = mu.column(logits)?;
        let log_size = (logits.dim(1)? as f32).ln();
        if logits.dim(1)? == 1 {
            return Ok(logits.clone());
        }
        let s = zipf_exponent(&largest(logits, LEADING_RANKS)?)?;

        // The count is computed through its logarithm, so that no step overflows.
        let log_ratio = log_zipf_ratio(&(&s - 1.0)?, log_size)?;
        let log_count = ((times(&mu, LN_2)? + log_ratio)? / &s)?;
        let count = where_or(&s.gt(0f32)?, &log_count.exp()?.floor()?, f32::MAX)?;
        keep_count(logits, &count, None)
    })
}

/// Returns ln(e / (1 − V⁻ᵉ)) for the column `e`, where `log_size` is ln V.
///
/// The ratio is computed for |e|, so that the power of V is at most 1. For a negative e, the true
/// ratio is that one times Vᵉ. At e = 0, the ratio's limit is 1 / ln V.
fn log_zipf_ratio(e: &Tensor, log_size: f32) -> candle_core::Result<Tensor> {
    let denominator = one_minus_exp_neg(&times(&e.abs()?, log_size)?)?;
    let ratio = (e.abs()? / denominator)?;
    let ratio = where_or(&e.ne(0f32)?, &ratio, log_size.recip())?;
    ratio.log()? + times(&e.minimum(0f32)?, log_size)?
}

/// Fits Zipf's exponent s to two or more logits in descending order, and returns it as a column.
///
/// Under Zipf's law, the gap bᵢ = zᵢ − zᵢ₊₁ is s times the step tᵢ = ln((i + 1) / i). The
/// least-squares fit is Σ tb / Σ t², over the pairs of neighbours that both survive.
fn zipf_exponent(sorted: &Tensor) -> candle_core::Result<Tensor> {
    // Gaps are capped so that their sum cannot overflow.
    const WIDEST_GAP: f32 = 1e30;
    let pairs = sorted.dim(1)? - 1;
    let upper = sorted.narrow(1, 0, pairs)?;
    let lower = sorted.narrow(1, 1, pairs)?;
    let is_pair = survivors(&lower)?;
    let gaps = where_or(&is_pair, &difference(&upper, &lower)?.minimum(WIDEST_GAP)?, 0.0)?;
    let steps =
        Tensor::from_iter((1..=pairs).map(|rank| (rank as f32).recip().ln_1p()), sorted.device())?;
    let steps = where_or(&is_pair, &steps.broadcast_as(gaps.shape())?, 0.0)?;
    let products = (&steps * gaps)?.sum_keepdim(1)?;
    // A row with one survivor has no pair, and must get 0 and not 0 / 0.
    let squares = steps.sqr()?.sum_keepdim(1)?.maximum(f32::MIN_POSITIVE)?;
    products / squares
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn version_2_cuts_at_a_surprise() {
        // The surprises are 2.3, 1.3, 3.3 and 1.7 bits.
        let kept = kept(mirostat_v2(&four_tokens(3), &per_row(&[-1.0, 2.0, 3.0])));
        assert_eq!(kept, [vec![1], vec![1, 3], vec![0, 1, 3]]);
    }

    #[test]
    fn version_1_cuts_a_zipf_row_by_its_exponent() {
        // With s = 2, the count is √(2^μ · 5/4).
        let zipf = [1f32, 2.0, 3.0, 4.0, 5.0].map(|rank| -2.0 * rank.ln());
        let kept = kept(mirostat_v1(&tensor(&[zipf, zipf, [0.0; 5]]), &per_row(&[2.0, 3.0, 0.0])));
        assert_eq!(kept, [vec![0, 1], vec![0, 1, 2], vec![0, 1, 2, 3, 4]]);
    }
}
