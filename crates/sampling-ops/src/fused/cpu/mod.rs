//! The CPU kernel: one row of logits, as a slice, to one token.
//!
//! One pass takes the maximum of each block ([`blocks`]). Those bound what a block can hold, so
//! later work opens few of them. The first truncation leaves a short list ([`candidates`]), and
//! the remaining stages run on that. [`row`] moves between the two, and [`race`] draws from either.

mod blocks;
mod candidates;
mod formulas;
mod nucleus;
mod race;
mod row;
mod simd;
mod source;

use std::cell::RefCell;

use fearless_simd::Level;
use sampling_params::plan::Step;

use crate::batch::{Job, Outcome, RowFault};
use row::{Row, Scratch};
pub(super) use source::Source;

thread_local! {
    /// Per thread, so that memory grows with the threads and not with the batch.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub(super) fn draw(source: Source<'_>, job: &Job<'_>) -> Outcome {
    SCRATCH.with_borrow_mut(|scratch| Ok(run_plan(source, job, scratch)?.draw(job.key)))
}

/// Writes the final logits of the surviving tokens into a row of −∞. A bad row has none.
pub(super) fn write_survivors(source: Source<'_>, job: &Job<'_>, output: &mut [f32]) {
    SCRATCH.with_borrow_mut(|scratch| {
        if let Ok(row) = run_plan(source, job, scratch) {
            row.write_survivors(output);
        }
    });
}

fn run_plan<'a>(
    source: Source<'a>,
    job: &Job<'_>,
    scratch: &'a mut Scratch,
) -> Result<Row<'a>, RowFault> {
    let mut row = Row::scan(Level::new(), source, scratch)?;
    if let Some(allowed) = &job.plan.allowed {
        row.allow_only(allowed);
    }
    row.edit(job.plan.bias.iter().copied(), formulas::add_bias);
    row.finish_masks()?;

    for step in &job.plan.steps {
        match *step {
            Step::Penalties(penalties) => {
                let counts = job.counts.iter().map(|count| (count.id, count.counted));
                row.edit(counts, |logit, counted| formulas::penalize(logit, counted, &penalties));
            }
            Step::Temperature(temperature) => row.divide(temperature),
            Step::Greedy => row.keep_ranks(1),
            Step::TopK(k) => row.keep_ranks(k),
            Step::TopP { mass, min_keep } => row.keep_mass(mass, min_keep),
            Step::MinP { ratio, min_keep } => row.keep_near_max(f64::from(ratio).ln(), min_keep),
        }
    }
    Ok(row)
}
