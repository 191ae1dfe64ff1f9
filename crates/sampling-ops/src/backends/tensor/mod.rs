//! Jobs run through the [`plain`] forms of the filters, on the logits' own device. This is the definition of each stage,
//! so unlike the kernels it reads a job's steps and not its program.

mod draw;
mod effects;
mod masks;
mod report;
mod steps;

use std::mem::{Discriminant, discriminant};

use candle_core::Tensor;
use sampling_params::plan::{Rule, Step};

use crate::plain::rows::{constant, first_set, is_nan, survivors, where_or};
use crate::program::{
    Backend, Choice, Few, Goal, Job, Masks, Outcome, Phase, Primitive, SecondRow, View, record,
    split,
};
use crate::{Error, Logits, plain};
use report::Views;

/// Plain tensor ops, with one read-back for each group of like jobs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorOps;

impl Backend for TensorOps {
    fn supports(&self, primitive: Primitive) -> bool {
        !matches!(primitive, Primitive::Custom | Primitive::KeepRow)
    }

    fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        split(jobs.into(), Signature::of, |_, jobs| {
            Ok(record::read(&records(logits, &jobs, goal)?, &jobs, goal)?)
        })
    }
}

/// What jobs have in common if they differ only in their numbers, so that the same ops serve all of them.
#[derive(PartialEq, Eq, Hash)]
struct Signature {
    has_second_row: bool,
    repairs: bool,
    starts_normalized: bool,
    is_forced: bool,
    effects: Vec<Primitive>,
    steps: Vec<(Discriminant<Step>, Option<Rule>)>,
    choice: Discriminant<Choice>,
    /// Mirostat's version, and whether it renormalises.
    mirostat: Option<(u8, bool)>,
    has_given_token: bool,
    wants_raw_logprob: bool,
    wants_untruncated_logprob: bool,
    /// The listing's view, whether it is normalised, and its numbers of ranks and of named tokens.
    listing: Option<(Discriminant<View>, bool, usize, usize)>,
    entropy: Option<Discriminant<View>>,
    wants_survivors: bool,
}

impl Signature {
    fn of(job: &Job<'_>) -> Self {
        let kind_of = |step: &Step| match *step {
            Step::Cut { rule, .. } => (discriminant(step), Some(rule)),
            _ => (discriminant(step), None),
        };
        Self {
            has_second_row: job.second_row.is_some(),
            repairs: job.repairs,
            starts_normalized: job.starts_normalized,
            is_forced: matches!(job.masks, Masks::Forced(_)),
            effects: job.effects.iter().map(|effect| effect.primitive()).collect(),
            steps: job.steps.iter().map(kind_of).collect(),
            choice: discriminant(&job.choice),
            mirostat: match job.choice {
                Choice::Mirostat { version, renormalize, .. } => Some((version, renormalize)),
                _ => None,
            },
            has_given_token: job.given.is_some(),
            wants_raw_logprob: job.wants.raw_logprob,
            wants_untruncated_logprob: job.wants.untruncated_logprob,
            listing: job.wants.listing.map(|listing| {
                (
                    discriminant(&listing.view),
                    listing.is_normalized,
                    listing.top,
                    listing.named.len(),
                )
            }),
            entropy: job.wants.entropy.as_ref().map(discriminant),
            wants_survivors: job.wants.survivors,
        }
    }
}

