//! Rounding a hidden state to 16 bits, and bounding a tile's logits from its integer products. The
//! [parent module](super) derives the bound and defines the symbols.

use super::rounding::ColumnStatistics;
use super::rounding::{TINY, Tile};
use crate::head::dot::{LOW_GROUP, OCTET, StatePairs, TILE_ROWS, state_pairs};

/// Each part of a radius is widened by this factor, which covers the rounding of the norms and of
/// the radius itself.
const MARGIN: f32 = 1.01;
/// The largest magnitude of a state's code, which leaves room to round up inside an i16.
const LARGEST_CODE: f64 = 32_000.0;
/// The largest sum of the magnitudes of a state's codes. Rounding to the nearest integer at most doubles a magnitude,
/// and no weight's code is above 255, so a row's product is at most 2 × 4e6 × 255, which fits an i32.
const LARGEST_CODE_SUM: f64 = 4e6;

/// A hidden state as integers, with the coefficients that it gives to each row's radius.
pub(super) struct RoundedState {
    /// The codes k, padded with zeros to whole groups of the low plane.
    pub(super) codes: Vec<i16>,
    /// The codes k, in the order of a tile's columns.
    pub(super) pairs: Vec<StatePairs>,
    /// The sum of the codes.
    code_sum: i32,
    /// The step t, which is what one unit of a code is worth.
    step: f32,
    /// m·h, which is the same in every logit, with the part of the radius that is the same for every row.
    offset: f32,
    /// The sum of the magnitudes of the largest coordinates of g.
    sum_of_large: f32,
    /// The part of the radius for each unit of a row's ‖e‖, from the other coordinates of g.
    per_residual: f32,
    /// The part of the radius for each unit of a row's step s, from the state's own rounding δ.
    per_step: f32,
}

impl RoundedState {
    /// Rounds `state`. Returns `None` if it is not finite, or so large that a sum could overflow.
    pub(super) fn new(state: &[f32], columns: &ColumnStatistics) -> Option<Self> {
        // A rounding error has a variance of 1/12, which gives a typical row's ‖e‖ in units of its code's step.
        let usual_residual = (state.len() as f64 / 12.0).sqrt();
        let scaled: Vec<f64> = products(state, &columns.spreads).collect();
        let mut magnitudes: Vec<f64> = scaled.iter().map(|value| value.abs()).collect();
        let total_magnitude: f64 = magnitudes.iter().sum();
        if total_magnitude.is_nan() || total_magnitude >= f64::from(TINY.recip()) {
            return None;
        }
        let largest_magnitude = magnitudes.iter().copied().fold(0.0, f64::max);
        // A row's ‖e‖ leaves out the quiet columns, so their coordinates count as large ones.
        let quiet = magnitudes.iter_mut().zip(&columns.shares).filter(|&(_, &share)| share == 0.0);
        let sum_of_quiet: f64 = quiet.map(|(magnitude, _)| std::mem::take(magnitude)).sum();
        let split = CoordinateSplit::best(&mut magnitudes, usual_residual)?;

        let step = (largest_magnitude / LARGEST_CODE).max(total_magnitude / LARGEST_CODE_SUM);
        let step = (step as f32).max(f32::MIN_POSITIVE);
        let mut codes = vec![0; state.len().next_multiple_of(LOW_GROUP)];
        let error_norm = round_into(&mut codes, &scaled, f64::from(step));

        // The true logits are computed in f32, and the bounds must hold for those too. A sum of n
        // products in f32, in any order, is off by at most n · ε / 2 of the sum of their magnitudes. The
        // 16 further terms are a generous allowance for the few roundings of e and of the centre.
        let rounding =
            (state.len() + 16) as f64 * f64::from(f32::EPSILON / 2.0) * f64::from(MARGIN);
        // The sum of the products' magnitudes is at most Σ|mⱼhⱼ| + ‖s·q + e‖‖g‖.
        let rounding_of_means =
            rounding * products(state, &columns.means).map(f64::abs).sum::<f64>();
        let rounding_per_norm = rounding * sum_of_squares(&scaled).sqrt();
        // No code stands for more than 128 steps, with or without its error. That bounds both ‖q‖ and ‖q + e/s‖.
        let code_norm = 128.0 * (state.len() as f64).sqrt();
        let octets = codes.as_chunks::<OCTET>().0.iter().take(state.len().div_ceil(OCTET));
        let mean_logit = products(state, &columns.means).sum::<f64>() as f32;
        Some(Self {
            pairs: octets.copied().map(state_pairs).collect(),
            code_sum: codes.iter().copied().map(i32::from).sum(),
            codes,
            step,
            offset: mean_logit + with_margin(rounding_of_means) + TINY,
            sum_of_large: with_margin(split.sum_of_large + sum_of_quiet),
            per_residual: with_margin(split.norm_of_rest),
            per_step: with_margin(code_norm * (error_norm + rounding_per_norm)),
        })
    }

