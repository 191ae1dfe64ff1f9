//! The rounded copy of a head's weights, and the upper bounds on the logits that it gives.
//!
//! The weights have one row for each token. The weight in column j of a row is written as mⱼ + σⱼ(s·qⱼ + eⱼ), where:
//!
//! - mⱼ and σⱼ are the column's mean and spread;
//! - s is the row's *step*, and qⱼ comes from an 8-bit *code* c;
//! - eⱼ is what the rounding left out.
//!
//! The codes are kept in two *planes* of 4 bits. The first pass reads only the high plane, for which q is 16·⌊c/16⌋ − 120
//! and e is at most 8s in size. For the tokens that are still in doubt, the low plane makes q into c − 127.5, and e at
//! most s/2. A head whose own weights are hardly larger than that plane has none.
//!
//! A hidden state h is rounded too. Its scaled coordinate gⱼ = σⱼhⱼ is written as t·kⱼ + δⱼ, with a
//! step t, an i16 code kⱼ and a remainder δⱼ. The row's logit is then
//!
//! ```text
//! bias + m·h + s·t·(q·k) + s·(q·δ) + e·g.
//! ```
//!
//! The first three terms are computed, and their sum is the *centre*. The last two are only bounded, which gives the
//! *radius*. The term s·(q·δ) is at most s‖q‖‖δ‖. In e·g, each of the few largest coordinates of g adds at most its own
//! size times that of the largest error, and all the others together add at most ‖e‖ times their norm. So a state with
//! a few huge coordinates is bounded nearly as well as any other. The coordinates of columns that hardly vary are bounded
//! one by one too.
//!
//! [`rounding`] rounds the weights, [`state`] rounds a state and works out the radius, and this
//! file has the passes over the whole head.

mod bounds;
mod rounding;
mod state;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use fearless_simd::{Level, dispatch};

use super::dot::{
    LOW_GROUP, OCTET, Octets, TILE_ROWS, high_word, low_bytes, low_product, tile_products,
    tile_products_of_four,
};
use super::weights::WeightRows;
use crate::{BLOCK, simd, threads};
pub(crate) use bounds::{Bounds, RowBuffer, Tightness};
use rounding::{ColumnStatistics, RoundedRow, TINY, Tile, round_row};
use state::RoundedState;

/// The number of tiles that a thread takes at a time, as one task.
const TASK_TILES: usize = 32;
/// The number of rows of the weights, and so of tokens, in one task.
const TASK_ROWS: usize = TASK_TILES * TILE_ROWS;
/// A row of the low plane starts with its step and its residual, as two f32s. One fetch from memory then brings all
/// that the row's bound needs.
const LOW_HEADER: usize = 8;
/// How many tokens ahead the low plane is fetched.
const FETCHED_AHEAD: usize = 8;

/// The rounded copy of a head's weights.
pub(super) struct Coarse {
    /// The high plane, one whole tile after another.
    high: Vec<Octets>,
    tiles: Vec<Tile>,
    /// The low plane, one row after another. It is empty if the head has none.
    low: Vec<u8>,
    columns: ColumnStatistics,
}

/// The part of one state's [`Bounds`] that one task writes.
struct TaskBounds<'a> {
    state: &'a RoundedState,
    upper: &'a mut [f32],
    products: Option<&'a mut [f32]>,
    /// Set if one of the state's bounds is NaN, or so large that a sum behind it may have overflowed.
    is_wild: &'a AtomicBool,
}

