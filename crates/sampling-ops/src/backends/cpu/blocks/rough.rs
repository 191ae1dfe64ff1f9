//! A row's total weight, to within a known error.
//!
//! The blocks near the row's maximum hold most of the weight, and are summed exactly. The lower
//! blocks are summed with a cheaper exponential, where possible straight from the caller's logits.
//! A caller that finds the error too large can have them summed again exactly.

use super::Blocks;
use crate::BLOCK;
use crate::simd::exp;
use crate::simd::tail::TailWeights;

/// A block is summed exactly if its maximum is within this distance of the row's maximum.
const EXACT_DEPTH: f32 = 6.0;

/// The total weight of the blocks that have been added so far. Blocks are added by descending
/// maximum.
pub(crate) struct RoughTotal<'a> {
    blocks: &'a Blocks<'a>,
    /// The row's maximum, whose weight is 1.
    max: f32,
    /// Every block whose maximum is above the ceiling has been added, and no other block has.
    ceiling: f32,
    /// The rough weights for a block that has been opened. `None` means that every block is summed
    /// exactly, because the maximum is too large or the total has been refined.
    opened_weights: Option<TailWeights>,
    /// The rough weights for a block that is read in place, before the temperature. `None` means
    /// that every block has to be opened.
    source_weights: Option<TailWeights>,
    /// The weight of the blocks that were summed exactly.
    exact: f64,
    /// The weight of the blocks that were summed roughly.
    rough: f64,
}

impl<'a> RoughTotal<'a> {
    /// Starts a total with no blocks in it. `max` is the row's maximum.
    pub(crate) fn new(blocks: &'a Blocks<'a>, max: f32) -> Self {
        let opened_weights = TailWeights::new(max);
        let source_weights = opened_weights.and_then(|weights| weights_for_source(blocks, weights));
        Self { blocks, max, ceiling: max, opened_weights, source_weights, exact: 0.0, rough: 0.0 }
    }

    /// Adds the blocks whose maximum is at least `floor` and that have not been added yet. `floor`
    /// must descend from call to call.
    pub(crate) fn extend_to(&mut self, floor: f32) {
        let blocks = self.blocks;
        let level = blocks.level;
        let mut buffer = [0.0; BLOCK];
        let exact_floor =
            if self.opened_weights.is_some() { floor.max(self.max - EXACT_DEPTH) } else { floor };
        // `for_each` runs the nested loops of `within` faster than `for` would.
        blocks.within(exact_floor, self.ceiling).for_each(|block| {
            self.exact += f64::from(exp::mass(level, blocks.open(block, &mut buffer), self.max));
        });
        if let Some(opened_weights) = &self.opened_weights {
            let rough_ceiling = self.ceiling.min(exact_floor.next_down());
            blocks.within(floor, rough_ceiling).for_each(|block| {
                let source = blocks.source().block(block);
                // Only a whole block with no edited token can be summed in place.
                if let Some(source_weights) = &self.source_weights
                    && source.len() == BLOCK
                    && blocks.scratch.patches.in_block(block).is_empty()
                {
                    self.rough += source.tail_mass(level, source_weights);
                } else {
                    self.rough += opened_weights.mass(level, blocks.open(block, &mut buffer));
                }
            });
        }
        self.ceiling = floor.next_down();
    }

    /// Replaces the rough part of the total with an exact sum of the same blocks. Blocks that are
    /// added later are summed exactly too, so the error is 0 from now on.
    pub(crate) fn refine(&mut self) {
        if self.opened_weights.is_none() {
            return;
        }
        self.opened_weights = None;
        let floor = self.ceiling.next_up();
        self.rough = 0.0;
        self.ceiling = (self.max - EXACT_DEPTH).next_down();
        self.extend_to(floor);
    }

    /// Returns the weight of the blocks added so far, to within [`error`](Self::error).
    pub(crate) fn estimate(&self) -> f64 {
        self.exact + self.rough
    }

    /// Returns how far the estimate can be from the exact sum of the same blocks.
    pub(crate) fn error(&self) -> f64 {
        // Where there are weights for the source, theirs is the larger error of the two.
        match self.source_weights.or(self.opened_weights) {
            Some(weights) => weights.relative_error * self.rough,
            None => 0.0,
        }
    }
}

/// Adapts `weights` to the source's own logits, by folding in any pending temperature.
///
/// Returns `None` if the source cannot be summed in place: the row has a bitmask, or its scale is
/// not a plain division by a moderate temperature.
fn weights_for_source(blocks: &Blocks<'_>, weights: TailWeights) -> Option<TailWeights> {
    if blocks.bitmask.is_some() {
        return None;
    }
    match blocks.scale {
        Some(scale) => weights.before_dividing(scale.divisor()?),
        None => Some(weights),
    }
}
