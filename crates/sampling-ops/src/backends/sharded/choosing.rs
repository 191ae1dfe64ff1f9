//! Finding a job's token from the ranks' pieces of its row.

use super::shard::{Inquiry, Subject};
use super::summary::{Leaders, Totals};
use super::wire::{Wire, Words};
use crate::BLOCK;
use crate::noise::DrawKey;
use crate::program::op::{Cut, Op, target_weight};
use crate::program::survey::{Question, blocks_of};

/// How many candidates each rank sends at first, and then if those do not settle the cut.
const FIRST_CANDIDATES: usize = 128;
pub(super) const MOST_CANDIDATES: usize = 2048;

/// What follows a job's local ops: a cut and its least count, or else the draw from the whole row.
pub(super) type Ending = Option<(Cut, usize)>;

/// The ending that starts with `op`, unless that needs the row to be gathered.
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

/// How many of the leaders survive the cut, if they are enough to tell.
fn kept((cut, min_keep): (Cut, usize), leaders: &Leaders, totals: &Totals) -> Option<usize> {
    let mut depths =
        leaders.known.iter().map(|&(_, logit)| f64::from(logit) - f64::from(totals.max));
    let count = match cut {
        Cut::Threshold(threshold) => depths.position(|depth| depth < threshold.depth(0.0, 0.0)),
        Cut::Mass(share) => {
            let mut missing = target_weight(share, totals.mass);
            let last = depths.position(|depth| {
                missing -= depth.exp();
                missing <= 0.0
            });
            last.map(|last| last + 1)
        }
        _ => Some(0),
    };
    let count =
        count.map(|count| count.max(min_keep)).filter(|&count| count <= leaders.known.len());
    count.or(leaders.is_all.then_some(leaders.known.len()))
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

pub(super) struct Choosing<'a> {
    subject: Subject<'a>,
    ending: Ending,
    key: DrawKey,
    totals: Totals,
    pub(super) progress: Progress,
}

fn most_blocks(wire: &Wire<'_>) -> usize {
    wire.shards.iter().map(|shard| blocks_of(shard).len()).max().unwrap_or(0)
}

impl<'a> Choosing<'a> {
    pub(super) fn new(subject: Subject<'a>, ending: Ending, key: DrawKey) -> Self {
        Self { subject, ending, key, totals: Totals::default(), progress: Progress::Fresh }
    }

    fn candidates(&self, wire: &Wire<'_>) -> usize {
        let count = match (self.ending, &self.progress) {
            (Some((Cut::Count, count)), _) => count,
            (_, Progress::Fresh) => FIRST_CANDIDATES,
            _ => MOST_CANDIDATES,
        };
        count.min(wire.widest())
    }

    /// This rank's words for the next round; none once the job needs no more.
    pub(super) fn write(&self, wire: &Wire<'_>, inquiry: &mut Inquiry<'a>, words: &mut Vec<u32>) {
        let leaders = self.ending.map_or(0, |_| self.candidates(wire));
        let mut ask = |question: Question| inquiry.ask(&self.subject, question);
        match self.progress {
            Progress::Fresh => {
                let wants_masses = matches!(self.ending, None | Some((Cut::Mass(_), _)));
                let mut answer = ask(Question { wants_masses, leaders, ..Question::default() });
                Totals::write(&answer, words);
                if self.ending.is_none() {
                    answer.masses.resize(most_blocks(wire), 0.0);
                    return words.extend(answer.masses.into_iter().map(f32::to_bits));
                }
                Leaders::write(&answer, leaders, words);
            }
            Progress::Widening => {
                Leaders::write(&ask(Question { leaders, ..Question::default() }), leaders, words)
            }
            Progress::Block(block) => {
                let ids = (block * BLOCK) as u32..((block + 1) * BLOCK) as u32;
                let logits =
                    ask(Question { named: ids.clone().collect(), ..Question::default() }).named;
                let best = self.race_tokens(ids.zip(logits)).unwrap_or((0, f32::NEG_INFINITY));
                words.extend([best.0, best.1.to_bits()]);
            }
            _ => {}
        }
    }

    pub(super) fn read(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        let is_fresh = matches!(self.progress, Progress::Fresh);
        if is_fresh {
            self.totals = Totals::read(ranks);
        }
        let next = match (&self.progress, self.ending) {
            (Progress::Fresh, None) => Progress::Block(self.race_blocks(wire, ranks)),
            (Progress::Fresh | Progress::Widening, Some(cut)) => {
                let count = self.candidates(wire);
                let mut leaders = Leaders::read(ranks, count, count == wire.widest());
                match kept(cut, &leaders, &self.totals) {
                    Some(kept) => Progress::Survivors(leaders.known.drain(..kept).collect()),
                    None if is_fresh => Progress::Widening,
                    None => Progress::Undecided,
                }
            }
            (Progress::Block(_), _) => {
                let winners = ranks.iter_mut().map(|words| (words.word(), words.float()));
                self.race_tokens(winners).map_or(Progress::Undecided, |it| Progress::Token(it.0))
            }
            _ => return,
        };
        self.progress = match self.totals.max {
            f32::NEG_INFINITY => Progress::Empty,
            f32::INFINITY => Progress::Undecided,
            _ => next,
        };
    }

    fn race_blocks(&self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) -> usize {
        let mut masses = vec![0.0; wire.vocab_size.div_ceil(BLOCK)];
        for ((words, shard), factor) in ranks.iter_mut().zip(&wire.shards).zip(&self.totals.factors)
        {
            // A block on a border has a part from each side.
            for (block, &bits) in blocks_of(shard).zip(words.take(most_blocks(wire))) {
                masses[block] += f64::from(f32::from_bits(bits)) * factor;
            }
        }
        let noise = self.key.block_noise();
        let score = |&(block, mass): &(u32, f64)| mass / noise.exponential(block);
        winner((0..).zip(masses), score).map_or(0, |(block, _)| block as usize)
    }

    fn race_tokens(&self, tokens: impl Iterator<Item = (u32, f32)>) -> Option<(u32, f32)> {
        let (noise, max) = (self.key.token_noise(), self.totals.max);
        winner(tokens, |&(id, logit)| {
            f64::from(logit - max).exp() / noise.exponential(id % BLOCK as u32)
        })
    }
}

/// The entrant with the highest score. Zero never wins, and ties go to the lower index.
fn winner<T>(
    entrants: impl Iterator<Item = (u32, T)>,
    score: impl Fn(&(u32, T)) -> f64,
) -> Option<(u32, T)> {
    let scored = entrants.map(|entrant| (score(&entrant), entrant)).filter(|it| it.0 > 0.0);
    scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.0.cmp(&a.1.0))).map(|(_, entrant)| entrant)
}
