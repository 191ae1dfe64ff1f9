//! Turning the jobs' steps into parameter tensors and filter calls.
//!
//! The jobs share a signature, so they have the same kind of step at each place, and differ only in
//! their numbers. The first job therefore chooses the filter, and each job gives the parameters of
//! its own row.

use candle_core::{Device, Tensor};
use sampling_params::plan::Step;

use crate::Error;
use crate::plain::{self, PerRow, kind};
use crate::program::{Choice, Job, TokenCount};

/// Runs the steps at these places among the jobs' steps.
pub(super) fn run(
    logits: &Tensor,
    jobs: &[Job<'_>],
    places: impl Iterator<Item = usize>,
) -> Result<Tensor, Error> {
    let mut logits = logits.clone();
    for place in places {
        logits = run_step(&logits, jobs, place)?;
    }
    Ok(logits)
}

/// Applies the cut or the reshaping of the jobs' selector, if they have one.
pub(super) fn select(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    // A selector's state is mirostat's μ, or adaptive-p's target.
    let state_of = |job: &Job<'_>| match job.choice {
        Choice::Mirostat { mu: state, .. } | Choice::Adaptive(state) => Some(state),
        Choice::Plain => None,
    };
    let states: Vec<f32> = jobs.iter().filter_map(state_of).collect();
    let device = logits.device();
    match jobs[0].choice {
        Choice::Plain => Ok(logits.clone()),
        Choice::Mirostat { version: 1, .. } => {
            plain::mirostat_v1(logits, &PerRow::new(&states, device)?)
        }
        Choice::Mirostat { .. } => plain::mirostat_v2(logits, &PerRow::new(&states, device)?),
        Choice::Adaptive(_) => plain::adaptive_p(logits, &PerRow::new(&states, device)?),
    }
}

