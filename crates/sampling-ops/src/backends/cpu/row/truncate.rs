//! The primitives that remove tokens from a row. Each leaves at least one token.
//!
//! A row that is still in the form of blocks is not searched as a whole. Each primitive lists the
//! few tokens that could survive, finds the cut in that list, and then makes the list the row.

use super::super::rank::{Key, Rank};
use super::super::{nucleus, sorted};
use super::Row;
use super::statistics::RowMoments;
use crate::plain::LEADING_RANKS;
use crate::program::op::{Cut, Edits, Threshold, depth_of, target_weight};
use crate::simd::exp::NEGLIGIBLE_GAP;
use crate::simd::saturate;

/// If a cut leaves more survivors than this for each block on average, rewriting the blocks is
/// quicker than listing the survivors.
const LISTED_PER_BLOCK: usize = 8;

/// Tail-free sampling sorts the tokens down to each of these depths in turn, until its cut is
/// certain. The last depth takes every survivor.
const CURVATURE_DEPTHS: [f64; 5] = [-9.0, -13.0, -19.0, -28.0, f64::NEG_INFINITY];

/// Typical sampling lists the tokens down to each of these distances below the mean depth in turn,
/// until its cut is among them. The last distance takes every survivor.
const TYPICAL_RADII: [f32; 7] = [3.0, 5.5, 8.0, 12.0, 18.0, NEGLIGIBLE_GAP, f32::INFINITY];

