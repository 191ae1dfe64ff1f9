//! Finding a job's token from the ranks' pieces of its row, in at most two rounds.
//!
//! Each rank first applies the job's *local* ops, which change each logit by itself. What the ranks
//! then exchange depends on the op that comes next.
//!
//! **The draw** is an exponential race between blocks, and then between the tokens of the winning
//! block, as it is on an unsharded row. In the first round each rank sends the masses of its
//! blocks, and every rank finds the same winning block. In the second, each rank sends the best of
//! its own tokens in that block, as a block can straddle shards.
//!
//! **A cut** keeps the best tokens of the row, so each rank sends its own best tokens as
//! *candidates*. If the cut ends among the candidates, its survivors are known exactly, and the CPU
//! kernel runs the rest of the job on them. If it does not, the second round sends more candidates.
//! If those do not settle the cut either, the row is gathered.

use super::shard::{Inquiry, Subject};
use super::summary::{Leaders, Totals};
use super::wire::{Wire, Words};
use crate::BLOCK;
use crate::noise::DrawKey;
use crate::program::op::{Cut, Op, target_weight};
use crate::program::survey::{Question, blocks_of};

/// How many candidates each rank sends in the first round, for a cut whose length is not known.
const FIRST_CANDIDATES: usize = 128;
/// How many candidates each rank sends in the second round, and the most that it ever sends.
pub(super) const MOST_CANDIDATES: usize = 2048;

/// What follows a job's local ops. `Some` has a cut and the least number of tokens that it keeps.
/// `None` is the draw from the whole row.
pub(super) type Ending = Option<(Cut, usize)>;

/// Returns the ending that starts with `op`. It returns `None` if candidates cannot decide `op`, so
/// that the row must be gathered.
pub(super) fn ending_with(op: Op<'_>) -> Option<Ending> {
    let Op::Keep(cut, count) = op else { return None };
    let needs_only_leaders = match cut {
        Cut::Count => count <= MOST_CANDIDATES,
        Cut::Mass(_) => true,
        Cut::Threshold(threshold) => !threshold.needs_mass() && !threshold.needs_mean_depth(),
        _ => false,
    };
    needs_only_leaders.then_some(Some((cut, count)))
}

/// Returns how many of the leaders survive the cut, or `None` if they are too few to tell.
fn count_survivors(cut: Cut, min_keep: usize, leaders: &Leaders, totals: &Totals) -> Option<usize> {
    let known = leaders.known.len();
    if let Some(length) = length_of_cut(cut, leaders, totals) {
        let count = length.max(min_keep);
        if count <= known {
            return Some(count);
        }
    }
    // The cut goes on past the leaders, which settles it only if the row has no other survivor.
    if leaders.is_all { Some(known) } else { None }
}

/// Returns how many tokens the cut's own rule keeps, before its least count is applied. It returns
/// `None` if the rule does not end the cut among the leaders.
fn length_of_cut(cut: Cut, leaders: &Leaders, totals: &Totals) -> Option<usize> {
    let mut depths =
        leaders.known.iter().map(|&(_, logit)| f64::from(logit) - f64::from(totals.max));
    match cut {
        Cut::Threshold(threshold) => {
            // `ending_with` admits only thresholds that need neither the mass nor the mean depth.
            let least_depth = threshold.depth(0.0, 0.0);
            depths.position(|depth| depth < least_depth)
        }
        Cut::Mass(share) => {
            let mut missing = target_weight(share, totals.mass);
            for (place, depth) in depths.enumerate() {
                missing -= depth.exp();
                if missing <= 0.0 {
                    return Some(place + 1);
                }
            }
            None
        }
        // The only other cut that `ending_with` admits is `Cut::Count`, which has no rule of its own.
        _ => Some(0),
    }
}

/// How far the search for a job's token has got.
pub(super) enum SearchState {
    /// Nothing has been exchanged yet.
    Fresh,
    /// The block with this index won the first race. Its tokens race in the next round.
    Block(usize),
    /// The first round's candidates did not settle the cut, so the next round sends more.
    Widening,
    /// Exactly these tokens, with these logits, survive the first cut.
    Survivors(Vec<(u32, f32)>),
    /// This token has been drawn.
    Token(u32),
    /// No rank has a survivor.
    Empty,
    /// The rounds could not decide the job, so its row has to be gathered.
    Undecided,
}

/// The state of the search for one job's token. Every rank holds the same state, because it changes
/// only by what all of them have read.
pub(super) struct Choosing<'a> {
    /// The job's row after its local ops.
    subject: Subject<'a>,
    ending: Ending,
    key: DrawKey,
    /// The maximum and mass of the whole row, once the first round has been read.
    totals: Totals,
    pub(super) progress: SearchState,
}

/// Returns the most blocks that any shard touches. Every rank pads its block masses to this length.
fn most_blocks(wire: &Wire<'_>) -> usize {
    wire.shards.iter().map(|shard| blocks_of(shard).len()).max().unwrap_or(0)
}

impl<'a> Choosing<'a> {
    pub(super) fn new(subject: Subject<'a>, ending: Ending, key: DrawKey) -> Self {
        Self { subject, ending, key, totals: Totals::default(), progress: SearchState::Fresh }
    }

    /// Returns how many candidates each rank sends in the next round.
    fn candidates(&self, wire: &Wire<'_>) -> usize {
        let count = match (self.ending, &self.progress) {
            (Some((Cut::Count, count)), _) => count,
            (_, SearchState::Fresh) => FIRST_CANDIDATES,
            _ => MOST_CANDIDATES,
        };
        count.min(wire.widest())
    }

