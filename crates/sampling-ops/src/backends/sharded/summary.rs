//! What the ranks tell each other about their columns of a row, and what that shows of the whole
//! row.
//!
//! Each type here has a `write`, which appends this rank's words to a round, and a `read`, which
//! takes the same words from every rank and combines them.

use super::wire::Words;
use crate::program::by_rank;
use crate::program::survey::Answer;

/// The logit of a token that has been removed, or that another rank holds.
const GONE: f32 = f32::NEG_INFINITY;

/// The best tokens of the whole row, as far as the ranks' lists of their own best tokens show them.
#[derive(Default)]
pub(super) struct Leaders {
    /// The ids and logits of the tokens, best first. The list has no gaps: every token that is not
    /// in it comes after the last one that is.
    pub(super) known: Vec<(u32, f32)>,
    /// Whether `known` holds every survivor of the row.
    pub(super) is_all: bool,
}

impl Leaders {
    /// Appends exactly `count` pairs of an id and a logit. If this rank has fewer survivors, the
    /// remaining pairs have a logit of −∞.
    pub(super) fn write(answer: &Answer, count: usize, words: &mut Vec<u32>) {
        for place in 0..count {
            let (id, logit) = answer.leaders.get(place).copied().unwrap_or((0, GONE));
            words.extend([id, logit.to_bits()]);
        }
    }

    /// Merges the ranks' lists of `count` tokens each.
    ///
    /// A rank whose list is full may hold more tokens just behind the last one that it sent. The
    /// best of those last tokens is the *horizon*. Behind it the merged list could have gaps, so it
    /// is cut there. `is_whole_shard` says that no rank has left out a token that matters, as when
    /// no shard is wider than `count`. There is then no horizon.
    pub(super) fn read(ranks: &mut [Words<'_>], count: usize, is_whole_shard: bool) -> Self {
        let mut known = Vec::new();
        let mut horizon: Option<(u32, f32)> = None;
        for words in ranks {
            let pairs = (0..count).map(|_| (words.word(), words.float()));
            let own: Vec<(u32, f32)> = pairs.filter(|&(_, logit)| logit > GONE).collect();
            let may_have_more = own.len() == count && !is_whole_shard;
            if may_have_more
                && let Some(last) = own.last()
                && horizon.is_none_or(|horizon| by_rank(last, &horizon).is_lt())
            {
                horizon = Some(*last);
            }
            known.extend(own);
        }
        if let Some(horizon) = horizon {
            known.retain(|token| by_rank(token, &horizon).is_le());
        }
        known.sort_unstable_by(by_rank);
        Self { known, is_all: horizon.is_none() }
    }
}

/// The maximum and the mass of the whole row.
#[derive(Default)]
pub(super) struct Totals {
    /// The row's largest logit. It is −∞ if no token survives, and +∞ if the row cannot be handled
    /// in pieces.
    pub(super) max: f32,
    /// The sum of exp(logit − max) over the row.
    pub(super) mass: f64,
    /// For each rank, exp(its own maximum − max). A rank weighs its tokens against its own maximum,
    /// and this factor converts those weights to the whole row's.
    pub(super) factors: Vec<f64>,
}

/// The maximum of one rank's columns, and their mass against that maximum.
struct ShardTotals {
    max: f32,
    mass: f32,
}

impl Totals {
    /// Appends this rank's maximum and mass. The mass is 0 if the question did not ask for masses.
    pub(super) fn write(answer: &Answer, words: &mut Vec<u32>) {
        let mass: f64 = answer.masses.iter().copied().map(f64::from).sum();
        words.extend([answer.max, mass as f32].map(f32::to_bits));
    }

    /// Combines every rank's maximum and mass.
    pub(super) fn read(ranks: &mut [Words<'_>]) -> Self {
        let shards: Vec<ShardTotals> = ranks
            .iter_mut()
            .map(|words| ShardTotals { max: words.float(), mass: words.float() })
            .collect();
        let max = shards.iter().map(|shard| shard.max).fold(GONE, f32::max);
        let factor_of = |shard: &ShardTotals| {
            if shard.max == GONE { 0.0 } else { (f64::from(shard.max) - f64::from(max)).exp() }
        };
        let factors: Vec<f64> = shards.iter().map(factor_of).collect();
        let masses =
            shards.iter().zip(&factors).map(|(shard, factor)| f64::from(shard.mass) * factor);
        let mass = masses.sum();
        Self { max, mass, factors }
    }
}

/// Reads one token's logit. The rank that holds the token sends its logit and the others send −∞,
/// so the largest word is the answer.
pub(super) fn read_logit(ranks: &mut [Words<'_>]) -> f32 {
    ranks.iter_mut().map(Words::float).fold(GONE, f32::max)
}
