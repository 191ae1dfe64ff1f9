//! The 8-bit copy of a head's weights, and the bounds on the logits that it gives.
//!
//! The weights have one row for each token. The weight in column j of a row is written as mⱼ +
//! σⱼ(s·qⱼ + eⱼ), where:
//!
//! - mⱼ and σⱼ are the column's mean and spread;
//! - s is the row's *step*, and qⱼ is an i8, the weight's *code*;
//! - eⱼ is what the rounding left out, and is at most s/2 in size.
//!
//! A hidden state h is rounded too. Its scaled coordinate gⱼ = σⱼhⱼ is written as t·kⱼ + δⱼ, with a
//! step t, an i16 code kⱼ and a remainder δⱼ. The row's logit is then
//!
//! ```text
//! bias + m·h + s·t·(q·k) + s·(q·δ) + e·g.
//! ```
//!
//! The first three terms are computed, and their sum is the *centre* of the bounds. The last two
//! are only bounded, which gives the *radius*. The term s·(q·δ) is at most s‖q‖‖δ‖. In e·g, each of
//! the few largest coordinates of g adds at most s/2 times its own size, and all the others
//! together add at most ‖e‖ times their norm. So a state with a few huge coordinates is bounded
//! nearly as well as any other.
//!
//! [`rounding`] rounds the weights, [`state`] rounds a state and works out the radius, and this
//! file has the passes over the whole head.

mod bounds;
mod rounding;
mod state;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::{Level, dispatch};

use super::dot::{Pairs, TILE_ROWS, tile_products};
use crate::simd::{self, Source};
use crate::{BLOCK, threads};
pub(crate) use bounds::Bounds;
use rounding::{ColumnStatistics, LANES, round_row};
use state::RoundedState;

/// The number of tiles that a thread takes at a time, as one task.
const TASK_TILES: usize = 32;
/// The number of rows of the weights, and so of tokens, in one task.
const TASK_ROWS: usize = TASK_TILES * TILE_ROWS;
/// The limit of the sizes that the bounds can handle. Products of numbers below it underflow, and
/// sums of numbers above its inverse could overflow.
const TINY: f32 = 1e-30;

/// The 8-bit copy of a head's weights.
pub(super) struct Coarse {
    /// The codes q, one whole tile after another, with zeros past the last row and column.
    codes: Vec<Pairs>,
    tiles: Vec<Tile>,
    /// The bias of each token, which is 0 if the head has none.
    pub(super) biases: Vec<f32>,
    columns: ColumnStatistics,
    /// A typical row's ‖e‖ / s. It is √(width / 12), as a rounding error has a variance of 1/12.
    usual_residual: f64,
}

/// What the bounds need to know about each row of a tile, besides its codes. Each field is an array
/// so that the rows are bounded with vector instructions.
#[derive(Clone, Copy, Default)]
struct Tile {
    /// The step s.
    step: [f32; TILE_ROWS],
    /// ‖e‖ / s, the norm of the rounding errors in steps.
    residual: [f32; TILE_ROWS],
    /// ‖q‖, the norm of the codes.
    code_norm: [f32; TILE_ROWS],
    bias: [f32; TILE_ROWS],
}

/// The part of one state's [`Bounds`] that one task writes.
struct TaskBounds<'a> {
    lower: &'a mut [f32],
    upper: &'a mut [f32],
}

impl Coarse {
    /// Rounds `weights`, which has one row for each of `biases`, in parallel.
    ///
    /// # Errors
    ///
    /// Returns the index of the first row that has a weight that is not finite.
    pub(super) fn new(weights: Source<'_>, biases: Vec<f32>) -> Result<Self, usize> {
        const NO_FAULT: usize = usize::MAX;
        let level = simd::level::current();
        let rows = biases.len();
        let width = weights.len() / rows;
        let pairs_per_tile = width.div_ceil(2);
        let tile_count = rows.div_ceil(TILE_ROWS);

        let columns = ColumnStatistics::estimate(level, weights, width);
        let inverses: Vec<f32> = columns.spreads.iter().map(|spread| spread.recip()).collect();
        let mut codes = vec![[0; 2 * TILE_ROWS]; tile_count * pairs_per_tile];
        let mut tiles = vec![Tile::default(); tile_count];

        let first_fault = AtomicUsize::new(NO_FAULT);
        let tasks = codes.chunks_mut(TASK_TILES * pairs_per_tile).zip(tiles.chunks_mut(TASK_TILES));
        threads::for_each(tasks.enumerate(), |(task, (codes, tiles))| {
            let padded_width = width.next_multiple_of(LANES);
            let mut values = vec![0.0; padded_width];
            let mut row_codes = vec![0; padded_width];
            let task_rows = (task * TASK_ROWS..rows).take(tiles.len() * TILE_ROWS);
            for (at, row) in task_rows.enumerate() {
                weights.slice(row * width..(row + 1) * width).copy_to(level, &mut values[..width]);
                let rounded = dispatch!(level, _ => {
                    round_row(&mut values, &columns.means, &inverses, &mut row_codes)
                });
                let Some(rounded) = rounded else {
                    first_fault.fetch_min(row, Relaxed);
                    return;
                };

                let tile_index = at / TILE_ROWS;
                let place = at % TILE_ROWS;
                let tile = &mut tiles[tile_index];
                tile.step[place] = rounded.step;
                tile.residual[place] = rounded.residual;
                tile.code_norm[place] = rounded.code_norm;
                tile.bias[place] = biases[row];
                let tile_codes = &mut codes[tile_index * pairs_per_tile..][..pairs_per_tile];
                for (pairs, pair) in tile_codes.iter_mut().zip(row_codes.as_chunks::<2>().0) {
                    pairs.as_chunks_mut().0[place] = *pair;
                }
            }
        });

        let usual_residual = (width as f64 / 12.0).sqrt();
        match first_fault.into_inner() {
            NO_FAULT => Ok(Self { codes, tiles, biases, columns, usual_residual }),
            row => Err(row),
        }
    }

