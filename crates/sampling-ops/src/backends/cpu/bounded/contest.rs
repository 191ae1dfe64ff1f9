//! Finding the winner of a draw before the cuts are known.
//!
//! The draw is a [race](super::super::race) between blocks, and then one between the winning block's tokens. Its noise is
//! known in advance, so the known tokens soon show a *favourite*. It is far cheaper to prove that the favourite wins
//! than to find every survivor. The proof has three parts, and each round works on the first that is missing:
//!
//! 1. No pending token could change the favourite, if the cuts end where they seem to.
//! 2. The favourite survives the cuts, and no known token could beat it wherever they end.
//! 3. No pending token could beat it either, wherever they end.

use std::cell::Cell;

use super::cuts::{Reach, SURE_LEAD};
use super::known::{Known, TooMany};
use super::plan::{RankCut, Rule};
use crate::noise::{DrawKey, exponential, uniform};
use crate::simd::{self, search};
use crate::{BLOCK, Generator};

/// How many of the likeliest tokens are made known at the start, unless top-k keeps fewer.
const FIRST_KNOWN: usize = 40;
/// How far below the doubtful token the ranks are settled in one round, in nats.
const SETTLING_STEP: f32 = 0.5;

/// The noise of the entrants of one race.
struct Noise(Vec<u32>);

impl Noise {
    fn new(row: &Known<'_>, generator: Generator, entrants: usize) -> Self {
        let mut words = Vec::new();
        simd::fill_words(row.level, generator, entrants, &mut words);
        Self(words)
    }

    /// An entrant's score with this `weight`. The highest score wins.
    fn score(&self, entrant: usize, weight: f64) -> f64 {
        weight / exponential(self.0[entrant])
    }

    /// Whether an entrant with this `weight` would come near `score`. The first test needs no logarithm.
    fn threatens(&self, entrant: usize, weight: f64, score: f64) -> bool {
        let weight = weight * SURE_LEAD;
        weight > 0.0
            && weight >= score * uniform(self.0[entrant])
            && self.score(entrant, weight) >= score
    }

    /// The most that an entrant can weigh, and not come near `score`.
    fn harmless_weight(&self, entrant: usize, score: f64) -> f64 {
        score * exponential(self.0[entrant]) / SURE_LEAD
    }

    /// The entrant with the highest score, among some that are each paired with their weight.
    fn winner(&self, entrants: impl Iterator<Item = (usize, f64)>) -> usize {
        let mut best = (0, 0.0);
        for (entrant, weight) in entrants {
            if self.threatens(entrant, weight, best.1) && self.score(entrant, weight) > best.1 {
                best = (entrant, self.score(entrant, weight));
            }
        }
        best.0
    }
}

/// One draw.
struct Contest<'a> {
    cuts: &'a [RankCut],
    temperature: f32,
    blocks: Noise,
    tokens: Noise,
    /// What each block's pending tokens weighed when a round last summed them. They can only have lost weight since.
    pending_masses: Vec<Cell<PendingMass>>,
}

/// The most that the pending tokens of a block weigh, counting those from `floor` up.
#[derive(Clone, Copy)]
struct PendingMass {
    floor: f32,
    mass: f64,
}

/// The known tokens' part in a draw, as one round finds it.
struct Field {
    reach: Reach,
    /// The weight of each known token, by rank.
    weights: Vec<f32>,
    /// The weight of each block's likely survivors.
    likely_masses: Vec<f64>,
    /// The rank of the favourite among the known tokens.
    favourite: usize,
    /// The favourite's block.
    block: usize,
    /// The favourite's score in the race within its block.
    token_score: f64,
}

