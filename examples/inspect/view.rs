//! The view for people: what each stage kept, and a bar chart of the result.

use std::io::Write;

use anyhow::Result;
use runner::report::{describe_selector, describe_stage};
use sampling_engine::{RowEdits, SamplingParams, Stage};
use serde_json::Value;

use crate::answer::{Answer, Distribution};
use crate::request::{Request, replay};

const MASKS: &str = "masks and bias";

pub fn title(id: &Value) -> String {
    match id {
        Value::Null => "(no id)".to_owned(),
        Value::String(name) => name.clone(),
        other => other.to_string(),
    }
}

pub fn show(id: &Value, request: &Request, answer: &Answer, out: &mut impl Write) -> Result<()> {
    writeln!(out, "{}", title(id))?;
    for warning in request.warnings() {
        writeln!(out, "  warning: {warning}")?;
    }
    writeln!(out, "  {:<24}{:>8}  likeliest token", "after", "kept")?;
    let mut earlier_logits = Vec::new();
    for (label, params) in partial_settings(&request.parsed.params) {
        let sequence = replay(
            &request.sampler,
            &params,
            request.sequence.prompt(),
            request.sequence.output(),
        )?;
        let edits =
            [if params.guidance_scale.is_some() { request.edits() } else { RowEdits::default() }];
        // A forced token can rescue a row in which the model left nothing.
        let Ok(filtered) =
            request.sampler.filtered_logits_with(&request.logits, [&sequence], &edits)?.remove(0)
        else {
            continue;
        };
        let logits = filtered.to_vec1::<f32>()?;
        if label == MASKS && logits == earlier_logits {
            continue;
        }
        earlier_logits = logits;
        let Distribution { kept, top } = Distribution::of(&filtered)?;
        writeln!(out, "  {label:<24}{kept:>8}  {} at {:.2}%", top[0].0, 100.0 * top[0].1)?;
    }
    writeln!(out)?;
    show_chart(answer, out)?;
    writeln!(out, "  drew token {} with seed {}", answer.token, request.sequence.seed())?;
    if let Some(logprobs) = &answer.logprobs {
        writeln!(
            out,
            "  logprob {:.4}, rank {}; top {:.4?}",
            logprobs.logprob, logprobs.rank, logprobs.top
        )?;
    }
    if let Some(mu) = answer.mirostat_mu {
        writeln!(out, "  mirostat's μ is now {mu:.3}")?;
    }
    if let Some(draws) = &answer.draws {
        writeln!(out, "  by stream: {draws:?}")?;
    }
    Ok(writeln!(out)?)
}

/// Settings that stop after the logits as given, the masks, each stage and the selector.
fn partial_settings(params: &SamplingParams) -> Vec<(String, SamplingParams)> {
    let stages = params.stages();
    let through = |count: usize| {
        let mut partial = params.clone();
        partial.order = Some(stages[..count].to_vec());
        // Greedy decoding would run even when left out of the order.
        partial.temperature =
            params.temperature.filter(|_| stages[..count].contains(&Stage::Temperature));
        (partial.mirostat, partial.adaptive_target) = (None, None);
        partial
    };
    let mut settings =
        vec![("the model".to_owned(), SamplingParams::default()), (MASKS.to_owned(), through(0))];
    settings.extend(
        stages
            .iter()
            .zip(1..)
            .map(|(&stage, count)| (describe_stage(params, stage), through(count))),
    );
    settings.extend(describe_selector(params).map(|label| (label, params.clone())));
    settings
}

fn show_chart(answer: &Answer, out: &mut impl Write) -> Result<()> {
    const LONGEST_BAR: f64 = 40.0;
    let Distribution { kept, top } = &answer.distribution;
    for &(id, probability) in top {
        let bar = "█".repeat((LONGEST_BAR * probability / top[0].1).round() as usize);
        let mark = if id == answer.token { " ← drawn" } else { "" };
        writeln!(out, "  {id:>8} {:>6.2}% {bar}{mark}", 100.0 * probability)?;
    }
    if *kept > top.len() {
        let rest = 1.0 - top.iter().map(|&(_, probability)| probability).sum::<f64>();
        writeln!(
            out,
            "  {:>8} {:>6.2}% in {} more tokens",
            "…",
            100.0 * rest.max(0.0),
            kept - top.len()
        )?;
    }
    Ok(())
}
