//! Finding a job's token from the ranks' pieces of its row.

use std::ops::Range;

use sampling_params::plan::{Rule, Step};

use super::summary::{Leaders, Totals};
use super::wire::{Wire, Words};
use crate::batch::{BLOCK, Choice, Job};
use crate::fused::Piece;

/// How many candidates each rank sends at first, and then if those do not settle the cut.
const FIRST_CANDIDATES: usize = 128;
pub(super) const MOST_CANDIDATES: usize = 2048;

/// What follows a job's local steps.
#[derive(Clone, Copy)]
pub(super) enum Method {
    /// The draw, from the whole row.
    Race,
    /// This many ranks.
    Ranks(usize),
    MinP {
        ratio: f32,
        min_keep: usize,
    },
    TopP {
        mass: f32,
        min_keep: usize,
    },
}

impl Method {
    /// `None` if the row has to be gathered.
    pub(super) fn after(next: Option<Step>, choice: Choice) -> Option<Self> {
        match next {
            None => (choice == Choice::Plain).then_some(Self::Race),
            Some(Step::Greedy) => Some(Self::Ranks(1)),
            Some(Step::TopK(k @ ..=MOST_CANDIDATES)) => Some(Self::Ranks(k)),
            Some(Step::Cut { rule: Rule::MinP, value, min_keep }) => {
                Some(Self::MinP { ratio: value, min_keep })
            }
            Some(Step::Cut { rule: Rule::TopP, value, min_keep }) => {
                Some(Self::TopP { mass: value, min_keep })
            }
            Some(_) => None,
        }
    }

    /// How many of the leaders survive the cut, if they are enough to tell.
    fn kept(self, leaders: &Leaders, totals: &Totals) -> Option<usize> {
        let mut depths =
            leaders.known.iter().map(|&(_, logit)| f64::from(logit) - f64::from(totals.max));
        let (count, min_keep) = match self {
            Self::Race => return None,
            Self::Ranks(count) => (Some(count), 1),
            Self::MinP { ratio, min_keep } => {
                (depths.position(|depth| depth < f64::from(ratio).ln()), min_keep)
            }
            Self::TopP { mass, min_keep } => {
                // Rounded as `mass` was, so that 0.8 of ten equal tokens is eight.
                let (target, mut sum) = (f64::from((f64::from(mass) * totals.mass) as f32), 0.0);
                let last = depths.position(|depth| {
                    sum += depth.exp();
                    sum >= target
                });
                (last.map(|last| last + 1), min_keep)
            }
        };
        let count =
            count.map(|count| count.max(min_keep)).filter(|&count| count <= leaders.known.len());
        count.or(leaders.is_all.then_some(leaders.known.len()))
    }
}

/// How far a job has got.
pub(super) enum Progress {
    /// Nothing has been exchanged.
    Fresh,
    /// This block won, and its tokens race next.
    Block(usize),
    /// More candidates are needed.
    Widening,
    /// Exactly these survive the first cut.
    Survivors(Vec<(u32, f32)>),
    Token(u32),
    Empty,
    /// The row has to be gathered.
    Undecided,
}

pub(super) struct Choosing {
    piece: Piece,
    method: Method,
    totals: Totals,
    pub(super) progress: Progress,
}

fn blocks_of(shard: &Range<usize>) -> Range<usize> {
    shard.start / BLOCK..shard.end.div_ceil(BLOCK)
}

fn most_blocks(wire: &Wire<'_>) -> usize {
    wire.shards.iter().map(|shard| blocks_of(shard).len()).max().unwrap_or(0)
}

impl Choosing {
    pub(super) fn new(piece: Piece, method: Method) -> Self {
        Self { piece, method, totals: Totals::default(), progress: Progress::Fresh }
    }

    fn candidates(&self, wire: &Wire<'_>) -> usize {
        let count = match (self.method, &self.progress) {
            (Method::Ranks(count), _) => count,
            (_, Progress::Fresh) => FIRST_CANDIDATES,
            _ => MOST_CANDIDATES,
        };
        count.min(wire.widest())
    }

