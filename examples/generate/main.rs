//! Generates text from a Llama model, with several prompts as one batch.
//!
//! ```text
//! cargo run --release --example generate -- --prompt "Why is the sky blue?" --temperature 0.7 --seed 1
//! ```

mod conversation;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use runner::flags::{PromptFlags, SamplingFlags};
use runner::generation;
use runner::model::{Model, ModelFlags};
use runner::serving::{Engine, PROMPT_CHUNK};
use sampling_engine::Head;

use conversation::Conversation;

/// Generates text from a Llama model. Text goes to stdout; the seed and timings go to stderr.
#[derive(Debug, Parser)]
#[command(mut_arg("prompt", |prompt| prompt.required(false).help("What to ask. Repeat it to run several prompts as one batch [default: stdin]")))]
struct Flags {
    #[command(flatten)]
    prompts: PromptFlags,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Hold a conversation: each prompt, and then each line of stdin, is a turn
    #[arg(long, conflicts_with = "raw")]
    chat: bool,
    /// Compute every logit. On the CPU, only those that could change the result are otherwise computed
    #[arg(long)]
    whole_head: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    run_on(flags, io::BufReader::new(io::stdin()), out)
}

fn run_on(flags: &Flags, input: impl BufRead, out: &mut impl Write) -> Result<()> {
    // Bad settings are reported before anything is downloaded.
    let settings = flags.sampling.layer()?;
    let model = Model::load(&flags.model)?;
    let mut parsed = model.resolve(settings)?;

    let (sampler, weights) = (model.sampler().build(), model.llama.head());
    // This keeps a GPU kernel's compile out of the timings. If it fails, the first step warns.
    let _ = sampler.warm_up(weights.device());
    let has_head = weights.device().is_cpu() && !flags.whole_head;
    let head = has_head.then(|| Head::new(weights, None)).transpose()?;
    let mut engine = Engine::new(&model, &sampler, PROMPT_CHUNK).with_head(head.as_ref());
    let mut conversation = Conversation::new(flags.system.as_deref(), &parsed.params)?;

    for (turn, prompts) in turns(flags, input).enumerate() {
        let prompts =
            PromptFlags { prompt: prompts.context("cannot read stdin")?, json: flags.prompts.json };
        let encode = |prompt: &str| conversation.encode(&model, prompt);
        let mut requests =
            generation::requests(&prompts, encode, &mut parsed, |params, prompt| {
                sampler.group(params, prompt)
            })?;
        if turn == 0 {
            runner::report::settings(&parsed, requests[0].seed);
        }
        generation::answer(&model, &prompts, &mut requests, out, |requests| engine.step(requests))?;
        runner::serving::check_all(&requests)?;
        if let Some(first) = requests[0].group.completions().first() {
            conversation.record(&prompts.prompt[0], &first.sequence().text());
        }
    }
    engine.timing.report();
    if let Some(counts) = head.map(|head| head.counts()).filter(|counts| counts.rows > 0) {
        eprintln!(
            "the LM head computed {} of {} logits for each token",
            counts.logits / counts.rows,
            weights.dim(0)?
        );
    }
    Ok(())
}

/// The prompts of each batch. Only a chat has more than one.
fn turns<'a>(
    flags: &'a Flags,
    input: impl BufRead + 'a,
) -> Box<dyn Iterator<Item = io::Result<Vec<String>>> + 'a> {
    let given = &flags.prompts.prompt;
    if flags.chat {
        let typed =
            input.lines().filter(|line| !line.as_ref().is_ok_and(|line| line.trim().is_empty()));
        return Box::new(given.iter().cloned().map(Ok).chain(typed).map(|line| Ok(vec![line?])));
    }
    // As in a shell's `$(…)`, the last line's ending is no part of the text.
    let piped = |text: String| {
        vec![text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()]
    };
    let prompts =
        if given.is_empty() { io::read_to_string(input).map(piped) } else { Ok(given.clone()) };
    Box::new([prompts].into_iter())
}