/// The record of each of some jobs that have one signature. From here on, row `i` is job `i`'s.
fn records(logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal) -> Result<Tensor, Error> {
    let (mut raw, second_rows) = gather(logits, jobs)?;
    let mut started = effects::run(&raw, second_rows.as_ref(), jobs, Phase::Start)?;
    if jobs[0].repairs {
        raw = plain::remove_invalid_values(&raw)?;
        started = plain::remove_invalid_values(&started)?;
    }
    let masked = masks::apply(&started, jobs)?;
    let sampled = run_stages(&masked, jobs)?;
    let staged = if jobs[0].is_greedy() { plain::greedy(&sampled)? } else { sampled.clone() };
    let last = steps::select(&staged, jobs)?;

    // A row with no NaN has the vocabulary's size in place of a token.
    let no_nan = logits.vocab_size() as f32;
    let mut first_nan = first_set(&is_nan(&raw)?)?;
    if let Some(second_rows) = second_rows.filter(|_| !jobs[0].repairs) {
        first_nan =
            first_nan.eq(no_nan)?.where_cond(&first_set(&is_nan(&second_rows)?)?, &first_nan)?;
    }
    let has_token = survivors(&last)?.max_keepdim(1)?;
    let status = where_or(&has_token, &constant(record::DRAWN, &first_nan)?, record::NO_TOKEN)?;
    let status = where_or(&first_nan.eq(no_nan)?, &status, record::NAN)?;
    if goal == Goal::Row {
        let rest_of_header = first_nan.pad_with_zeros(1, 0, record::HEADER - 2)?;
        return Ok(Tensor::cat(&[status, rest_of_header, last], 1)?);
    }

    // A bad row goes on as zeros, so that no index is out of range on the device.
    let is_good = status.eq(record::DRAWN)?;
    let last = where_or(&is_good, &last, 0.0)?;
    let tokens = draw::tokens(&last, jobs)?;
    let mut columns = vec![status, is_good.where_cond(&tokens, &first_nan)?];
    let views = Views { raw, masked, sampled, staged, last, is_good };
    columns.extend(views.report(&tokens, jobs)?);
    Ok(Tensor::cat(&columns, 1)?)
}

/// Runs a job's repair, masks and stages on a `[1, vocab]` row, and reads nothing back.
pub(crate) fn filter_row(row: &Tensor, job: &Job<'_>) -> Result<Tensor, Error> {
    let jobs = std::slice::from_ref(job);
    let started = if job.repairs { plain::remove_invalid_values(row)? } else { row.clone() };
    let sampled = run_stages(&masks::apply(&started, jobs)?, jobs)?;
    if job.is_greedy() { plain::greedy(&sampled) } else { Ok(sampled) }
}

/// The jobs' own rows, and their second rows if they have those, as f32 matrices on the logits' device.
fn gather(logits: &Logits<'_>, jobs: &[Job<'_>]) -> Result<(Tensor, Option<Tensor>), Error> {
    let device = logits.device();
    // All the rows are gathered at once, so that a head reads its weights once for them.
    let mut rows: Vec<usize> = jobs.iter().map(|job| job.row).collect();
    for job in jobs {
        if let Some(SecondRow::InBatch(row)) = job.second_row {
            rows.push(row);
        }
    }
    let gathered = logits.gather(&rows, device)?;
    if jobs[0].second_row.is_none() {
        return Ok((gathered, None));
    }

    let mut second_rows = Vec::with_capacity(jobs.len());
    let mut next_gathered = jobs.len();
    for job in jobs {
        if let Some(SecondRow::Separate(row)) = job.second_row {
            second_rows.push(Logits::from(row).checked(logits.vocab_size())?.gather(&[0], device)?);
        } else {
            second_rows.push(gathered.narrow(0, next_gathered, 1)?);
            next_gathered += 1;
        }
    }
    Ok((gathered.narrow(0, 0, jobs.len())?, Some(Tensor::cat(&second_rows, 0)?)))
}

/// Runs every step but a greedy choice, with the effects that come between and after them.
fn run_stages(masked: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let penalties = jobs[0].leading_penalties();
    let logits = steps::run(masked, jobs, 0..penalties)?;
    let logits = effects::run(&logits, None, jobs, Phase::AfterPenalties)?;
    let logits = steps::run(&logits, jobs, penalties..jobs[0].steps_before_greedy().len())?;
    effects::run(&logits, None, jobs, Phase::AfterStages)
}
