//! Finding where top-p cuts a row that has not been truncated yet. The tokens that top-p keeps are
//! the *nucleus*.
//!
//! The cut depends on the row's total weight, but seldom on the last digits of that total. So
//! [`last_rank`] weighs blocks from the highest down, the lower ones only roughly, and bounds the
//! remaining blocks by their maxima. That gives a range for the total. Once the cut is the same at
//! both ends of the range, the remaining blocks need not be opened.
//!
//! On a nearly flat row there is no block to skip, so [`cut_in_place`] simply weighs the whole row.

use fearless_simd::Level;

use super::blocks::Blocks;
use super::blocks::rough::RoughTotal;
use super::candidates::Candidates;
use super::rank::{Key, Rank};
use crate::program::op::target_weight;
use crate::simd::exp::NEGLIGIBLE_GAP;
use crate::simd::{self, exp, search, select};

/// Each round of weighing adds the blocks whose maximum is within the next of these distances of
/// the row's maximum.
const WEIGHING_DEPTHS: [f32; 6] = [11.0, 14.0, 17.0, 20.0, 24.0, NEGLIGIBLE_GAP];
/// Each round of listing takes the tokens within the next of these distances of the row's maximum.
const LISTING_DEPTHS: [f32; 6] = [4.0, 7.0, 10.0, 13.0, 18.0, NEGLIGIBLE_GAP];

/// Searching a list of this many tokens costs more than weighing further blocks. So with such a
/// list, the range of the total is narrowed further before a search is tried.
const LONG_LIST: usize = 4096;

/// Returns whether so much of the row is near its maximum that listing the nucleus would be slow.
///
/// A row is wide if over three quarters of its block maxima, and of a sample of its tokens, are
/// within the second listing depth.
pub(super) fn is_wide(blocks: &Blocks<'_>) -> bool {
    let floor = blocks.max() - LISTING_DEPTHS[1];
    let is_mostly_near = |logits: &[f32]| {
        let near = logits.iter().filter(|&&logit| logit >= floor).count();
        near > logits.len() * 3 / 4
    };
    is_mostly_near(blocks.maxima()) && is_mostly_near(&blocks.sample::<64>().logits)
}

/// Cuts the row to the nucleus that has `share` of its weight, by weighing a copy of the whole row.
/// The row stays in the form of blocks, and `weights` is working space.
///
/// Returns false, and removes nothing, if the nucleus might have fewer than `min_keep` tokens.
#[inline(never)]
pub(super) fn cut_in_place(
    level: Level,
    blocks: &mut Blocks<'_>,
    share: f32,
    min_keep: usize,
    weights: &mut Vec<f32>,
) -> bool {
    let max = blocks.max();
    let logits = blocks.flatten();
    exp::weights(level, logits, max, weights);
    let target = target_weight(share, simd::sum(level, weights));
    let cut = select::by_weight(level, logits, weights, max, target);
    // No token weighs more than 1, so the nucleus has at least `target` tokens.
    let is_enough = target >= min_keep as f64;
    if is_enough && cut.key > f32::NEG_INFINITY {
        // The tokens that tie at the cut all weigh the same, so a division says how many of them
        // the nucleus needs. Those with the lowest ids stay.
        let weight = f64::from(weights[search::nth(level, logits, cut.key, 0)]);
        let ties = ((target - cut.above) / weight).ceil().max(1.0) as usize;
        let last = search::nth(level, logits, cut.key, ties - 1);
        blocks.cut_after(last, cut.key);
    }
    is_enough
}

/// Returns the last rank of the nucleus that has `share` of the row's weight.
///
/// Afterwards `list` holds every token of the nucleus, and maybe more. `weights_of_maxima` is
/// working space.
///
/// Each round of the loop does three things:
///
/// 1. It narrows the range of the row's total weight, and so that of the nucleus's target weight.
/// 2. It lists tokens until they weigh as much as the lowest possible target.
/// 3. It finds the prefix that reaches the lowest target. If that prefix reaches the highest
///    possible target too, it is the nucleus whatever the exact total is.
pub(super) fn last_rank(
    level: Level,
    blocks: &Blocks<'_>,
    share: f32,
    list: &mut Candidates,
    weights_of_maxima: &mut Vec<f32>,
) -> Rank {
    let max = blocks.max();
    exp::weights(level, blocks.maxima(), max, weights_of_maxima);
    let weight_of_all_maxima = simd::sum(level, weights_of_maxima);

    let mut total = RoughTotal::new(blocks, max);
    let mut weighing_depths = WEIGHING_DEPTHS.into_iter();
    // The blocks that are not in `total` yet weigh at most this.
    let mut unweighed = f64::INFINITY;

    let mut listing_depths = LISTING_DEPTHS.into_iter();
    let mut listed_weight = 0.0;

    // A search is in vain while the target can move by more than the weight of a token at the cut.
    // The tolerance estimates that weight, and starts at the weight of the maximum.
    let mut tolerance: f64 = 1.0;

    loop {
        // The total is in doubt for two reasons: the rough sums, and the unweighed blocks. Each
        // round reduces whichever doubt is the larger.
        if unweighed <= total.error() {
            total.refine();
        } else if let Some(depth) = weighing_depths.next() {
            let floor = max - depth;
            total.extend_to(floor);
            let weight_of_added_maxima =
                select::weight_from(level, blocks.maxima(), weights_of_maxima, floor);
            unweighed = if depth == NEGLIGIBLE_GAP {
                0.0
            } else {
                exp::MASS_BOUND * (weight_of_all_maxima - weight_of_added_maxima).max(0.0)
            };
        }

        // The exact total is at most this far above the estimate.
        let doubt = total.error() + unweighed;
        let lowest_target = target_weight(share, total.estimate() - total.error());
        while (listed_weight == 0.0 || listed_weight < lowest_target)
            && let Some(depth) = listing_depths.next()
        {
            blocks.collect(max - depth, list);
            listed_weight = list.weigh(level, max);
            if list.len() >= LONG_LIST {
                tolerance = tolerance.min(f64::from(-depth).exp() / 4.0);
            }
        }
        if f64::from(share) * doubt > tolerance {
            continue;
        }

        let target = lowest_target.min(listed_weight);
        let (last, prefix_weight) = list.prefix_reaching(level, Key::Logit, max, target);
        if doubt == 0.0 || prefix_weight >= target_weight(share, total.estimate() + doubt) {
            return last;
        }
        tolerance = tolerance.min(f64::from(last.key() - max).exp());
    }
}
