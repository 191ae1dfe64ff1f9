//! Running jobs on a [`Head`](crate::Head)'s logits without computing most of them.
//!
//! A row starts as the lower bound of each logit. [`demand`] follows the job's program on the
//! bounds, and has the true logit put in wherever another value within them could change the
//! result. The kernel then runs as ever.

mod demand;
mod known;

use candle_core::DType;

use super::{Cpu, machine};
use crate::head::HeadRows;
use crate::program::{Backend, Few, Goal, Job, Outcome, Wants, split};
use crate::simd::Source;
use crate::{Error, Head, Logits};
use demand::is_prunable;
use known::{Known, TooMany};

/// From this many rows the plain product, which is then bound by arithmetic and no longer by memory, is as fast.
const PLAIN_FROM_ROWS: usize = 24;
/// From this many rows the plain product of bf16 or f16 weights is as fast as the bounds. The number is higher than
/// for f32, because the product must first widen the weights.
const PLAIN_FROM_ROWS_OF_HALVES: usize = 64;

/// Runs the jobs on the first `columns` logits of their rows: on bounds where it can, and else on the whole product.
pub(super) fn run(
    head_rows: HeadRows<'_>,
    columns: usize,
    jobs: &[Job<'_>],
    goal: Goal,
) -> Result<Few<Outcome>, Error> {
    let outcomes = run_on_bounds(head_rows, columns, jobs, goal)?;
    let tried = jobs.iter().copied().zip(outcomes).collect();
    split(
        tried,
        |(_, outcome)| outcome.is_some(),
        |&is_done, tried| {
            let (jobs, outcomes): (Vec<Job<'_>>, Vec<_>) = tried.into_iter().unzip();
            if is_done {
                return Ok(outcomes.into_iter().flatten().collect());
            }
            let (rows, jobs) = Job::on_copied_rows(&jobs);
            let product = head_rows.whole(&rows, columns)?;
            Cpu.run(&Logits::from(&product).checked(columns)?, &jobs, goal)
        },
    )
}

/// Each job's outcome, or `None` for a job that needs its whole row.
fn run_on_bounds(
    head_rows: HeadRows<'_>,
    columns: usize,
    jobs: &[Job<'_>],
    goal: Goal,
) -> Result<Vec<Option<Outcome>>, Error> {
    let head = head_rows.head;
    let (rows, jobs) = Job::on_copied_rows(jobs);
    let plain_from = if head.is_f32() { PLAIN_FROM_ROWS } else { PLAIN_FROM_ROWS_OF_HALVES };
    // If one row needs all the weights to be read, that reading serves the other rows for little.
    let needs_product = rows.len() >= plain_from || !jobs.iter().all(|job| is_prunable(job, goal));
    if needs_product || head_rows.has_any_whole(&rows) {
        return Ok(vec![None; jobs.len()]);
    }

    let states: Vec<Vec<f32>> =
        Head::select(head_rows.hidden, &rows)?.to_dtype(DType::F32)?.to_vec2()?;
    // Each row reads the weights of its own tokens, so together the rows must not read all the weights many times.
    let budget = columns / (2 + rows.len().isqrt());
    let mut known = Vec::with_capacity(rows.len());
    for (state, bounds) in states.iter().zip(head_rows.take_bounds(&rows, &states, columns)) {
        known.push(bounds.map(|bounds| Known::new(head, state, bounds, columns, budget)));
    }

    let mut outcomes = Vec::with_capacity(jobs.len());
    for job in &jobs {
        outcomes.push(known[job.row].as_mut().and_then(|row| run_job(row, job, goal).ok()));
    }
    for (&row, known) in rows.iter().zip(known) {
        if let Some(known) = known {
            head_rows.keep_bounds(row, known.into_bounds());
        }
    }
    Ok(outcomes)
}

fn run_job(row: &mut Known<'_>, job: &Job<'_>, goal: Goal) -> Result<Outcome, TooMany> {
    // What a job wants to know about its token can be prepared only once the token is known.
    let bare = Job { wants: Wants::default(), ..*job };
    row.prepare(&bare, goal, None)?;
    let outcome = machine::run(Source::F32(row.logits()), None, &bare, goal);
    match outcome {
        Ok(drawn) if goal == Goal::Token && job.wants.is_any() => {
            row.prepare(job, goal, Some(drawn.token))?;
            Ok(machine::run(Source::F32(row.logits()), None, job, goal))
        }
        outcome => Ok(outcome),
    }
}
