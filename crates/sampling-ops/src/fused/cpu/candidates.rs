//! A row as a list of tokens, and selection on it. All is linear in the list.

use std::cmp::Reverse;

use fearless_simd::Level;

use super::rank::{Key, Rank};
use super::simd::{self, exp};

/// Weights are first added up in bins of their key, so that selection runs on one bin alone.
const BINS: usize = 256;
const BINS_PER_UNIT: f32 = 12.0;
/// For shorter lists, the bins cost more than they save.
const BINNED_FROM: usize = 64;

/// Surviving tokens, by ascending id.
#[derive(Debug, Default)]
pub(super) struct Candidates {
    ids: Vec<u32>,
    logits: Vec<f32>,
    /// Valid from [`Self::weigh`] until the next change.
    weights: Vec<f32>,
    bins: Vec<u8>,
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

    pub(super) fn index_of(&self, id: u32) -> Option<usize> {
        self.ids.binary_search(&id).ok()
    }

    pub(super) fn weights(&self) -> &[f32] {
        &self.weights
    }

    /// Computes each token's weight, and returns their sum.
    pub(super) fn weigh(&mut self, level: Level, max: f32) -> f64 {
        exp::weights(level, &self.logits, max, &mut self.weights);
        simd::sum(level, &self.weights)
    }

    /// Applies `change` to those tokens of `edits`, whose ids ascend, that are in the list.
    pub(super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)>,
        change: impl Fn(f32, E) -> f32,
    ) {
        let mut removed_any = false;
        for (id, edit) in edits {
            if let Some(index) = self.index_of(id) {
                self.logits[index] = change(self.logits[index], edit);
                removed_any |= self.logits[index] == f32::NEG_INFINITY;
            }
        }
        if removed_any {
            self.keep_through(Key::Logit, Rank::last_with(f32::MIN));
        }
    }

    pub(super) fn ranks(&self, key: Key) -> impl Iterator<Item = Rank> {
        each_rank(&self.ids, &self.logits, key)
    }

    /// The `k`-th rank, from 1; if there are fewer, one that all survivors reach.
    pub(super) fn kth_rank(&mut self, key: Key, k: usize) -> Rank {
        if k >= self.len() {
            return Rank::last_with(f32::MIN);
        }
        self.ranks.clear();
        self.ranks.extend(each_rank(&self.ids, &self.logits, key));
        *self.ranks.select_nth_unstable_by_key(k - 1, |&rank| Reverse(rank)).1
    }

    /// The weight of the tokens whose key is at least `least`. The list is weighed.
    pub(super) fn weight_from(&self, key: Key, least: f32) -> f64 {
        // Several sums, so that no addition waits for the one before.
        let mut sums = [0.0; 4];
        let weight =
            |logit: f32, weight: f32| f64::from(if key.of(logit) >= least { weight } else { 0.0 });
        let ((logits, last_logits), (weights, last_weights)) =
            (self.logits.as_chunks::<4>(), self.weights.as_chunks::<4>());
        for (logits, weights) in logits.iter().zip(weights) {
            (0..4).for_each(|lane| sums[lane] += weight(logits[lane], weights[lane]));
        }
        sums.into_iter()
            .chain(last_logits.iter().zip(last_weights).map(|(&z, &w)| weight(z, w)))
            .sum()
    }

    /// The last rank and the weight of the shortest prefix that weighs `target`.
    /// The list is weighed and not empty, and no key is above `highest`.
    pub(super) fn prefix_reaching(&mut self, key: Key, highest: f32, target: f64) -> (Rank, f64) {
        let mut kept = self.gather_deciding_bin(key, highest, target);
        let mut undecided = self.weighted_ranks.as_mut_slice();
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

    /// Sets `weighted_ranks` to the bin in which `target` is reached. Returns the weight before it.
    fn gather_deciding_bin(&mut self, key: Key, highest: f32, target: f64) -> f64 {
        let Self { ids, logits, weights, bins, weighted_ranks, .. } = self;
        weighted_ranks.clear();
        if ids.len() < BINNED_FROM {
            weighted_ranks.extend(each_rank(ids, logits, key).zip(weights.iter().copied()));
            return 0.0;
        }
        // Adding 2²³ leaves the rounded number in the low bits. The last bin holds all beyond it.
        let place = |logit: f32| ((highest - key.of(logit)) * BINS_PER_UNIT).min((BINS - 1) as f32);
        bins.clear();
        bins.extend(logits.iter().map(|&logit| (place(logit) + 8_388_608.0).to_bits() as u8));
        let mut sums = [0.0; BINS];
        for (&bin, &weight) in bins.iter().zip(weights.iter()) {
            sums[usize::from(bin)] += f64::from(weight);
        }

        // If rounding leaves the target out of reach, the last bin with weight decides.
        let (mut deciding, mut before, mut sum) = (0, 0.0, 0.0);
        for (bin, weight) in sums.into_iter().enumerate().filter(|&(_, weight)| weight > 0.0) {
            (deciding, before, sum) = (bin, sum, sum + weight);
            if sum >= target {
                break;
            }
        }
        let members = memchr::memchr_iter(deciding as u8, bins);
        weighted_ranks.extend(members.map(|at| (key.rank(ids[at], logits[at]), weights[at])));
        before
    }

    /// How many tokens [`Self::keep_through`] would keep.
    pub(super) fn count_through(&self, key: Key, last: Rank) -> usize {
        self.ranks(key).filter(|&rank| rank >= last).count()
    }

    /// Removes the tokens that rank after `last`.
    pub(super) fn keep_through(&mut self, key: Key, last: Rank) {
        let mut kept = 0;
        for index in 0..self.len() {
            // Always copying avoids a branch that could not be predicted.
            let (id, logit) = (self.ids[index], self.logits[index]);
            self.ids[kept] = id;
            self.logits[kept] = logit;
            kept += usize::from(key.rank(id, logit) >= last);
        }
        self.ids.truncate(kept);
        self.logits.truncate(kept);
    }
}

fn each_rank(ids: &[u32], logits: &[f32], key: Key) -> impl Iterator<Item = Rank> {
    ids.iter().zip(logits).map(move |(&id, &logit)| key.rank(id, logit))
}