impl Coarse {
    /// Rounds the `rows` of `weights` in parallel.
    ///
    /// # Errors
    ///
    /// Returns the index of the first row that has a weight that is not finite.
    pub(super) fn new(
        weights: WeightRows<'_>,
        rows: usize,
        has_low_plane: bool,
    ) -> Result<Self, usize> {
        const NO_FAULT: usize = usize::MAX;
        let level = simd::level::current();
        let width = weights.width;
        let octets = width.div_ceil(OCTET);
        let tile_count = rows.div_ceil(TILE_ROWS);

        let columns = ColumnStatistics::estimate(level, weights, rows);
        let inverses: Vec<f32> = columns.spreads.iter().map(|spread| spread.recip()).collect();
        let mut high = vec![Octets::default(); tile_count * octets];
        let mut tiles = vec![Tile::default(); tile_count];
        let mut low = vec![0; if has_low_plane { rows * low_row_len(width) } else { 0 }];

        let first_fault = AtomicUsize::new(NO_FAULT);
        let mut low_pieces = low.chunks_mut(TASK_ROWS * low_row_len(width));
        let pieces = high.chunks_mut(TASK_TILES * octets).zip(tiles.chunks_mut(TASK_TILES));
        let tasks = pieces
            .enumerate()
            .map(|(task, piece)| (task, piece, low_pieces.next().unwrap_or_default()));
        threads::for_each(tasks, |(task, (high, tiles), low)| {
            let mut values = vec![0.0; width];
            let mut codes = vec![0; width.next_multiple_of(LOW_GROUP)];
            let mut low_rows = low.chunks_mut(low_row_len(width));
            for (at, row) in (task * TASK_ROWS..rows).take(TASK_ROWS).enumerate() {
                weights.copy_row(level, row, &mut values);
                let rounded =
                    dispatch!(level, _ => round_row(&mut values, &columns, &inverses, &mut codes));
                let Some(rounded) = rounded else {
                    first_fault.fetch_min(row, Relaxed);
                    return;
                };

                let (tile, place) = (at / TILE_ROWS, at % TILE_ROWS);
                tiles[tile].step[place] = rounded.step;
                tiles[tile].residual[place] = rounded.high_residual;
                for (Octets(words), &codes) in
                    high[tile * octets..][..octets].iter_mut().zip(codes.as_chunks().0)
                {
                    words[place] = high_word(codes);
                }
                if let Some(low_row) = low_rows.next() {
                    write_low_row(&rounded, &codes, low_row);
                }
            }
        });

        match first_fault.into_inner() {
            NO_FAULT => Ok(Self { high, tiles, low, columns }),
            row => Err(row),
        }
    }

    /// Whether [`tighten`](Self::tighten) can be called.
    pub(super) fn has_low_plane(&self) -> bool {
        !self.low.is_empty()
    }

    /// The memory that the copy takes, in bytes.
    pub(super) fn bytes(&self) -> usize {
        size_of_val(&self.high[..]) + size_of_val(&self.tiles[..]) + self.low.len()
    }

