//! One job's share of the rounds.
//!
//! A job's steps fall into three parts. The *local* steps come first: they change each logit by
//! itself, so each rank applies them to its own piece. The ranks then decide the next step
//! together, if it is a cut. The CPU kernel runs the rest of the job on that cut's survivors.

use super::choosing::{Choosing, Ending, MOST_CANDIDATES, SearchState, ending_with};
use super::piece::Piece;
use super::scoring::{Purpose, Scoring};
use super::shard::{Inquiry, Subject};
use super::wire::{Wire, Words};
use crate::program::op::Op;
use crate::program::survey::Question;
use crate::program::{
    Backend, Choice, Drawn, Goal, Job, Listing, Masks, Outcome, RowFault, View, Wants,
};
use crate::{Error, Logits};

/// The word for a row that has no NaN. It is above every id, so the least of the ranks' words is
/// the row's first NaN.
const NO_NAN: u32 = u32::MAX;

/// The state, between rounds, of a job that the ranks try to run without gathering its row.
pub(super) struct Query<'a> {
    /// The model's own row, with no op applied.
    raw: Subject<'a>,
    /// The first token of the whole row whose logit is NaN, or [`NO_NAN`]. The first round sets it.
    first_nan: u32,
    /// The search for the job's token. It is `None` if the token is forced, or once the row is
    /// known to hold a NaN.
    pub(super) choosing: Option<Choosing<'a>>,
    /// What is left of the job for the CPU kernel, once the first cut's survivors are known.
    rest: Job<'a>,
    /// The logprobs and the listing that the ranks work out together.
    pub(super) scorings: Vec<Scoring<'a>>,
}

impl<'a> Query<'a> {
    /// Plans a job's rounds, or returns `None` if its row must be gathered. The answer depends on
    /// the job alone, so every rank gives the same one.
    pub(super) fn new(job: &Job<'a>) -> Option<Self> {
        let is_supported = job.first_unsupported(Goal::Token, super::shards_support).is_none();
        if !is_supported || job.given.is_some() || job.trial.is_some() {
            return None;
        }

        let is_local = |step| job.op_of(step).is_none_or(Piece::is_local);
        let local_steps = job.steps.iter().take_while(|&step| is_local(step)).count();
        let is_forced = matches!(job.masks, Masks::Forced(_));
        // A forced token needs no search, so the CPU kernel runs all of its job's steps.
        let ending = if is_forced { None } else { Some(ending_after(job, local_steps)?) };

        let scores_untruncated = job.wants.untruncated_logprob && !is_forced;
        if scores_untruncated && !job.untruncated_ops().all(Piece::is_local) {
            return None;
        }

        // After a cut or a forced token, the CPU kernel has every survivor, and so can list the
        // processed row itself. A greedy choice is no such cut, as a listing shows the row before it.
        let has_cut = job.steps.len() > local_steps + usize::from(job.is_greedy());
        let mut kernel_listing = None;
        let mut sharded_listing = None;
        if let Some(listing) = job.wants.listing {
            if listing.view == View::Processed && (has_cut || is_forced) {
                kernel_listing = Some(listing);
            } else if can_ranks_list(listing) {
                sharded_listing = Some(listing);
            } else {
                return None;
            }
        }

        let raw = Subject::new(job.row, Vec::new());
        let after_local_steps = || {
            let local_ops = job.steps[..local_steps].iter().filter_map(|step| job.op_of(step));
            after_masks_and(job, local_ops)
        };

        let mut scorings = Vec::new();
        if job.wants.raw_logprob {
            scorings.push(Scoring::new(raw.clone(), Purpose::RawLogprob));
        }
        if scores_untruncated {
            let subject = after_masks_and(job, job.untruncated_ops());
            scorings.push(Scoring::new(subject, Purpose::UntruncatedLogprob));
        }
        if let Some(listing) = sharded_listing {
            let subject = match listing.view {
                View::Processed => after_local_steps(),
                View::RAW => raw.clone(),
                View::Raw { temperature, .. } => {
                    Subject::new(job.row, vec![Op::Divide(temperature)])
                }
            };
            scorings.push(Scoring::new(subject, Purpose::Listing(listing)));
        }

        let mut rest = Job { wants: Wants { listing: kernel_listing, ..Wants::default() }, ..*job };
        if !is_forced {
            // The survivors will have been through the masks, the local steps and the first cut.
            rest.masks = Masks::Edits { allowed: None, bitmask: None, bias: &[] };
            rest.steps = job.steps.get(local_steps + 1..).unwrap_or_default();
        }
        let choosing = ending.map(|ending| Choosing::new(after_local_steps(), ending, job.key));
        Some(Self { raw, first_nan: NO_NAN, choosing, rest, scorings })
    }

