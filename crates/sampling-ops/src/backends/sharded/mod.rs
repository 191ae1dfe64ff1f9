//! Drawing from rows that are split by columns between ranks.
//!
//! Masks, edits and a division change each logit by itself, so each rank applies them to its own
//! piece of the row. If the draw comes next, the ranks exchange only the masses of their blocks. If
//! a cut comes next, they exchange only their best tokens, and the CPU kernel runs the remaining
//! steps on the survivors. A row that needs anything else is *gathered*: every rank gets all of it.
//!
//! A batch takes at most five *rounds*, each of which is one all-gather for all its jobs:
//!
//! 1. The ranks summarise each row, and report any NaN.
//! 2. They finish [choosing] the tokens that the first round left open.
//! 3. For [scoring], they exchange the logit of each token.
//! 4. For a listing, they count the logits that reach the token's.
//! 5. They gather the rows of the jobs that are still undecided.
//!
//! A shard on a GPU stays there for the first four rounds, and its kernel answers the questions.
//! Every decision is made from exchanged words, so all the ranks make the same decisions.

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
    /// Returns each job's outcome, and how many of the jobs had their rows gathered. Every rank
    /// must have the same jobs. The whole batch takes five rounds at most, and skips those that no
    /// job needs.
    pub(crate) fn draw(
        &mut self,
        logits: &Logits<'_>,
        surveyor: Option<&dyn Surveyor>,
        host: &dyn Backend,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<(Few<Outcome>, usize), Error> {
        let shard = &Shard { logits: *logits, columns: self.own(), surveyor };
        let query_of = |job| if goal == Goal::Token { Query::new(job) } else { None };
        let mut queries: Vec<Option<Query<'_>>> = jobs.iter().map(query_of).collect();
        self.choose(shard, &mut queries)?;

        // A job whose outcome is `None` needs its row to be gathered.
        let mut outcomes = Vec::new();
        let mut dense = vec![f32::NEG_INFINITY; self.vocab_size];
        for query in &queries {
            outcomes.push(match query {
                Some(query) => query.outcome(host, &mut dense)?,
                None => None,
            });
        }

        let mut scored = Vec::new();
        for (query, outcome) in queries.iter_mut().zip(&mut outcomes) {
            if let (Some(query), Some(Ok(drawn))) = (query, outcome) {
                scored.push((query, drawn));
            }
        }
        self.score(shard, &mut scored)?;

        let gathered = outcomes.iter().filter(|outcome| outcome.is_none()).count();
        let tried = jobs.iter().copied().zip(outcomes).collect();
        let is_done = |(_, outcome): &(Job<'_>, Option<Outcome>)| outcome.is_some();
        let outcomes = split(tried, is_done, |&is_done, tried| {
            let (jobs, outcomes): (Vec<Job<'_>>, Vec<_>) = tried.into_iter().unzip();
            if is_done {
                Ok(outcomes.into_iter().flatten().collect())
            } else {
                self.run_gathered(logits, host, &jobs, goal)
            }
        })?;
        Ok((outcomes, gathered))
    }

    /// Runs the two rounds that find each query's token, or the survivors of its first cut.
    fn choose(
        &mut self,
        shard: &Shard<'_>,
        queries: &mut [Option<Query<'_>>],
    ) -> Result<(), Error> {
        let mut open: Vec<&mut Query<'_>> = queries.iter_mut().flatten().collect();
        self.round(
            shard,
            &mut open,
            |query, wire, inquiry, words| query.write_first(wire, inquiry, words),
            |query, wire, ranks| query.read_first(wire, ranks),
        )?;
        let mut choosings: Vec<_> =
            open.into_iter().filter_map(|query| query.choosing.as_mut()).collect();
        self.round(
            shard,
            &mut choosings,
            |choosing, wire, inquiry, words| choosing.write(wire, inquiry, words),
            |choosing, wire, ranks| choosing.read(wire, ranks),
        )
    }

    /// Runs the round for each drawn token's logit and then the round for its rank, and stores the
    /// logprobs and listings beside the tokens.
    fn score(
        &mut self,
        shard: &Shard<'_>,
        scored: &mut [(&mut Query<'_>, &mut Drawn)],
    ) -> Result<(), Error> {
        self.round(
            shard,
            scored,
            |(query, drawn), _, inquiry, words| {
                for scoring in &query.scorings {
                    scoring.write_logit(drawn.token, inquiry, words);
                }
            },
            |(query, _), _, ranks| {
                for scoring in &mut query.scorings {
                    scoring.read_logit(ranks);
                }
            },
        )?;
        self.round(
            shard,
            scored,
            |(query, _), wire, inquiry, words| {
                for scoring in &query.scorings {
                    scoring.write_count(wire, inquiry, words);
                }
            },
            |(query, drawn), _, ranks| {
                for scoring in &mut query.scorings {
                    scoring.finish(ranks, drawn);
                }
            },
        )
    }

    /// Gathers the whole rows of `jobs`, and runs the jobs on `host`.
    fn run_gathered(
        &mut self,
        logits: &Logits<'_>,
        host: &dyn Backend,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        let (rows, jobs) = Job::on_copied_rows(jobs);
        let gathered = self.gather(logits, &rows)?;
        let whole_rows = Logits::f32(&gathered, self.vocab_size).checked(self.vocab_size)?;
        match host.run(&whole_rows, &jobs, goal) {
            Ok(outcomes) => Ok(outcomes),
            Err(error) => {
                // Reading a draft can fail on one rank alone. That rank must stay in step with the
                // others, so it puts the error off and goes on with blank outcomes.
                self.put_off(error);
                Ok(jobs.iter().map(|_| Ok(Drawn::default())).collect())
            }
        }
    }

    /// Runs one round. `write` appends this rank's words for an item, and `read` takes that item's
    /// words from the front of every rank's.
    ///
    /// `write` runs twice for each item. The first pass only collects the [`Inquiry`]'s questions,
    /// so that one launch can answer them all, and its words are thrown away.
    fn round<'a, T>(
        &mut self,
        shard: &Shard<'_>,
        items: &mut [T],
        write: impl Fn(&T, &Self, &mut Inquiry<'a>, &mut Vec<u32>),
        read: impl Fn(&mut T, &Self, &mut [Words<'_>]),
    ) -> Result<(), Error> {
        let mut inquiry = Inquiry::default();
        let mut words = Vec::new();
        for item in &*items {
            write(item, self, &mut inquiry, &mut words);
        }
        if let Err(error) = inquiry.answer(shard) {
            self.put_off(error);
        }
        words.clear();
        for item in &*items {
            write(item, self, &mut inquiry, &mut words);
        }

        let exchanged = self.exchange(&words)?;
        let mut ranks: Vec<Words<'_>> = exchanged.iter().map(|words| Words(words)).collect();
        for item in items {
            read(item, self, &mut ranks);
        }
        Ok(())
    }
}
