//! The shares of the stages, whose work is for each token that the earlier ones may have left.

use sampling_params::plan::{Plan, Rule, Selector, Step};

use super::{Share, Workload};

/// The shares of a plan's stages and its selector, with the most tokens that can survive them.
pub(super) struct StageShares {
    pub(super) shares: Vec<(&'static str, Share)>,
    pub(super) survivors: usize,
}

/// Returns the shares of the request's plan, or of its answer's if that takes more work.
pub(super) fn of(workload: &Workload<'_>) -> StageShares {
    let work = |stages: &StageShares| -> usize {
        stages.shares.iter().map(|(_, share)| share.row_work + share.sample_work).sum()
    };
    let mut costliest = of_plan(workload.plans[0], workload);
    for other in workload.plans[1..].iter().map(|plan| of_plan(plan, workload)) {
        let survivors = costliest.survivors.max(other.survivors);
        if work(&other) > work(&costliest) {
            costliest = other;
        }
        costliest.survivors = survivors;
    }
    costliest
}

fn of_plan(plan: &Plan, workload: &Workload<'_>) -> StageShares {
    let mut survivors = plan.vocab_size;
    let mut shares = Vec::new();
    for &step in &plan.steps {
        shares.push(of_step(step, survivors, workload));
        match step {
            Step::TopK(count) => survivors = survivors.min(count),
            Step::Greedy => survivors = 1,
            _ => {}
        }
    }
    match plan.selector {
        Some(Selector::Mirostat { .. }) => shares.push(("mirostat", on_row(survivors))),
        Some(Selector::Adaptive { .. }) => {
            shares.push(("adaptive_target", on_row(survivors * 3 / 2)))
        }
        None => {}
    }
    StageShares { shares, survivors }
}

fn on_row(row_work: usize) -> Share {
    Share { row_work, ..Share::default() }
}

/// Returns a step's parameter, and its share when it starts with this many `survivors`.
fn of_step(step: Step, survivors: usize, workload: &Workload<'_>) -> (&'static str, Share) {
    let params = workload.params;
    // Finding a few of the first ranks is quick, and finding many takes a selection among all the survivors.
    let to_rank = |count: usize| count.saturating_mul(20).min(2 * survivors);
    let listed =
        |ids: &Option<Vec<u32>>| ids.as_ref().map_or(0, Vec::len).min(workload.vocab_size());
    match step {
        Step::Penalties(penalties) => {
            let count = workload.distinct_count().min(penalties.window);
            // A slope's two steps share one list of counts.
            let sample_bytes = if penalties.only_recent == Some(false) { 0 } else { 32 * count };
            let name = match (penalties.repetition, penalties.frequency) {
                (1.0, 0.0) => "presence_penalty",
                (1.0, _) => "frequency_penalty",
                _ => "repetition_penalty",
            };
            (
                name,
                Share { row_work: 4 * count, sample_work: count, sample_bytes, ..Share::default() },
            )
        }
        Step::Dry(dry) => {
            let window = workload.history_len().min(dry.window);
            let share = Share {
                row_work: 2 * window,
                sample_work: 14 * window,
                sample_bytes: 4 * window,
                ..Share::default()
            };
            ("dry_multiplier", share)
        }
        Step::SourcePenalty(_) => {
            let count = match params.encoder_input_ids {
                Some(_) => listed(&params.encoder_input_ids),
                None => workload.distinct_count(),
            };
            ("encoder_repetition_penalty", on_row(3 * count))
        }
        Step::LengthDecay => {
            ("exponential_decay_length_penalty", on_row(3 * listed(&params.stop_token_ids)))
        }
        Step::Temperature(_) | Step::Greedy => ("temperature", Share::default()),
        Step::DynamicTemperature { .. } => ("dynatemp_max", on_row(survivors / 4)),
        Step::TopK(count) => ("top_k", on_row(to_rank(count))),
        Step::Cut { rule, min_keep, .. } => {
            let work = match rule {
                Rule::Tfs => 30 * survivors,
                Rule::TypicalP => 4 * survivors,
                Rule::TopP => survivors * 7 / 4,
                _ => survivors / 2,
            };
            (rule.name(), on_row(work + to_rank(min_keep)))
        }
        Step::SurvivorTailFree { .. } => ("tfs", on_row(30 * survivors)),
        Step::Smoothing { .. } => ("smoothing_factor", on_row(survivors / 2)),
        Step::Xtc { min_keep, .. } => {
            let ends = if params.xtc_spares_ends == Some(true) {
                listed(&params.stop_token_ids)
            } else {
                0
            };
            let spared = listed(&params.xtc_spared_ids) + ends;
            ("xtc_probability", on_row(survivors / 2 + 4 * spared + to_rank(min_keep)))
        }
    }
}
