//! The CPU kernel: one row of logits, as a slice, to one token.
//!
//! One pass takes the maximum of each block ([`blocks`]). Those bound what a block can hold, so
//! later work opens few of them. A truncation leaves a short list ([`candidates`]), and the
//! remaining stages run on that. [`row`] moves between the two, [`stages`] and [`selectors`] are
//! written in its primitives, and [`race`] draws from either form.

mod blocks;
mod candidates;
mod formulas;
mod nucleus;
mod race;
mod rank;
mod row;
mod selectors;
mod simd;
mod sorted;
mod source;
mod stages;
mod statistics;

use std::cell::RefCell;

use fearless_simd::Level;

use crate::batch::{Job, Masks, Outcome, RowFault};
use row::{Row, Scratch};
pub(super) use source::Source;

thread_local! {
    /// Per thread, so that memory grows with the threads and not with the batch.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub(super) fn draw(source: Source<'_>, job: &Job<'_>) -> Outcome {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut row = run_plan(source, job, scratch)?;
        let lesson = selectors::apply(&mut row, job);
        let token = row.draw(job.key);
        Ok(lesson.about(token, &row))
    })
}

/// Writes the final logits of the surviving tokens into a row of −∞.
pub(super) fn write_survivors(
    source: Source<'_>,
    job: &Job<'_>,
    output: &mut [f32],
) -> Result<(), RowFault> {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut row = run_plan(source, job, scratch)?;
        selectors::apply(&mut row, job);
        let list = row.list_all();
        list.ids().iter().zip(list.logits()).for_each(|(&id, &logit)| output[id as usize] = logit);
        Ok(())
    })
}

fn run_plan<'a>(
    source: Source<'a>,
    job: &Job<'a>,
    scratch: &'a mut Scratch,
) -> Result<Row<'a>, RowFault> {
    let mut row = Row::scan(Level::new(), source, scratch)?;
    match job.masks {
        Masks::Forced(token) => row.force(token),
        Masks::Edits { bitmask, bias } => {
            row.allow_only(job.plan.allowed.as_deref(), bitmask);
            row.edit(bias.iter().copied(), formulas::add_bias);
        }
    }
    row.finish_masks()?;
    job.plan.steps.iter().for_each(|&step| stages::apply(&mut row, step, job));
    Ok(row)
}
