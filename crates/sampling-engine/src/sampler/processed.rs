//! Jobs whose rows first go through the caller's processors.
//!
//! A processor is shown a copy of the row as it would reach the masks. The rest of the job then runs on that copy, and
//! a second job on the model's own row finds whatever the request wants to know in raw values.

use candle_core::{DType, Device, Tensor};
use sampling_ops::backend::{DrawKey, Few, Goal, Job, View, Wants, log_softmax};

use super::call::Call;
use crate::callbacks::{Callback, contained};
use crate::sequence::Draws;
use crate::{Error, Logits, RowError, Sequence};

/// A task that has been prepared.
pub(super) struct Ready<'a> {
    /// The task's job, or why it has none.
    pub(super) job: Result<Job<'a>, RowError>,
    /// The task's row of the logits. A batch processor is shown that row even if the task has failed.
    pub(super) row: usize,
    pub(super) sequence: &'a Sequence,
    /// Whether the task's row has to go through the sampler's batch processors or the sequence's own.
    pub(super) has_processors: bool,
}

impl Call<'_, '_> {
    /// Runs the jobs on processed copies of their rows.
    #[inline(never)]
    pub(super) fn execute_processed(
        &mut self,
        goal: Goal,
        mut ready: Few<Ready<'_>>,
    ) -> Result<Draws, Error> {
        let Some(wire) = &mut self.wire else { return self.execute_on_copies(goal, ready) };

        // The caller's closures are shown whole rows, so every rank gathers those.
        let reader_of_row = |ready: &Ready<'_>| Job::plain(ready.row, &[], DrawKey::new(0, 0));
        let jobs: Vec<Job<'_>> =
            ready.iter().map(|ready| ready.job.clone().unwrap_or(reader_of_row(ready))).collect();
        let (rows, moved_jobs) = Job::on_copied_rows(&jobs);
        for (ready, moved) in ready.iter_mut().zip(moved_jobs) {
            ready.row = moved.row;
            if let Ok(job) = &mut ready.job {
                *job = moved;
            }
        }
        let whole = wire.gather(&self.logits.kept_in(&self.computed_rows), &rows)?;

        let count = ready.len();
        let local_call = self.sampler.call(Logits::f32(&whole, self.sampler.vocab_size()), &[]);
        match local_call.and_then(|mut call| call.execute_on_copies(goal, ready)) {
            Ok(draws) => Ok(draws),
            Err(error) => {
                // A closure can fail on one rank alone. That rank goes on with placeholders until the next round,
                // where its error fails the call on every rank.
                wire.put_off(error);
                Ok((0..count).map(|_| Err(RowError::NoToken)).collect())
            }
        }
    }

    fn execute_on_copies(&mut self, goal: Goal, mut ready: Few<Ready<'_>>) -> Result<Draws, Error> {
        let mut copies = self.copy_rows(&mut ready)?;
        if !self.sampler.processors.is_empty() {
            copies = self.run_batch_processors(&copies, &ready)?;
        }
        for (copy, ready) in copies.iter_mut().zip(&mut ready) {
            if ready.sequence.has_processors() && ready.job.is_ok() {
                // Reading back a view would copy all of its backing storage.
                let mut values = copy.force_contiguous()?.to_vec1()?;
                if let Err(error) = ready.sequence.process(&mut values) {
                    ready.job = Err(error);
                }
                *copy = Tensor::new(values, &Device::Cpu)?;
            }
            *copy = copy.to_device(self.logits.device())?;
        }

        let on_copies = ready.iter().enumerate().map(|(row, ready)| {
            let job = ready
                .job
                .clone()
                .map(|job| Job { wants: processed_part(job.wants), ..job.after_start(row) });
            Ready { job, row, sequence: ready.sequence, has_processors: false }
        });
        let mut draws =
            self.sampler.call((&copies).into(), &[])?.execute_jobs(goal, on_copies.collect())?;
        if goal == Goal::Token {
            self.add_raw_values(&mut draws, &ready)?;
        }
        Ok(draws)
    }

