//! From tasks to their draws: each task becomes a job, and the router runs the jobs.

use sampling_ops::backend::{Drawn, Few, Goal, Job, Outcome, split};
use sampling_params::range::MAX_VOCAB_SIZE;

use super::call::Call;
use super::processed::Ready;
use crate::sequence::{CallInputs, Draws, Moment, Prepared, Task};
use crate::sharded::agreement;
use crate::{Error, RowError};

impl<'a> Call<'a, '_> {
    /// Runs the tasks, and gives a result for each.
    #[inline]
    pub(super) fn draw(&mut self, goal: Goal, tasks: &[Task<'_>]) -> Result<Draws, Error> {
        match tasks {
            [task] if self.can_draw_alone(task) => {
                Ok(Few::from_buf([self.draw_alone(goal, task)?]))
            }
            _ => self.draw_batch(goal, tasks),
        }
    }

    /// Whether [`draw_alone`](Self::draw_alone) can run the task.
    #[inline]
    pub(super) fn can_draw_alone(&self, task: &Task<'_>) -> bool {
        self.wire.is_none() && !self.has_processors(task) && !self.is_given(task)
    }

    /// Runs a call's only task. The outer error fails the call.
    ///
    /// A forward pass leaves none of this code in the caches, and fetching it takes longer than reading a row. So a
    /// single task skips the lists that a batch is sorted with.
    #[inline(always)]
    pub(super) fn draw_alone(
        &self,
        goal: Goal,
        task: &Task<'_>,
    ) -> Result<Result<Drawn, RowError>, Error> {
        let mut prepared = Prepared::default();
        if let Err(error) = prepared.fill(task, self.inputs_of(task.entry)) {
            return Ok(Err(error));
        }
        let mut outcomes = self.sampler.router.run(&self.logits(), &[task.job(&prepared)], goal)?;
        let Some(outcome) = outcomes.pop() else { unreachable!("the router answers every job") };
        Ok(outcome.map_err(RowError::from))
    }

    /// What a draw with the edits at this index takes from the call.
    #[inline]
    pub(super) fn inputs_of(&self, entry: usize) -> CallInputs<'a> {
        CallInputs {
            vocab_size: self.sampler.vocab_size(),
            width: self.width(),
            edits: self.edits.get(entry).copied().unwrap_or_default(),
        }
    }

    /// The width of the model's rows, with their padding.
    #[inline]
    pub(super) fn width(&self) -> usize {
        // One rank's columns say nothing about the padding of the whole rows.
        let own_width = if self.wire.is_none() { self.logits.columns() } else { 0 };
        // The upper limit bounds the memory of a green list.
        let width = self.sampler.setup.padded_size.unwrap_or(own_width).min(2 * MAX_VOCAB_SIZE);
        width.max(self.sampler.vocab_size())
    }

    /// Whether the caller's processors change the task's row. They never see a row that is only scored.
    #[inline]
    fn has_processors(&self, task: &Task<'_>) -> bool {
        let has_any = !self.sampler.processors.is_empty() || task.sequence.has_processors();
        has_any && !task.only_scores()
    }

    /// Whether the caller's edits give the task its token.
    #[inline]
    pub(super) fn is_given(&self, task: &Task<'_>) -> bool {
        self.edits.get(task.entry).is_some_and(|edits| edits.token.is_some())
    }

    #[inline(never)]
    fn draw_batch(&mut self, goal: Goal, tasks: &[Task<'_>]) -> Result<Draws, Error> {
        let prepared = self.prepare(tasks);
        let mut ready = self.ready(tasks, &prepared);
        if let Some(wire) = &mut self.wire {
            let jobs = ready.iter_mut().map(|ready| (&mut ready.job, ready.has_processors));
            agreement::on_jobs(wire, jobs.collect(), self.sampler.vocab_size())?;
        }
        let mut draws = self.execute(goal, ready)?;
        for (task, drawn) in tasks.iter().zip(&mut draws) {
            if let Ok(drawn) = drawn {
                drawn.is_given = self.is_given(task);
            }
        }
        Ok(draws)
    }

    /// Works out each task's masks and effects.
    pub(super) fn prepare<'t>(&self, tasks: &[Task<'t>]) -> Few<Result<Prepared<'t>, RowError>>
    where
        'a: 't,
    {
        let draws_next =
            |task: &&Task<'t>| !task.only_scores() && matches!(task.moment, Moment::Next);
        let drawing = || tasks.iter().filter(draws_next).map(|task| task.sequence);
        // A grammar's mask can take longer than the rest of a step, so two or more are made in parallel.
        if drawing().filter(|sequence| sequence.is_constrained()).nth(1).is_some() {
            self.sampler.prepare_masks(drawing());
        }
        let prepare = |task: &Task<'t>| {
            if let Moment::Ahead(_) = task.moment {
                self.sampler.check_ahead(task.sequence)?;
            }
            let mut prepared = Prepared::default();
            prepared.fill(task, self.inputs_of(task.entry))?;
            Ok(prepared)
        };
        tasks.iter().map(prepare).collect()
    }

    /// Makes each task's job from what [`prepare`](Self::prepare) has worked out for it.
    pub(super) fn ready<'j>(
        &self,
        tasks: &'j [Task<'j>],
        prepared: &'j [Result<Prepared<'j>, RowError>],
    ) -> Few<Ready<'j>> {
        let ready = tasks.iter().zip(prepared).map(|(task, prepared)| Ready {
            job: match prepared {
                Ok(prepared) => Ok(task.job(prepared)),
                Err(error) => Err(error.clone()),
            },
            row: task.row,
            sequence: task.sequence,
            has_processors: self.has_processors(task),
        });
        ready.collect()
    }

    /// Runs the jobs, after the caller's processors for those that have any.
    pub(super) fn execute(&mut self, goal: Goal, ready: Few<Ready<'_>>) -> Result<Draws, Error> {
        split(
            ready,
            |ready| ready.has_processors,
            |&has_processors, ready| {
                if has_processors {
                    self.execute_processed(goal, ready)
                } else {
                    self.execute_jobs(goal, ready)
                }
            },
        )
    }

    /// Runs the jobs on the call's own logits. A task that has no job keeps its error.
    pub(super) fn execute_jobs(
        &mut self,
        goal: Goal,
        ready: Few<Ready<'_>>,
    ) -> Result<Draws, Error> {
        let jobs: Few<Job<'_>> =
            ready.iter().filter_map(|ready| ready.job.as_ref().ok().copied()).collect();
        let mut outcomes = self.run_jobs(&jobs, goal)?.into_iter();
        let result_of = |ready: Ready<'_>| {
            ready.job?;
            let Some(outcome) = outcomes.next() else {
                unreachable!("the router answers every job")
            };
            outcome.map_err(RowError::from)
        };
        Ok(ready.into_iter().map(result_of).collect())
    }

    pub(super) fn run_jobs(&mut self, jobs: &[Job<'_>], goal: Goal) -> Result<Few<Outcome>, Error> {
        let router = &self.sampler.router;
        let logits = self.logits.kept_in(&self.computed_rows);
        match &mut self.wire {
            Some(wire) if !jobs.is_empty() => router.run_sharded(wire, &logits, jobs, goal),
            _ => router.run(&logits, jobs, goal),
        }
    }
}
