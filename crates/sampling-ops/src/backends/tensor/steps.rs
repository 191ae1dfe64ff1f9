//! Turning the steps of like jobs into parameter tensors and filter calls.

use candle_core::Tensor;
use sampling_params::plan::Step;

use crate::Error;
use crate::filters::{self, PerRow};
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

/// The selector's cut or reshaping.
pub(super) fn select(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let states = jobs.iter().filter_map(|job| match job.choice {
        Choice::Mirostat { mu: state, .. } | Choice::Adaptive(state) => Some(state),
        Choice::Plain => None,
    });
    let states: Vec<f32> = states.collect();
    let device = logits.device();
    match jobs[0].choice {
        Choice::Plain => Ok(logits.clone()),
        Choice::Mirostat { version: 1, .. } => {
            filters::mirostat_v1(logits, &PerRow::new(&states, device)?)
        }
        Choice::Mirostat { .. } => filters::mirostat_v2(logits, &PerRow::new(&states, device)?),
        Choice::Adaptive(_) => filters::adaptive_p(logits, &PerRow::new(&states, device)?),
    }
}

fn run_step(logits: &Tensor, jobs: &[Job<'_>], place: usize) -> Result<Tensor, Error> {
    /// The value that the pattern picks from each job's step, and from its key if it names one.
    macro_rules! values {
        ($step:pat $(, $key:ident)? => $value:expr) => {
            Vec::from_iter(jobs.iter().filter_map(|job| match (job.steps[place], job.key) {
                ($step, $($key,)? ..) => Some($value),
                _ => None,
            }))
        };
    }
    macro_rules! per_row {
        ($($pick:tt)*) => { &PerRow::new(&values!($($pick)*), logits.device())? };
    }
    // Without it, a filter saves a search.
    let least = values!(Step::Cut { min_keep, .. } | Step::Xtc { min_keep, .. } | Step::SurvivorTailFree { min_keep, .. } => min_keep);
    let min_keep =
        least.iter().any(|&count| count > 1).then(|| PerRow::new(&least, logits.device()));
    let min_keep = min_keep.transpose()?;

    match jobs[0].steps[place] {
        Step::Penalties(_) => {
            let seen = table(jobs, logits, |job| penalised(job, place).map(|it| (it.id, it.seen)))?;
            let counted =
                table(jobs, logits, |job| penalised(job, place).map(|it| (it.id, it.counted)))?;
            filters::frequency_presence_penalty(
                &filters::repetition_penalty(
                    logits,
                    &seen,
                    per_row!(Step::Penalties(it) => it.repetition),
                )?,
                &counted,
                per_row!(Step::Penalties(it) => it.frequency),
                per_row!(Step::Penalties(it) => it.presence),
            )
        }
        Step::Dry(_) => filters::dry(
            logits,
            &table(jobs, logits, |job| job.repeats.iter().copied())?,
            per_row!(Step::Dry(dry) => dry.multiplier),
            per_row!(Step::Dry(dry) => dry.base),
            per_row!(Step::Dry(dry) => dry.allowed_length),
        ),
        Step::SourcePenalty(_) => filters::encoder_repetition_penalty(
            logits,
            &table(jobs, logits, |job| job.sets.source.iter().map(|&id| (id, 1)))?,
            per_row!(Step::SourcePenalty(factor) => factor),
        ),
        Step::LengthDecay => {
            let stops: Vec<&[u32]> = jobs.iter().map(|job| &job.sets.stops[..]).collect();
            let growths: Vec<f32> = jobs.iter().map(|job| job.growth).collect();
            filters::length_decay(
                logits,
                &filters::token_mask(&stops, logits.dim(1)?, logits.device())?,
                &PerRow::new(&growths, logits.device())?,
            )
        }
        Step::SurvivorTailFree { .. } => filters::survivor_tail_free(
            logits,
            per_row!(Step::SurvivorTailFree { value, .. } => value),
            min_keep.as_ref(),
        ),
        Step::Temperature(_) => filters::temperature(logits, per_row!(Step::Temperature(t) => t)),
        Step::DynamicTemperature { .. } => filters::dynamic_temperature(
            logits,
            per_row!(Step::DynamicTemperature { min, .. } => min),
            per_row!(Step::DynamicTemperature { max, .. } => max),
            per_row!(Step::DynamicTemperature { exponent, .. } => exponent),
        ),
        Step::Greedy => filters::greedy(logits),
        Step::TopK(_) => filters::top_k(logits, per_row!(Step::TopK(k) => k)),
        Step::Cut { rule, .. } => filters::cut(
            rule,
            logits,
            &values!(Step::Cut { value, .. } => value),
            min_keep.as_ref(),
        ),
        Step::Smoothing { .. } => filters::smoothing(
            logits,
            per_row!(Step::Smoothing { factor, .. } => factor),
            per_row!(Step::Smoothing { curve, .. } => curve),
        ),
        Step::Xtc { .. } => {
            const OFF: f32 = 1.0;
            let threshold = per_row!(Step::Xtc { probability, threshold, .. }, key => {
                if key.xtc_fires(probability) { threshold } else { OFF }
            });
            let spared: Vec<&[u32]> = jobs.iter().map(|job| &job.sets.spared[..]).collect();
            if spared.iter().all(|ids| ids.is_empty()) {
                return filters::xtc(logits, threshold, min_keep.as_ref());
            }
            let spared = filters::token_mask(&spared, logits.dim(1)?, logits.device())?;
            filters::xtc_sparing(logits, threshold, min_keep.as_ref(), &spared)
        }
    }
}

/// The tokens of the penalties at this place among a job's steps.
fn penalised<'a>(job: &Job<'a>, place: usize) -> impl Iterator<Item = &'a TokenCount> + use<'a> {
    let step = job.steps[place];
    job.counts
        .iter()
        .filter(move |count| matches!(&step, Step::Penalties(it) if count.is_penalised_by(it)))
}

/// A u32 for each token: 0, but for each job's `(id, value)` entries.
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
