//! The CPU kernel: one row of logits, read in place, to one token.
//!
//! One pass takes the maximum of each block of 256 tokens ([`blocks`]). A block holds no logit above
//! its maximum, and weighs at most 256 times what that does, so later work can rule out most blocks
//! without reading them again. A truncation leaves a short list ([`candidates`]), on which the
//! remaining stages run. [`row`] hides which of the two forms a row has, [`race`] draws from either,
//! and [`machine`] runs a job's program on it. [`bounded`] makes that row from hidden states, and
//! [`filtering`] runs a filter's program on it.

mod blocks;
mod bounded;
mod candidates;
mod entries;
mod filtering;
mod machine;
mod nucleus;
mod race;
mod rank;
mod row;
mod sorted;

use candle_core::{Device, Tensor};

use crate::program::{Backend, Drawn, Few, Goal, Job, Outcome, Primitive, SecondRow};
use crate::simd::Source;
use crate::{Error, Logits, threads};

/// With fewer logits than this in the batch, waking another thread takes longer than the work.
const PARALLEL_FROM_LOGITS: usize = 1 << 18;

/// The CPU kernel. The rows that it needs from another device are copied over first.
#[derive(Clone, Copy, Debug)]
pub struct Cpu;

impl Backend for Cpu {
    fn supports(&self, _: Primitive) -> bool {
        true
    }

    #[inline]
    fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        if !is_readable(logits) {
            return run_on_copy(logits, jobs, goal);
        }
        if let [job @ Job { second_row: None, .. }] = jobs {
            let outcome = logits.with_row(job.row, |row| machine::run(row, None, job, goal));
            return Ok(Few::from_buf([outcome]));
        }
        run_batch(logits, jobs, goal)
    }
}

/// Whether the kernel can read the rows where they lie.
#[inline]
fn is_readable(logits: &Logits<'_>) -> bool {
    logits.device().is_cpu() && logits.is_dense()
}

#[inline(never)]
fn run_on_copy(logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal) -> Result<Few<Outcome>, Error> {
    if let Some(head_rows) = logits.as_head()
        && logits.device().is_cpu()
    {
        return bounded::run(head_rows, logits.vocab_size(), jobs, goal);
    }
    let (rows, jobs) = Job::on_copied_rows(jobs);
    let copy = logits.copy(&rows)?.to_device(&Device::Cpu)?;
    let mut outcomes = Cpu.run(&Logits::from(&copy).checked(logits.vocab_size())?, &jobs, goal)?;
    for drawn in outcomes.iter_mut().flatten() {
        if let Some(row) = &mut drawn.row {
            *row = row.to_device(logits.device())?;
        }
    }
    Ok(outcomes)
}

/// Runs jobs on [readable](is_readable) logits, and spreads them over threads if that pays.
#[inline(never)]
fn run_batch(logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal) -> Result<Few<Outcome>, Error> {
    let vocab_size = logits.vocab_size();
    // A GPU's tensor must be read on the thread that made it, so these copies come before the threads start.
    let mut separate_rows = Vec::with_capacity(jobs.len());
    for job in jobs {
        separate_rows.push(match job.second_row {
            Some(SecondRow::Separate(row)) => Some(readable_row(row, vocab_size)?),
            _ => None,
        });
    }
    let mut tasks = Vec::with_capacity(jobs.len());
    for (job, separate) in jobs.iter().zip(&separate_rows) {
        let second_row = match (job.second_row, separate) {
            (Some(SecondRow::InBatch(row)), _) => Some((*logits, row)),
            (_, Some(row)) => Some((Logits::from(row).checked(vocab_size)?, 0)),
            _ => None,
        };
        tasks.push((job, second_row));
    }
    let run = |(job, second_row): &(&Job<'_>, Option<(Logits<'_>, usize)>)| {
        let run_with = |second: Option<Source<'_>>| {
            logits.with_row(job.row, |row| machine::run(row, second, job, goal))
        };
        match second_row {
            Some((rows, row)) => rows.with_row(*row, |second| run_with(Some(second))),
            None => run_with(None),
        }
    };

    let movable = jobs.iter().filter(|job| can_move(job)).count();
    let is_parallel = movable > 1 && movable.saturating_mul(vocab_size) >= PARALLEL_FROM_LOGITS;
    let mut outcomes = vec![Ok(Drawn::default()); jobs.len()];
    if is_parallel {
        let shared = tasks.iter().zip(&mut outcomes).filter(|((job, _), _)| can_move(job));
        threads::for_each(shared, |(task, outcome)| *outcome = run(task));
    }
    for (task, outcome) in tasks.iter().zip(&mut outcomes) {
        if !(is_parallel && can_move(task.0)) {
            *outcome = run(task);
        }
    }
    Ok(outcomes.into())
}

/// Whether a job can run on another thread than the caller's. One that has a stage of the caller's cannot: the stage
/// may use candle, whose pool cannot be entered from one of its own jobs.
fn can_move(job: &Job<'_>) -> bool {
    job.custom.is_empty()
}

/// One row of logits itself if it is [readable](is_readable), and otherwise a copy that is.
fn readable_row(row: &Tensor, vocab_size: usize) -> Result<Tensor, Error> {
    let logits = Logits::from(row).checked(vocab_size)?;
    if is_readable(&logits) {
        return Ok(row.clone());
    }
    Ok(logits.copy(&[0])?.to_device(&Device::Cpu)?)
}
