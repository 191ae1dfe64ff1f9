//! The rules that read the leading logits in order to decide how many ranks to keep.
//!
//! In every function here, `logits` must be in descending order, above −∞ and not empty.

use std::f64::consts::LN_2;

use smallvec::SmallVec;

/// Returns the logit of `rank` less the largest logit, which is 0 or negative.
fn depth(logits: &[f32], rank: usize) -> f64 {
    -gap(logits[0], logits[rank])
}

/// Returns how far `lower` is below `upper`. Two logits of +∞ tie, and every other logit is equally
/// far below them.
fn gap(upper: f32, lower: f32) -> f64 {
    if upper == f32::INFINITY {
        return if lower == upper { 0.0 } else { f32::MAX.into() };
    }
    f64::from(upper) - f64::from(lower)
}

/// Counts the running sums of `terms` that are at most `limit`, up to the first that is not.
fn count_within(terms: &[f64], limit: f64) -> usize {
    let mut sum = 0.0;
    for (count, term) in terms.iter().enumerate() {
        sum += term;
        // Comparing in f32 drops the last digits, so sums that are equal on paper are equal here.
        let is_within = sum as f32 <= limit as f32;
        if !is_within {
            return count;
        }
    }
    terms.len()
}

/// Returns how many ranks top-h keeps: those whose running sum of −p ln p is at most `share` of the
/// entropy of `logits`, and at least one.
///
/// Only the proportions of the terms −p ln p matter, so they are computed in units of the second
/// rank's probability. Then they do not underflow on a row whose first rank has nearly all the
/// probability.
pub(super) fn by_entropy(logits: &[f32], share: f64) -> usize {
    if logits.len() == 1 {
        return 1;
    }
    // Each term starts as the rank's weight, in units of the second rank's weight.
    let second = depth(logits, 1);
    let mut terms: SmallVec<[f64; 128]> =
        (0..logits.len()).map(|rank| (-gap(logits[1], logits[rank])).exp()).collect();
    let rivals: f64 = terms[1..].iter().sum();
    // In units of the first rank's weight, the total is 1 + excess.
    let excess = rivals * second.exp();
    let log_total = excess.ln_1p();
    // A rank's −ln p is `log_total` less its depth. For a tiny excess, ln(1 + excess) is the
    // excess, so the first term tends to `rivals` where the quotient would tend to 0 / 0.
    terms[0] = if excess > 1e-30 { log_total / second.exp() } else { rivals };
    for (rank, term) in terms.iter_mut().enumerate().skip(1) {
        *term *= log_total - depth(logits, rank);
    }

    let entropy: f64 = terms.iter().sum();
    for term in &mut terms {
        *term /= entropy;
    }
    count_within(&terms, share).max(1)
}

/// Returns how many ranks tail-free sampling keeps, out of a row of `rank_count` ranks.
///
/// The rule takes the size of each second difference of the sorted weights. It keeps one rank, and
/// one more for each running sum of those sizes that is at most `share` of their total. If the
/// total is 0, it keeps every rank.
///
/// `logits` may be only the first ranks, and each survivor after them weighs at most
/// `heaviest_unlisted`. Returns `None` if those survivors could change the count, so that the
/// caller can list more of them. If `heaviest_unlisted` is 0, the result is never `None`.
pub(super) fn by_curvature(
    logits: &[f32],
    heaviest_unlisted: f64,
    rank_count: usize,
    share: f64,
) -> Option<usize> {
    let mut terms: SmallVec<[f64; 128]> =
        (0..logits.len()).map(|rank| depth(logits, rank).exp()).collect();
    // The ranks after the list count as weighing 0, and only two of them can add a difference.
    terms.resize(rank_count.min(logits.len() + 2), 0.0);
    let bends = terms.len().saturating_sub(2);
    for rank in 0..bends {
        terms[rank] = ((terms[rank] - terms[rank + 1]) - (terms[rank + 1] - terms[rank + 2])).abs();
    }
    terms.truncate(bends);
    let total: f64 = terms.iter().sum();
    if heaviest_unlisted == 0.0 {
        let count = if total == 0.0 { rank_count } else { 1 + count_within(&terms, share * total) };
        return Some(count);
    }

    // The unlisted weights descend, so they move any sum of second differences by at most the
    // slack. The count is certain if it is the same at both extremes, and ends inside the list.
    let slack = 4.0 * heaviest_unlisted;
    let fewest = count_within(&terms, share * (total - slack) - slack);
    let most = count_within(&terms, share * (total + slack) + slack);
    (fewest == most && most < bends).then_some(1 + most)
}

/// Returns how many ranks mirostat 1 keeps for a surprise of `mu` bits. The count is at least 1,
/// and may exceed the vocabulary.
///
/// Under Zipf's law with exponent s, the logits of ranks i and i + 1 differ by s · ln((i + 1) / i).
/// So s is fitted to the gaps between `logits` by least squares. With e = s − 1 and V the
/// vocabulary size, the count is ⌊(e · 2^μ / (1 − V⁻ᵉ))^(1/s)⌋. A flat row keeps every rank.
pub(super) fn by_zipf(logits: &[f32], mu: f64, vocab_size: usize) -> usize {
    let mut products = 0.0;
    let mut squares = 0.0;
    for (pair, rank) in logits.windows(2).zip(1u32..) {
        let step = f64::from(rank).recip().ln_1p();
        products += step * gap(pair[0], pair[1]);
        squares += step * step;
    }
    if products == 0.0 {
        return vocab_size;
    }
    let s = products / squares;
    let log_size = (vocab_size as f64).ln();
    // The ratio is e / (1 − V⁻ᵉ), whose limit at e = 0 is 1 / ln V.
    let ratio =
        if s == 1.0 { log_size.recip() } else { (1.0 - s) / ((1.0 - s) * log_size).exp_m1() };
    let log_count = (mu * LN_2 + ratio.ln()) / s;
    (log_count.exp() as usize).max(1)
}
