//! Speculative decoding: a small model, or a lookup in the prompt, drafts tokens, and the model
//! checks each draft in one forward pass.
//!
//! ```text
//! cargo run --release --example speculate -- --prompt "Why is the sky blue?" --temperature 0.7 --seed 1
//! ```

mod decoding;
mod drafting;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use runner::flags::SamplingFlags;
use runner::model::{Model, ModelFlags};
use runner::serving::{Engine, PROMPT_CHUNK, Request};
use sampling_engine::speculation::{Acceptance, Relaxed};
use sampling_engine::{ParamsError, Sampler, SamplingParams, Seed};

use decoding::Decoding;
use drafting::Drafting;

/// Generates text with speculative decoding, and then without it for comparison. Text goes to
/// stdout; the acceptance rate and both speeds go to stderr.
#[derive(Debug, Parser)]
#[command(mut_arg("model", |model| model.default_value("HuggingFaceTB/SmolLM2-360M-Instruct")))]
struct Flags {
    /// What to ask. Repeat it for several prompts, which run one after the other
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Print one JSON line for each prompt, in place of streamed text
    #[arg(long)]
    json: bool,
    /// The model that drafts. It must have the same tokenizer
    #[arg(long, value_name = "ID|DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    draft_model: String,
    /// Draft with no model: copy what followed the latest tokens earlier in the prompt or output
    #[arg(long, conflicts_with = "draft_model")]
    ngram: bool,
    /// The most tokens in a draft
    #[arg(long, value_name = "N", default_value_t = 4)]
    draft_tokens: usize,
    /// When a drafted token is accepted
    #[arg(long, default_value = "match")]
    acceptance: Rule,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Rule {
    /// When the model draws it too. The text is that of plain decoding
    Match,
    /// By rejection sampling. The text has the model's distribution
    Rejection,
    /// By block verification, which judges the draft as a whole. The text has the model's distribution
    Block,
    /// When it is among the model's favourites. This changes the distribution
    Relaxed,
    /// Always, for benchmarks
    All,
    /// Never, for benchmarks
    Never,
}

impl From<Rule> for Acceptance {
    fn from(rule: Rule) -> Self {
        match rule {
            Rule::Match => Self::Match,
            Rule::Rejection => Self::Rejection,
            Rule::Block => Self::Block,
            Rule::Relaxed => Self::Relaxed(Relaxed::default()),
            Rule::All => Self::All,
            Rule::Never => Self::Never,
        }
    }
}

#[derive(Default)]
struct Totals {
    drafted: usize,
    accepted: usize,
    passes: usize,
    tokens: usize,
    time: Duration,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()).map(drop))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<Totals> {
    let settings = flags.sampling.layer()?;
    let model = Model::load(&flags.model)?;
    let (mut parsed, sampler) = (model.resolve(settings)?, model.sampler().build());
    if let Some(scale) = parsed.params.guidance_scale.filter(|&scale| scale != 1.0) {
        bail!(
            "guidance_scale is {scale}, but must be 1 here, as this example keeps no second cache; generate takes it"
        );
    }
    let prompts: Vec<Vec<u32>> =
        flags.prompt.iter().map(|prompt| model.encode(prompt)).collect::<Result<_>>()?;
    let first = match sampler.sequence(&parsed.params, &prompts[0]) {
        Err(ParamsError::NeedsGroup { field, value, .. }) => {
            bail!(
                "{field} is {value}, but must be 1 here, as this example keeps one cache; generate takes it"
            )
        }
        first => first?,
    };
    parsed.params.seed = Some(Seed::Fixed(first.seed()));
    parsed.warnings.extend_from_slice(first.warnings());
    runner::report::settings(&parsed, first.seed());

    let small = (!flags.ngram)
        .then(|| Model::load(&flags.model.for_model(&flags.draft_model)))
        .transpose()?;
    ensure!(
        small
            .as_ref()
            .is_none_or(|small| small.tokenizer.get_vocab(true) == model.tokenizer.get_vocab(true)),
        "the draft model, {}, has another tokenizer than the model; --ngram needs no draft model",
        flags.draft_model
    );

    let (mut totals, mut outputs, mut errors) = (Totals::default(), Vec::new(), Vec::new());
    for ((text, prompt), number) in flags.prompt.iter().zip(&prompts).zip(1..) {
        if !flags.json && prompts.len() > 1 {
            writeln!(out, "{}> {text}", if number > 1 { "\n" } else { "" })?;
        }
        let mut drafting =
            Drafting::new(small.as_ref(), flags.draft_tokens, flags.acceptance.into());
        let mut decoding = Decoding::new(sampler.sequence(&parsed.params, prompt)?);
        let started = Instant::now();
        while decoding.is_running() {
            let text = decoding.step(&model, &sampler, &mut drafting, &mut totals)?;
            if !flags.json {
                write!(out, "{text}").and_then(|()| out.flush())?;
            }
        }
        totals.time += started.elapsed();
        decoding.print_rest(&model, flags.json, out)?;
        errors.extend(decoding.error.map(|error| format!("prompt {number} failed: {error}")));
        outputs.push(decoding.sequence.output().to_vec());
    }
    ensure!(errors.is_empty(), errors.join("; "));

    report(&totals);
    report_plain_decoding(&model, &sampler, &parsed.params, prompts, &outputs)?;
    Ok(totals)
}

fn report(&Totals { drafted, accepted, passes, tokens, time }: &Totals) {
    let rate = 100.0 * accepted as f64 / drafted.max(1) as f64;
    let (per_pass, speed) = (tokens as f64 / passes as f64, tokens as f64 / time.as_secs_f64());
    eprintln!(
        "accepted {accepted} of {drafted} drafted tokens ({rate:.1}%); {per_pass:.2} tokens for each pass of the model"
    );
    eprintln!("speculative: {tokens} tokens at {speed:.1} tokens/s, prompts included");
}

fn report_plain_decoding(
    model: &Model,
    sampler: &Sampler,
    params: &SamplingParams,
    prompts: Vec<Vec<u32>>,
    outputs: &[Vec<u32>],
) -> Result<()> {
    let (mut engine, started, mut is_same) =
        (Engine::new(model, sampler, PROMPT_CHUNK), Instant::now(), true);
    for (prompt, output) in prompts.into_iter().zip(outputs) {
        let mut request = Request::new(sampler, params, &prompt)?;
        while request.is_running() {
            engine.step([&mut request])?;
        }
        is_same &= request
            .group
            .completions()
            .first()
            .is_some_and(|plain| plain.sequence().output() == output);
    }
    let (tokens, which) = (engine.timing.tokens, if is_same { "the same" } else { "other" });
    let speed = tokens as f64 / started.elapsed().as_secs_f64();
    eprintln!("plain:       {tokens} tokens at {speed:.1} tokens/s; it gave {which} tokens");
    Ok(())
}