    /// This rank's words for the next round; none once the job needs no more.
    pub(super) fn write(&self, job: &Job<'_>, wire: &Wire<'_>, words: &mut Vec<u32>) {
        match self.progress {
            Progress::Fresh => {
                let needs_mass = matches!(self.method, Method::Race | Method::TopP { .. });
                let mut masses = if needs_mass {
                    self.piece.block_masses(self.piece.max()).collect()
                } else {
                    Vec::new()
                };
                Totals::write(&self.piece, &masses, words);
                if let Method::Race = self.method {
                    masses.resize(most_blocks(wire), 0.0);
                    return words.extend(masses.into_iter().map(f32::to_bits));
                }
                Leaders::write(&self.piece, self.candidates(wire), words);
            }
            Progress::Widening => Leaders::write(&self.piece, self.candidates(wire), words),
            Progress::Block(block) => {
                let ids = (block * BLOCK) as u32..((block + 1) * BLOCK) as u32;
                let own = ids
                    .map(|id| (id, self.piece.logit(id)))
                    .filter(|&(_, logit)| logit > f32::NEG_INFINITY);
                let best = self.race_tokens(job, own).unwrap_or((0, f32::NEG_INFINITY));
                words.extend([best.0, best.1.to_bits()]);
            }
            _ => {}
        }
    }

    pub(super) fn read(&mut self, job: &Job<'_>, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        let is_fresh = matches!(self.progress, Progress::Fresh);
        if is_fresh {
            self.totals = Totals::read(ranks);
        }
        let next = match (&self.progress, self.method) {
            (Progress::Fresh, Method::Race) => Progress::Block(self.race_blocks(job, wire, ranks)),
            (Progress::Fresh | Progress::Widening, method) => {
                let count = self.candidates(wire);
                let mut leaders = Leaders::read(ranks, count, count == wire.widest());
                match method.kept(&leaders, &self.totals) {
                    Some(kept) => Progress::Survivors(leaders.known.drain(..kept).collect()),
                    None if is_fresh => Progress::Widening,
                    None => Progress::Undecided,
                }
            }
            (Progress::Block(_), _) => {
                let winners: Vec<(u32, f32)> =
                    ranks.iter_mut().map(|words| (words.word(), words.float())).collect();
                self.race_tokens(job, winners.into_iter())
                    .map_or(Progress::Undecided, |(token, _)| Progress::Token(token))
            }
            _ => return,
        };
        self.progress = match self.totals.max {
            f32::NEG_INFINITY => Progress::Empty,
            f32::INFINITY => Progress::Undecided,
            _ => next,
        };
    }

    fn race_blocks(&self, job: &Job<'_>, wire: &Wire<'_>, ranks: &mut [Words<'_>]) -> usize {
        let mut masses = vec![0.0; wire.vocab_size.div_ceil(BLOCK)];
        for ((words, shard), factor) in ranks.iter_mut().zip(&wire.shards).zip(&self.totals.factors)
        {
            // A block on a border has a part from each side.
            for (block, &bits) in blocks_of(shard).zip(words.take(most_blocks(wire))) {
                masses[block] += f64::from(f32::from_bits(bits)) * factor;
            }
        }
        let noise = job.key.block_noise();
        let scores =
            (0..).zip(masses).map(|(block, mass)| (block, mass / noise.exponential(block)));
        winner(scores).unwrap_or(0) as usize
    }

    fn race_tokens(
        &self,
        job: &Job<'_>,
        tokens: impl Iterator<Item = (u32, f32)>,
    ) -> Option<(u32, f32)> {
        let (noise, tokens): (_, Vec<(u32, f32)>) = (job.key.token_noise(), tokens.collect());
        let score = |&(id, logit): &(u32, f32)| {
            (id, f64::from(logit - self.totals.max).exp() / noise.exponential(id % BLOCK as u32))
        };
        let token = winner(tokens.iter().map(score))?;
        tokens.into_iter().find(|&(id, logit)| id == token && logit > f32::NEG_INFINITY)
    }
}

/// Zero never wins, and ties go to the lower index.
fn winner(scores: impl Iterator<Item = (u32, f64)>) -> Option<u32> {
    let best = scores
        .filter(|&(_, score)| score > 0.0)
        .max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)));
    best.map(|(index, _)| index)
}
