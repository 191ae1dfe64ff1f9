//! Sampling in two halves, so that the next forward pass need not wait for the host.
//!
//! The first half queues the draws on the logits' device, and returns a tensor of the tokens that the model can read at
//! once. The second half waits for the device, checks that the sequences still stand where they were expected to, and
//! makes the samples.

mod batch;
mod draft;
mod groups;
mod into;
mod rows;
mod verify;

use std::fmt;
use std::sync::Arc;

use candle_core::Tensor;
use sampling_ops::backend::{DrawKey, Drawn, Few, Goal, Job, Submitted, Token, split};
use sampling_params::require;

use super::call::{Call, Decision, TaskCounts};
use super::processed::Ready;
use crate::request::Request;
use crate::sequence::{Draws, Task};
use crate::sharded::agreement;
use crate::{Error, RowError, Sequence};
pub use batch::PendingBatch;
pub use draft::PendingDraft;
pub use groups::PendingGroups;
pub use rows::Pending;
pub use verify::PendingVerification;

/// What the tensor of tokens holds for a row that has no token, so that a model can still read it.
const PLACEHOLDER: Token = Token::Known(0);

/// Where a sequence must stand when its queued draw is waited for. A draw for any other state would be stale.
struct Stamp {
    /// The noise that the token is drawn with.
    key: DrawKey,
    /// The compiled settings. They are compared by address, so any `set_params` makes the draw stale.
    request: Arc<Request>,
    /// How long the output was when the draw was submitted.
    output_len: usize,
    /// The fingerprint of the history at that length.
    fingerprint: u64,
}

impl Stamp {
    /// The stamp of a draw that `sequence` makes after `steps` more tokens, which are not known yet.
    fn after(steps: usize, sequence: &Sequence) -> Self {
        let output_len = sequence.output().len();
        Self {
            key: sequence.key_after(steps),
            request: sequence.request().clone(),
            output_len,
            fingerprint: sequence.fingerprint_at(output_len),
        }
    }

    /// Fails unless the stamped draw is the next draw of `sequence`.
    fn check(&self, sequence: &Sequence) -> Result<(), RowError> {
        let has_history = self.output_len <= sequence.output().len()
            && sequence.fingerprint_at(self.output_len) == self.fingerprint;
        let is_fresh = has_history
            && self.key == sequence.key_after(0)
            && Arc::ptr_eq(&self.request, sequence.request());
        if is_fresh { Ok(()) } else { Err(RowError::StaleSample) }
    }

    /// Returns the `draws` of a sequence that may have been ahead, unless it does not stand where they expect.
    fn check_draws(
        &self,
        sequence: &Sequence,
        draws: Result<Draws, RowError>,
    ) -> Result<Draws, RowError> {
        let draws = draws?;
        // A row that was refused for being ahead says so, wherever its sequence stands.
        let was_refused = matches!(draws[..], [Err(RowError::NeedsLastToken { .. })]);
        if !was_refused && let Err(stale) = self.check(sequence) {
            // A sequence that runs ahead can end before it reaches this draw, and that is the more useful error.
            sequence.check_unfinished()?;
            return Err(stale);
        }
        Ok(draws)
    }
}

/// For each task, its result if the host already has it, or `None` if its job is queued on the device.
type EarlyResults = Few<Option<Result<Drawn, RowError>>>;

/// The tasks of a call that has been submitted and not yet waited for.
struct InFlight {
    counts: TaskCounts,
    results: EarlyResults,
    /// The jobs on the device: one for each `None` in `results`, in the same order.
    queued: Submitted,
    /// For each task, whether the caller's edits have given it its token.
    are_given: Few<bool>,
}

