//! The draw, as an exponential race between blocks and then one between the winning block's tokens.
//!
//! Each entrant has its own uniform number u, and scores weight / E with E = −ln(1 − u). The
//! highest score wins, which picks each entrant with a probability in proportion to its weight. A
//! block's weight is the sum of its tokens' weights.
//!
//! As E ≥ u, weight / u is an upper bound on the score that needs no logarithm. An entrant that
//! cannot beat the leader even by that bound is skipped, so most blocks are never opened. Skipping
//! never changes the winner.

use fearless_simd::Level;

use super::blocks::Blocks;
use super::candidates::Candidates;
use crate::noise::{DrawKey, exponential, uniform};
use crate::simd::{self, exp, search};
use crate::{BLOCK, Generator};

/// When a list has at least this many tokens of one block, a binary search for their end and a
/// vector sum of their weights beat plain loops.
const LONG_RUN: usize = 16;

/// The best entrant of a race so far.
///
/// A new race has a score of 0. The heaviest entrant of a row or block weighs more than 0, so some
/// entrant always beats that score.
#[derive(Default)]
struct Race {
    /// The index under which the best entrant entered.
    leader: usize,
    score: f64,
}

impl Race {
    /// Scores an entrant whose noise is `word`, and makes it the leader if it is the best so far. A
    /// tie goes to the lower index, so the order of entry does not matter.
    #[inline(always)]
    fn enter(&mut self, index: usize, weight: f64, word: u32) {
        let can_win = weight >= self.score * uniform(word) && weight > 0.0;
        if !can_win {
            return;
        }
        let score = weight / exponential(word);
        if score > self.score || (score == self.score && index < self.leader) {
            *self = Self { leader: index, score };
        }
    }
}

/// The buffers of a race, which are kept from row to row. Each has an entry for each entrant.
#[derive(Debug, Default)]
pub(super) struct RaceScratch {
    /// The weight of each token, or of each block's maximum. The caller of `run` fills it.
    weights: Vec<f32>,
    /// Each entrant's random word.
    words: Vec<u32>,
    /// An upper bound on each entrant's score.
    ceilings: Vec<f32>,
}

impl RaceScratch {
    /// Runs a race between the entrants in `self.weights`, and returns the winner's index.
    ///
    /// `weight_of(index, self.weights[index])` gives an entrant's true weight, which must be at
    /// most `bound` times its entry in `self.weights`. It may be costly, so it is called only for
    /// entrants that could still win.
    #[inline(always)]
    fn run(
        &mut self,
        level: Level,
        noise: Generator,
        bound: f32,
        mut weight_of: impl FnMut(usize, f32) -> f32,
    ) -> usize {
        let Self { weights, words, ceilings } = self;
        simd::fill_words(level, noise, weights.len(), words);
        simd::score_ceilings(level, weights, bound, words, ceilings);

        // Entrants go in bands of descending ceilings, each of which spans this factor. So the
        // likeliest winners go first, and their scores rule out most of the others unopened.
        const BAND: f32 = 8.0;
        let mut race = Race::default();
        let mut highest = simd::max(level, ceilings);
        while highest > 0.0 && highest >= race.score as f32 {
            // The band stops above 0, because an entrant with a ceiling of 0 cannot win.
            let lowest = (highest / BAND).max(race.score as f32).max(f32::from_bits(1));
            for index in search::within(level, ceilings, lowest, highest) {
                if ceilings[index] >= race.score as f32 {
                    race.enter(index, weight_of(index, weights[index]).into(), words[index]);
                }
            }
            highest = lowest.next_down();
        }
        race.leader
    }
}

/// Draws a token from a row in the form of blocks.
pub(super) fn among_blocks(
    level: Level,
    blocks: &Blocks<'_>,
    key: DrawKey,
    scratch: &mut RaceScratch,
) -> u32 {
    let max = blocks.max();
    let mut buffer = [0.0; BLOCK];
    exp::weights(level, blocks.maxima(), max, &mut scratch.weights);
    let block = scratch.run(level, key.block_noise(), exp::MASS_BOUND as f32, |block, _| {
        exp::mass(level, blocks.open(block, &mut buffer), max)
    });

    exp::weights(level, blocks.open(block, &mut buffer), max, &mut scratch.weights);
    let place = scratch.run(level, key.token_noise(), 1.0, |_, weight| weight);
    (block * BLOCK + place) as u32
}

/// Draws a token from a row in the form of a list.
///
/// The noise is indexed by block and by place in the block, and not by position in the list. So the
/// list runs the same two races as [`among_blocks`] would for the same survivors.
pub(super) fn among_candidates(level: Level, list: &mut Candidates, key: DrawKey) -> u32 {
    if let [only] = list.ids[..] {
        return only;
    }
    list.weigh(level, simd::max(level, &list.logits));
    let first = race_listed_blocks(level, list, key.block_noise());
    race_listed_tokens(list, first, key.token_noise())
}

/// Races the blocks of a weighed list, and returns the list index of the winner's first token.
fn race_listed_blocks(level: Level, list: &Candidates, noise: Generator) -> usize {
    let mut race = Race::default();
    let mut words = SparseWords::new(noise);
    let mut start = 0;
    while let Some(&id) = list.ids.get(start) {
        let weights = &list.weights[start..][..count_in_first_block(&list.ids[start..])];
        let mass = if weights.len() < LONG_RUN {
            weights.iter().copied().map(f64::from).sum()
        } else {
            simd::sum(level, weights)
        };
        // A block enters under the index of its first token, which orders blocks as their ids do.
        race.enter(start, mass, words.get(block_of(id)));
        start += weights.len();
    }
    race.leader
}

/// Races the tokens of the block that starts at index `first` of a weighed list, and returns the
/// winner's id.
fn race_listed_tokens(list: &Candidates, first: usize, noise: Generator) -> u32 {
    let mut race = Race::default();
    let mut words = SparseWords::new(noise);
    for index in first..first + count_in_first_block(&list.ids[first..]) {
        let place = list.ids[index] % BLOCK as u32;
        race.enter(index, list.weights[index].into(), words.get(place));
    }
    list.ids[race.leader]
}

fn block_of(id: u32) -> u32 {
    id / BLOCK as u32
}

/// Counts the leading `ids` that are in the same block as the first. The ids must ascend.
#[inline]
fn count_in_first_block(ids: &[u32]) -> usize {
    let is_in_block = |&id: &u32| block_of(id) == block_of(ids[0]);
    if ids.get(LONG_RUN).is_some_and(is_in_block) {
        ids[..ids.len().min(BLOCK)].partition_point(is_in_block)
    } else {
        ids.iter().take_while(|id| is_in_block(id)).count()
    }
}

/// A generator's words, made only as they are asked for.
///
/// The generator makes four words at a time, so the last four are kept for neighbouring indices.
struct SparseWords {
    noise: Generator,
    /// The number of the group of four that `words` holds. It is `None` before the first request.
    group: Option<u32>,
    words: [u32; 4],
}

impl SparseWords {
    fn new(noise: Generator) -> Self {
        Self { noise, group: None, words: [0; 4] }
    }

    fn get(&mut self, index: u32) -> u32 {
        let group = index / 4;
        if self.group != Some(group) {
            self.group = Some(group);
            self.words = self.noise.four_words(group);
        }
        self.words[index as usize % 4]
    }
}
