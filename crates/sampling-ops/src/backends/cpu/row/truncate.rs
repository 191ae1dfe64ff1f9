//! The primitives that remove tokens. Each leaves at least one.

use super::super::rank::{Key, Rank};
use super::super::{nucleus, sorted};
use super::Row;
use crate::filters::LEADING_RANKS;
use crate::program::op::{Cut, Edits, depth_of, target_weight};
use crate::simd::exp::NEGLIGIBLE_DEPTH;

/// With more survivors than this for each block, rewriting the blocks beats listing them.
const LISTED_PER_BLOCK: usize = 8;

impl Row<'_> {
    /// Keeps what the cut does, and at least `min_keep` ranks.
    pub(crate) fn keep(&mut self, cut: Cut, min_keep: usize, known_mass: Option<f64>) {
        match cut {
            Cut::Count => self.keep_ranks(min_keep),
            Cut::Mass(share) => self.keep_mass(share, min_keep),
            Cut::Typical(share) => self.keep_typical(share, min_keep),
            Cut::Threshold(threshold) => {
                let (mass, mean_depth) =
                    match (threshold.needs_mass(), threshold.needs_mean_depth()) {
                        (_, true) => self.moments(),
                        (true, _) => (known_mass.unwrap_or_else(|| self.mass()), 0.0),
                        _ => (0.0, 0.0),
                    };
                self.keep_near_max(threshold.depth(mass, mean_depth), min_keep);
            }
            Cut::Deviations(count) => {
                self.keep_near_max(-f64::from(count) * self.deviation(), min_keep)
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

    /// Keeps the first `k` ranks; `k` is at least 1.
    pub(super) fn keep_ranks(&mut self, k: usize) {
        if let Some(blocks) = &self.blocks {
            blocks.collect_ranks(k, self.list);
        }
        self.become_list();
        let last = self.list.kth_rank(self.level, Key::Logit, k);
        self.list.keep_through(self.level, Key::Logit, last);
    }

    /// The logits of the leading ranks, in order.
    fn leading_ranks(&mut self) -> &[f32] {
        self.blocks.iter().for_each(|blocks| blocks.collect_ranks(LEADING_RANKS, self.list));
        self.sort_list(LEADING_RANKS)
    }

    /// Sorts only as much of the row as it takes for the rest to be unable to move the cut.
    #[inline(never)]
    fn count_by_curvature(&mut self, share: f64, ranks: usize) -> usize {
        for depth in [-9.0, -13.0, -19.0, -28.0, f64::NEG_INFINITY] {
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

    fn sort_list(&mut self, k: usize) -> &[f32] {
        self.list.logits.clone_into(self.floats);
        if k < self.floats.len() {
            self.floats.select_nth_unstable_by(k, |a, b| b.total_cmp(a));
            self.floats.truncate(k);
        }
        self.floats.sort_unstable_by(|a, b| b.total_cmp(a));
        self.floats
    }

    /// As [`Self::keep_ranks`], straight after a call that listed the first ranks.
    fn keep_listed_ranks(&mut self, k: usize) {
        if k <= self.list.len() {
            self.become_list();
        }
        if k < self.vocab_size {
            self.keep_ranks(k);
        }
    }

    /// Keeps the shortest prefix of ranks that has `mass` of the probability.
    fn keep_mass(&mut self, mass: f32, min_keep: usize) {
        if let Some(blocks) = self.blocks.as_mut().filter(|blocks| nucleus::is_wide(blocks))
            && nucleus::cut_in_place(self.level, blocks, mass, min_keep, self.floats)
        {
            return;
        }
        let last = match &self.blocks {
            Some(blocks) => nucleus::last_rank(self.level, blocks, mass, self.list, self.floats),
            None => {
                let max = self.max();
                let total = self.list.weigh(self.level, max);
                self.list.prefix_reaching(self.level, Key::Logit, max, target_weight(mass, total)).0
            }
        };
        self.keep_through(last, min_keep);
    }

    /// Keeps the most typical tokens that have `mass` of the probability.
    #[inline(never)]
    fn keep_typical(&mut self, mass: f32, min_keep: usize) {
        let (max, (total, mean_depth)) = (self.max(), self.moments());
        let key = Key::Closeness { max, mean_depth: mean_depth as f32 };
        let target = target_weight(mass, total);
        match &self.blocks {
            None => drop(self.list.weigh(self.level, max)),
            // Widens a band around the mean until the cut is inside it.
            Some(blocks) => {
                for radius in [3.0, 5.5, 8.0, 12.0, 18.0, NEGLIGIBLE_DEPTH, f32::INFINITY] {
                    const ROUNDING_MARGIN: f64 = 0.01;
                    let depth = mean_depth - f64::from(radius) - ROUNDING_MARGIN;
                    blocks.collect(at_least(max, depth), self.list);
                    self.list.weigh(self.level, max);
                    let has_mass = radius == NEGLIGIBLE_DEPTH
                        || self.list.weight_from(self.level, key, -radius) >= target;
                    let count = || self.list.count_through(key, Rank::last_with(-radius));
                    if has_mass && (min_keep == 1 || count() >= min_keep) {
                        break;
                    }
                }
            }
        }
        self.become_list();
        let mut last = self.list.prefix_reaching(self.level, key, 0.0, target).0;
        if min_keep > 1 {
            last = last.min(self.list.kth_rank(self.level, key, min_keep));
        }
        self.list.keep_through(self.level, key, last);
    }

    /// Keeps the logits that are at least the maximum plus `depth`, or else the first `min_keep`.
    fn keep_near_max(&mut self, depth: f64, min_keep: usize) {
        if depth > 0.0 {
            return self.keep_ranks(min_keep);
        }
        self.keep_from(at_least(self.max(), depth), min_keep);
    }

    pub(super) fn keep_from(&mut self, floor: f32, min_keep: usize) {
        if let Some(blocks) = &mut self.blocks {
            let limit = min_keep.max(blocks.maxima().len() * LISTED_PER_BLOCK);
            if !blocks.collect_at_most(floor, limit, self.list) {
                return blocks
                    .rewrite(floor, move |z| if z >= floor { z } else { f32::NEG_INFINITY });
            }
            if self.list.len() >= min_keep {
                return self.become_list();
            }
        }
        self.keep_through(Rank::last_with(floor), min_keep);
    }

    /// Keeps the ranks up to `last`, all of which are in the list, or else the first `min_keep`.
    fn keep_through(&mut self, last: Rank, min_keep: usize) {
        if min_keep > 1 && self.list.count_through(Key::Logit, last) < min_keep {
            return self.keep_ranks(min_keep);
        }
        self.become_list();
        self.list.keep_through(self.level, Key::Logit, last);
    }

    /// Of the tokens with at least this probability, removes all but the last-ranked,
    /// unless fewer than `min_keep` tokens would remain or one of `spared` would go.
    pub(crate) fn remove_leaders(&mut self, probability: f32, min_keep: usize, spared: &[u32]) {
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
        let mut removed = std::mem::take(self.bans);
        removed.clear();
        let others = leaders().filter(|&rank| Some(rank) != last);
        removed.extend(others.map(|rank| (rank.id(), f32::NEG_INFINITY)));
        let is_spared = removed.iter().any(|(id, _)| spared.binary_search(id).is_ok());
        if !removed.is_empty()
            && !is_spared
            && (min_keep == 1 || self.survivors() - removed.len() >= min_keep)
        {
            self.edit(Edits::Biases(&removed));
        }
        *self.bans = removed;
    }
}

/// The lowest f32 that is at least `max + depth`.
fn at_least(max: f32, depth: f64) -> f32 {
    let exact = f64::from(max) + depth;
    let rounded = exact as f32;
    if f64::from(rounded) < exact { rounded.next_up() } else { rounded }
}
