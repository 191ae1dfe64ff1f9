//! Jobs run through the [`filters`], on the logits' own device. This is the definition of each stage,
//! so unlike the kernels it reads a job's steps and not its program.

mod draw;
mod masks;
mod report;
mod steps;

use std::hash::Hash;
use std::mem::discriminant;

use candle_core::{Result, Tensor};
use sampling_params::plan::Step;

use crate::filters::rows::{constant, first_set, is_nan, survivors, where_or};
use crate::program::{Backend, Choice, Few, Goal, Job, Masks, Outcome, Wants, record, split};
use crate::{Error, Logits, filters};
use report::Views;

/// Plain tensor ops, with one read-back for each group of like jobs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorOps;

impl Backend for TensorOps {
    fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> std::result::Result<Few<Outcome>, Error> {
        split(jobs.into(), signature, |_, jobs| {
            Ok(record::read(&records(logits, &jobs, goal)?, &jobs, goal)?)
        })
    }
}

/// Equal for jobs that differ only in their numbers, so that the same ops serve all of them.
fn signature(job: &Job<'_>) -> impl Eq + Hash + use<> {
    let rule = |step: &Step| if let Step::Cut { rule, .. } = *step { Some(rule) } else { None };
    let steps: Vec<_> = job.steps.iter().map(|step| (discriminant(step), rule(step))).collect();
    let choice = match job.choice {
        Choice::Mirostat { version, renormalize, .. } => Ok((version, renormalize)),
        other => Err(discriminant(&other)),
    };
    let Wants { raw_logprob, untruncated_logprob, listing, .. } = job.wants;
    let listing =
        listing.map(|it| (discriminant(&it.view), it.is_normalized, it.top, it.named.len()));
    let start = (job.starts_normalized, matches!(job.masks, Masks::Forced(_)));
    (start, steps, choice, job.given.is_some(), raw_logprob, untruncated_logprob, listing)
}

/// The record of each of some jobs that have one signature. From here on, row `i` is job `i`'s.
fn records(logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal) -> Result<Tensor> {
    let raw =
        logits.gather(&jobs.iter().map(|job| job.row).collect::<Vec<_>>(), logits.device())?;
    let masked = masks::apply(&raw, jobs)?;
    let sampled = steps::run(&masked, jobs, |step| step != Step::Greedy)?;
    let staged = if jobs[0].is_greedy() { filters::greedy(&sampled)? } else { sampled.clone() };
    let last = steps::select(&staged, jobs)?;

    let first_nan = first_set(&is_nan(&raw)?)?;
    let has_token = survivors(&last)?.max_keepdim(1)?;
    let status = where_or(&has_token, &constant(record::DRAWN, &first_nan)?, record::NO_TOKEN)?;
    let status = where_or(&first_nan.eq(raw.dim(1)? as f32)?, &status, record::NAN)?;
    if goal == Goal::Row {
        return Tensor::cat(
            &[status, first_nan.pad_with_zeros(1, 0, record::HEADER - 2)?, last],
            1,
        );
    }

    // A bad row goes on as zeros, so that no index is out of range on the device.
    let is_good = status.eq(record::DRAWN)?;
    let last = where_or(&is_good, &last, 0.0)?;
    let tokens = draw::tokens(&last, jobs)?;
    let views = Views { raw, masked, sampled, staged, last, is_good };
    let head = [status, views.is_good.where_cond(&tokens, &first_nan)?];
    Tensor::cat(&[&head[..], &views.report(&tokens, jobs)?].concat(), 1)
}