    /// Bounds the logits of the first `tokens` tokens for each of `states`, in one parallel pass
    /// over the codes.
    ///
    /// `finish` is given each piece of the lower and the upper bounds, to apply the head's scale
    /// and cap. A state gets `None` if it, or any of its bounds, is not finite or is too large to
    /// trust.
    pub(super) fn bounds(
        &self,
        states: &[&[f32]],
        tokens: usize,
        finish: impl Fn(&mut [f32], &mut [f32]) + Sync,
    ) -> Vec<Option<Bounds>> {
        let level = simd::level::current();
        let padded_tokens = tokens.next_multiple_of(BLOCK);
        let rounded_states: Vec<Option<RoundedState>> = states
            .iter()
            .map(|state| RoundedState::new(state, &self.columns, self.usual_residual))
            .collect();
        let mut bounds: Vec<Option<Bounds>> = rounded_states
            .iter()
            .map(|state| state.as_ref().map(|_| Bounds::reused(padded_tokens)))
            .collect();

        // Each task has `states.len()` flags. Its flag `i` says whether it found a wild bound for
        // the `i`-th of the states that could be rounded.
        let mut wild_flags = vec![false; states.len() * padded_tokens.div_ceil(TASK_ROWS)];
        let mut pieces_by_state: Vec<_> =
            bounds.iter_mut().flatten().map(TaskBounds::split).collect();
        let flags_by_task = wild_flags.chunks_mut(states.len().max(1));
        let tasks = flags_by_task.enumerate().map(|(task, flags)| {
            let pieces: Vec<_> = pieces_by_state.iter_mut().filter_map(Iterator::next).collect();
            (task, flags, pieces)
        });
        threads::for_each(tasks, |(task, flags, mut pieces)| {
            let task_tokens = tokens.saturating_sub(task * TASK_ROWS).min(TASK_ROWS);
            self.bound_task(level, task, task_tokens, &rounded_states, &mut pieces);
            for (piece, is_wild) in pieces.iter_mut().zip(flags) {
                // The check also comes before `finish`, because a cap would hide an overflow.
                *is_wild = piece.has_wild_bound(level, task_tokens);
                finish(&mut piece.lower[..task_tokens], &mut piece.upper[..task_tokens]);
                *is_wild |= piece.has_wild_bound(level, task_tokens);
                piece.lower[task_tokens..].fill(f32::NEG_INFINITY);
                piece.upper[task_tokens..].fill(f32::NEG_INFINITY);
            }
        });
        drop(pieces_by_state);

        for (at, bounds) in bounds.iter_mut().filter(|bounds| bounds.is_some()).enumerate() {
            let mut flags_of_state = wild_flags.iter().skip(at).step_by(states.len());
            if flags_of_state.any(|&is_wild| is_wild) {
                *bounds = None;
            }
        }
        bounds
    }

    /// Writes the bounds of the tiles that hold the first `tokens` tokens of task number `task`.
    /// `pieces` has one entry for each state that is `Some`.
    ///
    /// The states are the inner loop, so each tile is read from memory once for all of them.
    fn bound_task(
        &self,
        level: Level,
        task: usize,
        tokens: usize,
        states: &[Option<RoundedState>],
        pieces: &mut [TaskBounds<'_>],
    ) {
        let pairs_per_tile = self.columns.means.len().div_ceil(2);
        for at in 0..tokens.div_ceil(TILE_ROWS) {
            let tile_index = task * TASK_TILES + at;
            let tile = &self.tiles[tile_index];
            let codes = &self.codes[tile_index * pairs_per_tile..][..pairs_per_tile];
            for (state, piece) in states.iter().flatten().zip(&mut *pieces) {
                let products = tile_products(level, codes, &state.codes);
                let (lower, upper) = dispatch!(level, _ => state.bound(tile, &products));
                piece.lower.as_chunks_mut().0[at] = lower;
                piece.upper.as_chunks_mut().0[at] = upper;
            }
        }
    }
}

impl<'a> TaskBounds<'a> {
    /// Cuts one state's bounds into the piece for each task, in order.
    fn split(bounds: &'a mut Bounds) -> impl Iterator<Item = Self> {
        let pieces = bounds.lower.chunks_mut(TASK_ROWS).zip(bounds.upper.chunks_mut(TASK_ROWS));
        pieces.map(|(lower, upper)| Self { lower, upper })
    }

    /// Returns whether a bound of the first `tokens` tokens is *wild*: NaN, or so large that a sum
    /// behind it may have overflowed.
    fn has_wild_bound(&self, level: Level, tokens: usize) -> bool {
        // Unlike `all`, a fold never leaves the loop early, so the compiler vectorises it.
        let are_tame = |bounds: &[f32]| {
            dispatch!(level, _ => {
                bounds.iter().fold(true, |all, bound| all & (bound.abs() < TINY.recip()))
            })
        };
        !are_tame(&self.lower[..tokens]) || !are_tame(&self.upper[..tokens])
    }
}
