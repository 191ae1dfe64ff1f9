//! Finding where to cut a list, without sorting it.
//!
//! Top-k and top-p both look for the highest key such that the keys at or above it add up to a
//! target. For top-k each key counts as 1, and for top-p it counts as its weight. The search keeps
//! a bracket of values that holds the answer. Each step picks a pivot inside the bracket, adds up
//! the keys that reach the pivot in one vector pass, and keeps the side that holds the answer.
//!
//! The pivot halves the bracket's range of bit patterns, so there are at most 32 such steps. Each
//! step also moves the end of the bracket to a key that is really in the list. So ties end the
//! search early, and about ten steps are usual.
//!
//! A pass over a long list is costly, so a long list is first split at the medians of a sample. The
//! last steps then read only a copy of the few keys that are still in the bracket.

use std::cell::RefCell;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use smallvec::SmallVec;

use super::search;

/// A list of at least this many keys is searched in two stages, the second on a copy.
const LONG_LIST: usize = 2048;
/// The search of a long list moves to the copy once fewer than one key in this many is left.
const COPIED_SHARE: usize = 16;
/// The most keys of a long list that are sampled to choose a pivot.
const SAMPLE_SIZE: usize = 128;

/// The keys of a long list that are still in the bracket, with their weights.
#[derive(Default)]
struct Shortlist {
    keys: Vec<f32>,
    weights: Vec<f32>,
}

thread_local! {
    /// Each thread reuses one shortlist, so that a search does not allocate.
    static SHORTLIST: RefCell<Shortlist> = RefCell::default();
}

/// The result of a search: where the keys, taken from the highest down, reach the target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cutoff {
    /// The highest key such that the keys at or above it reach the target. It is −∞ if all the keys
    /// together fall short.
    pub(crate) key: f32,
    /// The count or the weight of the keys that are strictly above `key`.
    pub(crate) above: f64,
}

/// Finds the `k`-th largest key, counted from 1, or −∞ if there are fewer keys. No key may be above `highest`.
pub(crate) fn by_count(level: Level, keys: &[f32], highest: f32, k: usize) -> Cutoff {
    find::<false>(level, keys, keys, highest, k as f64)
}

/// Finds the highest key such that the keys at or above it weigh at least `target`.
///
/// `weights` has one weight for each key. No key may be above `highest`.
pub(crate) fn by_weight(
    level: Level,
    keys: &[f32],
    weights: &[f32],
    highest: f32,
    target: f64,
) -> Cutoff {
    find::<true>(level, keys, weights, highest, target)
}

/// Returns the total weight of the keys that are at least `least`.
pub(crate) fn weight_from(level: Level, keys: &[f32], weights: &[f32], least: f32) -> f64 {
    dispatch!(level, simd => PaddedKeys::new(simd, keys, weights).split::<true>(least).reaching)
}

/// Runs the search. Unless `WEIGHTED` is set, each key counts as 1, and `weights` only has to be as
/// long as `keys`.
fn find<const WEIGHTED: bool>(
    level: Level,
    keys: &[f32],
    weights: &[f32],
    highest: f32,
    target: f64,
) -> Cutoff {
    let narrow = |bracket: &mut Bracket, keys: &[f32], weights: &[f32], stop_below: usize| {
        dispatch!(level, simd => {
            let keys = PaddedKeys::new(simd, keys, weights);
            bracket.narrow::<_, WEIGHTED>(&keys, target, stop_below);
        });
    };
    let mut bracket = Bracket { low: f32::NEG_INFINITY, high: highest, above: 0.0 };
    let stop_below = if keys.len() < LONG_LIST { 0 } else { keys.len() / COPIED_SHARE };
    narrow(&mut bracket, keys, weights, stop_below);
    if bracket.low < bracket.high {
        SHORTLIST.with_borrow_mut(|shortlist| {
            shortlist.keys.clear();
            shortlist.weights.clear();
            // `for_each` runs the search's nested loops faster than `for` would.
            search::within(level, keys, bracket.low, bracket.high).for_each(|at| {
                shortlist.keys.push(keys[at]);
                shortlist.weights.push(weights[at]);
            });
            narrow(&mut bracket, &shortlist.keys, &shortlist.weights, 0);
        });
    }
    Cutoff { key: bracket.high, above: bracket.above }
}

/// The values among which the cutoff lies, from `low` to `high` with both ends included.
struct Bracket {
    low: f32,
    high: f32,
    /// The count or the weight of the keys that are strictly above `high`.
    above: f64,
}

