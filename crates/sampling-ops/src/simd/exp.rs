//! Weights, which are the probabilities before they are normalised.
//!
//! A token's *depth* is its logit less the row's maximum, and its *weight* is the exponential of
//! that depth. The *mass* of some tokens is the sum of their weights.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::Block;
use crate::BLOCK;

/// The relative error of a weight is at most this constant times 1 + |depth|, measured against the
/// exponential of the f32 depth. That is about what rounding the depth costs anyway. The weight of
/// the maximum is exactly 1.
const RELATIVE_ERROR: f64 = 2e-7;

/// A block's mass is at most this times the weight of its maximum. The margin covers the error of
/// the exponential and the rounding of the block's f32 sum.
pub(crate) const MASS_BOUND: f64 = BLOCK as f64
    * (1.0 + 2.0 * RELATIVE_ERROR * (1.0 - UNDERFLOW as f64) + BLOCK as f64 * f32::EPSILON as f64);

/// Tokens this far below the maximum can be left out of a sum. Even the largest vocabulary of them
/// weighs less than the rounding of the total.
pub(crate) const NEGLIGIBLE_GAP: f32 = 36.0;

/// Depths are raised to at least this value, at which [`exp`] gives exactly 0.
const UNDERFLOW: f32 = -88.0;

/// Adding this to a small number rounds it to an integer n, and leaves n + 127 in the low bits.
///
/// Floats near 1.5·2²³ are 1 apart, which does the rounding, and 127 is the bias of an f32's
/// exponent. So shifting the sum's bits left by 23 gives the f32 2ⁿ.
pub(super) const ROUNDER: f32 = 12_582_912.0 + 127.0;

/// Sets `weights` to the weight of each logit. No logit may be above `max`.
#[inline(never)]
pub(crate) fn weights(level: Level, logits: &[f32], max: f32, weights: &mut Vec<f32>) {
    weights.resize(logits.len(), 0.0);
    if max == f32::INFINITY {
        return weigh_beside_infinity(logits, weights);
    }
    dispatch!(level, simd => weigh(simd, logits, max, weights));
}

/// Turns logits whose maximum is `max` into their probabilities. With no survivor, they are all 0.
pub(crate) fn softmax(level: Level, values: &mut [f32], max: f32) {
    if max == f32::NEG_INFINITY {
        return values.fill(0.0);
    }
    let mut block_weights = Vec::with_capacity(BLOCK);
    let mut mass = 0.0;
    for block in values.chunks_mut(BLOCK) {
        weights(level, block, max, &mut block_weights);
        mass += super::sum(level, &block_weights);
        block.copy_from_slice(&block_weights);
    }
    let mass = mass as f32;
    super::map(level, values, move |weight| weight / mass);
}

/// Returns the sum of a block's weights. No logit may be above `max`.
#[inline]
pub(crate) fn mass(level: Level, block: &Block, max: f32) -> f32 {
    if max == f32::INFINITY {
        return mass_beside_infinity(block);
    }
    dispatch!(level, simd => sum_weights::<_, false>(simd, block, max).0)
}

/// Returns the sum of a block's weights, and the sum of each weight times its depth.
pub(crate) fn mass_and_moment(level: Level, block: &Block, max: f32) -> (f32, f32) {
    if max == f32::INFINITY {
        return (mass_beside_infinity(block), 0.0);
    }
    dispatch!(level, simd => sum_weights::<_, true>(simd, block, max))
}

/// Weighs the logits of a row whose maximum is +∞, from which the vector loops cannot subtract it.
/// The tokens at +∞ weigh 1, and the others 0.
#[cold]
fn weigh_beside_infinity(logits: &[f32], weights: &mut [f32]) {
    for (weight, &logit) in weights.iter_mut().zip(logits) {
        *weight = f32::from(logit == f32::INFINITY);
    }
}

/// Returns a block's mass in a row whose maximum is +∞.
#[cold]
fn mass_beside_infinity(block: &Block) -> f32 {
    block.iter().filter(|&&logit| logit == f32::INFINITY).count() as f32
}

