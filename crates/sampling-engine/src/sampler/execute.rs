//! From tasks to their draws: each task becomes a job, and each job takes the route that it needs.

use candle_core::{DType, Device, Tensor};
use sampling_ops::backend::{Drawn, Few, Goal, Job, View, Wants, log_softmax, split};

use super::call::Call;
use crate::callbacks::contained;
use crate::sequence::{Draws, Moment, Prepared, Task};
use crate::sharded::agreement;
use crate::{Error, Logits, RowEdits, RowError, Sequence};

/// A task's job, or why it has none.
pub(super) struct Ready<'a> {
    pub(super) job: Result<Job<'a>, RowError>,
    row: usize,
    /// The sequence, if processors have yet to see its row.
    pub(super) unprocessed: Option<&'a Sequence>,
}

impl<'a> Call<'a, '_> {
    /// A forward pass leaves none of this code in the caches, and fetching it takes longer than reading
    /// a row. So one task that needs no routing skips the lists that a batch is sorted with.
    #[inline]
    pub(super) fn draw(&mut self, goal: Goal, tasks: &[Task<'_>]) -> Result<Draws, Error> {
        if let ([task], None) = (tasks, &self.wire)
            && !self.is_processed(task)
        {
            let mut prepared = Prepared::default();
            if let Err(error) = prepared.fill(task, self.sampler.vocab_size(), self.edits_of(task))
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
        (!self.sampler.processors.is_empty() || task.sequence.has_processors())
            && !task.only_scores()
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
            prepared.fill(task, self.sampler.vocab_size(), self.edits_of(task)).map(|()| prepared)
        };
        tasks.iter().map(prepare).collect()
    }

    pub(super) fn ready<'j>(
        &self,
        tasks: &'j [Task<'j>],
        prepared: &'j [Result<Prepared<'j>, RowError>],
    ) -> Few<Ready<'j>> {
        let ready = tasks.iter().zip(prepared).map(|(task, prepared)| Ready {
            job: prepared.as_ref().map(|prepared| task.job(prepared)).map_err(RowError::clone),
            row: task.row,
            unprocessed: self.is_processed(task).then_some(task.sequence),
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

    /// Runs the jobs on processed copies of their rows.
    #[inline(never)]
    fn execute_processed(&mut self, goal: Goal, ready: Few<Ready<'_>>) -> Result<Draws, Error> {
        let rows: Vec<usize> = ready.iter().map(|ready| ready.row).collect();
        let Some(wire) = &mut self.wire else { return self.execute_copies(goal, rows, ready) };

        // The caller's closures see whole rows, and can fail on one rank alone.
        let (whole, count) = (wire.gather(&self.logits, &rows)?, rows.len());
        let call = self.sampler.call(Logits::f32(&whole, self.sampler.vocab_size()), &[]);
        Ok(call
            .and_then(|call| call.execute_copies(goal, (0..count).collect(), ready))
            .unwrap_or_else(|error| {
                wire.put_off(error);
                (0..count).map(|_| Err(RowError::NoToken)).collect()
            }))
    }

    fn execute_copies(
        &self,
        goal: Goal,
        rows: Vec<usize>,
        mut ready: Few<Ready<'_>>,
    ) -> Result<Draws, Error> {
        let (sampler, processed) = (self.sampler, self.process(&rows, &mut ready)?);
        let wants: Vec<Wants<'_>> = ready
            .iter()
            .map(|it| it.job.as_ref().map(|job| job.wants).unwrap_or_default())
            .collect();
        let draws = sampler.call((&processed).into(), &[])?.execute(goal, ready)?;

        // Raw values are the model's own, so they come from the original rows.
        let needs_raw = |(draw, (_, wants)): &(Result<Drawn, RowError>, (usize, Wants<'_>))| {
            goal == Goal::Token && draw.is_ok() && wants.raw_logprob
        };
        let draws = draws.into_iter().zip(rows.into_iter().zip(wants)).collect();
        split(draws, needs_raw, |&needs_raw, draws| {
            let (draws, sources): (Draws, Vec<(usize, Wants<'_>)>) = draws.into_iter().unzip();
            if !needs_raw {
                return Ok(draws);
            }
            let jobs = draws.iter().flatten().zip(sources).map(|(drawn, (row, wants))| {
                let listing = wants.listing.filter(|listing| listing.view != View::Processed);
                let wants = Wants { listing, untruncated_logprob: false, ..wants };
                Job::scoring(row, drawn.token, wants)
            });
            let raw = sampler.router.run(&self.logits, &Vec::from_iter(jobs), goal)?;
            let amended = draws.into_iter().flatten().zip(raw).map(|(drawn, raw)| {
                let Drawn { raw_logprob, scores, .. } = raw?;
                Ok(Drawn { raw_logprob, scores: scores.or(drawn.scores), ..drawn })
            });
            Ok(amended.collect())
        })
    }

    /// The processed copy of each of `rows`, at which the jobs then point. The closures run here, on
    /// the calling thread, as they must not on candle's pool.
    fn process(&self, rows: &[usize], ready: &mut [Ready<'_>]) -> Result<Vec<Tensor>, Error> {
        let (device, batch_processors) = (self.logits.device(), &self.sampler.processors);
        let sequences: Vec<&Sequence> =
            ready.iter_mut().flat_map(|it| it.unprocessed.take()).collect();
        let mut copies = Vec::new();
        for (&row, sequence) in rows.iter().zip(&sequences) {
            let copy = self
                .logits
                .gather(&[row], if batch_processors.is_empty() { &Device::Cpu } else { device })?;
            // Like the masks, a beam's processors act on its logprobs.
            copies.push(if sequence.request.is_beam() { log_softmax(&copy)? } else { copy });
        }
        if !batch_processors.is_empty() {
            let mut batch = Tensor::cat(&copies, 0)?;
            for processor in batch_processors {
                let processed =
                    contained(|| Ok(processor.0(&batch, &sequences))).map_err(|panic| {
                        candle_core::Error::msg(format!("a batch processor failed: {panic}"))
                    })??;
                if processed.dims() != batch.dims() {
                    let (name, given) = ("a batch processor's result", batch.dims());
                    let expected = format!("{given:?}, as it was given");
                    return Err(Error::shape(name, processed.dims(), expected));
                }
                batch = processed.to_dtype(DType::F32)?;
            }
            copies = (0..rows.len()).map(|row| batch.get(row)).collect::<Result<_, _>>()?;
        }
        for (row, (copy, Ready { job, .. })) in copies.iter_mut().zip(ready).enumerate() {
            if sequences[row].has_processors() {
                // Reading back a view would copy all of its backing storage.
                let mut values = copy.force_contiguous()?.flatten_all()?.to_vec1()?;
                *job =
                    job.clone().and_then(|job| sequences[row].process(&mut values).map(|()| job));
                *copy = Tensor::new(values, device)?;
            }
            job.iter_mut().for_each(|job| (job.row, job.starts_normalized) = (row, false));
        }
        Ok(copies)
    }
}