impl Bracket {
    /// Returns the median of a sample of the keys in the bracket. As a pivot, it about halves the
    /// keys that are left. If no sampled key is in the bracket, returns the bracket's midpoint.
    #[inline(never)]
    fn median(&self, long_list: &[f32]) -> f32 {
        let sample = long_list.iter().copied().step_by(long_list.len() / SAMPLE_SIZE + 1);
        let mut inside: SmallVec<[f32; SAMPLE_SIZE]> =
            sample.filter(|&key| self.low < key && key <= self.high).collect();
        match inside.len() {
            0 => midpoint(self.low, self.high),
            count => *inside.select_nth_unstable_by(count / 2, f32::total_cmp).1,
        }
    }

    /// Narrows the bracket until its ends meet, or until it holds fewer than `stop_below` keys.
    ///
    /// `keys` must have no key above the bracket, because `self.above` already counts those. A
    /// `stop_below` above 0 marks the first stage of a long list, whose pivots are medians.
    #[inline(always)]
    fn narrow<S: Simd, const WEIGHTED: bool>(
        &mut self,
        keys: &PaddedKeys<'_, S>,
        target: f64,
        stop_below: usize,
    ) {
        let left_out = self.above;
        // The difference of these two counts is the number of keys in the bracket. It starts out
        // huge, and stays so until a pass has raised `low`.
        let mut count_above = 0;
        let mut count_from_low = usize::MAX;
        while self.low < self.high && count_from_low - count_above >= stop_below {
            let pivot =
                if stop_below > 0 { self.median(keys.keys) } else { midpoint(self.low, self.high) };
            let split = keys.split::<WEIGHTED>(pivot);
            let reaching = left_out + split.reaching;
            if reaching >= target {
                self.low = split.next_above;
                count_from_low = split.count;
            } else {
                // The shortlist is summed in another order than the whole list was, so it can fall
                // just short of a target that the list reached. `high` must not pass `low` then.
                self.high = split.next_below.max(self.low);
                self.above = reaching;
                count_above = split.count;
            }
        }
    }
}

/// Returns the float that is halfway from `low` to `high` when all floats are counted in order.
///
/// It rounds up, so for `low < high` the result is above `low` and at most `high`. Halving the
/// count of floats, and not the distance, bounds a bisection at 32 steps at any scale.
#[inline(always)]
pub(crate) fn midpoint(low: f32, high: f32) -> f32 {
    // The bits of a magnitude count the floats from zero up to it.
    let place = |value: f32| {
        let magnitude = i64::from(value.abs().to_bits());
        if value < 0.0 { -magnitude } else { magnitude }
    };
    let middle = (place(low) + place(high) + 1) >> 1;
    let magnitude = f32::from_bits(middle.unsigned_abs() as u32);
    if middle < 0 { -magnitude } else { magnitude }
}

/// What one pass learns about the keys on either side of a pivot.
struct Split {
    /// The number of keys that are at least the pivot.
    count: usize,
    /// The weight of the keys that are at least the pivot, or their number in a search by count.
    reaching: f64,
    /// The lowest key that is at least the pivot, or +∞ if there is none.
    next_above: f32,
    /// The highest key below the pivot, or −∞ if there is none.
    next_below: f32,
}

/// A list laid out as whole vectors, so that the passes over it need no scalar loop at the end.
struct PaddedKeys<'a, S: Simd> {
    simd: S,
    /// The keys that fill whole vectors.
    keys: &'a [f32],
    weights: &'a [f32],
    /// The keys after the last whole vector, padded with −∞.
    rest_keys: S::f32s,
    /// The weights of `rest_keys`, padded with 0.
    rest_weights: S::f32s,
}

impl<'a, S: Simd> PaddedKeys<'a, S> {
    #[inline(always)]
    fn new(simd: S, keys: &'a [f32], weights: &'a [f32]) -> Self {
        let whole = keys.len() / S::f32s::LEN * S::f32s::LEN;
        let mut rest_keys = S::f32s::splat(simd, f32::NEG_INFINITY);
        let mut rest_weights = S::f32s::splat(simd, 0.0);
        rest_keys.as_mut_slice()[..keys.len() - whole].copy_from_slice(&keys[whole..]);
        rest_weights.as_mut_slice()[..keys.len() - whole].copy_from_slice(&weights[whole..]);
        Self { simd, keys: &keys[..whole], weights: &weights[..whole], rest_keys, rest_weights }
    }

