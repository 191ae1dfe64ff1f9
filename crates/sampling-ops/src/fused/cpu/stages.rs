//! Each stage, in the primitives of a row. The [`filters`](crate::filters) define them.

use sampling_params::plan::{Rule, Step};
use sampling_params::range::GREEDY_BELOW;

use super::row::Row;
use super::{formulas, sorted};
use crate::batch::Job;
use crate::filters::LEADING_RANKS;

pub(super) fn apply(row: &mut Row<'_>, step: Step, job: &Job<'_>) {
    match step {
        Step::Penalties(penalties) => {
            let counts = job.counts.iter().map(|count| (count.id, count.counted));
            row.edit(counts, |logit, counted| formulas::penalize(logit, counted, &penalties));
        }
        Step::Dry(dry) => row.edit(job.repeats.iter().copied(), |logit, length| {
            formulas::penalize_repeat(logit, length, &dry)
        }),
        Step::Temperature(temperature) => row.divide(temperature),
        Step::DynamicTemperature { min, max, exponent } => {
            divide_by_entropy(row, min.into(), max.into(), exponent.into());
        }
        Step::Greedy => row.keep_ranks(1),
        Step::TopK(k) => row.keep_ranks(k),
        Step::Cut { rule, value, min_keep } => cut(row, rule, value, min_keep),
        Step::Smoothing { factor, curve } => {
            let max = row.max();
            row.map(move |logit| formulas::smooth(logit, max, factor, curve));
        }
        Step::Xtc { probability, threshold, min_keep } => {
            if job.key.xtc_fires(probability) {
                row.remove_leaders(depth_of(f64::from(threshold) * row.mass()), min_keep);
            }
        }
    }
}

fn cut(row: &mut Row<'_>, rule: Rule, parameter: f32, min_keep: usize) {
    let value = f64::from(parameter);
    let depth = match rule {
        Rule::TopP => return row.keep_mass(parameter, min_keep),
        Rule::TypicalP => return row.keep_typical(parameter, min_keep),
        Rule::Tfs => return tail_free(row, value, min_keep),
        Rule::TopH => {
            let count = sorted::top_h(row.first_ranks(LEADING_RANKS), value);
            return row.keep_listed_ranks(count.max(min_keep));
        }
        Rule::MinP => value.ln(),
        Rule::TopNSigma => -value * row.deviation(),
        Rule::TopA => depth_of(value / row.mass()),
        Rule::EpsilonCutoff => depth_of(value * row.mass()),
        Rule::EtaCutoff => {
            let moments = row.moments();
            depth_of((value * moments.mass).min(value.sqrt() * moments.mean_depth.exp()))
        }
    };
    row.keep_near_max(depth, min_keep);
}

/// The z − max of a token with this weight.
fn depth_of(weight: f64) -> f64 {
    // Rounded as the parameter was, so that ten equal tokens all reach a probability of 0.1.
    f64::from(weight as f32).ln()
}

fn divide_by_entropy(row: &mut Row<'_>, min: f64, max: f64, exponent: f64) {
    let survivors = row.survivors();
    if survivors == 1 {
        return;
    }
    let flatness = (row.moments().entropy() / (survivors as f64).ln()).clamp(0.0, 1.0);
    match (min + (max - min) * flatness.powf(exponent)) as f32 {
        temperature if temperature < GREEDY_BELOW => row.keep_ranks(1),
        temperature => row.divide(temperature),
    }
}

/// Sorts only as much of the row as it takes for the rest to be unable to move the cut.
fn tail_free(row: &mut Row<'_>, share: f64, min_keep: usize) {
    let vocab_size = row.vocab_size;
    for depth in [9.0, 13.0, 19.0, 28.0, f32::INFINITY] {
        let (logits, heaviest_unlisted) = row.ranks_within(depth);
        if let Some(count) = sorted::tail_free(logits, heaviest_unlisted, vocab_size, share) {
            if count < vocab_size {
                row.keep_listed_ranks(count.max(min_keep));
            }
            return;
        }
    }
}
