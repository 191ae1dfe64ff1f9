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

use super::{Cpu, can_move, machine};
use crate::head::{Bounds, Budget, HeadRows};
use crate::program::{Backend, Drawn, Few, Goal, Job, Outcome, RowFault, split};
use crate::simd::Source;
use crate::{Error, Head, Logits, threads};
use known::{Known, TooMany};
use plan::{Ending, Plan};

/// From this many rows, each thread takes whole rows. With fewer, the threads share each row's true logits instead.
const PARALLEL_FROM_ROWS: usize = 4;

/// The jobs on one row, each with its plan and the place for its outcome.
type RowJobs<'a> = Vec<(&'a Job<'a>, &'a Plan<'a>, &'a mut Option<Outcome>)>;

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
    let budget = Budget::new(prices);
    let mut outcomes = vec![None; jobs.len()];

    // The jobs on one row share its bounds, so they run on one thread.
    let mut jobs_by_row: Vec<Vec<_>> = rows.iter().map(|_| Vec::new()).collect();
    for ((job, plan), outcome) in jobs.iter().zip(&plans).zip(&mut outcomes) {
        jobs_by_row[job.row].push((job, plan, outcome));
    }
    let tasks = bounds.iter_mut().zip(&states).zip(jobs_by_row);
    let run_row = |((bounds, state), jobs): ((&mut Option<Bounds>, &Vec<f32>), RowJobs<'_>)| {
        let Some(bounds) = bounds else { return };
        for (job, plan, outcome) in jobs {
            let mut row = Known::new(head, state, bounds, &plan.changes, &budget);
            *outcome = run_job(&mut row, plan, job, goal).ok();
        }
    };
    if rows.len() >= PARALLEL_FROM_ROWS && jobs.iter().all(can_move) {
        threads::for_each(tasks, run_row);
        // Which rows the budget has refused depends on the threads' timing. So that the same call always gives the same
        // result, all the rows then take the whole product, which can round a near-tie differently.
        if budget.has_refused() {
            outcomes.fill(None);
            budget.spend_all();
        }
    } else {
        tasks.for_each(run_row);
    }

    head.ledger().enter(budget, outcomes.iter().any(Option::is_none));
    for (&row, bounds) in rows.iter().zip(bounds) {
        if let Some(bounds) = bounds {
            head_rows.keep_bounds(row, bounds);
        }
    }
    Ok(outcomes)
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