    /// Appends this rank's words for the next round. It appends none if the job needs no more rounds.
    pub(super) fn write(&self, wire: &Wire<'_>, inquiry: &mut Inquiry<'a>, words: &mut Vec<u32>) {
        match (&self.progress, self.ending) {
            (SearchState::Fresh, None) => {
                let question = Question { wants_masses: true, ..Question::default() };
                let mut answer = inquiry.ask(&self.subject, question);
                Totals::write(&answer, words);
                answer.masses.resize(most_blocks(wire), 0.0);
                words.extend(answer.masses.into_iter().map(f32::to_bits));
            }
            (SearchState::Fresh, Some((cut, _))) => {
                let wants_masses = matches!(cut, Cut::Mass(_));
                let leaders = self.candidates(wire);
                let question = Question { wants_masses, leaders, ..Question::default() };
                let answer = inquiry.ask(&self.subject, question);
                Totals::write(&answer, words);
                Leaders::write(&answer, leaders, words);
            }
            (SearchState::Widening, _) => {
                let leaders = self.candidates(wire);
                let answer =
                    inquiry.ask(&self.subject, Question { leaders, ..Question::default() });
                Leaders::write(&answer, leaders, words);
            }
            (&SearchState::Block(block), _) => self.write_best_in_block(block, inquiry, words),
            _ => {}
        }
    }

    /// Appends the id and logit of the token that wins the race among this rank's tokens of `block`.
    /// The logit is −∞ if the rank has no token there that could win.
    fn write_best_in_block(&self, block: usize, inquiry: &mut Inquiry<'a>, words: &mut Vec<u32>) {
        let ids = (block * BLOCK) as u32..((block + 1) * BLOCK) as u32;
        let question = Question { named: ids.clone().collect(), ..Question::default() };
        let logits = inquiry.ask(&self.subject, question).named;
        let (id, logit) = self.race_tokens(ids.zip(logits)).unwrap_or((0, f32::NEG_INFINITY));
        words.extend([id, logit.to_bits()]);
    }

    /// Reads what every rank wrote in [`write`](Self::write), and moves `progress` on.
    pub(super) fn read(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        if matches!(self.progress, SearchState::Fresh) {
            self.totals = Totals::read(ranks);
        }
        // The words are read even if the maximum overrides the result, because the next job's
        // words follow them.
        let next = match (&self.progress, self.ending) {
            (SearchState::Fresh, None) => SearchState::Block(self.race_blocks(wire, ranks)),
            (SearchState::Fresh | SearchState::Widening, Some((cut, min_keep))) => {
                self.read_candidates(cut, min_keep, wire, ranks)
            }
            (SearchState::Block(_), _) => {
                let finalists = ranks.iter_mut().map(|words| (words.word(), words.float()));
                match self.race_tokens(finalists) {
                    Some((token, _)) => SearchState::Token(token),
                    None => SearchState::Undecided,
                }
            }
            _ => return,
        };
        self.progress = match self.totals.max {
            f32::NEG_INFINITY => SearchState::Empty,
            f32::INFINITY => SearchState::Undecided,
            _ => next,
        };
    }

    /// Merges the ranks' candidates, and tries to settle the cut among them.
    fn read_candidates(
        &self,
        cut: Cut,
        min_keep: usize,
        wire: &Wire<'_>,
        ranks: &mut [Words<'_>],
    ) -> SearchState {
        let count = self.candidates(wire);
        let is_whole_shard = count == wire.widest();
        let mut leaders = Leaders::read(ranks, count, is_whole_shard);
        if let Some(survivors) = count_survivors(cut, min_keep, &leaders, &self.totals) {
            leaders.known.truncate(survivors);
            SearchState::Survivors(leaders.known)
        } else if matches!(self.progress, SearchState::Fresh) {
            SearchState::Widening
        } else {
            SearchState::Undecided
        }
    }

    /// Reads every rank's block masses, and returns the block whose mass ÷ noise is highest.
    fn race_blocks(&self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) -> usize {
        let mut masses = vec![0.0; wire.vocab_size.div_ceil(BLOCK)];
        for (rank, words) in ranks.iter_mut().enumerate() {
            let factor = self.totals.factors[rank];
            let own_masses = words.take(most_blocks(wire));
            // The masses are added, because a block that straddles shards gets a part from each.
            for (block, &bits) in blocks_of(&wire.shards[rank]).zip(own_masses) {
                masses[block] += f64::from(f32::from_bits(bits)) * factor;
            }
        }
        let noise = self.key.block_noise();
        let score = |block: u32, mass: f64| mass / noise.exponential(block);
        winner((0..).zip(masses), score).map_or(0, |(block, _)| block as usize)
    }

    /// Returns the id and logit of the token whose weight ÷ noise is highest, among some tokens of
    /// one block. A token's noise depends only on the key and on its place in the block, so the
    /// winner among each rank's winners is the winner of the whole block.
    fn race_tokens(&self, tokens: impl Iterator<Item = (u32, f32)>) -> Option<(u32, f32)> {
        let noise = self.key.token_noise();
        winner(tokens, |id, logit| {
            let weight = f64::from(logit - self.totals.max).exp();
            weight / noise.exponential(id % BLOCK as u32)
        })
    }
}

/// Returns the index and value of the entrant with the highest score. Only a score above 0 can win,
/// and a tie goes to the lower index.
fn winner<T: Copy>(
    entrants: impl Iterator<Item = (u32, T)>,
    score_of: impl Fn(u32, T) -> f64,
) -> Option<(u32, T)> {
    let mut best = None;
    let mut best_score = 0.0;
    for (index, value) in entrants {
        let score = score_of(index, value);
        let wins_tie = score == best_score && best.is_some_and(|(other, _)| index < other);
        if score > best_score || wins_tie {
            best = Some((index, value));
            best_score = score;
        }
    }
    best
}
