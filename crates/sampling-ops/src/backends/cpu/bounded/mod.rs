//! Running jobs on a [`Head`](crate::Head)'s logits without computing most of them.
//!
//! A row starts as an upper bound on each logit. [`plan`] says what a job's program needs of the row, and [`known`]
//! computes true logits on request. A job that only wants a token runs the [`contest`], which finds the winner of the
//! draw before it knows where the [`cuts`] end. Any other job has every token that could survive its first cut computed,
//! and the kernel then runs as ever.

mod contest;
mod cuts;
mod known;
mod plan;

use candle_core::DType;

use super::{Cpu, machine};
use crate::head::{HeadRows, Prices};
use crate::program::{Backend, Drawn, Few, Goal, Job, Outcome, RowFault, split};
use crate::simd::Source;
use crate::{Error, Head, Logits};
use known::{Known, TooMany};
use plan::{Ending, Plan};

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
    let prices = head.prices(rows.len(), columns);
    let plans: Option<Vec<Plan<'_>>> = jobs.iter().map(|job| Plan::of(job, goal)).collect();
    // If one row needs all the weights to be read, that reading serves the other rows for little.
    let Some(plans) =
        plans.filter(|_| !head_rows.has_any_whole(&rows) && head.ledger().allows_bounds(prices))
    else {
        return Ok(vec![None; jobs.len()]);
    };

    let states: Vec<Vec<f32>> =
        Head::select(head_rows.hidden, &rows)?.to_dtype(DType::F32)?.to_vec2()?;
    let mut bounds = head_rows.take_bounds(&rows, &states, columns);
    let mut budget = prices.budget();
    let mut outcomes = Vec::with_capacity(jobs.len());
    for (job, plan) in jobs.iter().zip(&plans) {
        outcomes.push(bounds[job.row].as_mut().and_then(|bounds| {
            let mut row =
                Known::new(head, &states[job.row], bounds, &plan.changes, prices, &mut budget);
            run_job(&mut row, plan, job, goal).ok()
        }));
    }
    head.ledger().enter(prices, cost_of_call(prices, budget, &outcomes));
    for (&row, bounds) in rows.iter().zip(bounds) {
        if let Some(bounds) = bounds {
            head_rows.keep_bounds(row, bounds);
        }
    }
    Ok(outcomes)
}

/// What a call has cost that has tried the bounds, has `budget_left`, and will run the whole product for any job that
/// has no outcome.
fn cost_of_call(prices: Prices, budget_left: f32, outcomes: &[Option<Outcome>]) -> f32 {
    let of_product = if outcomes.iter().any(Option::is_none) { prices.product } else { 0.0 };
    prices.scan + (prices.budget() - budget_left) + of_product
}

fn run_job(
    row: &mut Known<'_>,
    plan: &Plan<'_>,
    job: &Job<'_>,
    goal: Goal,
) -> Result<Outcome, TooMany> {
    row.settle_ranks(1)?;
    let Some(&(leader, _)) = row.ranked().first() else { return Ok(Err(RowFault::NoToken)) };
    row.check_divisible(plan.least_temperature)?;
    let token = match plan.ending {
        Ending::Leader => leader,
        Ending::Draw(key) => contest::winner(row, &plan.cuts, plan.temperature, key)?,
        Ending::Kernel => {
            cuts::know_survivors(row, plan.cuts[0])?;
            return Ok(machine::run(Source::F32(&row.computed_logits()), None, job, goal));
        }
    };
    Ok(Ok(Drawn { token, ..Drawn::default() }))
}