/// Returns the token that a draw with the noise `key` gives after `cuts`, at this `temperature`. The row's first rank
/// must be settled.
pub(super) fn winner(
    row: &mut Known<'_>,
    cuts: &[RankCut],
    temperature: f32,
    key: DrawKey,
) -> Result<u32, TooMany> {
    let contest = Contest {
        cuts,
        temperature,
        blocks: Noise::new(row, key.block_noise(), row.maxima().len()),
        tokens: Noise::new(row, key.token_noise(), BLOCK),
        pending_masses: vec![
            Cell::new(PendingMass { floor: f32::INFINITY, mass: 0.0 });
            row.maxima().len()
        ],
    };
    let count = cuts.iter().filter(|cut| cut.rule == Rule::Count).map(|cut| cut.min_keep).min();
    row.guess_ranks(count.unwrap_or(FIRST_KNOWN))?;

    let mut weighs_pending = false;
    loop {
        let field = contest.field(row, weighs_pending);
        let likely_score = contest.blocks.score(field.block, field.likely_masses[field.block]);
        let mut threats = contest.pending_threats(row, &field, &field.likely_masses, likely_score);
        if threats.is_empty() {
            let possible = row.ranked().partition_point(|&(_, logit)| logit >= field.reach.floor);
            let possible_masses = contest.block_masses(row, &field.weights[..possible]);
            let sure_mass =
                contest.block_masses(row, &field.weights[..field.reach.sure])[field.block];
            let sure_score = contest.blocks.score(field.block, sure_mass);
            if field.favourite >= field.reach.sure
                || contest.has_known_threat(row, &field, &possible_masses, sure_score, possible)
            {
                contest.narrow_cuts(row, &field, &mut weighs_pending)?;
                continue;
            }
            if sure_score < likely_score || possible > field.reach.likely {
                threats = contest.pending_threats(row, &field, &possible_masses, sure_score);
            }
            if threats.is_empty() {
                return Ok(row.ranked()[field.favourite].0);
            }
        }
        row.refine(threats)?;
    }
}

