//! A row as a list of its surviving tokens, and the selection of ranks from that list.
//!
//! Nothing here sorts the list, so each selection takes time linear in its length.

use fearless_simd::Level;

use super::rank::{Key, Rank};
use crate::program::op::Edits;
use crate::simd::compact::{self, Compacted, LastKept};
use crate::simd::{self, Source, exp, search, select};

/// A list of surviving tokens, by ascending id.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    pub(super) ids: Vec<u32>,
    /// The logit of each token of `ids`.
    pub(super) logits: Vec<f32>,
    /// The weight of each token of `ids`. The weights are valid from a call of [`Self::weigh`]
    /// until the next change to the list.
    pub(super) weights: Vec<f32>,
    /// Working space for the tokens' keys, in an order other than that of the logits.
    keys: Vec<f32>,
}

impl Candidates {
    pub(super) fn clear(&mut self) {
        self.ids.clear();
        self.logits.clear();
    }

    /// Appends a token, whose id must be above all those in the list.
    #[inline(always)]
    pub(super) fn push(&mut self, id: u32, logit: f32) {
        self.ids.push(id);
        self.logits.push(logit);
    }

    /// Sets the list to the tokens whose ids `find` appends, with their logits in `source`. Returns
    /// what `find` returns.
    #[inline(always)]
    pub(super) fn fill<T>(
        &mut self,
        level: Level,
        source: Source<'_>,
        find: impl FnOnce(&mut Vec<u32>) -> T,
    ) -> T {
        self.clear();
        let result = find(&mut self.ids);
        source.gather(level, &self.ids, &mut self.logits);
        result
    }

    pub(super) fn len(&self) -> usize {
        self.ids.len()
    }

    /// Returns the position of token `id` in the list, or `None` if it is not listed.
    pub(super) fn index_of(&self, id: u32) -> Option<usize> {
        self.ids.binary_search(&id).ok()
    }

    /// Sets each token's weight to exp(logit − `max`), and returns the sum of the weights.
    pub(super) fn weigh(&mut self, level: Level, max: f32) -> f64 {
        exp::weights(level, &self.logits, max, &mut self.weights);
        simd::sum(level, &self.weights)
    }

    /// Applies `edits` to the listed tokens, and drops any token that they ban. Edits of tokens
    /// that are not in the list are ignored.
    pub(super) fn edit(&mut self, level: Level, edits: Edits<'_>) {
        let change = edits.change();
        let mut removed_any = false;
        let mut finder = Finder::default();
        edits.for_each(|id, amount| {
            if let Some(index) = finder.index_of(id, &self.ids) {
                self.logits[index] = change(self.logits[index], amount);
                removed_any |= self.logits[index] == f32::NEG_INFINITY;
            }
        });
        if removed_any {
            self.keep_through(level, Key::Logit, Rank::last_with(f32::MIN));
        }
    }

    /// Returns each token's rank under `key`, in the list's own order.
    pub(super) fn ranks(&self, key: Key) -> impl Iterator<Item = Rank> {
        self.ids.iter().zip(&self.logits).map(move |(&id, &logit)| key.rank(id, logit))
    }

    /// Returns the `k`-th rank under `key`, counted from 1. If the list has no more than `k`
    /// tokens, returns a rank that every survivor reaches.
    pub(super) fn kth_rank(&mut self, level: Level, key: Key, k: usize) -> Rank {
        if k >= self.len() {
            return Rank::last_with(f32::MIN);
        }
        let keys = keys_of(level, key, &self.logits, &mut self.keys);
        let cut = select::by_count(level, keys, simd::max(level, keys), k);
        // Tokens that tie at the cut rank by id, which is the order of the list.
        let earlier_ties = k - 1 - cut.above as usize;
        let index = search::nth(level, keys, cut.key, earlier_ties);
        Rank::new(self.ids[index], cut.key)
    }

    /// Returns the total weight of the tokens whose key is at least `least`. The list must have
    /// been [weighed](Self::weigh).
    pub(super) fn weight_from(&mut self, level: Level, key: Key, least: f32) -> f64 {
        let keys = keys_of(level, key, &self.logits, &mut self.keys);
        select::weight_from(level, keys, &self.weights, least)
    }

