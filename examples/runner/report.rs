//! Presenting results to people.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use sampling_engine::{Parsed, SamplingParams, Stage};

/// Prints an example's error on one line. A reader that has left, as `head` does, is no error.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    let is_closed_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match result {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// The `count` largest values above −∞ with their ids, best first; ties go to the lower id.
pub fn first_ranks(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut ranked: Vec<(u32, f32)> =
        (0..).zip(values).map(|(id, value)| (id, value + 0.0)).collect();
    ranked.retain(|&(_, value)| value > f32::NEG_INFINITY);
    let by_rank = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if count < ranked.len() {
        ranked.select_nth_unstable_by(count, by_rank);
    }
    let mut first = ranked[..count.min(ranked.len())].to_vec();
    first.sort_unstable_by(by_rank);
    first
}

/// A stage that runs, with its value: "top_p 0.9".
pub fn describe_stage(params: &SamplingParams, stage: Stage) -> String {
    if stage == Stage::Temperature && params.is_greedy() {
        return "greedy".to_owned();
    }
    if stage == Stage::Temperature
        && let Some(max) = params.dynatemp_max.filter(|&max| max > 0.0)
    {
        return format!("temperature {} to {max}", params.dynatemp_min.unwrap_or(0.0));
    }
    // A stage with one parameter is named after it.
    let fields = serde_json::to_value(params).unwrap_or_default();
    fields.get(stage.name()).map_or_else(|| stage.to_string(), |value| format!("{stage} {value}"))
}

/// What chooses the token, unless it is a plain draw: "mirostat 2".
pub fn describe_selector(params: &SamplingParams) -> Option<String> {
    let mirostat =
        params.mirostat.filter(|&version| version > 0).map(|version| format!("mirostat {version}"));
    let beams = params.beam_width.filter(|&width| width > 1).map(|width| format!("{width} beams"));
    mirostat.or(beams).or(params.adaptive_target.map(|target| format!("adaptive_target {target}")))
}

/// Prints the warnings, the seed and what will run, on stderr.
pub fn settings(parsed: &Parsed, seed: u64) {
    parsed.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let stages =
        parsed.params.stages().into_iter().map(|stage| describe_stage(&parsed.params, stage));
    let stages: Vec<String> = stages.chain(describe_selector(&parsed.params)).collect();
    let stages = if stages.is_empty() { "plain sampling".to_owned() } else { stages.join(", ") };
    eprintln!("seed {seed}; {stages}");
}
