//! Rounding a head's weights to 8 bits. The [parent module](super) defines the symbols.

use fearless_simd::Level;

use super::TINY;
use crate::simd::Source;

/// [`round_row`] keeps its sums in this many lanes, so that the compiler vectorises them.
pub(super) const LANES: usize = 16;

/// What the bounds need to know about one rounded row, besides its codes.
pub(super) struct RoundedRow {
    /// The step s, which is what one unit of a code is worth.
    pub(super) step: f32,
    /// ‖e‖ / s, the norm of the rounding errors in steps.
    pub(super) residual: f32,
    /// ‖q‖, the norm of the codes.
    pub(super) code_norm: f32,
}

/// Rounds one row of weights into `codes`. Returns `None` if a weight is not finite.
///
/// `values` holds the row, padded with zeros to a multiple of [`LANES`], and is overwritten.
/// `means` and `inverses` hold each column's mean and the inverse of its spread.
#[inline(always)]
pub(super) fn round_row(
    values: &mut [f32],
    means: &[f32],
    inverses: &[f32],
    codes: &mut [i8],
) -> Option<RoundedRow> {
    /// Floats near 1.5·2²³ are 1 apart. So adding this rounds a small number to an integer, and
    /// leaves that integer in the lowest bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;

    // Magnitudes are compared by their bits, under which a NaN is the largest and cannot be lost.
    let mut largest_weight = 0;
    let mut largest = 0;
    for ((value, mean), inverse) in values.iter_mut().zip(means).zip(inverses) {
        largest_weight = largest_weight.max(value.abs().to_bits());
        *value = (*value - mean) * inverse;
        largest = largest.max(value.abs().to_bits());
    }

    // The step gives the largest value a code of ±127.
    let step = (f32::from_bits(largest) / 127.0).max(TINY);
    let inverse = step.recip();
    let mut residuals = [0.0f32; LANES];
    let mut squares = [0.0f32; LANES];
    for (values, codes) in
        values.as_chunks::<LANES>().0.iter().zip(codes.as_chunks_mut::<LANES>().0)
    {
        for lane in 0..LANES {
            let exact = values[lane] * inverse;
            let rounded = exact + ROUNDER - ROUNDER;
            codes[lane] = (exact + ROUNDER).to_bits() as i8;
            residuals[lane] += (exact - rounded) * (exact - rounded);
            squares[lane] += rounded * rounded;
        }
    }
    let residual = residuals.iter().sum::<f32>().sqrt();
    let code_norm = squares.iter().sum::<f32>().sqrt();
    f32::from_bits(largest_weight).is_finite().then_some(RoundedRow { step, residual, code_norm })
}

/// The centre and the scale of each column of the weights, which are taken out before rounding.
///
/// The bounds would hold for any values here. Good values make them tight.
pub(super) struct ColumnStatistics {
    /// The mean m of each column.
    pub(super) means: Vec<f32>,
    /// The spread σ of each column: its standard deviation over that of the average column, as a
    /// power of two from 1/16 to 16. Dividing by a power of two is exact.
    pub(super) spreads: Vec<f32>,
}

impl ColumnStatistics {
    /// Estimates the statistics from evenly spaced rows of `weights`, whose rows are `width` long.
    pub(super) fn estimate(level: Level, weights: Source<'_>, width: usize) -> Self {
        const MOST_SAMPLED_ROWS: usize = 2048;
        let rows = weights.len() / width;
        let sampled_rows = (0..rows).step_by(rows.div_ceil(MOST_SAMPLED_ROWS));
        let count = sampled_rows.len() as f64;

        let mut values = vec![0.0; width];
        // Each column has the mean of its values and the mean of their squares.
        let mut moments = vec![[0.0f64; 2]; width];
        for row in sampled_rows {
            weights.slice(row * width..(row + 1) * width).copy_to(level, &mut values);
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
        let usual_deviation = deviations.iter().sum::<f64>() / width as f64;
        let spread_of = |deviation: &f64| {
            let exponent = (deviation / usual_deviation).log2().round() as i32;
            2f32.powi(exponent.clamp(-4, 4))
        };
        Self {
            means: moments.iter().map(|&[mean, _]| mean as f32).collect(),
            spreads: deviations.iter().map(spread_of).collect(),
        }
    }
}
