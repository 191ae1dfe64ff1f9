//! What `generate` prints.

use std::io::{self, Write};

use sampling_engine::{FinishReason, SamplingParams};
use serde_json::{Value, json};

use crate::batch::{Request, Timing};
use crate::prompt_scores::PromptScore;

/// Streams one answer at a time. The others go on meanwhile, and catch up when their turn comes.
pub struct TextPrinter<'a> {
    prompts: &'a [String],
    current: usize,
    /// How much of the current answer is out; `None` before its heading.
    printed: Option<usize>,
}

impl<'a> TextPrinter<'a> {
    pub fn new(prompts: &'a [String]) -> Self {
        Self { prompts, current: 0, printed: None }
    }

    pub fn print_new_text(&mut self, requests: &[Request], out: &mut impl Write) -> io::Result<()> {
        while let Some(request) = requests.get(self.current) {
            if self.printed.is_none() && self.prompts.len() > 1 {
                let gap = if self.current > 0 { "\n" } else { "" };
                writeln!(out, "{gap}> {}", self.prompts[self.current])?;
            }
            let text = request.stream.text();
            write!(out, "{}", &text[self.printed.replace(text.len()).unwrap_or(0)..])?;
            if request.is_running() {
                break;
            }
            writeln!(out)?;
            self.current += 1;
            self.printed = None;
        }
        out.flush()
    }
}

pub fn print_json(requests: &[Request], out: &mut impl Write) -> io::Result<()> {
    for request in requests {
        let mut line = json!({
            "prompt": request.sequence.prompt(),
            "choices": [{
                "tokens": request.sequence.output(),
                "text": request.stream.text(),
                "finish_reason": request.sequence.finish_reason().map(FinishReason::as_str),
            }],
        });
        if let Some(scores) = &request.prompt_scores {
            // Nothing predicts the first token.
            let per_token = |pick: fn(&PromptScore) -> Value| {
                [Value::Null].into_iter().chain(scores.iter().map(pick)).collect()
            };
            line["prompt_logprobs"] = per_token(|score| json!(score.logprob));
            if scores.iter().any(|score| !score.top.is_empty()) {
                line["prompt_top_logprobs"] = per_token(|score| json!(score.top));
            }
        }
        if let Some(error) = &request.error {
            line["error"] = json!(error.to_string());
        }
        writeln!(out, "{line}")?;
    }
    Ok(())
}

pub fn report_settings(params: &SamplingParams, seed: u64) {
    let stages: Vec<String> = params
        .stages()
        .into_iter()
        .map(|stage| runner::report::describe_stage(params, stage))
        .chain(runner::report::describe_selector(params))
        .collect();
    let stages = if stages.is_empty() { "plain sampling".to_owned() } else { stages.join(", ") };
    eprintln!("seed {seed}; {stages}");
}

pub fn report_timing(timing: &Timing) {
    let (sampler, total) =
        (timing.sampler.as_secs_f64(), (timing.model + timing.sampler).as_secs_f64());
    eprintln!(
        "{} tokens in {total:.2} s, prompts included: {:.1} tokens/s; the sampler took {:.3}% ({:.0} µs per token)",
        timing.tokens,
        timing.tokens as f64 / total,
        100.0 * sampler / total,
        1e6 * sampler / timing.tokens.max(1) as f64,
    );
}
