//! The 8-bit copy of a head, and the bounds that it gives.
//!
//! A weight is mⱼ + σⱼ(s·qⱼ + eⱼ), where m and σ are its column's mean and spread, s is its row's step, and q is
//! an i8. With gⱼ = σⱼhⱼ = t·kⱼ + δⱼ for an i16 k, a logit is
//!
//! bias + m·h + s·t·(q·k) + s·(q·δ) + e·g.
//!
//! The first three terms are computed. The fourth is at most s‖q‖‖δ‖. In the last, each of g's few largest
//! coordinates adds at most s/2 times itself, and the rest at most ‖e‖ times their norm. So a state with some huge
//! coordinates is bounded nearly as well as any other.

use std::array::from_fn;
use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::{Level, dispatch};

use super::dot::{Pairs, TILE_ROWS, tile_products};
use crate::simd::{self, Source};
use crate::{BLOCK, threads};

/// The tiles that a thread takes at a time.
const TASK_TILES: usize = 32;
/// Covers the rounding of the norms and of the radius itself.
const MARGIN: f32 = 1.01;
/// Below this, products underflow. Above its inverse, sums could overflow.
const TINY: f32 = 1e-30;

pub(super) struct Coarse {
    /// Whole tiles, with zeros past the last row and column.
    codes: Vec<Pairs>,
    tiles: Vec<Tile>,
    pub(super) biases: Vec<f32>,
    means: Vec<f32>,
    /// Powers of two, so that dividing by them is exact.
    spreads: Vec<f32>,
    /// The mean of ‖e‖ / s.
    usual_residual: f64,
}

/// What is known about each row of a tile.
#[derive(Clone, Copy, Default)]
struct Tile {
    step: [f32; TILE_ROWS],
    /// ‖e‖ and ‖q‖, in steps.
    residual: [f32; TILE_ROWS],
    code_norm: [f32; TILE_ROWS],
    bias: [f32; TILE_ROWS],
}

/// Each logit of one row is from `lower` to `upper`. Both have −∞ up to a whole number of blocks.
pub(crate) struct Bounds {
    pub(crate) lower: Vec<f32>,
    pub(crate) upper: Vec<f32>,
}