/// The vector loop of [`weights`]. The last few logits are padded to a whole vector, so that a
/// logit gets the same weight wherever it is in the slice.
#[inline(always)]
fn weigh<S: Simd>(simd: S, logits: &[f32], max: f32, weights: &mut [f32]) {
    let lanes = S::f32s::LEN;
    let mut logits = logits.chunks_exact(lanes);
    let mut weights = weights.chunks_exact_mut(lanes);
    for (logits, weights) in (&mut logits).zip(&mut weights) {
        let (power, rest) = exp(simd, depths(simd, logits, max));
        (power * rest).store_slice(weights);
    }
    let logits = logits.remainder();
    let mut padded = S::f32s::splat(simd, max);
    if !logits.is_empty() {
        padded.as_mut_slice()[..logits.len()].copy_from_slice(logits);
        let (power, rest) = exp(simd, depths(simd, padded.as_slice(), max));
        weights.into_remainder().copy_from_slice(&(power * rest).as_slice()[..logits.len()]);
    }
}

/// Returns a block's mass and its moment, Σ weight · depth. The moment is 0 unless `MOMENT` is set.
#[inline(always)]
fn sum_weights<S: Simd, const MOMENT: bool>(simd: S, block: &Block, max: f32) -> (f32, f32) {
    // A partial sum that holds the maximum's weight of 1 absorbs tiny weights without a trace. With
    // 32 partial sums at every SIMD level, each has only eight terms, so few are lost.
    const SUMS: usize = 32;
    // The narrowest vectors have four lanes. Wider ones use only the first of these chains.
    let zeros = [S::f32s::splat(simd, 0.0); SUMS / 4];
    let mut masses = zeros;
    let mut moments = zeros;
    for group in block.chunks_exact(SUMS) {
        for (chain, chunk) in group.chunks_exact(S::f32s::LEN).enumerate() {
            let depths = depths(simd, chunk, max);
            let (power, rest) = exp(simd, depths);
            masses[chain] = rest.mul_add(power, masses[chain]);
            if MOMENT {
                moments[chain] = rest.mul_add(power * depths, moments[chain]);
            }
        }
    }
    for chain in 1..SUMS / S::f32s::LEN {
        masses[0] += masses[chain];
        moments[0] += moments[chain];
    }
    (masses[0].reduce_sum(), moments[0].reduce_sum())
}

/// Loads one vector of logits as depths, none of them below [`UNDERFLOW`].
#[inline(always)]
fn depths<S: Simd>(simd: S, logits: &[f32], max: f32) -> S::f32s {
    (S::f32s::from_slice(simd, logits) - max).max(UNDERFLOW)
}

/// Computes eˣ for x from [`UNDERFLOW`] to 0, as two factors whose product is the result.
///
/// x · log₂e is split into an integer n and a fraction f with |f| ≤ ½. The first factor, 2ⁿ, is
/// built directly as the bits of a float. The second, 2ᶠ, comes from a polynomial. The factors are
/// returned apart so that a caller can fuse their product into a sum.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::f32s) -> (S::f32s, S::f32s) {
    // These are the coefficients of the minimax fit of (2ᶠ − 1) / f for relative error in 2ᶠ, from
    // the highest power down.
    #[expect(clippy::approx_constant, reason = "the fit is better with this than with ln 2")]
    const SERIES: [f32; 5] =
        [0.001_326_475_1, 0.009_671_52, 0.055_507_336, 0.240_222_42, 0.693_147];

    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let f = x.mul_sub(LOG2_E, rounded - ROUNDER);
    let mut series = S::f32s::splat(simd, SERIES[0]);
    for &coefficient in &SERIES[1..] {
        series = series.mul_add(f, coefficient);
    }
    (S::f32s::from_bits(rounded.to_bits() << 23), series.mul_add(f, 1.0))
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
                    max_relative = RELATIVE_ERROR * f64::from(1.0 - logit)
                );
            }
        }
    }

    /// Dynamic temperature on a peaked row depends on the digits that this test checks.
    #[test]
    fn weights_too_small_to_change_one_are_not_lost_beside_it() {
        let mut block = [5.9e-8f32.ln(); BLOCK];
        block[0] = 0.0;
        for level in levels() {
            let rest = f64::from(mass(level, &block, 0.0)) - 1.0;
            assert_relative_eq!(rest, 255.0 * 5.9e-8, epsilon = 7e-7);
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