impl Contest<'_> {
    /// Runs both races among the known tokens that are likely to survive.
    fn field(&self, row: &Known<'_>, weighs_pending: bool) -> Field {
        let reach = Reach::of(row, self.cuts, weighs_pending);
        let weights = row.known_weights(self.temperature);
        let likely_masses = self.block_masses(row, &weights[..reach.likely]);
        let block = self.blocks.winner(likely_masses.iter().copied().enumerate());

        let entrants = || known_in(row, block, reach.likely);
        let place =
            self.tokens.winner(entrants().map(|(rank, place)| (place, weights[rank].into())));
        let favourite = entrants().find(|&(_, own)| own == place).map_or(0, |(rank, _)| rank);
        let token_score = self.tokens.score(place, weights[favourite].into());
        Field { reach, weights, likely_masses, favourite, block, token_score }
    }

    /// Sums the `weights` of the first known ranks by block.
    fn block_masses(&self, row: &Known<'_>, weights: &[f32]) -> Vec<f64> {
        let mut masses = vec![0.0; row.maxima().len()];
        for (&(id, _), &weight) in row.ranked().iter().zip(weights) {
            masses[id as usize / BLOCK] += f64::from(weight);
        }
        masses
    }

    /// Whether one of the first `possible` known tokens could beat the favourite within its block, or another block's
    /// `masses` could beat the `score` of the favourite's block.
    fn has_known_threat(
        &self,
        row: &Known<'_>,
        field: &Field,
        masses: &[f64],
        score: f64,
        possible: usize,
    ) -> bool {
        let block_threatens = |(block, &mass): (usize, &f64)| {
            block != field.block && self.blocks.threatens(block, mass, score)
        };
        let token_threatens = |(rank, place): (usize, usize)| {
            rank != field.favourite
                && self.tokens.threatens(place, field.weights[rank].into(), field.token_score)
        };
        masses.iter().enumerate().any(block_threatens)
            || known_in(row, field.block, possible).any(token_threatens)
    }

    /// The pending tokens that have to be refined, by ascending id: those that could beat the favourite within its block,
    /// and enough of each other block's that the rest cannot lift its known `masses` to `score`.
    fn pending_threats(
        &self,
        row: &Known<'_>,
        field: &Field,
        masses: &[f64],
        score: f64,
    ) -> Vec<u32> {
        let floor = field.reach.floor;
        let mut scratch = Vec::new();
        let mut heaviest = Vec::new();
        row.weigh(row.maxima(), floor, self.temperature, &mut scratch, &mut heaviest);

        let mut threats = Vec::new();
        let mut weights = Vec::new();
        for (block, &heaviest) in
            heaviest.iter().enumerate().filter(|&(_, &heaviest)| heaviest > 0.0)
        {
            let mut most_pending = BLOCK as f64 * f64::from(heaviest);
            let earlier = self.pending_masses[block].get();
            if earlier.floor <= floor {
                most_pending = most_pending.min(earlier.mass);
            }
            if block != field.block
                && !self.blocks.threatens(block, masses[block] + most_pending, score)
            {
                continue;
            }
            let pending = row.pending_in(block);
            let id_of = |place: usize| (block * BLOCK + place) as u32;
            if block == field.block {
                row.weigh(pending, floor, self.temperature, &mut scratch, &mut weights);
                let threatens = |&place: &usize| {
                    self.tokens.threatens(place, weights[place].into(), field.token_score)
                };
                threats.extend((0..BLOCK).filter(threatens).map(id_of));
                continue;
            }
            let mass = row.pending_mass(block, floor, self.temperature);
            self.pending_masses[block].set(PendingMass { floor, mass });
            if !self.blocks.threatens(block, masses[block] + mass, score) {
                continue;
            }
            // A block whose known tokens already threaten is left for the cuts to decide.
            let room = self.blocks.harmless_weight(block, score) - masses[block];
            if room > 0.0 {
                row.weigh(pending, floor, self.temperature, &mut scratch, &mut weights);
                let lightest =
                    lightest_to_refine(row, &weights, heaviest, room as f32, &mut scratch);
                threats.extend(
                    search::within(row.level, &weights, lightest, f32::INFINITY).map(id_of),
                );
            }
        }
        threats
    }

    /// Finds out more about where the cuts end. It fails if there is no more to find out, which means a near-tie.
    fn narrow_cuts(
        &self,
        row: &mut Known<'_>,
        field: &Field,
        weighs_pending: &mut bool,
    ) -> Result<(), TooMany> {
        let Reach { sure, likely, floor, .. } = field.reach;
        let logit_at = |rank: usize| row.ranked()[rank].1;
        let highest_pending = row.highest_pending();
        // First the ranks are settled: down to the favourite, and then a step at a time down to the last likely survivor.
        if highest_pending >= logit_at(field.favourite) {
            return row.settle_from(logit_at(field.favourite));
        }
        let last_likely = logit_at(likely - 1);
        if highest_pending >= last_likely {
            let doubtful = highest_pending.min(logit_at(sure.min(likely - 1)));
            return row.settle_from(last_likely.max(doubtful - SETTLING_STEP * self.temperature));
        }

        // What is left is the row's mass, which top-p takes its share of.
        let mass_cut = self.cuts.iter().enumerate().find_map(|(at, cut)| match cut.rule {
            Rule::Mass(share) => Some((at, share, cut.temperature)),
            _ => None,
        });
        let Some((at, share, temperature)) = mass_cut else {
            // Fewer tokens are known than top-k keeps, or the draw hangs on a near-tie.
            return if highest_pending >= floor.max(f32::MIN) {
                row.settle_from(floor)
            } else {
                Err(TooMany)
            };
        };
        if !std::mem::replace(weighs_pending, true) {
            return Ok(());
        }
        // The pending mass must be well below the share that the cut removes, or the cut could reach the end of the row.
        let floor = Reach::of(row, &self.cuts[..at], false).floor;
        let known_mass = simd::sum(row.level, &row.known_weights(temperature));
        let pending_mass = simd::sum(row.level, &row.pending_weights(floor, temperature));
        let most_left = f64::min(pending_mass / 3.0, f64::from(1.0 - share) * known_mass / 2.0);
        if pending_mass < known_mass * (SURE_LEAD - 1.0) / 10.0 {
            return Err(TooMany);
        }
        row.refine_mass(floor, temperature, most_left)
    }
}

/// The rank and the place in its block of each token of `block` that is among the first `count` known ones.
fn known_in(row: &Known<'_>, block: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let ids = row.ranked()[..count].iter().map(|&(id, _)| id as usize).enumerate();
    ids.filter(move |(_, id)| id / BLOCK == block).map(|(rank, id)| (rank, id % BLOCK))
}

/// A weight such that the lighter tokens of a block fill at most half of its `room`. `heaviest` is the largest of its
/// `weights`, and `scratch` is only for this function's use.
fn lightest_to_refine(
    row: &Known<'_>,
    weights: &[f32],
    heaviest: f32,
    room: f32,
    scratch: &mut [f32],
) -> f32 {
    let mut lightest = heaviest.min(room / 8.0);
    loop {
        simd::combine(
            row.level,
            weights,
            scratch,
            move |weight, _| if weight < lightest { weight } else { 0.0 },
        );
        if simd::sum(row.level, scratch) <= f64::from(room / 2.0) {
            return lightest.max(f32::MIN_POSITIVE);
        }
        lightest /= 2.0;
    }
}
