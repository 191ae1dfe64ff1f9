//! Rounding a head's weights to 8 bits. The [parent module](super) defines the symbols.

use fearless_simd::Level;

use crate::head::dot::TILE_ROWS;
use crate::head::weights::WeightRows;

/// [`round_row`] keeps its sums in this many lanes, so that the compiler vectorises them.
const LANES: usize = 16;

/// The limit of the sizes that the bounds can handle. Products of numbers below it underflow, and
/// sums of numbers above its inverse could overflow.
pub(super) const TINY: f32 = 1e-30;

/// What the first pass needs to know about each row of a tile, besides its codes. Each field is an array
/// so that the rows are bounded with vector instructions.
#[derive(Clone, Copy, Default)]
pub(super) struct Tile {
    /// The step s.
    pub(super) step: [f32; TILE_ROWS],
    /// ‖e‖ / s, the norm of the errors that the high plane leaves, in steps.
    pub(super) residual: [f32; TILE_ROWS],
}

/// What the bounds need to know about one rounded row, besides its codes.
pub(super) struct RoundedRow {
    /// The step s, which is what one unit of a code is worth.
    pub(super) step: f32,
    /// ‖e‖ / s, the norm of the rounding errors in steps, if only the high plane is read.
    pub(super) high_residual: f32,
    /// ‖e‖ / s if both planes are read.
    pub(super) residual: f32,
}

/// Rounds one row of weights into `codes`. Returns `None` if a weight is not finite.
///
/// `values` holds the row, and is overwritten. `inverses` holds the inverse of each column's spread.
#[inline(always)]
pub(super) fn round_row(
    values: &mut [f32],
    columns: &ColumnStatistics,
    inverses: &[f32],
    codes: &mut [u8],
) -> Option<RoundedRow> {
    // Magnitudes are compared by their bits, under which a NaN is the largest and cannot be lost.
    let mut largest_weight = 0;
    let mut largest = 0;
    for ((value, mean), inverse) in values.iter_mut().zip(&columns.means).zip(inverses) {
        largest_weight = largest_weight.max(value.abs().to_bits());
        *value = (*value - mean) * inverse;
        largest = largest.max(value.abs().to_bits());
    }

    let step = (f32::from_bits(largest) / 128.0).max(TINY);
    let inverse = step.recip();
    let mut high_squares = [0.0f32; LANES];
    let mut squares = [0.0f32; LANES];
    let (groups, last_values) = values.as_chunks::<LANES>();
    let (code_groups, last_codes) = codes[..values.len()].as_chunks_mut::<LANES>();
    let (share_groups, last_shares) = columns.shares.as_chunks::<LANES>();
    for ((values, codes), shares) in groups.iter().zip(code_groups).zip(share_groups) {
        for lane in 0..LANES {
            codes[lane] = round_value(
                values[lane] * inverse,
                shares[lane],
                &mut high_squares[lane],
                &mut squares[lane],
            );
        }
    }
    for ((value, code), &share) in last_values.iter().zip(last_codes).zip(last_shares) {
        *code = round_value(value * inverse, share, &mut high_squares[0], &mut squares[0]);
    }
    let norm = |squares: [f32; LANES]| squares.iter().sum::<f32>().sqrt();
    let row = RoundedRow { step, high_residual: norm(high_squares), residual: norm(squares) };
    f32::from_bits(largest_weight).is_finite().then_some(row)
}

/// Returns the code of a value that is from −128 to 128 `steps`. It adds `share` times the square of the error that is left after
/// the high plane to `high_squares`, and of the one after both planes to `squares`.
#[inline(always)]
fn round_value(steps: f32, share: f32, high_squares: &mut f32, squares: &mut f32) -> u8 {
    /// Floats near 1.5·2²³ are 1 apart. So adding this rounds a small number to an integer, and
    /// leaves that integer in the lowest bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;

    let code = ((steps + 127.5).clamp(0.0, 255.0) + ROUNDER).to_bits() as i32 & 255;
    let high_error = steps - ((code & 240) - 120) as f32;
    let error = steps - (code as f32 - 127.5);
    *high_squares += share * high_error * high_error;
    *squares += share * error * error;
    code as u8
}

/// The centre and the scale of each column of the weights, which are taken out before rounding.
///
/// The bounds would hold for any values here. Good values make them tight.
pub(super) struct ColumnStatistics {
    /// The mean m of each column.
    pub(super) means: Vec<f32>,
    /// The spread σ of each column: its standard deviation over that of the average column, but from 1/16 to 16.
    pub(super) spreads: Vec<f32>,
    /// The share that each column has in a row's ‖e‖: 0 if it is *quiet*, and otherwise 1. A quiet column, such as one
    /// that pads the weights, hardly varies. Its values lie between two codes of the high plane, with the largest
    /// error that there is, so they would widen every bound.
    pub(super) shares: Vec<f32>,
}

impl ColumnStatistics {
    /// Estimates the statistics from evenly spaced rows of `weights`, which has this many `rows`.
    pub(super) fn estimate(level: Level, weights: WeightRows<'_>, rows: usize) -> Self {
        const MOST_SAMPLED_ROWS: usize = 2048;
        const MOST_SPREAD: f32 = 16.0;
        let width = weights.width;
        let sampled_rows = (0..rows).step_by(rows.div_ceil(MOST_SAMPLED_ROWS));
        let count = sampled_rows.len() as f64;

        let mut values = vec![0.0; width];
        // Each column has the mean of its values and the mean of their squares.
        let mut moments = vec![[0.0f64; 2]; width];
        for row in sampled_rows {
            weights.copy_row(level, row, &mut values);
            for ([mean, mean_square], &value) in moments.iter_mut().zip(&values) {
                let value = f64::from(value);
                *mean += value / count;
                *mean_square += value * value / count;
            }
        }

        let deviations: Vec<f64> = moments
            .iter()
            .map(|[mean, mean_square]| (mean_square - mean * mean).max(0.0).sqrt())
            .collect();
        let usual_deviation =
            (deviations.iter().sum::<f64>() / width as f64).max(f64::MIN_POSITIVE);
        let share_of =
            |&deviation: &f64| if deviation < usual_deviation / 32.0 { 0.0 } else { 1.0 };
        let spread_of = |deviation: &f64| {
            ((deviation / usual_deviation) as f32).clamp(1.0 / MOST_SPREAD, MOST_SPREAD)
        };
        Self {
            means: moments.iter().map(|&[mean, _]| mean as f32).collect(),
            spreads: deviations.iter().map(spread_of).collect(),
            shares: deviations.iter().map(share_of).collect(),
        }
    }
}
