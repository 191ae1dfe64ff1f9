//! Generates text from a Llama model, with several prompts as one batch.
//!
//! ```text
//! cargo run --release --example generate -- --prompt "Why is the sky blue?" --temperature 0.7 --seed 1
//! ```

mod batch;
mod output;
mod prompt_scores;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use runner::flags::SamplingFlags;
use runner::model::{Model, ModelFlags};
use sampling_engine::{Layer, Sampler, SamplingParams, Seed};

use batch::{Request, Timing};
use output::TextPrinter;

const DEFAULT_MAX_TOKENS: usize = 256;

/// Generates text from a Llama model. Text goes to stdout; the seed and timings go to stderr.
#[derive(Debug, Parser)]
struct Flags {
    /// What to ask. Repeat it to run several prompts as one batch
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Print one JSON line for each prompt, in place of streamed text
    #[arg(long)]
    json: bool,
    /// Add the logprob of each prompt token to the JSON, with the N likeliest tokens in its place
    #[arg(long, value_name = "N", requires = "json")]
    prompt_logprobs: Option<usize>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    // Bad settings are reported before anything is downloaded.
    let settings = flags.sampling.layer()?;
    let model = Model::load(&flags.model)?;
    let mut params = resolve(settings, &model)?;

    let sampler = Sampler::builder(model.vocab_size).vocabulary(model.vocabulary.clone()).build();
    let mut requests = Vec::new();
    for prompt in &flags.prompt {
        let sequence = sampler.sequence(&params, &model.encode(prompt)?)?;
        // The prompts share the first one's seed, so that one number repeats the whole run.
        params.seed = Some(Seed::Fixed(sequence.seed()));
        requests.push(Request::new(sequence));
    }
    output::report_settings(&params, requests[0].sequence.seed());

    let mut timing = Timing::default();
    let mut printer = TextPrinter::new(&flags.prompt);
    while requests.iter().any(Request::is_running) {
        batch::advance(&model, &sampler, &mut requests, flags.prompt_logprobs, &mut timing)?;
        if !flags.json {
            printer.print_new_text(&requests, out)?;
        }
    }
    if flags.json {
        output::print_json(&requests, out)?;
    }
    output::report_timing(&timing);

    let errors = requests.iter().zip(1..).filter_map(|(request, number)| {
        request.error.as_ref().map(|error| format!("prompt {number} failed: {error}"))
    });
    match errors.collect::<Vec<String>>().as_slice() {
        [] => Ok(()),
        errors => bail!(errors.join("; ")),
    }
}

/// The user's settings over the model's, within the model's context.
fn resolve(settings: Layer, model: &Model) -> Result<SamplingParams> {
    let settings = settings.over(&model.defaults);
    let mut parsed = settings.clone().resolve()?;
    if parsed.params.max_tokens.or(parsed.params.max_total_tokens).is_none() {
        let limit = SamplingParams::builder().max_tokens(DEFAULT_MAX_TOKENS).build()?;
        parsed = Layer::from(limit).over(&settings).resolve()?;
    }
    for warning in &parsed.warnings {
        eprintln!("warning: {warning}");
    }
    let mut params = parsed.params;
    let context = model.llama.context_length();
    params.max_total_tokens =
        Some(params.max_total_tokens.map_or(context, |limit| limit.min(context)));
    Ok(params)
}