/// Runs the step at `place` among the jobs' steps.
fn run_step(logits: &Tensor, jobs: &[Job<'_>], place: usize) -> Result<Tensor, Error> {
    /// Collects `$value` from each job's step at `place`, which must match the pattern `$step`.
    macro_rules! values {
        ($step:pat => $value:expr) => {
            Vec::from_iter(jobs.iter().filter_map(|job| match job.steps[place] {
                $step => Some($value),
                _ => None,
            }))
        };
    }
    /// Collects values as `values!` does, and uploads them as a filter's parameter.
    macro_rules! per_row {
        ($step:pat => $value:expr) => {
            &PerRow::new(&values!($step => $value), logits.device())?
        };
    }
    let min_keep = min_keep(jobs, place, logits.device())?;

    match jobs[0].steps[place] {
        Step::Penalties(_) => {
            let seen = table(jobs, logits, |job| penalised(job, place).map(|it| (it.id, it.seen)))?;
            let counted =
                table(jobs, logits, |job| penalised(job, place).map(|it| (it.id, it.counted)))?;
            let repetition = per_row!(Step::Penalties(it) => it.repetition);
            let scaled = plain::repetition_penalty(logits, &seen, repetition)?;
            plain::frequency_presence_penalty(
                &scaled,
                &counted,
                per_row!(Step::Penalties(it) => it.frequency),
                per_row!(Step::Penalties(it) => it.presence),
            )
        }
        Step::Dry(_) => plain::dry(
            logits,
            &table(jobs, logits, |job| job.repeats.iter().copied())?,
            per_row!(Step::Dry(dry) => dry.multiplier),
            per_row!(Step::Dry(dry) => dry.base),
            per_row!(Step::Dry(dry) => dry.allowed_length),
        ),
        Step::SourcePenalty(_) => plain::encoder_repetition_penalty(
            logits,
            &table(jobs, logits, |job| job.sets.source.iter().map(|&id| (id, 1)))?,
            per_row!(Step::SourcePenalty(factor) => factor),
        ),
        Step::LengthDecay => length_decay(logits, jobs),
        Step::SurvivorTailFree { .. } => plain::survivor_tail_free(
            logits,
            per_row!(Step::SurvivorTailFree { value, .. } => value),
            min_keep.as_ref(),
        ),
        Step::Temperature(_) => plain::temperature(logits, per_row!(Step::Temperature(t) => t)),
        Step::DynamicTemperature { .. } => plain::dynamic_temperature(
            logits,
            per_row!(Step::DynamicTemperature { min, .. } => min),
            per_row!(Step::DynamicTemperature { max, .. } => max),
            per_row!(Step::DynamicTemperature { exponent, .. } => exponent),
        ),
        Step::Greedy => plain::greedy(logits),
        Step::TopK(_) => plain::top_k(logits, per_row!(Step::TopK(k) => k)),
        Step::Cut { rule, .. } => {
            plain::cut(rule, logits, &values!(Step::Cut { value, .. } => value), min_keep.as_ref())
        }
        Step::Smoothing { .. } => plain::smoothing(
            logits,
            per_row!(Step::Smoothing { factor, .. } => factor),
            per_row!(Step::Smoothing { curve, .. } => curve),
        ),
        Step::Xtc { .. } => xtc(logits, jobs, place, min_keep.as_ref()),
    }
}

/// Returns each job's `min_keep` for the step at `place`. It returns `None` if no job's is above 1,
/// which spares the filter a search.
fn min_keep(
    jobs: &[Job<'_>],
    place: usize,
    device: &Device,
) -> Result<Option<PerRow<kind::MinKeep>>, Error> {
    let count_of = |job: &Job<'_>| match job.steps[place] {
        Step::Cut { min_keep, .. }
        | Step::Xtc { min_keep, .. }
        | Step::SurvivorTailFree { min_keep, .. } => Some(min_keep),
        _ => None,
    };
    let counts: Vec<usize> = jobs.iter().filter_map(count_of).collect();
    if counts.iter().all(|&count| count <= 1) {
        return Ok(None);
    }
    Ok(Some(PerRow::new(&counts, device)?))
}

fn length_decay(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let stops: Vec<&[u32]> = jobs.iter().map(|job| &job.sets.stops[..]).collect();
    let stop_mask = plain::token_mask(&stops, logits.dim(1)?, logits.device())?;
    let growths: Vec<f32> = jobs.iter().map(|job| job.growth).collect();
    plain::length_decay(logits, &stop_mask, &PerRow::new(&growths, logits.device())?)
}

/// Runs the XTC step at `place`, on the rows whose noise says that it runs in this draw.
fn xtc(
    logits: &Tensor,
    jobs: &[Job<'_>],
    place: usize,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    /// The threshold that leaves a row as it is.
    const OFF: f32 = 1.0;
    let mut thresholds = Vec::with_capacity(jobs.len());
    for job in jobs {
        if let Step::Xtc { probability, threshold, .. } = job.steps[place] {
            thresholds.push(if job.key.xtc_fires(probability) { threshold } else { OFF });
        }
    }
    let thresholds = PerRow::new(&thresholds, logits.device())?;

    let spared: Vec<&[u32]> = jobs.iter().map(|job| &job.sets.spared[..]).collect();
    if spared.iter().all(|ids| ids.is_empty()) {
        return plain::xtc(logits, &thresholds, min_keep);
    }
    let spared = plain::token_mask(&spared, logits.dim(1)?, logits.device())?;
    plain::xtc_sparing(logits, &thresholds, min_keep, &spared)
}

/// Returns the counts of the tokens that the penalties at `place` among a job's steps apply to.
fn penalised<'a>(job: &Job<'a>, place: usize) -> impl Iterator<Item = &'a TokenCount> + use<'a> {
    let step = job.steps[place];
    job.counts
        .iter()
        .filter(move |count| matches!(&step, Step::Penalties(it) if count.is_penalised_by(it)))
}

/// Builds a u32 tensor in the shape of `logits`. Each job's row is 0, except for that job's `(id,
/// value)` entries.
fn table<'a, I: Iterator<Item = (u32, u32)>>(
    jobs: &[Job<'a>],
    logits: &Tensor,
    entries: impl Fn(&Job<'a>) -> I,
) -> candle_core::Result<Tensor> {
    let mut table = vec![0u32; logits.elem_count()];
    for (row, job) in table.chunks_mut(logits.dim(1)?).zip(jobs) {
        for (id, value) in entries(job) {
            row[id as usize] = value;
        }
    }
    Tensor::from_vec(table, logits.shape(), logits.device())
}
