//! Finding a token's logprobs from the ranks' pieces of one view of its row.

use super::shard::{Inquiry, Subject};
use super::summary::{Leaders, Totals, read_logit};
use super::wire::{Wire, Words};
use crate::program::survey::Question;
use crate::program::{Drawn, Listing, Normalizer, Scores};

/// What the view answers.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    RawLogprob,
    UntruncatedLogprob,
    Listing(Listing<'a>),
}

pub(super) struct Scoring<'a> {
    subject: Subject<'a>,
    purpose: Purpose<'a>,
    totals: Totals,
    /// In logits, until it is recorded.
    scores: Scores,
}

impl<'a> Scoring<'a> {
    pub(super) fn new(subject: Subject<'a>, purpose: Purpose<'a>) -> Self {
        Self { subject, purpose, totals: Totals::default(), scores: Scores::default() }
    }

    fn listing(&self) -> Option<Listing<'a>> {
        if let Purpose::Listing(listing) = self.purpose { Some(listing) } else { None }
    }

    pub(super) fn needs_whole_row(&self) -> bool {
        self.totals.max == f32::INFINITY
    }

    /// All that does not depend on the token.
    pub(super) fn write_summary(
        &self,
        wire: &Wire<'_>,
        inquiry: &mut Inquiry<'a>,
        words: &mut Vec<u32>,
    ) {
        let (leaders, named) = self
            .listing()
            .map(|it| (it.top.min(wire.widest()), it.named.to_vec()))
            .unwrap_or_default();
        let answer = inquiry
            .ask(&self.subject, Question { wants_masses: true, leaders, named, least: None });
        Totals::write(&answer, words);
        Leaders::write(&answer, leaders, words);
        words.extend(answer.named.into_iter().map(f32::to_bits));
    }

    pub(super) fn read_summary(&mut self, wire: &Wire<'_>, ranks: &mut [Words<'_>]) {
        self.totals = Totals::read(ranks);
        if let Some(listing) = self.listing() {
            // Whatever a rank has left out ranks after its own first `top`.
            self.scores.top = Leaders::read(ranks, listing.top.min(wire.widest()), true).known;
            self.scores.top.truncate(listing.top);
            self.scores.named = listing.named.iter().map(|&id| (id, read_logit(ranks))).collect();
        }
    }

    pub(super) fn write_logit(&self, token: u32, inquiry: &mut Inquiry<'a>, words: &mut Vec<u32>) {
        let answer =
            inquiry.ask(&self.subject, Question { named: vec![token], ..Question::default() });
        words.extend(answer.named.into_iter().map(f32::to_bits));
    }

    pub(super) fn read_logit(&mut self, ranks: &mut [Words<'_>]) {
        self.scores.value = read_logit(ranks);
    }

    pub(super) fn write_count(
        &self,
        wire: &Wire<'_>,
        inquiry: &mut Inquiry<'a>,
        words: &mut Vec<u32>,
    ) {
        words.extend(self.listing().map(|_| {
            match self.scores.value {
                f32::NEG_INFINITY => wire.own().len() as u32,
                logit => {
                    inquiry
                        .ask(&self.subject, Question { least: Some(logit), ..Question::default() })
                        .count
                }
            }
        }));
    }

    /// Reads the counts, and gives `drawn` the answer.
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