thread_local! {
    /// A fresh buffer of a row's size would take longer to fault in than to fill.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

impl Bounds {
    /// Their values are whatever was there before.
    pub(crate) fn reused(len: usize) -> Self {
        let [lower, upper] = [(); 2].map(|()| {
            let mut buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
            buffer.resize(len, 0.0);
            buffer
        });
        Self { lower, upper }
    }
}

impl Drop for Bounds {
    fn drop(&mut self) {
        const MOST_SPARE: usize = 48;
        let buffers = [&mut self.lower, &mut self.upper].map(std::mem::take);
        SPARE.with_borrow_mut(|spare| {
            spare.extend(buffers.into_iter().take(MOST_SPARE - spare.len()))
        });
    }
}

/// A state as integers, and what a row's radius takes from it.
struct Query {
    codes: Vec<[i16; 2]>,
    step: f32,
    offset: f32,
    fixed: f32,
    per_step: f32,
    per_residual: f32,
    per_code_norm: f32,
}

impl Coarse {
    /// Fails with a row that is not finite.
    pub(super) fn new(weights: Source<'_>, biases: Vec<f32>) -> Result<Self, usize> {
        let (level, rows) = (simd::level::current(), biases.len());
        let (width, tiles) = (weights.len() / rows, rows.div_ceil(TILE_ROWS));
        let (means, spreads) = column_statistics(level, weights, width);
        let (inverses, pairs): (Vec<f32>, _) =
            (spreads.iter().map(|spread| spread.recip()).collect(), width.div_ceil(2));
        let (mut codes, mut tiles) =
            (vec![[0; 2 * TILE_ROWS]; tiles * pairs], vec![Tile::default(); tiles]);

        let first_fault = AtomicUsize::new(usize::MAX);
        let tasks =
            codes.chunks_mut(TASK_TILES * pairs).zip(tiles.chunks_mut(TASK_TILES)).enumerate();
        threads::for_each(tasks, |(task, (codes, tiles))| {
            let padded = width.next_multiple_of(LANES);
            let (mut values, mut row_codes) = (vec![0.0; padded], vec![0; padded]);
            for (at, row) in
                (task * TASK_TILES * TILE_ROWS..rows).take(tiles.len() * TILE_ROWS).enumerate()
            {
                weights.slice(row * width..(row + 1) * width).copy_to(level, &mut values[..width]);
                let rounded = dispatch!(level, _ => round_row(&mut values, &means, &inverses, &mut row_codes));
                let Some([step, residual, code_norm]) = rounded else {
                    first_fault.fetch_min(row, Relaxed);
                    return;
                };
                let (tile, place) = (&mut tiles[at / TILE_ROWS], at % TILE_ROWS);
                (tile.step[place], tile.residual[place]) = (step, residual);
                (tile.code_norm[place], tile.bias[place]) = (code_norm, biases[row]);
                for (pairs, pair) in codes[at / TILE_ROWS * pairs..][..pairs]
                    .iter_mut()
                    .zip(row_codes.as_chunks::<2>().0)
                {
                    pairs.as_chunks_mut().0[place] = *pair;
                }
            }
        });
        let usual_residual = (width as f64 / 12.0).sqrt();
        match first_fault.into_inner() {
            usize::MAX => Ok(Self { codes, tiles, biases, means, spreads, usual_residual }),
            row => Err(row),
        }
    }

    /// One pass over the codes serves all the states. `finish` gets each piece of the lower and the upper bounds.
    pub(super) fn bounds(
        &self,
        states: &[&[f32]],
        columns: usize,
        finish: impl Fn(&mut [f32], &mut [f32]) + Sync,
    ) -> Vec<Option<Bounds>> {
        const TASK_ROWS: usize = TASK_TILES * TILE_ROWS;
        let (level, pairs, padded) =
            (simd::level::current(), self.means.len().div_ceil(2), columns.next_multiple_of(BLOCK));
        let queries: Vec<Option<Query>> = states.iter().map(|state| self.query(state)).collect();
        let blank = |query: &Option<Query>| query.as_ref().map(|_| Bounds::reused(padded));
        let mut bounds: Vec<Option<Bounds>> = queries.iter().map(blank).collect();
        let mut is_wild = vec![false; states.len() * padded.div_ceil(TASK_ROWS)];

        let mut pieces = Vec::from_iter(
            bounds
                .iter_mut()
                .flatten()
                .map(|it| it.lower.chunks_mut(TASK_ROWS).zip(it.upper.chunks_mut(TASK_ROWS))),
        );
        let tasks = is_wild.chunks_mut(states.len().max(1)).enumerate();
        let tasks = tasks.map(|(task, is_wild)| {
            (task, is_wild, Vec::from_iter(pieces.iter_mut().filter_map(Iterator::next)))
        });
        threads::for_each(tasks, |(task, is_wild, mut pieces)| {
            let length = columns.saturating_sub(task * TASK_ROWS).min(TASK_ROWS);
            for (at, index) in (task * TASK_TILES..).take(length.div_ceil(TILE_ROWS)).enumerate() {
                for (query, (lower, upper)) in queries.iter().flatten().zip(&mut pieces) {
                    let products =
                        tile_products(level, &self.codes[index * pairs..][..pairs], &query.codes);
                    let (lower, upper) =
                        (&mut lower.as_chunks_mut().0[at], &mut upper.as_chunks_mut().0[at]);
                    (*lower, *upper) =
                        dispatch!(level, _ => query.bound(&self.tiles[index], &products));
                }
            }
            for ((lower, upper), is_wild) in pieces.into_iter().zip(is_wild) {
                let are_wild = |bounds: &[f32]| !dispatch!(level, _ => bounds.iter().fold(true, |all, bound| all & (bound.abs() < TINY.recip())));
                *is_wild = are_wild(&lower[..length]) || are_wild(&upper[..length]);
                finish(&mut lower[..length], &mut upper[..length]);
                *is_wild |= are_wild(&lower[..length]) || are_wild(&upper[..length]);
                lower[length..].fill(f32::NEG_INFINITY);
                upper[length..].fill(f32::NEG_INFINITY);
            }
        });
        for (at, bounds) in bounds.iter_mut().filter(|bounds| bounds.is_some()).enumerate() {
            bounds
                .take_if(|_| is_wild.iter().skip(at).step_by(states.len()).any(|&is_wild| is_wild));
        }
        bounds
    }

    fn query(&self, state: &[f32]) -> Option<Query> {
        let norm = |values: &mut dyn Iterator<Item = f64>| {
            values.map(|value| value * value).sum::<f64>().sqrt()
        };
        let scaled: Vec<f64> = state
            .iter()
            .zip(&self.spreads)
            .map(|(&h, &spread)| f64::from(h) * f64::from(spread))
            .collect();
        let mut sizes: Vec<f64> = scaled.iter().map(|value| value.abs()).collect();
        let total: f64 = sizes.iter().sum();
        (total < f64::from(TINY.recip())).then_some(())?;

        // The best split has few large coordinates, so only those are sorted.
        let most_large = sizes.len().min(32);
        sizes.select_nth_unstable_by(most_large - 1, |a, b| b.total_cmp(a));
        sizes[..most_large].sort_unstable_by(|a, b| b.total_cmp(a));
        let tail = sizes[most_large..].iter().map(|size| size * size).sum::<f64>();
        let split = |count: usize| {
            let rest = sizes[count..most_large].iter().map(|size| size * size).sum::<f64>() + tail;
            (sizes[..count].iter().sum::<f64>() / 2.0, rest.sqrt())
        };
        let cost = |&(large, rest): &(f64, f64)| large + rest * self.usual_residual;
        let (large, rest) =
            (0..=most_large).map(split).min_by(|a, b| cost(a).total_cmp(&cost(b)))?;

        // Each code fits an i16, and with 127 for every weight their sum fits an i32, even once they are rounded up.
        let step = ((sizes[0] / 32_000.0).max(total / 8e6) as f32).max(f32::MIN_POSITIVE);
        let mut codes = vec![[0; 2]; state.len().div_ceil(2)];
        let mut errors = codes.as_flattened_mut().iter_mut().zip(&scaled).map(|(code, value)| {
            *code = (value / f64::from(step)).round() as i16;
            value - f64::from(*code) * f64::from(step)
        });
        let error = norm(&mut errors);

        // A sum of n products in f32, in any order, is off by at most this share of the sum of their sizes. The
        // rest covers the rounding of e and of the centre.
        let rounding =
            (state.len() + 16) as f64 * f64::from(f32::EPSILON / 2.0) * f64::from(MARGIN);
        let of_means =
            || state.iter().zip(&self.means).map(|(&h, &mean)| f64::from(h) * f64::from(mean));
        let slip = rounding * norm(&mut scaled.iter().copied());
        let up = |value: f64| value as f32 * MARGIN + f32::MIN_POSITIVE;
        Some(Query {
            codes,
            step,
            offset: of_means().sum::<f64>() as f32,
            fixed: up(rounding * of_means().map(f64::abs).sum::<f64>()) + TINY,
            per_step: up(large),
            per_residual: up(rest + slip),
            per_code_norm: up(error + slip),
        })
    }
}

impl Query {
    #[inline(always)]
    fn bound(
        &self,
        tile: &Tile,
        products: &[i32; TILE_ROWS],
    ) -> ([f32; TILE_ROWS], [f32; TILE_ROWS]) {
        let (mut lower, mut upper) = ([0.0; TILE_ROWS], [0.0; TILE_ROWS]);
        for row in 0..TILE_ROWS {
            let centre =
                products[row] as f32 * self.step * tile.step[row] + self.offset + tile.bias[row];
            let in_steps = self.per_step
                + self.per_residual * tile.residual[row]
                + self.per_code_norm * tile.code_norm[row];
            let radius =
                in_steps * tile.step[row] + self.fixed + 4.0 * f32::EPSILON * tile.bias[row].abs();
            (lower[row], upper[row]) = (centre - radius, centre + radius);
        }
        (lower, upper)
    }
}

/// Sums are kept in this many lanes, so that they vectorise.
const LANES: usize = 16;

/// Writes a row's codes, and gives its step, ‖e‖ and ‖q‖, unless a weight is not finite. `values` has zeros
/// past the row, and is used up.
#[inline(always)]
fn round_row(
    values: &mut [f32],
    means: &[f32],
    inverses: &[f32],
    codes: &mut [i8],
) -> Option<[f32; 3]> {
    /// Adding this rounds to a whole number, which is then the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    let (mut largest_weight, mut largest) = (0, 0);
    for ((value, mean), inverse) in values.iter_mut().zip(means).zip(inverses) {
        largest_weight = largest_weight.max(value.abs().to_bits());
        *value = (*value - mean) * inverse;
        largest = largest.max(value.abs().to_bits());
    }
    let step = (f32::from_bits(largest) / 127.0).max(TINY);
    let (inverse, mut residuals, mut squares) = (step.recip(), [0.0f32; LANES], [0.0f32; LANES]);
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
    let [residual, code_norm] = [residuals, squares].map(|sums| sums.iter().sum::<f32>().sqrt());
    f32::from_bits(largest_weight).is_finite().then_some([step, residual, code_norm])
}

/// Each column's mean and its spread beside the others', from some of the rows. Any values would be right;
/// good ones make the bounds tight.
fn column_statistics(level: Level, weights: Source<'_>, width: usize) -> (Vec<f32>, Vec<f32>) {
    const SAMPLED_ROWS: usize = 2048;
    let rows = (0..weights.len() / width).step_by((weights.len() / width).div_ceil(SAMPLED_ROWS));
    let (count, mut values, mut sums) =
        (rows.len() as f64, vec![0.0; width], vec![[0.0f64; 2]; width]);
    for row in rows {
        weights.slice(row * width..(row + 1) * width).copy_to(level, &mut values);
        for (sums, &value) in sums.iter_mut().zip(&values) {
            *sums = from_fn(|power| sums[power] + f64::from(value).powi(power as i32 + 1) / count);
        }
    }
    let deviations: Vec<f64> =
        sums.iter().map(|[mean, square]| (square - mean * mean).max(0.0).sqrt()).collect();
    let usual = deviations.iter().sum::<f64>() / width as f64;
    let spread =
        |deviation: &f64| 2f32.powi(((deviation / usual).log2().round() as i32).clamp(-4, 4));
    (sums.iter().map(|sums| sums[0] as f32).collect(), deviations.iter().map(spread).collect())
}