    /// Bounds the logits of the first `tokens` tokens for each of `states`, in one parallel pass over the high plane.
    ///
    /// `finish` is given each piece of the bounds with the id of its first token, to apply the head's bias, scale and
    /// cap. A state gets `None` if it, or any of its bounds, is not finite or is too large to trust.
    pub(super) fn bounds(
        &self,
        states: &[&[f32]],
        tokens: usize,
        finish: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Vec<Option<Bounds>> {
        let level = simd::level::current();
        let padded_tokens = tokens.next_multiple_of(BLOCK);
        let new_bounds = |state: RoundedState| Bounds {
            upper: RowBuffer::reused(padded_tokens),
            tightness: vec![Tightness::Loose; tokens],
            products: RowBuffer::reused(if self.has_low_plane() { padded_tokens } else { 0 }),
            state,
        };
        let mut all_bounds: Vec<Option<Bounds>> = states
            .iter()
            .map(|state| RoundedState::new(state, &self.columns).map(new_bounds))
            .collect();
        let wild_flags: Vec<AtomicBool> = states.iter().map(|_| AtomicBool::new(false)).collect();

        let rounded = all_bounds.iter_mut().zip(&wild_flags);
        let mut pieces_by_state: Vec<_> = rounded
            .filter_map(|(bounds, is_wild)| Some(TaskBounds::split(bounds.as_mut()?, is_wild)))
            .collect();
        let tasks = (0..padded_tokens).step_by(TASK_ROWS).map(|first| {
            (first, pieces_by_state.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>())
        });
        threads::for_each(tasks, |(first, mut pieces)| {
            let task_tokens = tokens.saturating_sub(first).min(TASK_ROWS);
            self.bound_task(level, first, task_tokens, &mut pieces);
            for TaskBounds { upper, is_wild, .. } in pieces {
                let (bounds, padding) = upper.split_at_mut(task_tokens);
                // The check also comes before `finish`, because a cap would hide an overflow.
                let was_tame = are_tame(level, bounds);
                finish(first, bounds);
                if !(was_tame && are_tame(level, bounds)) {
                    is_wild.store(true, Relaxed);
                }
                padding.fill(f32::NEG_INFINITY);
            }
        });
        drop(pieces_by_state);

        let tame = all_bounds.into_iter().zip(wild_flags);
        tame.map(|(bounds, is_wild)| bounds.filter(|_| !is_wild.into_inner())).collect()
    }

    /// Writes the bounds of the tiles that hold this many `tokens`, from the token `first` on.
    ///
    /// The states are the inner loop, so each tile is read from memory once for all of them.
    fn bound_task(&self, level: Level, first: usize, tokens: usize, pieces: &mut [TaskBounds<'_>]) {
        let octets = self.columns.means.len().div_ceil(OCTET);
        for at in 0..tokens.div_ceil(TILE_ROWS) {
            let tile_index = first / TILE_ROWS + at;
            let tile = &self.tiles[tile_index];
            // The tile's own numbers are needed only after its products, by when they have arrived.
            simd::prefetch(std::slice::from_ref(tile));
            let codes = &self.high[tile_index * octets..][..octets];
            let (fours, others) = pieces.as_chunks_mut::<4>();
            for pieces in fours {
                let states = pieces.each_ref().map(|piece| &piece.state.pairs[..]);
                for (piece, products) in
                    pieces.iter_mut().zip(&tile_products_of_four(level, codes, states))
                {
                    piece.write_tile(level, at, tile, products);
                }
            }
            for piece in others {
                piece.write_tile(level, at, tile, &tile_products(level, codes, &piece.state.pairs));
            }
        }
    }

    /// Writes a bound from both planes for each of `ids` to `upper`, before any bias.
    pub(super) fn tighten(&self, level: Level, bounds: &Bounds, ids: &[u32], upper: &mut [f32]) {
        let row_len = low_row_len(self.columns.means.len());
        let row_of = |id: u32| &self.low[id as usize * row_len..][..row_len];
        for &id in ids {
            simd::prefetch_start(row_of(id));
        }
        for &id in ids.iter().take(FETCHED_AHEAD) {
            simd::prefetch(row_of(id));
        }
        for (at, (&id, upper)) in ids.iter().zip(upper).enumerate() {
            if let Some(&later) = ids.get(at + FETCHED_AHEAD) {
                simd::prefetch(row_of(later));
            }
            let (header, codes) = row_of(id).split_at(LOW_HEADER);
            let header = header.as_chunks().0;
            let high = bounds.products[id as usize].to_bits() as i32;
            let low = dispatch!(level, _ => low_product(codes, &bounds.state.codes));
            *upper = bounds.state.bound_tightly(
                high,
                low,
                f32::from_ne_bytes(header[0]),
                f32::from_ne_bytes(header[1]),
            );
        }
    }
}

/// The bytes of one row of the low plane, for weights with this `width`.
fn low_row_len(width: usize) -> usize {
    LOW_HEADER + width.next_multiple_of(LOW_GROUP) / 2
}

/// Writes a rounded row with these `codes` as a row of the low plane.
fn write_low_row(rounded: &RoundedRow, codes: &[u8], row: &mut [u8]) {
    let (header, groups) = row.split_at_mut(LOW_HEADER);
    header.copy_from_slice([rounded.step, rounded.residual].map(f32::to_ne_bytes).as_flattened());
    for (group, codes) in groups.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
        *group = low_bytes(codes);
    }
}

/// Whether no bound is NaN, or so large that a sum behind it may have overflowed.
fn are_tame(level: Level, bounds: &[f32]) -> bool {
    // Unlike `all`, a fold never leaves the loop early, so the compiler vectorises it.
    dispatch!(level, _ => bounds.iter().fold(true, |all, bound| all & (bound.abs() < TINY.recip())))
}

impl<'a> TaskBounds<'a> {
    /// Writes the bounds of the task's tile number `at`, whose rows have these `products` with the state.
    #[inline(always)]
    fn write_tile(&mut self, level: Level, at: usize, tile: &Tile, products: &[i32; TILE_ROWS]) {
        self.upper.as_chunks_mut().0[at] =
            dispatch!(level, _ => self.state.bound_tile(tile, products));
        if let Some(kept) = &mut self.products {
            kept.as_chunks_mut().0[at] = products.map(|product| f32::from_bits(product as u32));
        }
    }

    /// Cuts one state's bounds into the piece for each task, in order.
    fn split(bounds: &'a mut Bounds, is_wild: &'a AtomicBool) -> impl Iterator<Item = Self> {
        let Bounds { upper, products, state, .. } = bounds;
        let state = &*state;
        let mut products = products.chunks_mut(TASK_ROWS);
        upper.chunks_mut(TASK_ROWS).map(move |upper| Self {
            state,
            upper,
            products: products.next(),
            is_wild,
        })
    }
}
