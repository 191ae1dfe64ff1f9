//! From tasks to their draws: each task becomes a job, and each job takes the route that it needs.

use sampling_ops::backend::{Few, Goal, Job, split};
use sampling_params::range::MAX_VOCAB_SIZE;

use super::call::Call;
use super::processed::{Ready, Unconditional};
use crate::sequence::{Draws, Moment, Prepared, Task};
use crate::sharded::agreement;
use crate::{Error, RowEdits, RowError};

impl<'a> Call<'a, '_> {
    /// A forward pass leaves none of this code in the caches, and fetching it takes longer than reading
    /// a row. So one task that needs no routing skips the lists that a batch is sorted with.
    #[inline]
    pub(super) fn draw(&mut self, goal: Goal, tasks: &[Task<'_>]) -> Result<Draws, Error> {
        if let ([task], None) = (tasks, &self.wire)
            && !self.is_processed(task)
        {
            let mut prepared = Prepared::default();
            if let Err(error) =
                prepared.fill(task, self.sampler.vocab_size(), || self.width(), self.edits_of(task))
            {
                return Ok(Few::from_buf([Err(error)]));
            }
            let drawn = self.sampler.router.run(&self.logits, &[task.job(&prepared)], goal)?.pop();
            return Ok(drawn.map_or_else(Few::new, |it| Few::from_buf([it.map_err(Into::into)])));
        }
        self.draw_batch(goal, tasks)
    }

    fn edits_of(&self, task: &Task<'_>) -> RowEdits<'a> {
        self.edits.get(task.entry).copied().unwrap_or_default()
    }

    fn is_processed(&self, task: &Task<'_>) -> bool {
        let request = &task.sequence.request;
        let is_changed = !self.sampler.processors.is_empty()
            || task.sequence.has_processors()
            || request.amends_rows;
        is_changed && (!task.only_scores() || request.repairs_rows())
    }

    /// Of the model's rows, with their padding.
    fn width(&self) -> usize {
        let own = self.wire.is_none().then(|| self.logits.columns());
        self.sampler
            .setup
            .padded_size
            .or(own)
            .unwrap_or(0)
            .min(2 * MAX_VOCAB_SIZE)
            .max(self.sampler.vocab_size())
    }

    #[inline(never)]
    fn draw_batch(&mut self, goal: Goal, tasks: &[Task<'_>]) -> Result<Draws, Error> {
        let prepared = self.prepare(tasks);
        let mut ready = self.ready(tasks, &prepared);
        if let Some(wire) = &mut self.wire {
            let jobs = ready.iter_mut().map(|ready| (&mut ready.job, ready.unprocessed.is_some()));
            agreement::on_jobs(wire, jobs.collect(), self.sampler.vocab_size())?;
        }
        self.execute(goal, ready)
    }

    /// Works out each task's masks.
    pub(super) fn prepare<'t>(&self, tasks: &[Task<'t>]) -> Few<Result<Prepared<'t>, RowError>>
    where
        'a: 't,
    {
        let draws_next =
            |task: &&Task<'t>| !task.only_scores() && matches!(task.moment, Moment::Next);
        let drawing = || tasks.iter().filter(draws_next).map(|task| task.sequence);
        if drawing().filter(|sequence| sequence.is_guided()).nth(1).is_some() {
            self.sampler.prepare_masks(drawing());
        }
        let prepare = |task: &Task<'t>| {
            if let Moment::Ahead(_) = task.moment {
                self.sampler.check_ahead(task.sequence)?;
            }
            let mut prepared = Prepared::default();
            prepared
                .fill(task, self.sampler.vocab_size(), || self.width(), self.edits_of(task))
                .map(|()| prepared)
        };
        tasks.iter().map(prepare).collect()
    }

    pub(super) fn ready<'j>(
        &self,
        tasks: &'j [Task<'j>],
        prepared: &'j [Result<Prepared<'j>, RowError>],
    ) -> Few<Ready<'j>>
    where
        'a: 'j,
    {
        let ready = tasks.iter().zip(prepared).map(|(task, prepared)| {
            let (own, only_scores) = (self.edits_of(task).unconditional, task.only_scores());
            let unconditional =
                own.map(Unconditional::Own).or(task.unconditional.map(Unconditional::Row));
            let job = match prepared {
                Err(error) => Err(error.clone()),
                _ if unconditional.is_none()
                    && !only_scores
                    && task.sequence.guidance_scale().is_some() =>
                {
                    Err(RowError::NeedsUnconditional)
                }
                Ok(prepared) => Ok(task.job(prepared)),
            };
            Ready {
                job,
                row: task.row,
                unconditional,
                unprocessed: self.is_processed(task).then_some(task.sequence),
                only_scores,
            }
        });
        ready.collect()
    }

    pub(super) fn execute(&mut self, goal: Goal, ready: Few<Ready<'_>>) -> Result<Draws, Error> {
        // A batch processor gets the rows of failed tasks too.
        let route = |ready: &Ready<'_>| ready.unprocessed.is_none().then_some(ready.job.is_ok());
        split(ready, route, |route, ready| match route {
            None => self.execute_processed(goal, ready),
            Some(false) => Ok(ready.into_iter().filter_map(|it| it.job.err().map(Err)).collect()),
            Some(true) => {
                let jobs: Few<Job<'_>> = ready.into_iter().flat_map(|ready| ready.job).collect();
                let outcomes = match &mut self.wire {
                    Some(wire) => {
                        self.sampler.router.run_sharded(wire, &self.logits, &jobs, goal)?
                    }
                    None => self.sampler.router.run(&self.logits, &jobs, goal)?,
                };
                Ok(outcomes.into_iter().map(|outcome| outcome.map_err(RowError::from)).collect())
            }
        })
    }
}
