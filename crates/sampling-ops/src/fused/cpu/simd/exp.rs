//! Weights: exp(logit − max), the probabilities before they are normalised.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::Block;
use crate::batch::BLOCK;

/// A weight is within this relative error of the exponential of the f32 difference. The weight of
/// the maximum is exactly 1.
const RELATIVE_ERROR: f64 = 4e-7;

/// A block's mass is at most this times the weight of its maximum. The margin covers the error of
/// the exponential and the rounding of the block's f32 sum.
pub(in super::super) const MASS_BOUND: f64 =
    BLOCK as f64 * (1.0 + 2.0 * RELATIVE_ERROR + BLOCK as f64 * f32::EPSILON as f64);

/// Weights of differences below this are 0, as they would soon be subnormal.
const UNDERFLOW: f32 = -86.0;

/// Sets `weights` to the weight of each logit, none of which is above `max`.
pub(in super::super) fn weights(level: Level, logits: &[f32], max: f32, weights: &mut Vec<f32>) {
    // The padding fills the last vector at any SIMD width.
    weights.clear();
    weights.extend_from_slice(logits);
    weights.resize(logits.len().next_multiple_of(super::WIDEST), f32::NEG_INFINITY);
    dispatch!(level, simd => weigh_in_place(simd, weights, max));
    weights.truncate(logits.len());
}

/// The sum of a block's weights.
pub(in super::super) fn mass(level: Level, block: &Block, max: f32) -> f32 {
    dispatch!(level, simd => sum_weights::<_, false>(simd, block, max).0)
}

/// The sums of a block's weights, and of each weight times its z − max.
pub(in super::super) fn mass_and_moment(level: Level, block: &Block, max: f32) -> (f32, f32) {
    dispatch!(level, simd => sum_weights::<_, true>(simd, block, max))
}

#[inline(always)]
fn weigh_in_place<S: Simd>(simd: S, logits: &mut [f32], max: f32) {
    for chunk in logits.chunks_exact_mut(S::f32s::LEN) {
        let [weights] = exp(simd, [S::f32s::from_slice(simd, chunk) - max]);
        weights.store_slice(chunk);
    }
}

#[inline(always)]
fn sum_weights<S: Simd, const MOMENT: bool>(simd: S, block: &Block, max: f32) -> (f32, f32) {
    const CHAINS: usize = 4;
    let zero = S::f32s::splat(simd, 0.0);
    let (mut mass, mut moment) = (zero, zero);
    for group in block.chunks_exact(CHAINS * S::f32s::LEN) {
        let mut depths = [zero; CHAINS];
        for (depth, chunk) in depths.iter_mut().zip(group.chunks_exact(S::f32s::LEN)) {
            *depth = S::f32s::from_slice(simd, chunk) - max;
        }
        let weights = exp(simd, depths);
        mass += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        if MOMENT {
            for (weight, depth) in weights.into_iter().zip(depths) {
                // Without the floor, a removed token would give 0 · ∞.
                moment = weight.mul_add(depth.max(UNDERFLOW), moment);
            }
        }
    }
    (mass.reduce_sum(), moment.reduce_sum())
}

/// eˣ for x ≤ 0, as 2ⁿ·eʳ with |r| ≤ ln 2 / 2, and eʳ from its Taylor series.
///
/// Each step waits for the one before, so several vectors go through in lockstep.
#[inline(always)]
fn exp<S: Simd, const N: usize>(simd: S, x: [S::f32s; N]) -> [S::f32s; N] {
    // Adding 1.5·2²³ rounds to an integer, and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // The high part has few bits, so its product with n is exact even without FMA.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let (mut rounded, mut r) = (x, x);
    for at in 0..N {
        rounded[at] = x[at].mul_add(LOG2_E, ROUNDER);
        let n = rounded[at] - ROUNDER;
        r[at] = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x[at]));
    }
    let mut series = [S::f32s::splat(simd, 1.0 / 720.0); N];
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        for at in 0..N {
            series[at] = series[at].mul_add(r[at], coefficient);
        }
    }
    for at in 0..N {
        let scaled = S::f32s::from_bits(series[at].to_bits() + (rounded[at].to_bits() << 23));
        series[at] = x[at].simd_ge(UNDERFLOW).select(scaled, S::f32s::splat(simd, 0.0));
    }
    series
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::super::levels;
    use super::*;

    #[test]
    fn weights_are_within_the_stated_error() {
        let logits: Vec<f32> = (0..=860_000).map(|step| step as f32 / -10_000.0).collect();
        for level in levels() {
            let mut computed = Vec::new();
            weights(level, &logits, 0.0, &mut computed);
            assert_eq!(computed.len(), logits.len());
            for (&logit, weight) in logits.iter().zip(computed) {
                let exact = f64::from(logit).exp();
                assert_relative_eq!(
                    f64::from(weight),
                    exact,
                    epsilon = 0.0,
                    max_relative = RELATIVE_ERROR
                );
            }
        }
    }

    #[test]
    fn the_maximum_weighs_one_and_far_logits_nothing() {
        for level in levels() {
            let mut computed = Vec::new();
            weights(level, &[3e38, 1e38, -3e38, f32::NEG_INFINITY], 3e38, &mut computed);
            assert_eq!(computed, [1.0, 0.0, 0.0, 0.0]);
            assert_eq!(mass(level, &[-5.0; BLOCK], -5.0), 256.0);
        }
    }
}
