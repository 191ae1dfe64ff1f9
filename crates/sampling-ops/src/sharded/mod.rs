//! Drawing from rows that are split by columns between ranks.
//!
//! Masks, penalties and temperature change each logit by itself, so each rank applies them to its
//! own piece. What follows is either the draw, which needs only block masses, or a cut, which
//! needs only candidates; the CPU kernel then runs the remaining steps on the survivors. Any other
//! row is gathered. Every decision is made from exchanged words, so all ranks make the same.

mod choosing;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod query;
mod scoring;
mod summary;
pub(crate) mod wire;

use crate::batch::{Backend, Drawn, Job, Outcome};
use crate::fused::Host;
use crate::logits::Rows;
use crate::{Error, Logits};
use query::Query;
use wire::{Wire, Words};

fn draw_whole(rows: &[f32], vocab_size: usize, jobs: &[Job<'_>]) -> Result<Vec<Outcome>, Error> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    Ok(Host.draw(&Rows::new(Logits::f32(rows, vocab_size), vocab_size)?, jobs)?)
}

impl Wire<'_> {
    /// Each job's outcome, where `own[job.row]` is this rank's part of its row. Every rank has the
    /// same jobs. The whole batch takes five rounds at most, and skips those that no job needs.
    pub fn draw(&mut self, own: &[Vec<f32>], jobs: &[Job<'_>]) -> Result<Vec<Outcome>, Error> {
        let start = self.own().start;
        let mut queries: Vec<Option<Query<'_>>> =
            jobs.iter().map(|job| Query::new(job, &own[job.row], start)).collect();
        let mut open: Vec<&mut Query<'_>> = queries.iter_mut().flatten().collect();
        self.round(
            &mut open,
            |query, wire, words| query.write_first(wire, words),
            |query, wire, ranks| query.read_first(wire, ranks),
        )?;
        self.round(
            &mut open,
            |query, wire, words| {
                query.choosing.iter().for_each(|choosing| choosing.write(&query.rest, wire, words))
            },
            |Query { choosing, rest, .. }, wire, ranks| {
                choosing.iter_mut().for_each(|choosing| choosing.read(rest, wire, ranks))
            },
        )?;

        let mut dense = vec![f32::NEG_INFINITY; self.vocab_size];
        let outcome = |query: &Option<Query<'_>>| {
            query.as_ref().map_or(Ok(None), |query| query.outcome(&mut dense))
        };
        let mut outcomes: Vec<Option<Outcome>> =
            queries.iter().map(outcome).collect::<Result<_, _>>()?;

        let mut scored: Vec<(&mut Query<'_>, &mut Drawn)> = (queries.iter_mut().zip(&mut outcomes))
            .filter_map(|(query, outcome)| {
                Some((query.as_mut()?, outcome.as_mut()?.as_mut().ok()?))
            })
            .collect();
        self.round(
            &mut scored,
            |(query, drawn), _, words| {
                query.scorings.iter().for_each(|scoring| scoring.write_logit(drawn.token, words))
            },
            |(query, _), _, ranks| {
                query.scorings.iter_mut().for_each(|scoring| scoring.read_logit(ranks))
            },
        )?;
        self.round(
            &mut scored,
            |(query, _), wire, words| {
                query.scorings.iter().for_each(|scoring| scoring.write_count(wire, words))
            },
            |(query, drawn), _, ranks| {
                query.scorings.iter_mut().for_each(|scoring| scoring.finish(ranks, drawn))
            },
        )?;

        let left = jobs.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_none());
        let mut whole =
            self.draw_gathered(own, &left.map(|(job, _)| *job).collect::<Vec<_>>())?.into_iter();
        Ok(outcomes.into_iter().filter_map(|outcome| outcome.or_else(|| whole.next())).collect())
    }

    fn draw_gathered(&mut self, own: &[Vec<f32>], jobs: &[Job<'_>]) -> Result<Vec<Outcome>, Error> {
        let mut rows: Vec<usize> = jobs.iter().map(|job| job.row).collect();
        rows.sort_unstable();
        rows.dedup();
        let whole =
            self.gather(&rows.iter().map(|&row| own[row].as_slice()).collect::<Vec<_>>())?;
        let moved: Vec<Job<'_>> = jobs
            .iter()
            .map(|job| Job { row: rows.partition_point(|&row| row < job.row), ..*job })
            .collect();
        draw_whole(&whole, self.vocab_size, &moved)
    }

    fn round<T>(
        &mut self,
        items: &mut [T],
        write: impl Fn(&T, &Self, &mut Vec<u32>),
        read: impl Fn(&mut T, &Self, &mut [Words<'_>]),
    ) -> Result<(), Error> {
        let mut words = Vec::new();
        items.iter().for_each(|item| write(item, self, &mut words));
        let round = self.exchange(&words)?;
        let mut ranks = round.readers();
        items.iter_mut().for_each(|item| read(item, self, &mut ranks));
        Ok(())
    }
}
