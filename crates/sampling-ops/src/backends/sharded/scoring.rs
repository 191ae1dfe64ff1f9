//! Finding a token's logprobs from the ranks' pieces of one view of its row.
//!
//! Scoring takes part in up to three rounds, each with a method that writes this rank's words and
//! one that reads every rank's:
//!
//! 1. The summary is all that does not depend on the token: the row's maximum and mass, and for a
//!    listing its best tokens and its named tokens. It shares the first round with the draw.
//! 2. Once the token is known, the rank that holds it sends its logit.
//! 3. For a listing, each rank counts its logits that reach the token's. The sum of the counts is
//!    the token's rank in the row.

use super::shard::{Inquiry, Subject};
use super::summary::{Leaders, Totals, read_logit};
use super::wire::{Wire, Words};
use crate::program::survey::Question;
use crate::program::{Drawn, Listing, Normalizer, Scores};

/// Which part of a [`Drawn`] a scoring fills in.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    RawLogprob,
    UntruncatedLogprob,
    Listing(Listing<'a>),
}

/// The state of one job's logprob or listing, between rounds.
pub(super) struct Scoring<'a> {
    /// The view of the row that the token is scored in.
    subject: Subject<'a>,
    purpose: Purpose<'a>,
    /// The maximum and mass of that view of the row, once the summary has been read.
    totals: Totals,
    /// The values found so far. They are logits until [`finish`](Self::finish) normalises them.
    scores: Scores,
}

impl<'a> Scoring<'a> {
    pub(super) fn new(subject: Subject<'a>, purpose: Purpose<'a>) -> Self {
        Self { subject, purpose, totals: Totals::default(), scores: Scores::default() }
    }

    fn listing(&self) -> Option<Listing<'a>> {
        if let Purpose::Listing(listing) = self.purpose { Some(listing) } else { None }
    }

    /// Whether the summary has shown that the row must be gathered, because it holds +∞ or a
    /// division overflowed.
    pub(super) fn needs_whole_row(&self) -> bool {
        self.totals.max == f32::INFINITY
    }

    /// Appends this rank's words for the first round, which are all that does not depend on the
    /// token.
    pub(super) fn write_summary(
        &self,
        wire: &Wire<'_>,
        inquiry: &mut Inquiry<'a>,
        words: &mut Vec<u32>,
    ) {
        let mut question = Question { wants_masses: true, ..Question::default() };
        if let Some(listing) = self.listing() {
            question.leaders = listing.top.min(wire.widest());
            question.named = listing.named.to_vec();
        }
        let leaders = question.leaders;
        let answer = inquiry.ask(&self.subject, question);
        Totals::write(&answer, words);
        Leaders::write(&answer, leaders, words);
        words.extend(answer.named.into_iter().map(f32::to_bits));
    }

    /// Reads what every rank wrote in [`write_summary`](Self::write_summary).
    pub(super) fn read_summary(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        self.totals = Totals::read(ranks);
        if let Some(listing) = self.listing() {
            // A token that a rank has left out comes after that rank's own best `top`, so it cannot
            // be among the row's best `top`. Each list can therefore stand for its whole shard.
            let is_whole_shard = true;
            let count = listing.top.min(wire.widest());
            self.scores.top = Leaders::read(ranks, count, is_whole_shard).known;
            self.scores.top.truncate(listing.top);
            self.scores.named = listing.named.iter().map(|&id| (id, read_logit(ranks))).collect();
        }
    }

    /// Appends the logit of the job's token, or −∞ if another rank holds the token.
    pub(super) fn write_logit(&self, token: u32, inquiry: &mut Inquiry<'a>, words: &mut Vec<u32>) {
        let answer =
            inquiry.ask(&self.subject, Question { named: vec![token], ..Question::default() });
        words.extend(answer.named.into_iter().map(f32::to_bits));
    }

    /// Reads the logit of the job's token, from whichever rank holds it.
    pub(super) fn read_logit(&mut self, ranks: &mut [Words<'_>]) {
        self.scores.value = read_logit(ranks);
    }

    /// Appends the number of this rank's logits that reach the token's. Only a listing reports the
    /// token's rank, so any other scoring appends nothing.
    pub(super) fn write_count(
        &self,
        wire: &Wire<'_>,
        inquiry: &mut Inquiry<'a>,
        words: &mut Vec<u32>,
    ) {
        if self.listing().is_none() {
            return;
        }
        let logit = self.scores.value;
        let count = if logit == f32::NEG_INFINITY {
            // Every logit reaches −∞, and a question may not count from there.
            wire.own().len() as u32
        } else {
            let question = Question { least: Some(logit), ..Question::default() };
            inquiry.ask(&self.subject, question).count
        };
        words.push(count);
    }

    /// Reads the ranks' counts if this is a listing, and stores the normalised result in `drawn`.
    pub(super) fn finish(&mut self, ranks: &mut [Words<'_>], drawn: &mut Drawn) {
        let normalizer = Normalizer::new(self.totals.max, || self.totals.mass);
        let logprob = normalizer.apply(self.scores.value);
        match self.purpose {
            Purpose::RawLogprob => drawn.raw_logprob = logprob,
            Purpose::UntruncatedLogprob => drawn.untruncated_logprob = logprob,
            Purpose::Listing(listing) => {
                self.scores.rank = ranks.iter_mut().map(Words::word).sum();
                let normalizer =
                    if listing.is_normalized { normalizer } else { Normalizer::default() };
                drawn.scores = Some(std::mem::take(&mut self.scores).finish(normalizer));
            }
        }
    }
}
