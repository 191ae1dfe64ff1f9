//! The CPU kernel: one row of logits, as a slice, to one token.
//!
//! One pass takes the maximum of each block ([`blocks`]). Those bound what a block can hold, so
//! later work opens few of them. A truncation leaves a short list ([`candidates`]), and the
//! remaining stages run on that. [`row`] moves between the two, [`stages`] and [`selectors`] are
//! written in its primitives, and [`race`] draws from either form. [`report`] finds logprobs.

mod blocks;
mod candidates;
pub(super) mod formulas;
mod nucleus;
pub(super) mod piece;
mod race;
mod rank;
mod report;
mod row;
mod selectors;
mod simd;
mod sorted;
mod source;
mod stages;
mod statistics;

use std::cell::RefCell;

use sampling_params::plan::Step;

use crate::batch::{Job, Masks, Outcome, RowFault};
use crate::report::View;
use row::{Row, Scratch};
pub use simd::level::{set_thread_simd_level, simd_levels};
pub(crate) use source::Source;

thread_local! {
    /// Per thread, so that memory grows with the threads and not with the batch.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// The job's outcome. The answer to its listing goes to `record`, which is full of −∞.
pub(super) fn draw(source: Source<'_>, job: &Job<'_>, record: &mut [f32]) -> Outcome {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut row = Row::scan(simd::level::current(), source, scratch)?;
        let mut processed = job.wants.listing.filter(|listing| listing.view == View::Processed);
        let steps = job.steps_before_greedy();
        run(&mut row, job, steps.unwrap_or(job.steps).iter().copied())?;
        if steps.is_some() {
            if let Some(listing) = processed.take() {
                let token = job.given.unwrap_or_else(|| row.leader());
                report::write_listing(&mut row, token, listing, record);
            }
            stages::apply(&mut row, Step::Greedy, job);
        }

        let lesson = selectors::apply(&mut row, job);
        let token = job.given.unwrap_or_else(|| row.draw(job.key));
        let mut drawn = lesson.about(token, &row);
        if let Some(listing) = processed {
            report::write_listing(&mut row, token, listing, record);
        }
        if job.wants.untruncated_logprob {
            row.restart();
            run(
                &mut row,
                job,
                job.steps.iter().copied().filter(|step| step.precedes_truncation()),
            )?;
            drawn.untruncated_logprob = row.normalizer().apply(row.logit(token));
        }
        report::raw(&mut row, job.wants, &mut drawn, record);
        Ok(drawn)
    })
}

/// Writes the final logits of the surviving tokens into a row of −∞.
pub(super) fn write_survivors(
    source: Source<'_>,
    job: &Job<'_>,
    output: &mut [f32],
) -> Result<(), RowFault> {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut row = Row::scan(simd::level::current(), source, scratch)?;
        run(&mut row, job, job.steps.iter().copied())?;
        selectors::apply(&mut row, job);
        let list = row.list_all();
        list.ids().iter().zip(list.logits()).for_each(|(&id, &logit)| output[id as usize] = logit);
        Ok(())
    })
}

/// The job's masks and then `steps`, on a row that is as the model gave it.
fn run<'a>(
    row: &mut Row<'a>,
    job: &Job<'a>,
    steps: impl Iterator<Item = Step>,
) -> Result<(), RowFault> {
    if job.starts_normalized {
        row.resolve_infinities();
        let normalizer = row.normalizer();
        row.map(move |logit| normalizer.apply(logit));
    }
    match job.masks {
        Masks::Forced(token) => row.force(token),
        Masks::Edits { allowed, bitmask, bias } => {
            row.allow_only(allowed, bitmask);
            row.edit(bias.iter().copied(), formulas::add_bias);
        }
    }
    if row.resolve_infinities() == f32::NEG_INFINITY {
        return Err(RowFault::NoToken);
    }
    steps.for_each(|step| stages::apply(row, step, job));
    Ok(())
}
