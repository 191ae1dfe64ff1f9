//! Drawing from rows that are split by columns between ranks.
//!
//! Masks, edits and a division change each logit by itself, so each rank applies them to its
//! own piece. What follows is either the draw, which needs only block masses, or a cut, which
//! needs only candidates; the CPU kernel then runs the remaining steps on the survivors. Any other
//! row is gathered. A shard on a GPU stays there, and its kernel answers each round.
//! Every decision is made from exchanged words, so all ranks make the same.

mod choosing;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod piece;
mod query;
mod scoring;
mod shard;
mod summary;
pub(crate) mod wire;

use crate::program::survey::Surveyor;
use crate::program::{Backend, Drawn, Few, Goal, Job, Outcome, Primitive, split};
use crate::{Error, Logits};
use query::Query;
use shard::{Inquiry, Shard};
use wire::{Wire, Words};

/// Whether the ranks run this kind of primitive on their own columns. A row that needs another is gathered.
pub fn shards_support(primitive: Primitive) -> bool {
    primitive == Primitive::Common
}

impl Wire<'_> {
    /// Each job's outcome, and how many of them had their rows gathered. Every rank has the same jobs.
    /// The whole batch takes five rounds at most, and skips those that no job needs.
    pub(crate) fn draw(
        &mut self,
        logits: &Logits<'_>,
        surveyor: Option<&dyn Surveyor>,
        host: &dyn Backend,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<(Few<Outcome>, usize), Error> {
        let shard = &Shard { logits: *logits, columns: self.own(), surveyor };
        let query = |job| Query::new(job).filter(|_| goal == Goal::Token);
        let mut queries: Vec<Option<Query<'_>>> = jobs.iter().map(query).collect();
        let mut open: Vec<&mut Query<'_>> = queries.iter_mut().flatten().collect();
        self.round(
            shard,
            &mut open,
            |query, wire, inquiry, words| query.write_first(wire, inquiry, words),
            |query, wire, ranks| query.read_first(wire, ranks),
        )?;
        let mut choosing: Vec<_> = open.into_iter().flat_map(|query| &mut query.choosing).collect();
        self.round(
            shard,
            &mut choosing,
            |it, wire, inquiry, words| it.write(wire, inquiry, words),
            |it, wire, ranks| it.read(wire, ranks),
        )?;

        let (mut dense, mut outcomes) = (vec![f32::NEG_INFINITY; self.vocab_size], Vec::new());
        for query in &queries {
            outcomes
                .push(query.as_ref().map_or(Ok(None), |query| query.outcome(host, &mut dense))?);
        }
        let drawn = outcomes.iter_mut().map(|outcome| outcome.as_mut()?.as_mut().ok());
        let scored =
            queries.iter_mut().zip(drawn).filter_map(|(query, drawn)| query.as_mut().zip(drawn));
        self.score(shard, &mut scored.collect::<Vec<_>>())?;

        let gathered = outcomes.iter().filter(|outcome| outcome.is_none()).count();
        let tried = jobs.iter().copied().zip(outcomes).collect();
        let outcomes = split(
            tried,
            |(_, outcome)| outcome.is_some(),
            |&is_done, tried| {
                let (jobs, outcomes): (Vec<Job<'_>>, Vec<_>) = tried.into_iter().unzip();
                match is_done {
                    true => Ok(outcomes.into_iter().flatten().collect()),
                    false => self.run_gathered(logits, host, &jobs, goal),
                }
            },
        )?;
        Ok((outcomes, gathered))
    }

    /// The rounds for each token's logit, and then for its rank.
    fn score(
        &mut self,
        shard: &Shard<'_>,
        scored: &mut [(&mut Query<'_>, &mut Drawn)],
    ) -> Result<(), Error> {
        self.round(
            shard,
            scored,
            |(query, drawn), _, inquiry, words| {
                query.scorings.iter().for_each(|it| it.write_logit(drawn.token, inquiry, words))
            },
            |(query, _), _, ranks| query.scorings.iter_mut().for_each(|it| it.read_logit(ranks)),
        )?;
        self.round(
            shard,
            scored,
            |(query, _), wire, inquiry, words| {
                query.scorings.iter().for_each(|it| it.write_count(wire, inquiry, words))
            },
            |(query, drawn), _, ranks| {
                query.scorings.iter_mut().for_each(|it| it.finish(ranks, drawn))
            },
        )
    }

    fn run_gathered(
        &mut self,
        logits: &Logits<'_>,
        host: &dyn Backend,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        let (rows, jobs) = Job::on_copied_rows(jobs);
        let (whole, width) = (self.gather(logits, &rows)?, self.vocab_size);
        // Reading a draft can fail on one rank alone.
        Ok(host.run(&Logits::f32(&whole, width).checked(width)?, &jobs, goal).unwrap_or_else(
            |error| {
                self.put_off(error);
                jobs.iter().map(|_| Ok(Drawn::default())).collect()
            },
        ))
    }

    fn round<'a, T>(
        &mut self,
        shard: &Shard<'_>,
        items: &mut [T],
        write: impl Fn(&T, &Self, &mut Inquiry<'a>, &mut Vec<u32>),
        read: impl Fn(&mut T, &Self, &mut [Words<'_>]),
    ) -> Result<(), Error> {
        let (mut inquiry, mut words) = (Inquiry::default(), Vec::new());
        items.iter().for_each(|item| write(item, self, &mut inquiry, &mut words));
        inquiry.answer(shard).unwrap_or_else(|error| self.put_off(error));
        words.clear();
        items.iter().for_each(|item| write(item, self, &mut inquiry, &mut words));

        let round = self.exchange(&words)?;
        let mut ranks: Vec<Words<'_>> = round.iter().map(|words| Words(words)).collect();
        items.iter_mut().for_each(|item| read(item, self, &mut ranks));
        Ok(())
    }
}