    /// Appends this rank's words for the first round: those of the search, those of each scoring,
    /// and then the rank's first NaN.
    pub(super) fn write_first(
        &self,
        wire: &Wire<'_>,
        inquiry: &mut Inquiry<'a>,
        words: &mut Vec<u32>,
    ) {
        if let Some(choosing) = &self.choosing {
            choosing.write(wire, inquiry, words);
        }
        for scoring in &self.scorings {
            scoring.write_summary(wire, inquiry, words);
        }
        // The answer to any question reports a NaN, so a job that has asked none asks an empty one.
        if self.choosing.is_none() && self.scorings.is_empty() {
            inquiry.ask(&self.raw, Question::default());
        }
        words.push(inquiry.first_nan.take().unwrap_or(NO_NAN));
    }

    /// Reads what every rank wrote in [`write_first`](Self::write_first).
    pub(super) fn read_first(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        if let Some(choosing) = &mut self.choosing {
            choosing.read(wire, ranks);
        }
        for scoring in &mut self.scorings {
            scoring.read_summary(wire, ranks);
        }
        self.first_nan = ranks.iter_mut().map(Words::word).min().unwrap_or(NO_NAN);
        if self.first_nan != NO_NAN {
            self.choosing = None;
        }
    }

    /// Returns the job's outcome once the search has had its rounds, or `None` if the row has to be
    /// gathered after all.
    ///
    /// `dense` must be a whole row of −∞. The survivors are written into it for `host` to read, and
    /// are cleared again afterwards.
    pub(super) fn outcome(
        &self,
        host: &dyn Backend,
        dense: &mut [f32],
    ) -> Result<Option<Outcome>, Error> {
        if self.first_nan != NO_NAN {
            return Ok(Some(Err(RowFault::NaN(self.first_nan))));
        }
        if self.scorings.iter().any(Scoring::needs_whole_row) {
            return Ok(None);
        }
        let survivors = match self.choosing.as_ref().map(|choosing| &choosing.progress) {
            // A forced token's job reads no logit, so a row of −∞ will do.
            None => &[][..],
            Some(SearchState::Survivors(survivors)) => survivors,
            Some(&SearchState::Token(token)) => {
                return Ok(Some(Ok(Drawn { token, ..Drawn::default() })));
            }
            Some(SearchState::Empty) => return Ok(Some(Err(RowFault::NoToken))),
            Some(_) => return Ok(None),
        };
        for &(id, logit) in survivors {
            dense[id as usize] = logit;
        }
        let row = Logits::f32(dense, dense.len()).checked(dense.len())?;
        let outcome = host.run(&row, &[Job { row: 0, ..self.rest }], Goal::Token)?.pop();
        for &(id, _) in survivors {
            dense[id as usize] = f32::NEG_INFINITY;
        }
        Ok(outcome)
    }
}

/// Returns what follows the job's local steps, or `None` if the ranks cannot decide it together.
fn ending_after(job: &Job<'_>, local_steps: usize) -> Option<Ending> {
    /// The ending that is the draw from the whole row, with no cut.
    const DRAW: Ending = None;
    if let Some(op) = job.steps.get(local_steps).and_then(|step| job.op_of(step)) {
        ending_with(op)
    } else if job.choice == Choice::Plain {
        Some(DRAW)
    } else {
        // A selector that no cut precedes needs the whole row.
        None
    }
}

/// Whether the ranks can make a listing from their own pieces. They cannot if it has more ranks than
/// a round carries, or if it shows only a nucleus.
fn can_ranks_list(listing: Listing<'_>) -> bool {
    let has_nucleus = matches!(listing.view, View::Raw { top_p: ..1.0, .. });
    listing.top <= MOST_CANDIDATES && !has_nucleus
}

/// Returns the job's row after its masks and then `later`, all of which must be local ops.
fn after_masks_and<'a>(job: &Job<'a>, later: impl Iterator<Item = Op<'a>>) -> Subject<'a> {
    let mut ops = Vec::new();
    job.lower_masks(&mut |op| ops.push(op));
    ops.extend(later);
    Subject::new(job.row, ops)
}
