//! A row as a list of tokens, and selection on it. Nothing here sorts: all is linear in the list.

use std::cmp::Reverse;

use fearless_simd::Level;

use super::simd::exp;

/// A token's place in the ranking: a larger logit, then a lower id, compares greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(u64);

impl Rank {
    fn new(id: u32, logit: f32) -> Self {
        // Adding zero makes −0 equal to +0.
        let bits = (logit + 0.0).to_bits();
        let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
        Self(u64::from(ordered) << 32 | u64::from(!id))
    }

    /// The last rank that has this logit.
    pub(super) fn last_with(logit: f32) -> Self {
        Self::new(u32::MAX, logit)
    }
}

/// Surviving tokens, by ascending id.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    ids: Vec<u32>,
    logits: Vec<f32>,
    /// Valid from [`Self::weigh`] until the next change.
    weights: Vec<f32>,
    ranks: Vec<Rank>,
    weighted_ranks: Vec<(Rank, f32)>,
}

impl Candidates {
    pub(super) fn clear(&mut self) {
        self.ids.clear();
        self.logits.clear();
    }

    #[inline(always)]
    pub(super) fn push(&mut self, id: u32, logit: f32) {
        self.ids.push(id);
        self.logits.push(logit);
    }

    pub(super) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(super) fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub(super) fn logits(&self) -> &[f32] {
        &self.logits
    }

    pub(super) fn logits_mut(&mut self) -> &mut [f32] {
        &mut self.logits
    }

    pub(super) fn weights(&self) -> &[f32] {
        &self.weights
    }

    /// Computes each token's weight, and returns their sum.
    pub(super) fn weigh(&mut self, level: Level, max: f32) -> f64 {
        exp::weights(level, &self.logits, max, &mut self.weights);
        self.weights.iter().copied().map(f64::from).sum()
    }

    /// Applies `change` to those tokens of `edits`, whose ids ascend, that are in the list.
    pub(super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)>,
        change: impl Fn(f32, E) -> f32,
    ) {
        let mut removed_any = false;
        for (id, edit) in edits {
            if let Ok(index) = self.ids.binary_search(&id) {
                self.logits[index] = change(self.logits[index], edit);
                removed_any |= self.logits[index] == f32::NEG_INFINITY;
            }
        }
        if removed_any {
            self.keep_through(Rank::last_with(f32::MIN));
        }
    }

    fn each_rank<'a>(ids: &'a [u32], logits: &'a [f32]) -> impl Iterator<Item = Rank> + 'a {
        ids.iter().zip(logits).map(|(&id, &logit)| Rank::new(id, logit))
    }

    /// The `k`-th rank, from 1; if there are fewer, one that all survivors reach.
    pub(super) fn kth_rank(&mut self, k: usize) -> Rank {
        if k >= self.len() {
            return Rank::last_with(f32::MIN);
        }
        self.ranks.clear();
        self.ranks.extend(Self::each_rank(&self.ids, &self.logits));
        *self.ranks.select_nth_unstable_by_key(k - 1, |&rank| Reverse(rank)).1
    }

    /// The last rank and the weight of the shortest prefix that weighs `target`.
    /// The list is weighed, and not empty.
    pub(super) fn prefix_reaching(&mut self, target: f64) -> (Rank, f64) {
        self.weighted_ranks.clear();
        self.weighted_ranks
            .extend(Self::each_rank(&self.ids, &self.logits).zip(self.weights.iter().copied()));
        let mut undecided = self.weighted_ranks.as_mut_slice();
        let mut kept = 0.0;
        while undecided.len() > 1 {
            let half = undecided.len() / 2;
            undecided.select_nth_unstable_by_key(half, |&(rank, _)| Reverse(rank));
            let (better, worse) = undecided.split_at_mut(half);
            let weight: f64 = better.iter().map(|&(_, weight)| f64::from(weight)).sum();
            if kept + weight >= target {
                undecided = better;
            } else {
                kept += weight;
                undecided = worse;
            }
        }
        let (last, weight) = undecided[0];
        (last, kept + f64::from(weight))
    }

    /// How many tokens [`Self::keep_through`] would keep.
    pub(super) fn count_through(&self, last: Rank) -> usize {
        Self::each_rank(&self.ids, &self.logits).filter(|&rank| rank >= last).count()
    }

    /// Removes the tokens that rank after `last`.
    pub(super) fn keep_through(&mut self, last: Rank) {
        let mut kept = 0;
        for index in 0..self.len() {
            // Always copying avoids a branch that could not be predicted.
            let (id, logit) = (self.ids[index], self.logits[index]);
            self.ids[kept] = id;
            self.logits[kept] = logit;
            kept += usize::from(Rank::new(id, logit) >= last);
        }
        self.ids.truncate(kept);
        self.logits.truncate(kept);
    }
}
