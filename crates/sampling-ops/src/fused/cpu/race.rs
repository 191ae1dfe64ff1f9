//! The draw: an exponential race between blocks, then between the winning block's tokens.
//!
//! An entrant scores weight / E, with E = −ln(1 − u). As E ≥ u, weight / u bounds the score, and
//! whatever cannot beat the leader by that bound is skipped. Skipping never changes the winner.

use fearless_simd::Level;

use super::blocks::Blocks;
use super::candidates::Candidates;
use super::simd::{self, exp};
use crate::Generator;
use crate::batch::BLOCK;
use crate::random::{DrawKey, exponential, uniform};

/// The entrant with the largest weight in a row or block weighs more than 0, so there is a winner.
#[derive(Default)]
struct Race {
    leader: usize,
    score: f64,
}

impl Race {
    #[inline(always)]
    fn is_open_to(&self, weight: f64, word: u32) -> bool {
        weight >= self.score * uniform(word) && weight > 0.0
    }

    #[inline(always)]
    fn enter(&mut self, index: usize, weight: f64, word: u32) {
        if !self.is_open_to(weight, word) {
            return;
        }
        let score = weight / exponential(word);
        if score > self.score || (score == self.score && index < self.leader) {
            *self = Self { leader: index, score };
        }
    }
}

pub(super) fn among_blocks(
    level: Level,
    blocks: &Blocks<'_>,
    key: DrawKey,
    words: &mut Vec<u32>,
    weights: &mut Vec<f32>,
) -> u32 {
    let max = blocks.max();
    let mut buffer = [0.0; BLOCK];
    simd::fill_words(level, key.block_noise(), blocks.maxima().len(), words);
    exp::weights(level, blocks.maxima(), max, weights);

    // Starting from the likeliest winner rules out most of the others unopened.
    let favourite = blocks.maxima().iter().position(|&block_max| block_max == max).unwrap_or(0);
    let mut race = Race::default();
    for block in (favourite..weights.len()).chain(0..favourite) {
        if race.is_open_to(exp::MASS_BOUND * f64::from(weights[block]), words[block]) {
            let mass = exp::mass(level, blocks.open(block, &mut buffer), max);
            race.enter(block, mass.into(), words[block]);
        }
    }
    let block = race.leader;

    simd::fill_words(level, key.token_noise(), BLOCK, words);
    exp::weights(level, blocks.open(block, &mut buffer), max, weights);
    let mut race = Race::default();
    for (index, (&weight, &word)) in weights.iter().zip(words.iter()).enumerate() {
        race.enter(index, weight.into(), word);
    }
    (block * BLOCK + race.leader) as u32
}

pub(super) fn among_candidates(level: Level, list: &mut Candidates, key: DrawKey) -> u32 {
    if let [only] = list.ids() {
        return *only;
    }
    list.weigh(level, simd::max(level, list.logits()));
    let (ids, weights) = (list.ids(), list.weights());
    let block_of = |id: u32| id / BLOCK as u32;

    // Blocks enter under the list index of their first token, which orders them as their ids do.
    let mut race = Race::default();
    let mut words = SparseWords::new(key.block_noise());
    let mut start = 0;
    for tokens in ids.chunk_by(|&a, &b| block_of(a) == block_of(b)) {
        let mass = weights[start..start + tokens.len()].iter().copied().map(f64::from).sum();
        race.enter(start, mass, words.get(block_of(tokens[0])));
        start += tokens.len();
    }
    let first = race.leader;

    let mut race = Race::default();
    let mut words = SparseWords::new(key.token_noise());
    for index in
        (first..ids.len()).take_while(|&index| block_of(ids[index]) == block_of(ids[first]))
    {
        race.enter(index, weights[index].into(), words.get(ids[index] % BLOCK as u32));
    }
    ids[race.leader]
}

/// Makes only the words that are asked for, sharing the work between neighbours.
struct SparseWords {
    noise: Generator,
    group: Option<u32>,
    words: [u32; 4],
}

impl SparseWords {
    fn new(noise: Generator) -> Self {
        Self { noise, group: None, words: [0; 4] }
    }

    fn get(&mut self, index: u32) -> u32 {
        let group = index / 4;
        if self.group.replace(group) != Some(group) {
            self.words = self.noise.four_words(group);
        }
        self.words[index as usize % 4]
    }
}