impl Row<'_> {
    /// Keeps the tokens that `cut` selects, and at least `min_keep` tokens.
    ///
    /// `known_mass` is the row's mass if the caller has just computed it, which can save a pass.
    pub(crate) fn keep(&mut self, cut: Cut, min_keep: usize, known_mass: Option<f64>) {
        match cut {
            Cut::Count => self.keep_ranks(min_keep),
            Cut::Mass(share) => self.keep_mass(share, min_keep),
            Cut::Typical(share) => self.keep_typical(share, min_keep),
            Cut::Threshold(threshold) => {
                let depth = self.threshold_depth(threshold, known_mass);
                self.keep_near_max(depth, min_keep);
            }
            Cut::Deviations(count) => {
                let depth = -f64::from(count) * self.deviation();
                self.keep_from(at_least(saturate(self.max()), depth), min_keep);
            }
            Cut::Entropy(share) => {
                let count = sorted::by_entropy(self.leading_ranks(), share.into());
                self.keep_listed_ranks(count.max(min_keep));
            }
            Cut::Curvature(share) => {
                let count = self.count_by_curvature(share.into(), self.vocab_size);
                self.keep_listed_ranks(count.max(min_keep));
            }
            Cut::SurvivorCurvature(share) => {
                let survivors = self.survivors();
                let count = (self.count_by_curvature(share.into(), survivors) - 1).max(1);
                // The survivors have `survivors - 2` second differences. If every running sum of
                // them is within the share, the rule removes nothing.
                if count + 3 <= survivors {
                    self.keep_listed_ranks(count.max(min_keep));
                }
            }
            Cut::Zipf(surprise) => {
                let vocab_size = self.vocab_size;
                let count = sorted::by_zipf(self.leading_ranks(), surprise.into(), vocab_size);
                self.keep_listed_ranks(count.max(min_keep));
            }
        }
    }

    /// Returns the least depth that `threshold` keeps, and computes only the sums that it needs.
    fn threshold_depth(&self, threshold: Threshold, known_mass: Option<f64>) -> f64 {
        if threshold.needs_mean_depth() {
            let RowMoments { mass, mean_depth } = self.moments();
            threshold.depth(mass, mean_depth)
        } else if threshold.needs_mass() {
            let mass = known_mass.unwrap_or_else(|| self.mass());
            threshold.depth(mass, 0.0)
        } else {
            threshold.depth(0.0, 0.0)
        }
    }

    /// Keeps the first `k` ranks. `k` must be at least 1.
    pub(super) fn keep_ranks(&mut self, k: usize) {
        if let Some(blocks) = &self.blocks {
            blocks.collect_ranks(k, self.list);
        }
        self.become_list();
        let last = self.list.kth_rank(self.level, Key::Logit, k);
        self.list.keep_through(self.level, Key::Logit, last);
    }

    /// Lists the first [`LEADING_RANKS`] ranks, and returns their logits in descending order.
    #[inline(never)]
    fn leading_ranks(&mut self) -> &[f32] {
        if let Some(blocks) = &self.blocks {
            blocks.collect_ranks(LEADING_RANKS, self.list);
        }
        self.sort_list(LEADING_RANKS)
    }

    /// Returns how many ranks tail-free sampling keeps, taking the row to have `ranks` ranks.
    ///
    /// The rule reads the whole sorted row. This method sorts only as much as it takes for the
    /// remaining tokens to be too light to move the cut.
    #[inline(never)]
    fn count_by_curvature(&mut self, share: f64, ranks: usize) -> usize {
        for depth in CURVATURE_DEPTHS {
            let mut heaviest_unlisted = 0.0;
            if let Some(blocks) = &self.blocks {
                blocks.collect(at_least(blocks.max(), depth), self.list);
                heaviest_unlisted = depth.exp();
            }
            let logits = self.sort_list(usize::MAX);
            if let Some(count) = sorted::by_curvature(logits, heaviest_unlisted, ranks, share) {
                return count;
            }
        }
        unreachable!("the last depth lists every survivor")
    }

    /// Returns the `k` largest logits of the list in descending order. It sorts a copy, so the list
    /// stays in order of id.
    fn sort_list(&mut self, k: usize) -> &[f32] {
        self.list.logits.clone_into(self.floats);
        if k < self.floats.len() {
            self.floats.select_nth_unstable_by(k, |a, b| b.total_cmp(a));
            self.floats.truncate(k);
        }
        self.floats.sort_unstable_by(|a, b| b.total_cmp(a));
        self.floats
    }

    /// Keeps the first `k` ranks, straight after a call that left the row's first ranks in the
    /// list.
    ///
    /// If the list has `k` tokens or more, the blocks need not be searched again.
    #[inline(never)]
    fn keep_listed_ranks(&mut self, k: usize) {
        if k <= self.list.len() {
            self.become_list();
        }
        if k < self.vocab_size {
            self.keep_ranks(k);
        }
    }

    /// Keeps the shortest prefix of ranks that has `share` of the probability, and at least
    /// `min_keep` ranks.
    fn keep_mass(&mut self, share: f32, min_keep: usize) {
        if let Some(blocks) = &mut self.blocks
            && nucleus::is_wide(blocks)
        {
            let was_cut = nucleus::cut_in_place(self.level, blocks, share, min_keep, self.floats);
            if was_cut {
                return;
            }
        }
        let last = match &self.blocks {
            Some(blocks) => nucleus::last_rank(self.level, blocks, share, self.list, self.floats),
            None => {
                let max = self.max();
                let target = target_weight(share, self.list.weigh(self.level, max));
                let (last, _) = self.list.prefix_reaching(self.level, Key::Logit, max, target);
                last
            }
        };
        self.keep_through(last, min_keep);
    }

    /// Keeps the most typical tokens that together have `share` of the probability, and at least
    /// `min_keep` of them. The nearer a token's depth is to the mean depth, the more typical it is.
    #[inline(never)]
    fn keep_typical(&mut self, share: f32, min_keep: usize) {
        let max = self.max();
        let RowMoments { mass, mean_depth } = self.moments();
        let key = Key::Closeness { max, mean_depth: mean_depth as f32 };
        let target = target_weight(share, mass);
        if let Some(blocks) = &self.blocks {
            // The band around the mean widens until the tokens in it are heavy and many enough.
            for radius in TYPICAL_RADII {
                // Keys are rounded to f32, so the list goes a little below the band.
                const ROUNDING_MARGIN: f64 = 0.01;
                let depth = mean_depth - f64::from(radius) - ROUNDING_MARGIN;
                blocks.collect(at_least(max, depth), self.list);
                self.list.weigh(self.level, max);
                // Past the negligible depth, a wider band can add tokens but no weight.
                let has_mass = radius == NEGLIGIBLE_GAP
                    || self.list.weight_from(self.level, key, -radius) >= target;
                let count_in_band = || self.list.count_through(key, Rank::last_with(-radius));
                if has_mass && (min_keep == 1 || count_in_band() >= min_keep) {
                    break;
                }
            }
        } else {
            self.list.weigh(self.level, max);
        }
        self.become_list();

        // A closeness is minus a distance, so no key is above 0.
        let (mut last, _) = self.list.prefix_reaching(self.level, key, 0.0, target);
        if min_keep > 1 {
            last = last.min(self.list.kth_rank(self.level, key, min_keep));
        }
        self.list.keep_through(self.level, key, last);
    }

    /// Keeps the tokens whose logit is at least the maximum plus `depth`. If they are fewer than
    /// `min_keep`, keeps the first `min_keep` ranks instead.
    fn keep_near_max(&mut self, depth: f64, min_keep: usize) {
        if depth > 0.0 {
            return self.keep_ranks(min_keep);
        }
        self.keep_from(at_least(self.max(), depth), min_keep);
    }

    /// Keeps the tokens whose logit is at least `floor`. If they are fewer than `min_keep`, keeps
    /// the first `min_keep` ranks instead.
    pub(super) fn keep_from(&mut self, floor: f32, min_keep: usize) {
        if let Some(blocks) = &mut self.blocks {
            let limit = min_keep.max(blocks.maxima().len() * LISTED_PER_BLOCK);
            let is_complete = blocks.collect_at_most(floor, limit, self.list);
            if !is_complete {
                blocks.rewrite(floor, move |z| if z >= floor { z } else { f32::NEG_INFINITY });
                return;
            }
            if self.list.len() >= min_keep {
                self.become_list();
                return;
            }
        }
        self.keep_through(Rank::last_with(floor), min_keep);
    }

    /// Keeps the ranks up to `last`, all of which must be in the list. If they are fewer than
    /// `min_keep`, keeps the first `min_keep` ranks instead.
    fn keep_through(&mut self, last: Rank, min_keep: usize) {
        if min_keep > 1 && self.list.count_through(Key::Logit, last) < min_keep {
            return self.keep_ranks(min_keep);
        }
        self.become_list();
        self.list.keep_through(self.level, Key::Logit, last);
    }

    /// Runs XTC. The *leaders* are the tokens with at least `probability`, and all of them but the
    /// last-ranked are removed.
    ///
    /// Nothing is removed if fewer than `min_keep` tokens would remain, or if a token for which
    /// `is_spared` holds would go.
    pub(crate) fn remove_leaders(
        &mut self,
        probability: f32,
        min_keep: usize,
        is_spared: &dyn Fn(u32) -> bool,
    ) {
        let depth = depth_of(f64::from(probability) * self.mass());
        if depth > 0.0 {
            return;
        }
        let floor = at_least(self.max(), depth);
        if let Some(blocks) = &self.blocks {
            blocks.collect(floor, self.list);
        }
        let leaders = || self.list.ranks(Key::Logit).filter(|&rank| rank >= Rank::last_with(floor));
        let last = leaders().min();
        // The buffer is taken out of the row, because `edit` borrows the whole row.
        let mut removed = std::mem::take(self.edited);
        removed.clear();
        let others = leaders().filter(|&rank| Some(rank) != last);
        removed.extend(others.map(|rank| (rank.id(), f32::NEG_INFINITY)));
        if !removed.is_empty()
            && !removed.iter().any(|&(id, _)| is_spared(id))
            && (min_keep == 1 || self.survivors() - removed.len() >= min_keep)
        {
            self.edit(Edits::Biases(&removed));
        }
        *self.edited = removed;
    }
}

/// Returns the lowest f32 that is at least `max + depth`. Comparing a logit with it in f32 gives
/// the same answer as comparing with the sum in f64.
fn at_least(max: f32, depth: f64) -> f32 {
    if depth == f64::NEG_INFINITY {
        // The sum would be NaN for a maximum of +∞.
        return f32::NEG_INFINITY;
    }
    let exact = f64::from(max) + depth;
    let rounded = exact as f32;
    if f64::from(rounded) < exact { rounded.next_up() } else { rounded }
}