    /// Returns the upper bounds of the logits of `tile`, before any bias. `products` holds each row's product of its
    /// high plane with the codes k.
    #[inline(always)]
    pub(super) fn bound_tile(&self, tile: &Tile, products: &[i32; TILE_ROWS]) -> [f32; TILE_ROWS] {
        let mut upper = [0.0; TILE_ROWS];
        for row in 0..TILE_ROWS {
            let product = 16 * products[row] - 120 * self.code_sum;
            upper[row] = self.bound(product as f32, tile.step[row], 8.0, tile.residual[row]);
        }
        upper
    }

    /// Returns the upper bound of one row's logit before any bias, from the products of both its planes with the codes k.
    #[inline(always)]
    pub(super) fn bound_tightly(&self, high: i32, low: i32, step: f32, residual: f32) -> f32 {
        let product = f64::from(16 * high + low) - 127.5 * f64::from(self.code_sum);
        self.bound(product as f32, step, 0.5, residual)
    }

    /// Returns the centre plus the radius of a row with this `step`, whose q·k is `product`. Its rounding errors are
    /// each at most `largest_error` steps, and have a norm of `residual` steps.
    #[inline(always)]
    fn bound(&self, product: f32, step: f32, largest_error: f32, residual: f32) -> f32 {
        let radius =
            largest_error * self.sum_of_large + residual * self.per_residual + self.per_step;
        (product * self.step + radius) * step + self.offset
    }
}

/// A division of the coordinates of g into the few largest and the rest. It bounds e·g by the largest error times
/// `sum_of_large`, plus ‖e‖ times `norm_of_rest`.
struct CoordinateSplit {
    sum_of_large: f64,
    norm_of_rest: f64,
}

impl CoordinateSplit {
    /// Finds the split that gives the tightest bound for a row whose ‖e‖ is `usual_residual` steps of its codes.
    ///
    /// `magnitudes` holds the magnitude of each coordinate. It is reordered.
    fn best(magnitudes: &mut [f64], usual_residual: f64) -> Option<Self> {
        // The best split has few large coordinates, so only this many are sorted and tried.
        const MOST_LARGE: usize = 32;
        let most_large = magnitudes.len().min(MOST_LARGE);
        magnitudes.select_nth_unstable_by(most_large - 1, |a, b| b.total_cmp(a));
        let (leading, tail) = magnitudes.split_at_mut(most_large);
        leading.sort_unstable_by(|a, b| b.total_cmp(a));
        let tail_squares = sum_of_squares(tail);

        let split_after = |count: usize| Self {
            sum_of_large: leading[..count].iter().sum(),
            norm_of_rest: (sum_of_squares(&leading[count..]) + tail_squares).sqrt(),
        };
        // Rounding to the nearest code is off by at most half a step.
        let cost = |split: &Self| 0.5 * split.sum_of_large + split.norm_of_rest * usual_residual;
        (0..=most_large).map(split_after).min_by(|a, b| cost(a).total_cmp(&cost(b)))
    }
}

/// Writes each of `values` to `codes` as the nearest whole number of steps. Returns ‖δ‖, the norm
/// of what that rounding leaves out.
fn round_into(codes: &mut [i16], values: &[f64], step: f64) -> f64 {
    let mut squared_errors = 0.0;
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value / step + 0.5f64.copysign(*value)) as i16;
        let error = value - f64::from(*code) * step;
        squared_errors += error * error;
    }
    squared_errors.sqrt()
}

/// Multiplies two slices element by element in f64, where each product is exact.
fn products(left: &[f32], right: &[f32]) -> impl Iterator<Item = f64> {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right))
}

fn sum_of_squares(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum()
}

/// Converts a part of a radius to an f32 that is certainly no smaller, even if it underflows.
fn with_margin(value: f64) -> f32 {
    value as f32 * MARGIN + f32::MIN_POSITIVE
}
