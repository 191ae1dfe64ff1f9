//! Where top-p cuts a row that has not been truncated yet.
//!
//! The cut depends on the row's total weight, but seldom on its last digits. So blocks are weighed
//! from the highest down, and the rest are bounded by their maxima. Once the cut is the same at both
//! ends of that range, the remaining blocks need not be opened.

use fearless_simd::Level;

use super::blocks::Blocks;
use super::candidates::Candidates;
use super::rank::{Key, Rank};
use super::simd::exp;
use super::statistics::NEGLIGIBLE_DEPTH;
use crate::batch::BLOCK;

/// How far below the maximum blocks are weighed, in turn.
const WEIGHING_DEPTHS: [f32; 6] = [11.0, 14.0, 17.0, 20.0, 24.0, NEGLIGIBLE_DEPTH];
/// How far below the maximum tokens are listed, in turn.
const LISTING_DEPTHS: [f32; 6] = [4.0, 7.0, 10.0, 13.0, 18.0, NEGLIGIBLE_DEPTH];

/// The weight that a nucleus must reach.
pub(super) fn target(mass: f32, total: f64) -> f64 {
    // Rounded as `mass` was, so that 0.8 of ten equal tokens is eight and not a hair more.
    f64::from((f64::from(mass) * total) as f32).min(total)
}

/// The last rank of the nucleus. Leaves all ranks up to it in `list`.
pub(super) fn last_rank(
    level: Level,
    blocks: &Blocks<'_>,
    mass: f32,
    list: &mut Candidates,
    weights_of_maxima: &mut Vec<f32>,
) -> Rank {
    let max = blocks.max();
    exp::weights(level, blocks.maxima(), max, weights_of_maxima);
    let mut buffer = [0.0; BLOCK];
    let (mut known, mut weighed_from) = (0.0, f32::INFINITY);
    let (mut listed, mut listing_depths) = (0.0, LISTING_DEPTHS.into_iter());
    let mut last = Rank::last_with(max);

    for depth in WEIGHING_DEPTHS {
        let floor = max - depth;
        let mut unknown = 0.0;
        for (block, (&block_max, &weight)) in
            blocks.maxima().iter().zip(weights_of_maxima.iter()).enumerate()
        {
            if block_max < floor {
                unknown += f64::from(weight);
            } else if block_max < weighed_from {
                known += f64::from(exp::mass(level, blocks.open(block, &mut buffer), max));
            }
        }
        weighed_from = floor;

        let least = target(mass, known);
        while (listed == 0.0 || listed < least)
            && let Some(depth) = listing_depths.next()
        {
            blocks.collect(max - depth, list);
            listed = list.weigh(level, max);
        }
        let reached;
        (last, reached) = list.prefix_reaching(Key::Logit, max, least.min(listed));
        if unknown == 0.0 || reached >= target(mass, known + exp::MASS_BOUND * unknown) {
            break;
        }
    }
    last
}
