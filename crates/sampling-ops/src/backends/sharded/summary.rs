//! What ranks tell each other of a row, and what that adds up to.

use super::wire::Words;
use crate::program::by_rank;
use crate::program::survey::Answer;

const GONE: f32 = f32::NEG_INFINITY;

/// The first ranks of the whole row, as far as they are known.
#[derive(Default)]
pub(super) struct Leaders {
    /// In order. No other token ranks before the last of them.
    pub(super) known: Vec<(u32, f32)>,
    /// Whether they are all of the survivors.
    pub(super) is_all: bool,
}

impl Leaders {
    pub(super) fn write(answer: &Answer, count: usize, words: &mut Vec<u32>) {
        let leaders = answer.leaders.iter().copied().chain(std::iter::repeat((0, GONE)));
        words.extend(leaders.take(count).flat_map(|(id, logit)| [id, logit.to_bits()]));
    }

    /// `is_whole_shard` if no rank has more tokens than `count`.
    pub(super) fn read(ranks: &mut [Words<'_>], count: usize, is_whole_shard: bool) -> Self {
        let (mut known, mut horizon) = (Vec::new(), None);
        for words in ranks {
            let pairs = (0..count).map(|_| (words.word(), words.float()));
            let own: Vec<(u32, f32)> = pairs.filter(|&(_, logit)| logit > GONE).collect();
            // A rank whose list is full may have more, just behind its last.
            let last = own.last().copied().filter(|_| own.len() == count && !is_whole_shard);
            horizon = horizon.into_iter().chain(last).min_by(by_rank);
            known.extend(own);
        }
        known.retain(|token| horizon.is_none_or(|last| by_rank(token, &last).is_le()));
        known.sort_unstable_by(by_rank);
        Self { known, is_all: horizon.is_none() }
    }
}

/// The maximum and the mass of the whole row.
#[derive(Default)]
pub(super) struct Totals {
    pub(super) max: f32,
    /// The sum of exp(logit − max).
    pub(super) mass: f64,
    /// For each rank, what turns weights against its own maximum into those.
    pub(super) factors: Vec<f64>,
}

impl Totals {
    pub(super) fn write(answer: &Answer, words: &mut Vec<u32>) {
        let mass: f64 = answer.masses.iter().copied().map(f64::from).sum();
        words.extend([answer.max, mass as f32].map(f32::to_bits));
    }

    pub(super) fn read(ranks: &mut [Words<'_>]) -> Self {
        let own: Vec<(f32, f32)> =
            ranks.iter_mut().map(|words| (words.float(), words.float())).collect();
        let max = own.iter().map(|part| part.0).fold(GONE, f32::max);
        let factor = |&(own_max, _): &(f32, f32)| {
            if own_max == GONE { 0.0 } else { (f64::from(own_max) - f64::from(max)).exp() }
        };
        let factors: Vec<f64> = own.iter().map(factor).collect();
        let mass = own.iter().zip(&factors).map(|(part, factor)| f64::from(part.1) * factor).sum();
        Self { max, mass, factors }
    }
}

/// A logit that one rank has, and that the others give as −∞.
pub(super) fn read_logit(ranks: &mut [Words<'_>]) -> f32 {
    ranks.iter_mut().map(Words::float).fold(GONE, f32::max)
}
