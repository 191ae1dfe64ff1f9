//! A quicker, rougher sum of weights, for blocks far enough below the maximum to matter little.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::element::Element;
use super::exp::ROUNDER;
use crate::BLOCK;

/// The bound on the relative error of a block's rough mass.
const RELATIVE_ERROR: f64 = 9e-5;
/// The further relative error when the temperature is folded into the slope. The exact path rounds
/// each logit after dividing it, and the rough path then does not.
const UNDIVIDED_ERROR: f64 = 4e-5;

/// Logits more than this far below the maximum are raised to that depth, where a weight is about
/// 10⁻³⁵. The exponent of a lower one would not fit in an f32.
const DEEPEST: f32 = 80.0;
/// The leading coefficient of the minimax cubic for 2ᶠ with |f| ≤ ½. It is applied once to the
/// whole sum, which saves a multiplication for each logit.
const LEADING: f64 = 0.055_171_67;
/// The cubic's other coefficients divided by [`LEADING`], from the square's down to the constant.
const CUBIC: [f32; 3] = [4.397_386, 12.565_525, 18.123_94];

/// The constants for summing exp(logit − max) over a block without subtracting the maximum.
///
/// As in the exact exponential, logit · log₂e is split into an integer n and a fraction f, and a
/// polynomial gives 2ᶠ. Let N be the integer nearest to max · log₂e. The loop sums 2ⁿ⁻ᴺ · 2ᶠ, and
/// subtracting N costs nothing because it is part of `rounder`. What is left of the maximum is the
/// same for every term, so it goes into `factor`.
#[derive(Clone, Copy)]
pub(crate) struct TailWeights {
    /// Logits are raised to at least this value, which is [`DEEPEST`] below the maximum.
    floor: f32,
    /// A logit times the slope is the base-2 logarithm of its exponential.
    slope: f32,
    /// [`ROUNDER`] less N. Adding it rounds to n, and leaves the biased exponent of 2ⁿ⁻ᴺ in the low
    /// bits.
    rounder: f32,
    /// The factor that turns the loop's sum into a mass.
    factor: f64,
    /// The bound on the relative error of [`mass`](Self::mass).
    pub(crate) relative_error: f64,
}

impl TailWeights {
    /// Makes the constants for a row whose maximum is `max`. Returns `None` if `max` is so far from
    /// 0 that the sum would lose accuracy on a CPU with no fused multiply-add.
    pub(crate) fn new(max: f32) -> Option<Self> {
        let exponent = f64::from(max) * f64::from(LOG2_E);
        (max.abs() < 256.0).then(|| Self {
            floor: max - DEEPEST,
            slope: LOG2_E,
            relative_error: RELATIVE_ERROR,
            rounder: ROUNDER - exponent.round() as f32,
            factor: LEADING * (exponent.round() - exponent).exp2(),
        })
    }

    /// Returns constants that give the same weights from logits that have yet to be divided by
    /// `temperature`. Returns `None` for a temperature so extreme that the error bound may not
    /// hold.
    pub(crate) fn before_dividing(self, temperature: f32) -> Option<Self> {
        (1e-6..1e6).contains(&temperature).then(|| Self {
            floor: self.floor * temperature,
            slope: self.slope / temperature,
            relative_error: self.relative_error + UNDIVIDED_ERROR,
            ..self
        })
    }

    /// Returns the rough sum of the weights of `block`, which must be a whole block.
    pub(crate) fn mass<E: Element>(&self, level: Level, block: &[E]) -> f64 {
        f64::from(dispatch!(level, simd => self.sum(simd, &block[..BLOCK]))) * self.factor
    }

    /// The vector loop of [`mass`](Self::mass), whose result has yet to be multiplied by `factor`.
    #[inline(always)]
    fn sum<S: Simd, E: Element>(&self, simd: S, block: &[E]) -> f32 {
        let mut sums = [S::f32s::splat(simd, 0.0); 4];
        for group in block.chunks_exact(sums.len() * S::f32s::LEN) {
            for (sum, chunk) in sums.iter_mut().zip(group.chunks_exact(S::f32s::LEN)) {
                let logits = E::load(simd, chunk).max(self.floor);
                let rounded = logits.mul_add(self.slope, self.rounder);
                let f = logits.mul_sub(self.slope, rounded - self.rounder);
                let cubic = (f + CUBIC[0]).mul_add(f, CUBIC[1]).mul_add(f, CUBIC[2]);
                *sum = cubic.mul_add(S::f32s::from_bits(rounded.to_bits() << 23), *sum);
            }
        }
        ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum()
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::super::levels;
    use super::*;

    fn assert_within_error(weights: TailWeights, max: f32, temperature: f32) {
        for level in levels() {
            for logit in (0..4000).map(|step| (max - step as f32 / 100.0) * temperature) {
                let mut block = [f32::NEG_INFINITY; BLOCK];
                block[..100].fill(logit);
                let exact = 100.0 * (f64::from(logit / temperature) - f64::from(max)).exp();
                assert_relative_eq!(
                    weights.mass(level, &block),
                    exact,
                    epsilon = 0.0,
                    max_relative = weights.relative_error
                );
            }
        }
    }

    #[test]
    fn a_block_is_within_the_stated_error() {
        for max in [0.0, 23.7, -41.3, 255.9, -255.9] {
            let weights = TailWeights::new(max).unwrap();
            assert_within_error(weights, max, 1.0);
            for temperature in [1e-5, 0.3, 0.7, 0.8, 1.37, 5.0, 9e5] {
                let undivided = weights.before_dividing(temperature).unwrap();
                assert_within_error(undivided, max, temperature);
            }
        }
    }
}
