//! One job's share of the rounds.

use sampling_params::plan::Step;

use super::choosing::{Choosing, MOST_CANDIDATES, Method, Progress};
use super::draw_whole;
use super::scoring::{Purpose, Scoring};
use super::wire::{Wire, Words};
use crate::Error;
use crate::batch::{Drawn, Job, Masks, Outcome, RowFault};
use crate::fused::Piece;
use crate::report::{View, Wants};

const NO_NAN: u32 = u32::MAX;

/// A job whose row may not have to be gathered.
pub(super) struct Query<'a> {
    /// This rank's, and after the first round the whole row's.
    first_nan: u32,
    /// `None` if the token is forced.
    pub(super) choosing: Option<Choosing>,
    /// The job for the CPU kernel, once the first cut's survivors are known.
    pub(super) rest: Job<'a>,
    pub(super) scorings: Vec<Scoring<'a>>,
}

impl<'a> Query<'a> {
    /// Whether there is one depends on the job alone.
    pub(super) fn new(job: &Job<'a>, own: &[f32], start: usize) -> Option<Self> {
        let local = job.steps.iter().take_while(|&&step| Piece::is_local(step)).count();
        let method = Method::after(job.steps.get(local).copied(), job.choice);
        let Wants { raw_logprob, untruncated_logprob, listing } = job.wants;
        let early = || job.steps.iter().copied().filter(|step| step.precedes_truncation());
        let is_forced = matches!(job.masks, Masks::Forced(_));
        let is_cut_first = !matches!(job.steps[local..], [] | [Step::Greedy]);
        let is_listed_by_kernel = listing
            .is_some_and(|listing| listing.view == View::Processed && (is_cut_first || is_forced));
        if job.starts_normalized
            || job.given.is_some()
            || (method.is_none() && !is_forced)
            || (untruncated_logprob && !is_forced && !early().all(Piece::is_local))
            || listing.is_some_and(|listing| {
                !is_listed_by_kernel
                    && (listing.top > MOST_CANDIDATES
                        || matches!(listing.view, View::Raw { top_p: ..1.0, .. }))
            })
        {
            return None;
        }

        let first_nan = own.iter().position(|logit| logit.is_nan());
        let raw = Piece::new(if first_nan.is_some() { &[] } else { own }, start);
        let after = |steps: &mut dyn Iterator<Item = Step>| {
            let mut piece = raw.clone();
            piece.mask(job.masks);
            steps.for_each(|step| piece.apply(step, job));
            piece
        };
        let staged = || after(&mut job.steps[..local].iter().copied());

        let mut scorings =
            Vec::from_iter(raw_logprob.then(|| Scoring::new(raw.clone(), Purpose::RawLogprob)));
        if untruncated_logprob && !is_forced {
            scorings.push(Scoring::new(after(&mut early()), Purpose::UntruncatedLogprob));
        }
        if let Some(listing) = listing.filter(|_| !is_listed_by_kernel) {
            let mut piece = if listing.view == View::Processed { staged() } else { raw.clone() };
            if let View::Raw { temperature, .. } = listing.view {
                piece.apply(Step::Temperature(temperature), job);
            }
            scorings.push(Scoring::new(piece, Purpose::Listing(listing)));
        }

        let wants = Wants { listing: listing.filter(|_| is_listed_by_kernel), ..Wants::default() };
        let rest = match is_forced {
            true => Job { wants, ..*job },
            false => {
                let steps = job.steps.get(local + 1..).unwrap_or_default();
                Job { masks: Job::plain(0, &[], job.key).masks, steps, wants, ..*job }
            }
        };
        Some(Self {
            first_nan: first_nan.map_or(NO_NAN, |place| (start + place) as u32),
            choosing: method.filter(|_| !is_forced).map(|method| Choosing::new(staged(), method)),
            rest,
            scorings,
        })
    }

    pub(super) fn write_first(&self, wire: &Wire<'_>, words: &mut Vec<u32>) {
        words.push(self.first_nan);
        self.choosing.iter().for_each(|choosing| choosing.write(&self.rest, wire, words));
        self.scorings.iter().for_each(|scoring| scoring.write_summary(wire, words));
    }

    pub(super) fn read_first(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        self.first_nan = ranks.iter_mut().map(Words::word).min().unwrap_or(NO_NAN);
        self.choosing.iter_mut().for_each(|choosing| choosing.read(&self.rest, wire, ranks));
        self.scorings.iter_mut().for_each(|scoring| scoring.read_summary(wire, ranks));
        self.choosing.take_if(|_| self.first_nan != NO_NAN);
    }

    /// `None` if the row has to be gathered after all. `dense` is a row of −∞, and is left so.
    pub(super) fn outcome(&self, dense: &mut [f32]) -> Result<Option<Outcome>, Error> {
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
        let outcome = draw_whole(dense, dense.len(), &[Job { row: 0, ..self.rest }])?.pop();
        survivors.iter().for_each(|&(id, _)| dense[id as usize] = f32::NEG_INFINITY);
        Ok(outcome)
    }
}