    /// An f32 copy of each task's row as it would reach the masks. A task whose row fails on the way gets that error,
    /// and a copy of the model's own row.
    fn copy_rows(&mut self, ready: &mut [Ready<'_>]) -> Result<Vec<Tensor>, Error> {
        let mut copies: Vec<Option<Tensor>> = vec![None; ready.len()];
        let mut indices = Vec::new();
        let mut starts = Vec::new();
        for (index, ready) in ready.iter().enumerate() {
            if let Some(start) = ready.job.as_ref().ok().and_then(Job::start) {
                indices.push(index);
                starts.push(start);
            }
        }
        for (index, outcome) in indices.into_iter().zip(self.run_jobs(&starts, Goal::Row)?) {
            match outcome {
                Ok(drawn) => copies[index] = drawn.row,
                Err(fault) => ready[index].job = Err(fault.into()),
            }
        }

        let unchanged: Vec<usize> =
            (0..ready.len()).filter(|&index| copies[index].is_none()).collect();
        if !unchanged.is_empty() {
            // A batch processor works on the logits' device, and a sequence's own processors on the host.
            let device = if self.sampler.processors.is_empty() {
                &Device::Cpu
            } else {
                self.logits.device()
            };
            let rows: Vec<usize> = unchanged.iter().map(|&index| ready[index].row).collect();
            let gathered = self.logits().gather(&rows, device)?;
            for (place, index) in unchanged.into_iter().enumerate() {
                let mut row = gathered.get(place)?;
                // A beam's processors act on logprobs. Unlike a job, the filter passes a NaN on for them to replace.
                if ready[index].job.as_ref().is_ok_and(|job| job.starts_normalized) {
                    row = log_softmax(&row)?;
                }
                copies[index] = Some(row);
            }
        }
        Ok(copies.into_iter().flatten().collect())
    }

    /// Runs the sampler's batch processors, on the calling thread, and gives the rows that they leave.
    fn run_batch_processors(
        &self,
        rows: &[Tensor],
        ready: &[Ready<'_>],
    ) -> Result<Vec<Tensor>, Error> {
        let sequences: Vec<&Sequence> = ready.iter().map(|ready| ready.sequence).collect();
        let mut batch = Tensor::stack(rows, 0)?;
        for Callback(processor) in &self.sampler.processors {
            let processed =
                contained(|| Ok(processor(&batch, &sequences))).map_err(|panic| {
                    candle_core::Error::msg(format!("a batch processor failed: {panic}"))
                })??;
            if processed.dims() != batch.dims() {
                let expected = format!("{:?}, as it was given", batch.dims());
                return Err(Error::shape("a batch processor's result", processed.dims(), expected));
            }
            batch = processed.to_dtype(DType::F32)?;
        }
        Ok((0..rows.len()).map(|row| batch.get(row)).collect::<Result<_, _>>()?)
    }

    /// Scores each drawn token on the model's own row, if its job wants raw values.
    fn add_raw_values(&mut self, draws: &mut Draws, ready: &[Ready<'_>]) -> Result<(), Error> {
        let mut indices = Vec::new();
        let mut scoring_jobs = Vec::new();
        for (index, (draw, ready)) in draws.iter().zip(ready).enumerate() {
            let (Ok(drawn), Ok(job)) = (draw, &ready.job) else { continue };
            let wants = raw_part(job.wants);
            if wants.is_any() {
                indices.push(index);
                scoring_jobs.push(Job {
                    repairs: job.repairs,
                    ..Job::scoring(job.row, drawn.token, wants)
                });
            }
        }
        let outcomes = self.run_jobs(&scoring_jobs, Goal::Token)?;
        for ((index, job), outcome) in indices.into_iter().zip(scoring_jobs).zip(outcomes) {
            match (outcome, &mut draws[index]) {
                (Ok(raw), Ok(drawn)) => {
                    drawn.raw_logprob = raw.raw_logprob;
                    if job.wants.listing.is_some() {
                        drawn.scores = raw.scores;
                    }
                    if job.wants.entropy.is_some() {
                        drawn.entropy = raw.entropy;
                    }
                }
                (Err(fault), draw) => *draw = Err(fault.into()),
                (Ok(_), Err(_)) => unreachable!("only a token that was drawn is scored"),
            }
        }
        Ok(())
    }
}

/// What a job wants to know of the model's own row.
fn raw_part(wants: Wants<'_>) -> Wants<'_> {
    Wants {
        raw_logprob: wants.raw_logprob,
        listing: wants.listing.filter(|listing| listing.view != View::Processed),
        entropy: wants.entropy.filter(|&view| view != View::Processed),
        ..Wants::default()
    }
}

/// What a job wants to know of the row that it draws from.
fn processed_part(wants: Wants<'_>) -> Wants<'_> {
    Wants {
        raw_logprob: false,
        listing: wants.listing.filter(|listing| listing.view == View::Processed),
        entropy: wants.entropy.filter(|&view| view == View::Processed),
        ..wants
    }
}