    /// Compares every key with `pivot`, in one pass.
    #[inline(always)]
    fn split<const WEIGHTED: bool>(&self, pivot: f32) -> Split {
        let simd = self.simd;
        let lanes = S::f32s::LEN;
        let mut tally = Tally::<S, WEIGHTED>::new(simd);
        tally.add(pivot, self.rest_keys, self.rest_weights);
        for (keys, weights) in self.keys.chunks_exact(lanes).zip(self.weights.chunks_exact(lanes)) {
            tally.add(pivot, S::f32s::from_slice(simd, keys), S::f32s::from_slice(simd, weights));
        }
        let count = tally.counts.reduce_sum();
        let (first, second) = tally.weights;
        Split {
            count: count as usize,
            reaching: if WEIGHTED { (first + second).reduce_sum() } else { count.into() },
            next_above: tally.next_above.reduce_min(),
            next_below: tally.next_below.reduce_max(),
        }
    }
}

/// The running state of a pass: one [`Split`] for each lane, to be reduced across lanes at the end.
struct Tally<S: Simd, const WEIGHTED: bool> {
    simd: S,
    counts: S::u32s,
    /// The weights are summed in f64, which takes two vectors for the lanes of one f32 vector.
    weights: (S::f64s, S::f64s),
    next_above: S::f32s,
    next_below: S::f32s,
}

impl<S: Simd, const WEIGHTED: bool> Tally<S, WEIGHTED> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self {
            simd,
            counts: S::u32s::splat(simd, 0),
            weights: (S::f64s::splat(simd, 0.0), S::f64s::splat(simd, 0.0)),
            next_above: S::f32s::splat(simd, f32::INFINITY),
            next_below: S::f32s::splat(simd, f32::NEG_INFINITY),
        }
    }

    #[inline(always)]
    fn add(&mut self, pivot: f32, keys: S::f32s, weights: S::f32s) {
        let infinity = S::f32s::splat(self.simd, f32::INFINITY);
        let reaches = keys.simd_ge(pivot);
        self.next_above = self.next_above.min(reaches.select(keys, infinity));
        self.next_below = self.next_below.max(reaches.select(-infinity, keys));
        if WEIGHTED {
            let (first, second) = reaches.select(weights, S::f32s::splat(self.simd, 0.0)).widen();
            self.weights = (self.weights.0 + first, self.weights.1 + second);
        }
        // A true lane of a mask is −1, so subtracting the mask counts it.
        self.counts -= reaches.to_vector().cast_unsigned();
    }
}

#[cfg(test)]
mod tests {
    use super::super::levels;
    use super::*;
    use crate::Generator;

    const LEAST: f32 = f32::from_bits(1);
    const AWKWARD: [f32; 9] =
        [f32::INFINITY, f32::MAX, 1.5, LEAST, 0.0, -0.0, -LEAST, f32::MIN, f32::NEG_INFINITY];

    #[test]
    fn thresholds_are_those_of_a_sort() {
        let noise = Generator::new(3, 0, 0, 16);
        let key = |index| match noise.word(index) as usize % 20 {
            choice @ 0..9 => AWKWARD[choice],
            _ => (noise.uniform(index) * 40.0).round() as f32 - 20.0,
        };
        for (level, length) in levels().into_iter().flat_map(|l| (1..70).map(move |n| (l, n))) {
            let keys: Vec<f32> = (100 * length..101 * length).map(key).collect();
            let mut sorted = keys.clone();
            sorted.sort_by(|a, b| b.total_cmp(a));
            let halves = vec![0.5; keys.len()];
            for (k, &key) in (1..).zip(&sorted) {
                let above = sorted.partition_point(|&other| other > key) as f64;
                assert_eq!(by_count(level, &keys, sorted[0], k), Cutoff { key, above });
                assert_eq!(
                    by_weight(level, &keys, &halves, f32::INFINITY, k as f64 / 2.0),
                    Cutoff { key, above: above / 2.0 }
                );
            }
            assert_eq!(by_count(level, &keys, sorted[0], 99).key, f32::NEG_INFINITY);
        }
    }

    #[test]
    fn a_long_list_is_searched_in_two_stages() {
        // Each of 0 to 2,499 comes twice, scattered.
        let keys: Vec<f32> = (0..5000).map(|index| (index * 7919 % 2500) as f32).collect();
        let halves = vec![0.5; keys.len()];
        for level in levels() {
            for k in (1..=5000).step_by(37).chain([5000]) {
                let higher = (k - 1) / 2;
                let key = (2499 - higher) as f32;
                let above = higher as f64;
                assert_eq!(by_count(level, &keys, 2499.0, k), Cutoff { key, above: 2.0 * above });
                let by_halves = by_weight(level, &keys, &halves, 2499.0, k as f64 / 2.0);
                assert_eq!(by_halves, Cutoff { key, above });
            }
        }
    }
}