    /// Finds the shortest prefix of ranks that weighs at least `target`, and returns its last rank
    /// and its weight. If the whole list weighs less, the prefix is the whole list.
    ///
    /// The list must have been [weighed](Self::weigh) and must not be empty, and no key may be
    /// above `highest`.
    pub(super) fn prefix_reaching(
        &mut self,
        level: Level,
        key: Key,
        highest: f32,
        target: f64,
    ) -> (Rank, f64) {
        let keys = keys_of(level, key, &self.logits, &mut self.keys);
        // Even a target of 0 takes a token.
        let target = target.max(f64::MIN_POSITIVE);
        let cut = select::by_weight(level, keys, &self.weights, highest, target);
        // The tokens that tie at the cut join the prefix by ascending id, until it is heavy enough.
        let mut weight = cut.above;
        let last = search::within(level, keys, cut.key, cut.key).find(|&at| {
            weight += f64::from(self.weights[at]);
            weight >= target
        });
        let last_id = last.map_or(u32::MAX, |at| self.ids[at]);
        (Rank::new(last_id, cut.key), weight)
    }

    /// Counts the tokens that rank no later than `last` under `key`.
    pub(super) fn count_through(&self, key: Key, last: Rank) -> usize {
        self.ranks(key).filter(|&rank| rank >= last).count()
    }

    /// Removes the tokens that rank after `last` under `key`. The others stay in order of id.
    pub(super) fn keep_through(&mut self, level: Level, key: Key, last: Rank) {
        // The vector loop knows only the order of the logits, and only takes whole vectors. The
        // plain loop after it does whatever is left.
        let Compacted { mut kept, seen } = match key {
            Key::Logit => {
                let last = LastKept { id: last.id(), logit: last.key() };
                compact::keep_through(level, &mut self.ids, &mut self.logits, last)
            }
            Key::Closeness { .. } => Compacted::default(),
        };
        for index in seen..self.len() {
            // Always copying avoids a branch that could not be predicted.
            let id = self.ids[index];
            let logit = self.logits[index];
            self.ids[kept] = id;
            self.logits[kept] = logit;
            kept += usize::from(key.rank(id, logit) >= last);
        }
        self.ids.truncate(kept);
        self.logits.truncate(kept);
    }
}

/// Returns each token's key: the logits themselves if they are the keys, and otherwise `buffer`,
/// after filling it.
fn keys_of<'a>(level: Level, key: Key, logits: &'a [f32], buffer: &'a mut Vec<f32>) -> &'a [f32] {
    if let Key::Logit = key {
        return logits;
    }
    buffer.resize(logits.len(), 0.0);
    simd::map_survivors(level, logits, buffer, move |logit| key.of(logit));
    buffer
}

/// Finds several tokens in one list of ascending ids. It is quickest if they are asked for in ascending order too.
#[derive(Default)]
pub(super) struct Finder {
    last_id: u32,
    /// The number of listed ids that are below `last_id`.
    below_count: usize,
}

impl Finder {
    /// Returns the position of token `id` in `ids`, or `None` if it is not listed.
    #[inline]
    pub(super) fn index_of(&mut self, id: u32, ids: &[u32]) -> Option<usize> {
        if id < self.last_id {
            *self = Self::default();
        }
        // The ids are distinct, so no more of them lie between two tokens than the difference of those two. With a bias
        // on every token, that leaves one place to look at.
        let later = &ids[self.below_count..];
        let between = &later[..later.len().min((id - self.last_id) as usize)];
        self.below_count += between.partition_point(|&listed| listed < id);
        self.last_id = id;
        (ids.get(self.below_count) == Some(&id)).then_some(self.below_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finder_agrees_with_a_binary_search_in_any_order() {
        let ids = [0, 1, 2, 5, 6, 40, 41, 99];
        let mut finder = Finder::default();
        for id in (0..101).chain((0..101).map(|at| at * 37 % 101)).chain([5, 5]) {
            assert_eq!(finder.index_of(id, &ids), ids.binary_search(&id).ok(), "{id}");
        }
    }
}
