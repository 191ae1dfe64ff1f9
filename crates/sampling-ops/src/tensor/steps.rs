//! Turning a group's plans into parameter tensors and filter calls.

use candle_core::Tensor;
use sampling_params::plan::{Penalties, Step};

use crate::Error;
use crate::batch::{Job, TokenCount};
use crate::filters::kind::{Kind, MinKeep};
use crate::filters::{self, PerRow, TokenBias};

/// Runs the masks and steps of `jobs`: at least one, all with the same stages in the same order.
pub(super) fn run(logits: Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let mut logits = filters::resolve_infinities(&apply_masks(logits, jobs)?)?;
    for position in 0..jobs[0].plan.steps.len() {
        let steps: Vec<Step> = jobs.iter().map(|job| job.plan.steps[position]).collect();
        logits = apply_step(&logits, &steps, jobs)?;
    }
    Ok(logits)
}

fn apply_masks(mut logits: Tensor, jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    let vocab_size = logits.dim(1)?;
    if jobs.iter().any(|job| job.plan.allowed.is_some()) {
        let every_token: Vec<u32> = (0..vocab_size as u32).collect();
        let allowed: Vec<&Vec<u32>> =
            jobs.iter().map(|job| job.plan.allowed.as_ref().unwrap_or(&every_token)).collect();
        logits = filters::allow_tokens(
            &logits,
            &filters::token_mask(&allowed, vocab_size, logits.device())?,
        )?;
    }
    if jobs.iter().any(|job| !job.plan.bias.is_empty()) {
        let biases: Vec<&Vec<(u32, f32)>> = jobs.iter().map(|job| &job.plan.bias).collect();
        logits =
            filters::logit_bias(&logits, &TokenBias::new(&biases, vocab_size, logits.device())?)?;
    }
    Ok(logits)
}

/// The value that `$pattern` picks from each row's step.
macro_rules! values {
    ($steps:expr, $pattern:pat => $value:expr) => {
        $steps.iter().filter_map(|step| if let $pattern = *step { Some($value) } else { None })
    };
}

fn apply_step(logits: &Tensor, steps: &[Step], jobs: &[Job<'_>]) -> Result<Tensor, Error> {
    match steps[0] {
        Step::Penalties(_) => {
            let penalties: Vec<Penalties> =
                values!(steps, Step::Penalties(penalties) => penalties).collect();
            apply_penalties(logits, &penalties, jobs)
        }
        Step::Temperature(_) => filters::temperature(
            logits,
            &per_row(values!(steps, Step::Temperature(t) => t), logits)?,
        ),
        Step::Greedy => filters::greedy(logits),
        Step::TopK(_) => {
            filters::top_k(logits, &per_row(values!(steps, Step::TopK(k) => k), logits)?)
        }
        Step::TopP { .. } => {
            let mass = per_row(values!(steps, Step::TopP { mass, .. } => mass), logits)?;
            filters::top_p(logits, &mass, min_keep(steps, logits)?.as_ref())
        }
        Step::MinP { .. } => {
            let ratio = per_row(values!(steps, Step::MinP { ratio, .. } => ratio), logits)?;
            filters::min_p(logits, &ratio, min_keep(steps, logits)?.as_ref())
        }
    }
}

fn apply_penalties(
    logits: &Tensor,
    penalties: &[Penalties],
    jobs: &[Job<'_>],
) -> Result<Tensor, Error> {
    let repetition = per_row(penalties.iter().map(|row| row.repetition), logits)?;
    let frequency = per_row(penalties.iter().map(|row| row.frequency), logits)?;
    let presence = per_row(penalties.iter().map(|row| row.presence), logits)?;
    let seen = count_table(jobs, |count| count.seen, logits)?;
    let counted = count_table(jobs, |count| count.counted, logits)?;
    let logits = filters::repetition_penalty(logits, &seen, &repetition)?;
    filters::frequency_presence_penalty(&logits, &counted, &frequency, &presence)
}

fn count_table(
    jobs: &[Job<'_>],
    pick: fn(&TokenCount) -> u32,
    logits: &Tensor,
) -> candle_core::Result<Tensor> {
    let mut table = vec![0; logits.elem_count()];
    for (row, job) in table.chunks_mut(logits.dim(1)?).zip(jobs) {
        for count in job.counts {
            row[count.id as usize] = pick(count);
        }
    }
    Tensor::from_vec(table, logits.shape(), logits.device())
}

/// `None` if no row needs it, which saves a search.
fn min_keep(steps: &[Step], logits: &Tensor) -> Result<Option<PerRow<MinKeep>>, Error> {
    let counts =
        values!(steps, Step::TopP { min_keep, .. } | Step::MinP { min_keep, .. } => min_keep);
    counts.clone().any(|count| count > 1).then(|| per_row(counts, logits)).transpose()
}

fn per_row<K: Kind>(
    values: impl Iterator<Item = K::Value>,
    logits: &Tensor,
) -> Result<PerRow<K>, Error> {
    PerRow::new(&values.collect::<Vec<_>>(), logits.device())
}
