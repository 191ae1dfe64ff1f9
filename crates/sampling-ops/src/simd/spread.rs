//! How many of a block's logits survive, and how far apart they lie.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{Block, saturate};

/// The largest share of a sum of squares that a subtraction may cancel, which loses about 3 bits.
const MOST_CANCELLED: f64 = 0.9;

/// The statistics of one block's survivors, from which the row's standard deviation is put
/// together.
pub(crate) struct Spread {
    /// The number of survivors.
    pub(crate) count: f64,
    /// The mean of the survivors' logits.
    pub(crate) mean: f64,
    /// Σ (z − mean)² over the survivors' logits z.
    pub(crate) squares: f64,
}

/// Counts the logits of `block` that are at least `floor`.
pub(crate) fn reaching(level: Level, block: &Block, floor: f32) -> usize {
    dispatch!(level, _ => block.iter().map(|&z| u32::from(z >= floor)).sum::<u32>()) as usize
}

/// Measures a block that has at least one survivor.
///
/// One f32 pass sums the offsets d from `centre`, a guess at the mean, and their squares. Then Σ (z
/// − mean)² is Σd² − (Σd)² / count. That subtraction cancels digits if the guess is poor, in which
/// case `centre` is corrected and the pass is run once more. If the second pass fails too, the
/// block is measured in f64. The caller keeps `centre`, as it is a good guess for the next block.
pub(crate) fn of(level: Level, block: &Block, centre: &mut f32) -> Spread {
    for _ in 0..2 {
        let [count, offsets, squares] =
            dispatch!(level, simd => sums(simd, block, *centre)).map(f64::from);
        let mean = f64::from(*centre) + offsets / count;
        let shift = offsets * offsets / count;
        if squares.is_finite() && shift <= MOST_CANCELLED * squares {
            return Spread { count, mean, squares: squares - shift };
        }
        *centre = if squares.is_finite() { mean as f32 } else { 0.0 };
    }
    in_f64(block)
}

/// Returns the number of survivors, the sum of their offsets from `centre`, and the sum of the
/// squares of those offsets.
#[inline(always)]
fn sums<S: Simd>(simd: S, block: &Block, centre: f32) -> [f32; 3] {
    // Independent chains hide the instructions' latency.
    const CHAINS: usize = 2;
    let zero = S::f32s::splat(simd, 0.0);
    let one = S::f32s::splat(simd, 1.0);
    let mut counts = [zero; CHAINS];
    let mut offsets = [zero; CHAINS];
    let mut squares = [zero; CHAINS];
    for group in block.chunks_exact(S::f32s::LEN * CHAINS) {
        for (chain, chunk) in group.chunks_exact(S::f32s::LEN).enumerate() {
            let logits = S::f32s::from_slice(simd, chunk);
            let survives = logits.simd_gt(f32::NEG_INFINITY);
            let offset = survives.select(logits - centre, zero);
            counts[chain] += survives.select(one, zero);
            offsets[chain] += offset;
            squares[chain] = offset.mul_add(offset, squares[chain]);
        }
    }
    [
        (counts[0] + counts[1]).reduce_sum(),
        (offsets[0] + offsets[1]).reduce_sum(),
        (squares[0] + squares[1]).reduce_sum(),
    ]
}

/// Measures a block slowly, in f64. This is for logits whose sums or squares overflow f32, or that
/// lie closer together than its rounding. +∞ counts as the largest finite number.
fn in_f64(block: &Block) -> Spread {
    let survivors = || block.iter().filter(|&&logit| logit > f32::NEG_INFINITY);
    let logits = || survivors().map(|&logit| f64::from(saturate(logit)));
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
                let spread = of(level, &block, &mut 0.0);
                assert_eq!((spread.count, reaching(level, &block, f32::MIN)), (232.0, 232));
                assert_relative_eq!(spread.mean, exact.mean, max_relative = 1e-7);
                assert_relative_eq!(spread.squares, exact.squares, max_relative = 1e-6);
            }
        }
    }
}
