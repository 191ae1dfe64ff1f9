//! How many of a block's logits survive, and how far apart they lie.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::Block;

const CHAINS: usize = 4;

pub(in super::super) struct Spread {
    pub(in super::super) count: f64,
    pub(in super::super) mean: f64,
    /// Σ (z − mean)².
    pub(in super::super) squares: f64,
}

pub(in super::super) fn survivors(level: Level, block: &Block) -> usize {
    dispatch!(level, _ => block.iter().map(|&z| u32::from(z > f32::NEG_INFINITY)).sum::<u32>())
        as usize
}

/// The block has a survivor.
pub(in super::super) fn of(level: Level, block: &Block) -> Spread {
    let spread = dispatch!(level, simd => kernel(simd, block));
    if spread.squares.is_finite() { spread } else { in_f64(block) }
}

#[inline(always)]
fn kernel<S: Simd>(simd: S, block: &Block) -> Spread {
    let zero = S::f32s::splat(simd, 0.0);
    let (sum, count) = two_sums(
        simd,
        block,
        #[inline(always)]
        |logits| {
            let survives = logits.simd_gt(f32::NEG_INFINITY);
            (survives.select(logits, zero), survives.select(S::f32s::splat(simd, 1.0), zero))
        },
    );
    // The second pass also measures how far rounding moved the first one's mean.
    let centre = sum / count;
    let (offsets, squares) = two_sums(
        simd,
        block,
        #[inline(always)]
        |logits| {
            let offsets = logits.simd_gt(f32::NEG_INFINITY).select(logits - centre, zero);
            (offsets, offsets * offsets)
        },
    );
    let (count, offsets) = (f64::from(count), f64::from(offsets));
    Spread {
        count,
        mean: f64::from(centre) + offsets / count,
        squares: f64::from(squares) - offsets * offsets / count,
    }
}

#[inline(always)]
fn two_sums<S: Simd>(
    simd: S,
    block: &Block,
    terms: impl Fn(S::f32s) -> (S::f32s, S::f32s),
) -> (f32, f32) {
    let lanes = S::f32s::LEN;
    let mut sums = [[S::f32s::splat(simd, 0.0); CHAINS]; 2];
    for group in block.chunks_exact(lanes * CHAINS) {
        for (chain, chunk) in group.chunks_exact(lanes).enumerate() {
            let (first, second) = terms(S::f32s::from_slice(simd, chunk));
            sums[0][chain] += first;
            sums[1][chain] += second;
        }
    }
    let [[a, b, c, d], [e, f, g, h]] = sums;
    (((a + b) + (c + d)).reduce_sum(), ((e + f) + (g + h)).reduce_sum())
}

/// For logits whose sums or squares overflow f32.
fn in_f64(block: &Block) -> Spread {
    let logits = || block.iter().filter(|logit| logit.is_finite()).map(|&logit| f64::from(logit));
    let count = logits().count() as f64;
    let mean = logits().sum::<f64>() / count;
    Spread { count, mean, squares: logits().map(|logit| (logit - mean).powi(2)).sum() }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::super::levels;
    use super::*;

    #[test]
    fn the_spread_is_accurate_far_from_zero_and_past_overflow() {
        for (centre, step) in [(0.0, 1.0), (1e4, 0.01), (0.0, 1e37)] {
            let block: Block = std::array::from_fn(|at| match at % 11 {
                0 => f32::NEG_INFINITY,
                place => centre + step * place as f32,
            });
            let exact = in_f64(&block);
            for level in levels() {
                let spread = of(level, &block);
                assert_eq!((spread.count, survivors(level, &block)), (232.0, 232));
                assert_relative_eq!(spread.mean, exact.mean, max_relative = 1e-7);
                assert_relative_eq!(spread.squares, exact.squares, max_relative = 1e-6);
            }
        }
    }
}
