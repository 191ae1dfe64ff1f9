//! Listing the highest tokens of a row of blocks.
//!
//! The *floor* is the lowest logit that is wanted. It is converted to its value before the temperature, and compared
//! with the caller's stored logits, so no block has to be copied. Only the logits that reach it are converted to f32
//! and scaled. The bitmask, and the *patches* that hold the edited tokens' logits, correct the comparison's bits before
//! any id is listed. [`super`] says how a row of blocks is kept.

use super::super::candidates::{Candidates, Finder};
use super::Blocks;
use crate::BLOCK;
use crate::simd::search::{Hits, WORD, append_ids};
use crate::simd::{self, select};

/// The logits of `N` evenly spaced tokens of a row.
pub(crate) struct SpacedLogits<const N: usize> {
    /// The logits of tokens 0, `stride`, 2 · `stride` and so on, with −∞ past the row's end.
    pub(crate) logits: [f32; N],
    pub(crate) stride: usize,
}

impl Blocks<'_> {
    /// Sets `list` to the survivors whose logit is at least `floor`.
    pub(crate) fn collect(&self, floor: f32, list: &mut Candidates) {
        self.collect_at_most(floor, usize::MAX, list);
    }

    /// Sets `list` to the survivors whose logit is at least `floor`, unless there are too many.
    ///
    /// Returns false, with the list unfinished, as soon as a block takes it past `limit` tokens.
    /// The list then holds the matching tokens with the lowest ids.
    pub(crate) fn collect_at_most(&self, floor: f32, limit: usize, list: &mut Candidates) -> bool {
        let floor = floor.max(f32::MIN);
        let source_floor = self.scale.map_or(floor, |scale| scale.least_reaching(floor));
        let is_complete = list.fill(self.level, self.source(), |ids| {
            self.within(floor, f32::INFINITY).all(|block| {
                append_ids(block, self.hits(block, floor, source_floor), ids);
                ids.len() <= limit
            })
        });
        if let Some(scale) = self.scale {
            simd::scale(self.level, &mut list.logits, scale);
        }
        // The list has the source's logits so far, which are out of date for edited tokens.
        let mut finder = Finder::default();
        for &(id, logit) in self.scratch.patches.all() {
            if logit >= floor
                && let Some(at) = finder.index_of(id, &list.ids)
            {
                list.logits[at] = logit;
            }
        }
        is_complete
    }

    /// Marks the tokens of `block` whose current logit is at least `floor`. `source_floor` is that
    /// floor before the temperature, for comparing with the source's own logits.
    #[inline(always)]
    fn hits(&self, block: usize, floor: f32, source_floor: f32) -> Hits {
        let mut hits = self.source().block(block).reaching(self.level, source_floor);
        if let Some(words) = self.bitmask {
            // Each 32-bit word of the bitmask clears its tokens in one half of a word of hits.
            for (index, &word) in words[block * BLOCK / 32..].iter().take(BLOCK / 32).enumerate() {
                let forbidden = u64::from(!word) << (index % 2 * 32);
                hits[index / 2] &= !forbidden;
            }
        }
        // An edited token's bit comes from its patch, whatever the source holds.
        for &(id, logit) in self.scratch.patches.in_block(block) {
            let word = &mut hits[id as usize % BLOCK / WORD];
            let bit = id as usize % WORD;
            let other_tokens = *word & !(1 << bit);
            let own_hit = u64::from(logit >= floor) << bit;
            *word = other_tokens | own_hit;
        }
        hits
    }

    /// Samples the row at even spacing. The sample ignores patches, so it is only good for
    /// estimates.
    #[inline(never)]
    pub(crate) fn sample<const N: usize>(&self) -> SpacedLogits<N> {
        let tokens = self.original.len();
        let stride = tokens.div_ceil(N);
        let mut logits = [f32::NEG_INFINITY; N];
        for (logit, id) in logits.iter_mut().zip((0..tokens as u32).step_by(stride)) {
            *logit = self.unedited(id);
        }
        SpacedLogits { logits, stride }
    }

    /// Sets `list` to the first `k` ranks, and maybe some more. Those are the `k` highest tokens, with
    /// ties going to the lowest id. If the row has fewer survivors, the list has all of them.
    pub(crate) fn collect_ranks(&self, k: usize, list: &mut Candidates) {
        let max = self.max();
        if k > self.maxima().len() {
            self.collect_ranks_by_sampling(k, max, list);
            return;
        }
        // If k blocks reach a logit, so do k tokens. So the k-th highest maximum is a safe floor.
        let floor =
            if k == 1 { max } else { select::by_count(self.level, self.maxima(), max, k).key };
        self.collect_at_most(floor, listing_limit(k, floor, max), list);
    }

    /// Lists at least the first `k` ranks, for a `k` above the number of blocks.
    ///
    /// The maxima give no floor for so many ranks, so a sample of the row estimates where they end.
    /// If the estimate turns out too high, a lower one is tried, and at last the whole row is
    /// listed.
    #[cold]
    fn collect_ranks_by_sampling(&self, k: usize, max: f32, list: &mut Candidates) {
        // The estimate goes this many ranks further down the sample, to allow for chance.
        const SPARE_RANKS: usize = 12;
        // Each attempt multiplies the rank in the sample by the next of these factors. The last gives a
        // rank past the sample's end, and so a floor of −∞, which lists the whole row.
        const MARGINS: [f32; 3] = [1.1, 2.0, f32::INFINITY];

        let sample = self.sample::<1024>();
        for margin in MARGINS {
            let rank = (margin * (k / sample.stride).saturating_add(SPARE_RANKS) as f32) as usize;
            let floor = select::by_count(self.level, &sample.logits, max, rank).key;
            self.collect_at_most(floor, listing_limit(k, floor, max), list);
            if list.len() >= k || floor == f32::NEG_INFINITY {
                break;
            }
        }
    }
}

/// Returns the length past which a listing from `floor` may stop and still have the first `k`
/// ranks.
///
/// If the floor is the row's maximum, as in a flat row, all listed tokens tie. The lowest ids are
/// then the first ranks, so `k` tokens are enough. Otherwise any block may hold one of those ranks.
fn listing_limit(k: usize, floor: f32, max: f32) -> usize {
    if floor == max { k - 1 } else { usize::MAX }
}
