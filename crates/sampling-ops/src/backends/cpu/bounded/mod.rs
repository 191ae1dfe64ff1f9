//! Running jobs on a [`Head`]'s logits without computing most of them.
//!
//! A row starts as the lower bound of each logit. [`needs`] follows the job's program on the bounds, and has
//! the true logit put in wherever another value within them could change the result. The kernel then runs as ever.

mod needs;

use candle_core::{DType, Tensor};

use super::{Cpu, machine};
use crate::head::Bounds;
use crate::program::{Backend, Few, Goal, Job, Outcome, Wants, split};
use crate::simd::Source;
use crate::{Error, Head, Logits};
use needs::{Known, TooMany, is_prunable};

/// From this many rows the plain product, which is bound by arithmetic and no longer by memory, is as fast.
/// Half weights must first be widened for it.
const PLAIN_FROM_ROWS: usize = 24;
const PLAIN_FROM_ROWS_OF_HALVES: usize = 64;

pub(super) fn run(
    head: &Head,
    hidden: &Tensor,
    columns: usize,
    jobs: &[Job<'_>],
    goal: Goal,
) -> Result<Few<Outcome>, Error> {
    let (rows, on_rows) = Job::on_copied_rows(jobs);
    let mut outcomes: Vec<Option<Outcome>> = vec![None; jobs.len()];
    // If one row needs all the weights to be read, that reading serves the others for little.
    let plain_from = if head.is_f32() { PLAIN_FROM_ROWS } else { PLAIN_FROM_ROWS_OF_HALVES };
    if rows.len() < plain_from && jobs.iter().all(|job| is_prunable(job, goal)) {
        let states: Vec<Vec<f32>> = Head::select(hidden, &rows)?.to_dtype(DType::F32)?.to_vec2()?;
        let bounds = head.bounds(&Vec::from_iter(states.iter().map(Vec::as_slice)), columns);
        // Rows read their own weights, so together they must not read them all many times.
        let budget = columns / (2 + rows.len().isqrt());
        let known = |(state, bounds): (_, Option<Bounds>)| {
            Some(Known::new(head, state, bounds?, columns, budget))
        };
        let mut known: Vec<Option<Known<'_>>> =
            states.iter().map(Vec::as_slice).zip(bounds).map(known).collect();
        for (job, outcome) in on_rows.iter().zip(&mut outcomes) {
            *outcome = known[job.row].as_mut().and_then(|row| run_job(row, job, goal).ok());
        }
        let is_settled = |row: &usize| {
            on_rows.iter().zip(&outcomes).all(|(job, it)| job.row != *row || it.is_some())
        };
        head.count((0..rows.len()).filter(is_settled).count(), 0);
    }
    split(
        jobs.iter().copied().zip(outcomes).collect(),
        |(_, outcome)| outcome.is_some(),
        |&is_done, tried| {
            let (jobs, outcomes): (Vec<Job<'_>>, Vec<_>) = tried.into_iter().unzip();
            if is_done {
                return Ok(outcomes.into_iter().flatten().collect());
            }
            let (rows, jobs) = Job::on_copied_rows(&jobs);
            Cpu.run(
                &Logits::from(&head.product(hidden, &rows, columns)?).checked(columns)?,
                &jobs,
                goal,
            )
        },
    )
}

fn run_job(row: &mut Known<'_>, job: &Job<'_>, goal: Goal) -> Result<Outcome, TooMany> {
    // What a job wants to know about its token can be prepared only once that is known.
    let bare = Job { wants: Wants::default(), ..*job };
    row.prepare(&bare, goal, None)?;
    let outcome = machine::run(Source::F32(row.logits()), &bare, goal);
    match outcome {
        Ok(drawn) if goal == Goal::Token && job.wants.is_any() => {
            row.prepare(job, goal, Some(drawn.token))?;
            Ok(machine::run(Source::F32(row.logits()), job, goal))
        }
        outcome => Ok(outcome),
    }
}