impl InFlight {
    /// Waits for the device, and gives the results of each owner's tasks.
    ///
    /// `found` is how many owners the caller has come back with, and `field` names that number in an error.
    fn wait(
        self,
        field: &str,
        found: usize,
    ) -> Result<impl Iterator<Item = Result<Draws, RowError>> + use<>, Error> {
        let submitted = self.counts.len();
        require!(found == submitted, field, found, "{submitted}, as were submitted");
        let outcomes = (self.queued.wait)()?;
        let mut from_device = outcomes.into_iter().map(|outcome| outcome.map_err(RowError::from));
        let results =
            self.results.into_iter().filter_map(move |early| early.or_else(|| from_device.next()));
        let mut draws =
            results.zip(self.are_given).map(|(drawn, is_given)| Ok(Drawn { is_given, ..drawn? }));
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
    /// Queues the tasks on the device, except for those that have to be drawn at once.
    ///
    /// `tokens` lists the elements of the tensor of tokens. In it, a [`Token::OfJob`] holds the index of a *task*.
    /// With [`Goal::Row`] it must be empty, and the call must not be sharded.
    fn queue(
        &mut self,
        goal: Goal,
        tasks: &[Task<'_>],
        counts: TaskCounts,
        tokens: Few<Token>,
    ) -> Result<InFlight, Error> {
        if self.wire.is_some() {
            return self.draw_on_every_rank(tasks, counts, tokens);
        }
        let target = if goal == Goal::Token { self.target_for(tokens.len())? } else { None };
        let router = &self.sampler.router;
        let logits = self.logits;
        let prepared = self.prepare(tasks);

        // The rows that need the host are drawn first, so that the device can be given their tokens too.
        let can_queue = |ready: &Ready<'_>| {
            !ready.has_processors
                && ready.job.as_ref().is_ok_and(|job| router.can_submit(job, &logits))
        };
        let mut jobs = Few::new();
        let results = split(self.ready(tasks, &prepared), can_queue, |&can_queue, ready| {
            if can_queue {
                jobs.extend(ready.into_iter().flat_map(|ready| ready.job));
                Ok(jobs.iter().map(|_| None).collect())
            } else {
                let draws = self.execute(goal, ready)?;
                Ok::<_, Error>(draws.into_iter().map(Some).collect())
            }
        })?;
        let queued = self.submit_jobs(&jobs, goal, &results, (tokens, target.as_ref()))?;
        let are_given = tasks.iter().map(|task| self.is_given(task)).collect();
        Ok(InFlight { counts, results, queued, are_given })
    }

    /// Stands in for [`queue`](Self::queue) in a sharded call. The ranks' rounds go through the host, so every token is
    /// known by their end, and all that is left for the device is the tensor of tokens.
    fn draw_on_every_rank(
        &mut self,
        tasks: &[Task<'_>],
        counts: TaskCounts,
        tokens: Few<Token>,
    ) -> Result<InFlight, Error> {
        let mut draws = self.draw(Goal::Token, tasks)?;
        self.agree_on_draws(&mut draws)?;
        let results = draws.into_iter().map(Some).collect();
        let queued = self.submit_jobs(&[], Goal::Token, &results, (tokens, None))?;
        // The upload of the tokens can fail on one rank alone. An empty round lets the others hear of that.
        self.agree_on_draws(&mut [])?;
        let are_given = tasks.iter().map(|task| self.is_given(task)).collect();
        Ok(InFlight { counts, results, queued, are_given })
    }

    /// Gives the router `jobs`, which are those of the tasks with no result yet. Each of `tokens` that names a task is
    /// first changed to that task's token if it is known, and otherwise to the index of that task's job. The tokens
    /// go into `target` if there is one.
    fn submit_jobs(
        &self,
        jobs: &[Job<'_>],
        goal: Goal,
        results: &EarlyResults,
        (mut tokens, target): (Few<Token>, Option<&Tensor>),
    ) -> Result<Submitted, Error> {
        let mut token_of_task: Few<Token> = Few::with_capacity(results.len());
        let mut next_job = 0;
        for result in results {
            match result {
                Some(Ok(drawn)) => token_of_task.push(Token::Known(drawn.token)),
                Some(Err(_)) => token_of_task.push(PLACEHOLDER),
                None => {
                    token_of_task.push(Token::OfJob(next_job));
                    next_job += 1;
                }
            }
        }
        for token in &mut tokens {
            if let Token::OfJob(task) = *token {
                *token = token_of_task[task];
            }
        }
        self.sampler.router.submit(&self.logits(), jobs, goal, (&tokens, target))
    }

    /// In a sharded call, fails each draw that does not have the same token on every rank.
    fn agree_on_draws(&mut self, draws: &mut [Result<Drawn, RowError>]) -> Result<(), Error> {
        match &mut self.wire {
            Some(wire) => agreement::on_tokens(wire, draws, Drawn::tokens),
            None => Ok(()),
        }
    }
}
