//! One job's share of the rounds.

use super::choosing::{Choosing, MOST_CANDIDATES, Progress, ending_with};
use super::piece::Piece;
use super::scoring::{Purpose, Scoring};
use super::shard::{Inquiry, Subject};
use super::wire::{Wire, Words};
use crate::program::op::Op;
use crate::program::survey::Question;
use crate::program::{Backend, Choice, Drawn, Goal, Job, Masks, Outcome, RowFault, View, Wants};
use crate::{Error, Logits};

const NO_NAN: u32 = u32::MAX;

/// A job whose row may not have to be gathered.
pub(super) struct Query<'a> {
    raw: Subject<'a>,
    /// The whole row's, after the first round.
    first_nan: u32,
    /// `None` if the token is forced.
    pub(super) choosing: Option<Choosing<'a>>,
    /// The job for the CPU kernel, once the first cut's survivors are known.
    rest: Job<'a>,
    pub(super) scorings: Vec<Scoring<'a>>,
}

impl<'a> Query<'a> {
    /// Whether there is one depends on the job alone.
    pub(super) fn new(job: &Job<'a>) -> Option<Self> {
        let ops = || job.steps.iter().map(|step| job.op_of(step));
        let local = ops().take_while(|op| op.is_none_or(Piece::is_local)).count();
        let ending = match ops().nth(local).flatten() {
            None => (job.choice == Choice::Plain).then_some(None),
            Some(op) => ending_with(op),
        };
        let Wants { raw_logprob, untruncated_logprob, listing, .. } = job.wants;
        let is_forced = matches!(job.masks, Masks::Forced(_));
        let is_cut_first = job.steps.len() > local + usize::from(job.is_greedy());
        let is_listed_by_kernel = listing
            .is_some_and(|listing| listing.view == View::Processed && (is_cut_first || is_forced));
        if job.first_unsupported(Goal::Token, super::shards_support).is_some()
            || job.given.is_some()
            || job.trial.is_some()
            || (ending.is_none() && !is_forced)
            || (untruncated_logprob && !is_forced && !job.untruncated_ops().all(Piece::is_local))
            || listing.is_some_and(|listing| {
                !is_listed_by_kernel
                    && (listing.top > MOST_CANDIDATES
                        || matches!(listing.view, View::Raw { top_p: ..1.0, .. }))
            })
        {
            return None;
        }

        let raw = Subject::new(job.row, Vec::new());
        let after = |later: &mut dyn Iterator<Item = Op<'a>>| {
            let mut ops = Vec::new();
            job.lower_masks(&mut |op| ops.push(op));
            ops.extend(later);
            Subject::new(job.row, ops)
        };
        let staged = || after(&mut ops().take(local).flatten());

        let mut scorings =
            Vec::from_iter(raw_logprob.then(|| Scoring::new(raw.clone(), Purpose::RawLogprob)));
        if untruncated_logprob && !is_forced {
            scorings
                .push(Scoring::new(after(&mut job.untruncated_ops()), Purpose::UntruncatedLogprob));
        }
        if let Some(listing) = listing.filter(|_| !is_listed_by_kernel) {
            let subject = match listing.view {
                View::Processed => staged(),
                View::RAW => raw.clone(),
                View::Raw { temperature, .. } => {
                    Subject::new(job.row, vec![Op::Divide(temperature)])
                }
            };
            scorings.push(Scoring::new(subject, Purpose::Listing(listing)));
        }

        let wants = Wants { listing: listing.filter(|_| is_listed_by_kernel), ..Wants::default() };
        let mut rest = Job { wants, ..*job };
        if !is_forced {
            rest.masks = Masks::Edits { allowed: None, bitmask: None, bias: &[] };
            rest.steps = job.steps.get(local + 1..).unwrap_or_default();
        }
        let choosing = ending.filter(|_| !is_forced).map(|it| Choosing::new(staged(), it, job.key));
        Some(Self { raw, first_nan: NO_NAN, choosing, rest, scorings })
    }

    pub(super) fn write_first(
        &self,
        wire: &Wire<'_>,
        inquiry: &mut Inquiry<'a>,
        words: &mut Vec<u32>,
    ) {
        self.choosing.iter().for_each(|choosing| choosing.write(wire, inquiry, words));
        self.scorings.iter().for_each(|scoring| scoring.write_summary(wire, inquiry, words));
        // Any answer tells of a NaN.
        if self.choosing.is_none() && self.scorings.is_empty() {
            inquiry.ask(&self.raw, Question::default());
        }
        words.push(inquiry.first_nan.take().unwrap_or(NO_NAN));
    }

    pub(super) fn read_first(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        self.choosing.iter_mut().for_each(|choosing| choosing.read(wire, ranks));
        self.scorings.iter_mut().for_each(|scoring| scoring.read_summary(wire, ranks));
        self.first_nan = ranks.iter_mut().map(Words::word).min().unwrap_or(NO_NAN);
        self.choosing.take_if(|_| self.first_nan != NO_NAN);
    }

    /// `None` if the row has to be gathered after all. `dense` is a row of −∞, and is left so.
    pub(super) fn outcome(
        &self,
        host: &dyn Backend,
        dense: &mut [f32],
    ) -> Result<Option<Outcome>, Error> {
        if self.first_nan != NO_NAN {
            return Ok(Some(Err(RowFault::NaN(self.first_nan))));
        }
        let survivors = match self.choosing.as_ref().map(|choosing| &choosing.progress) {
            _ if self.scorings.iter().any(Scoring::needs_whole_row) => return Ok(None),
            None => &[][..],
            Some(Progress::Survivors(survivors)) => survivors,
            Some(&Progress::Token(token)) => {
                return Ok(Some(Ok(Drawn { token, ..Drawn::default() })));
            }
            Some(Progress::Empty) => return Ok(Some(Err(RowFault::NoToken))),
            Some(_) => return Ok(None),
        };
        survivors.iter().for_each(|&(id, logit)| dense[id as usize] = logit);
        let row = Logits::f32(dense, dense.len()).checked(dense.len())?;
        let outcome = host.run(&row, &[Job { row: 0, ..self.rest }], Goal::Token)?.pop();
        survivors.iter().for_each(|&(id, _)| dense[id as usize] = f32::NEG_INFINITY);
        Ok(outcome)
    }
}
