//! Sampling in two halves, so that the next forward pass need not wait for the host.

mod batch;
mod groups;
mod rows;

use std::fmt;
use std::sync::Arc;

use sampling_ops::backend::{DrawKey, Drawn, Few, Goal, Submitted, Token, split};
use sampling_params::require;

use super::call::{Call, Decision, TaskCounts};
use super::processed::Ready;
use crate::request::Request;
use crate::sequence::{Draws, Task};
use crate::sharded::agreement;
use crate::{Error, RowError, Sequence};
pub use batch::PendingBatch;
pub use groups::PendingGroups;
pub use rows::Pending;

/// What must not change between the two halves.
struct Stamp {
    key: DrawKey,
    request: Arc<Request>,
    /// How long the output was, and the history's fingerprint there.
    history: (usize, u64),
}

impl Stamp {
    /// Of a sequence as it will stand after `steps` more tokens.
    fn after(steps: usize, sequence: &Sequence) -> Self {
        let history = (sequence.output().len(), sequence.fingerprint_at(sequence.output().len()));
        Self { key: sequence.key_after(steps), request: sequence.request().clone(), history }
    }

    fn check(&self, sequence: &Sequence) -> Result<(), RowError> {
        let (length, fingerprint) = self.history;
        let has_history =
            length <= sequence.output().len() && sequence.fingerprint_at(length) == fingerprint;
        let is_fresh = has_history
            && self.key == sequence.key_after(0)
            && Arc::ptr_eq(&self.request, sequence.request());
        if is_fresh { Ok(()) } else { Err(RowError::StaleSample) }
    }
}

/// Tasks that have been queued.
struct InFlight {
    counts: TaskCounts,
    /// Each task's result, unless the device has it.
    results: Few<Option<Result<Drawn, RowError>>>,
    queued: Submitted,
}

impl InFlight {
    /// Each owner's results. `found` is how many owners the caller has come back with.
    fn wait(
        self,
        field: &str,
        found: usize,
    ) -> Result<impl Iterator<Item = Result<Draws, RowError>> + use<>, Error> {
        let submitted = self.counts.len();
        require!(found == submitted, field, found, "{submitted}, as were submitted");
        let mut outcomes =
            (self.queued.wait)()?.into_iter().map(|outcome| outcome.map_err(RowError::from));
        let mut draws =
            self.results.into_iter().filter_map(move |result| result.or_else(|| outcomes.next()));
        Ok(self.counts.into_iter().map(move |count| Ok(draws.by_ref().take(count?).collect())))
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight")
            .field("tokens", &self.queued.tokens.elem_count())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stamp").finish_non_exhaustive()
    }
}

impl Call<'_, '_> {
    /// Queues the tasks. Here a token [of a job](Token::OfJob) has the index of its task.
    fn queue(
        &mut self,
        tasks: &[Task<'_>],
        counts: TaskCounts,
        mut tokens: Few<Token>,
    ) -> Result<InFlight, Error> {
        let router = &self.sampler.router;
        let logits = self.logits;
        let prepared = if self.wire.is_none() { self.prepare(tasks) } else { Few::new() };
        let mut jobs = Few::new();
        let results: Few<_> = if self.wire.is_some() {
            // The ranks' rounds go through the host, so every token is known by their end.
            let mut draws = self.draw(Goal::Token, tasks)?;
            self.agree(&mut draws)?;
            draws.into_iter().map(Some).collect()
        } else {
            // The tokens cannot wait to see which rows need the host, so any that might are drawn first.
            let is_queued = |ready: &Ready<'_>| {
                !ready.has_processors
                    && ready.job.as_ref().is_ok_and(|job| router.can_submit(job, &logits))
            };
            split(self.ready(tasks, &prepared), is_queued, |&is_queued, ready| {
                if !is_queued {
                    return self
                        .execute(Goal::Token, ready)
                        .map(|draws| draws.into_iter().map(Some).collect());
                }
                jobs.extend(ready.into_iter().flat_map(|ready| ready.job));
                Ok(jobs.iter().map(|_| None).collect())
            })?
        };

        let mut numbers = 0..;
        let of_task = |result: &Option<Result<Drawn, RowError>>| match result {
            Some(drawn) => Token::Known(drawn.as_ref().map_or(0, |drawn| drawn.token)),
            None => Token::OfJob(numbers.next().unwrap_or_default()),
        };
        let of_tasks: Few<Token> = results.iter().map(of_task).collect();
        for token in &mut tokens {
            if let Token::OfJob(task) = *token {
                *token = of_tasks[task];
            }
        }
        let queued = router.submit(&self.logits(), &jobs, &tokens)?;
        // The upload can fail on one rank alone.
        self.agree(&mut [])?;
        Ok(InFlight { counts, results, queued })
    }

    fn agree(&mut self, draws: &mut [Result<Drawn, RowError>]) -> Result<(), Error> {
        self.wire.as_mut().map_or(Ok(()), |wire| agreement::on_tokens(wire, draws, Drawn::tokens))
    }
}
