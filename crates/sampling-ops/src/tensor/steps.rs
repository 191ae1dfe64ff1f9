//! Turning a group's plans into parameter tensors and filter calls.

use std::mem::{Discriminant, discriminant};

use candle_core::Tensor;
use sampling_params::plan::{Rule, Step};

use super::per_row;
use crate::Error;
use crate::batch::Job;
use crate::filters;
use crate::random::DrawKey;

/// Equal for plans with the same stages in the same order.
pub(super) fn signature(job: &Job<'_>) -> Vec<(Discriminant<Step>, Option<Rule>)> {
    let rule = |step: &Step| if let Step::Cut { rule, .. } = *step { Some(rule) } else { None };
    job.steps.iter().map(|step| (discriminant(step), rule(step))).collect()
}

/// `jobs` is not empty, and all have one signature.
pub(super) fn run(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    (0..jobs[0].steps.len())
        .try_fold(logits.clone(), |logits, position| apply_step(&logits, jobs, position))
}

fn apply_step(logits: &Tensor, jobs: &[Job<'_>], position: usize) -> Result<Tensor, Error> {
    let steps = || jobs.iter().map(|job| (job.steps[position], job.key));
    /// The value that the pattern picks from each row's step, and from its key if it names one.
    macro_rules! values {
        ($step:pat $(, $key:ident)? => $value:expr) => {
            per_row(
                steps().filter_map(|row: (Step, DrawKey)| match row {
                    ($step, $($key,)? ..) => Some($value),
                    _ => None,
                }),
                logits,
            )?
        };
    }
    // Without it, a filter saves a search.
    let needs_min_keep = steps().any(|(step, _)| {
        matches!(step, Step::Cut { min_keep: 2.., .. } | Step::Xtc { min_keep: 2.., .. })
    });
    let min_keep = match needs_min_keep {
        true => Some(values!(Step::Cut { min_keep, .. } | Step::Xtc { min_keep, .. } => min_keep)),
        false => None,
    };
    macro_rules! cut {
        ($filter:path) => {
            $filter(logits, &values!(Step::Cut { value, .. } => value), min_keep.as_ref())
        };
    }

    match jobs[0].steps[position] {
        Step::Penalties(_) => {
            let seen =
                table(jobs, logits, |job| job.counts.iter().map(|count| (count.id, count.seen)))?;
            let counted = table(jobs, logits, |job| {
                job.counts.iter().map(|count| (count.id, count.counted))
            })?;
            filters::frequency_presence_penalty(
                &filters::repetition_penalty(
                    logits,
                    &seen,
                    &values!(Step::Penalties(p) => p.repetition),
                )?,
                &counted,
                &values!(Step::Penalties(p) => p.frequency),
                &values!(Step::Penalties(p) => p.presence),
            )
        }
        Step::Dry(_) => filters::dry(
            logits,
            &table(jobs, logits, |job| job.repeats.iter().copied())?,
            &values!(Step::Dry(dry) => dry.multiplier),
            &values!(Step::Dry(dry) => dry.base),
            &values!(Step::Dry(dry) => dry.allowed_length),
        ),
        Step::Temperature(_) => filters::temperature(logits, &values!(Step::Temperature(t) => t)),
        Step::DynamicTemperature { .. } => filters::dynamic_temperature(
            logits,
            &values!(Step::DynamicTemperature { min, .. } => min),
            &values!(Step::DynamicTemperature { max, .. } => max),
            &values!(Step::DynamicTemperature { exponent, .. } => exponent),
        ),
        Step::Greedy => filters::greedy(logits),
        Step::TopK(_) => filters::top_k(logits, &values!(Step::TopK(k) => k)),
        Step::Cut { rule, .. } => match rule {
            Rule::TopNSigma => cut!(filters::top_n_sigma),
            Rule::TopH => cut!(filters::top_h),
            Rule::TopP => cut!(filters::top_p),
            Rule::TopA => cut!(filters::top_a),
            Rule::MinP => cut!(filters::min_p),
            Rule::Tfs => cut!(filters::tail_free),
            Rule::EtaCutoff => cut!(filters::eta_cutoff),
            Rule::EpsilonCutoff => cut!(filters::epsilon_cutoff),
            Rule::TypicalP => cut!(filters::typical_p),
        },
        Step::Smoothing { .. } => filters::smoothing(
            logits,
            &values!(Step::Smoothing { factor, .. } => factor),
            &values!(Step::Smoothing { curve, .. } => curve),
        ),
        Step::Xtc { .. } => {
            const OFF: f32 = 1.0;
            let threshold = values!(Step::Xtc { probability, threshold, .. }, key => {
                if key.xtc_fires(probability) { threshold } else { OFF }
            });
            filters::xtc(logits, &threshold, min_keep.as_ref())
        }
    }
}

/// A u32 for each token: 0, but for each job's `(id, value)` entries.
fn table<'a, I: Iterator<Item = (u32, u32)>>(
    jobs: &[Job<'a>],
    logits: &Tensor,
    entries: impl Fn(&Job<'a>) -> I,
) -> candle_core::Result<Tensor> {
    let mut table = vec![0u32; logits.elem_count()];
    for (row, job) in table.chunks_mut(logits.dim(1)?).zip(jobs) {
        entries(job).for_each(|(id, value)| row[id as usize] = value);
    }
    Tensor::from_vec(table, logits.shape(), logits.device())
}
