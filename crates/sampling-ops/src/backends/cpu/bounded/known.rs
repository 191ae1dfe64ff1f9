//! A row of a head's logits that is known only within bounds, and whose true logits are computed on
//! request.
//!
//! Masks, edits and divisions keep the order of any two values that one logit could have, so they
//! can be applied to its two bounds. The row keeps the bounds of the model's own logits, and works
//! out the current bounds from them again whenever it has computed more logits.
//!
//! [`demand`](super::demand) decides which logits a job needs.

use fearless_simd::Level;

use crate::head::Bounds;
use crate::program::op::{Edits, Op};
use crate::simd::{self, exp, search, select};
use crate::{BLOCK, Head};

/// The error for a row that is better computed whole. Either its job needs more true logits than
/// the budget allows, or a division has overflowed its bounds.
pub(super) struct TooMany;

/// One row, as far as it has been computed.
pub(super) struct Known<'a> {
    head: &'a Head,
    /// The hidden state whose logits these are.
    state: &'a [f32],
    pub(super) level: Level,
    /// The bounds of the model's own logits. A token's two bounds are equal once its logit has been
    /// computed.
    raw: Bounds,
    /// The bounds of the logits after the [changes](BoundsChange) so far.
    pub(super) now: Bounds,
    /// The bounds of each token's weight, as of the last call of [`weigh`](Self::weigh).
    pub(super) weights: Bounds,
    /// The number of logits in the row. The bounds are padded past it to whole blocks.
    pub(super) columns: usize,
    /// How many more logits may be computed.
    budget: usize,
}

/// A change to each logit by itself, which can therefore be applied to a logit's bounds.
#[derive(Clone, Copy)]
pub(super) enum BoundsChange<'a> {
    /// A mask, an edit or a division.
    Op(Op<'a>),
    /// Subtracts this amount from every logit, as normalising the row does.
    Subtract(f32),
}

/// The bounds of a row's mass.
#[derive(Clone, Copy)]
pub(super) struct MassBounds {
    /// The logit that weighs 1, which is the highest upper bound.
    pub(super) top: f32,
    /// The mass if every logit is at its lower bound.
    pub(super) least: f64,
    /// The mass if every logit is at its upper bound.
    pub(super) most: f64,
}

impl<'a> Known<'a> {
    /// Makes the row of `state`, whose first `columns` logits are within `raw`. The row computes at
    /// most `budget` logits.
    pub(super) fn new(
        head: &'a Head,
        state: &'a [f32],
        raw: Bounds,
        columns: usize,
        budget: usize,
    ) -> Self {
        let now = Bounds::reused(raw.lower.len());
        let weights = Bounds::reused(raw.lower.len());
        Self { head, state, level: simd::level::current(), raw, now, weights, columns, budget }
    }

    /// Returns the row for the kernel to run on. It has each true logit that has been computed, and
    /// the lower bound of every other logit.
    pub(super) fn logits(&self) -> &[f32] {
        &self.raw.lower[..self.columns]
    }

    /// Returns the bounds of the model's own logits, with all that has been computed in them.
    pub(super) fn into_bounds(self) -> Bounds {
        self.raw
    }

    /// Returns the highest lower bound, which the row's true maximum is sure to reach.
    pub(super) fn highest_lower(&self) -> f32 {
        simd::max(self.level, &self.now.lower)
    }

    /// Returns the highest upper bound, which is −∞ only if the row has no survivor.
    pub(super) fn highest_upper(&self) -> f32 {
        simd::max(self.level, &self.now.upper)
    }

    /// Sets `weights` from the current bounds, and returns the bounds of their sum.
    pub(super) fn weigh(&mut self) -> MassBounds {
        let top = self.highest_upper();
        exp::weights(self.level, &self.now.lower, top, &mut self.weights.lower);
        exp::weights(self.level, &self.now.upper, top, &mut self.weights.upper);
        let least = simd::sum(self.level, &self.weights.lower);
        let most = simd::sum(self.level, &self.weights.upper);
        MassBounds { top, least, most }
    }

    /// Returns a logit that at least `ranks` tokens are sure to reach. It is the lower bound of that
    /// rank, or −∞ if fewer tokens survive.
    pub(super) fn rank_floor(&self, ranks: usize) -> f32 {
        let lower = &self.now.lower;
        let top = self.highest_lower();
        if ranks == 1 {
            return top;
        }
        // If `ranks` blocks have a maximum that reaches some value, so do `ranks` tokens. That
        // narrows the search to the few tokens from that value up.
        let floor = if ranks > lower.len() / BLOCK {
            f32::MIN
        } else {
            let maxima: Vec<f32> =
                lower.chunks(BLOCK).map(|block| simd::max(self.level, block)).collect();
            select::by_count(self.level, &maxima, top, ranks).key.max(f32::MIN)
        };
        let ids = search::within(self.level, lower, floor, f32::INFINITY);
        let candidates: Vec<f32> = ids.map(|id| lower[id]).collect();
        select::by_count(self.level, &candidates, top, ranks).key
    }

    /// Computes the logit of every survivor that could reach `floor` after `changes`.
    pub(super) fn know_from(
        &mut self,
        floor: f32,
        changes: &[BoundsChange<'_>],
    ) -> Result<(), TooMany> {
        let ids = search::within(self.level, &self.now.upper, floor.max(f32::MIN), f32::INFINITY);
        self.compute(ids.map(|id| id as u32).collect(), changes)
    }

    /// Computes the logits of those of `ids` that are not known yet, and brings the current bounds
    /// up to date. `changes` must be all the changes so far.
    pub(super) fn compute(
        &mut self,
        mut ids: Vec<u32>,
        changes: &[BoundsChange<'_>],
    ) -> Result<(), TooMany> {
        ids.retain(|&id| self.raw.lower[id as usize] != self.raw.upper[id as usize]);
        if ids.is_empty() {
            return Ok(());
        }
        self.budget = self.budget.checked_sub(ids.len()).ok_or(TooMany)?;
        for (&id, logit) in ids.iter().zip(self.head.logits_of(self.state, &ids)) {
            self.raw.lower[id as usize] = logit;
            self.raw.upper[id as usize] = logit;
        }
        self.refresh(changes)
    }

    /// Sets the current bounds to the bounds of the model's own logits after `changes`.
    pub(super) fn refresh(&mut self, changes: &[BoundsChange<'_>]) -> Result<(), TooMany> {
        self.now.lower.clone_from(&self.raw.lower);
        self.now.upper.clone_from(&self.raw.upper);
        for &change in changes {
            self.apply(change)?;
        }
        Ok(())
    }

    /// Applies one more change to the current bounds.
    pub(super) fn apply(&mut self, change: BoundsChange<'_>) -> Result<(), TooMany> {
        let level = self.level;
        for logits in [&mut self.now.lower, &mut self.now.upper] {
            match change {
                BoundsChange::Subtract(amount) => simd::map(level, logits, |logit| logit - amount),
                BoundsChange::Op(Op::Divide(temperature)) => divide(level, logits, temperature)?,
                BoundsChange::Op(Op::Edit(edits)) => edit(logits, edits),
                BoundsChange::Op(Op::Mask(allowed, bitmask)) => {
                    mask(level, logits, allowed, bitmask)
                }
                BoundsChange::Op(_) => unreachable!("no other op is a change"),
            }
        }
        Ok(())
    }
}

/// Divides one side of the bounds by a temperature.
///
/// It fails if the highest value overflows. The kernel would shift such a row by its maximum before
/// dividing it, and the bounds cannot follow that.
fn divide(level: Level, logits: &mut [f32], temperature: f32) -> Result<(), TooMany> {
    simd::map(level, logits, |logit| logit / temperature);
    if temperature >= 1.0 || simd::max(level, logits).is_finite() { Ok(()) } else { Err(TooMany) }
}

/// Applies `edits` to one side of the bounds.
fn edit(logits: &mut [f32], edits: Edits<'_>) {
    let edited = edits.change();
    edits.for_each(|id, amount| logits[id as usize] = edited(logits[id as usize], amount));
}

/// Removes, from one side of the bounds, the tokens that do not pass both masks.
fn mask(level: Level, logits: &mut [f32], allowed: Option<&[u32]>, bitmask: Option<&[u32]>) {
    if let Some(ids) = allowed {
        let kept: Vec<f32> = ids.iter().map(|&id| logits[id as usize]).collect();
        logits.fill(f32::NEG_INFINITY);
        for (&id, logit) in ids.iter().zip(kept) {
            logits[id as usize] = logit;
        }
    }
    if let Some(bitmask) = bitmask {
        let (blocks, _) = logits.as_chunks_mut();
        for (block, words) in blocks.iter_mut().zip(bitmask.chunks(BLOCK / 32)) {
            simd::apply_bitmask(level, block, words);
        }
    }
}
