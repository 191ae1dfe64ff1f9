//! Generates text from a model, with several prompts as one batch.
//!
//! ```text
//! cargo run --release --example generate -- --prompt "Why is the sky blue?" --temperature 0.7 --seed 1
//! ```

mod conversation;
mod input;
mod interrupt;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use runner::flags::{PromptFlags, SamplingFlags};
use runner::generation;
use runner::model::{Model, ModelFlags};
use runner::network::Output;
use runner::serving::{Engine, PROMPT_CHUNK};

use conversation::Conversation;
use input::Input;
use interrupt::Interrupt;

/// Generates text from a Llama, Qwen, Gemma 3, Mistral or SmolLM3. Text goes to stdout; the seed and timings go to stderr.
#[derive(Debug, Parser)]
#[command(mut_arg("prompt", |prompt| prompt.required(false).help("What to ask. Repeat it to run several prompts as one batch. Text that is piped in follows each prompt, or is the prompt")))]
struct Flags {
    #[command(flatten)]
    prompts: PromptFlags,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Hold a conversation: each prompt, and then each line of stdin, is a turn. Ctrl-C ends an answer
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
    let flags = Flags::parse();
    let interrupt = if flags.chat { Interrupt::on_ctrl_c() } else { Ok(Interrupt::default()) };
    let result = interrupt
        .and_then(|interrupt| run(&flags, Input::stdin(), &interrupt, &mut io::stdout().lock()));
    runner::report::exit_code(result)
}

fn run(flags: &Flags, input: Input, interrupt: &Interrupt, out: &mut impl Write) -> Result<()> {
    // Bad settings are reported before anything is downloaded.
    let (settings, mut messages) = flags.sampling.layer_and_messages()?;
    let model = Model::load_with(&flags.model, !flags.whole_head)?;
    let mut parsed = model.resolve(settings)?;
    if !messages.is_empty() && !model.has_template() {
        eprintln!(
            "warning: the Modelfile's SYSTEM and MESSAGE are not used, as they need a chat template"
        );
        messages.clear();
    }

    let sampler = model.sampler().build();
    // This keeps a GPU kernel's compile out of the timings. If it fails, the first step warns.
    let _ = sampler.warm_up(&model.network.device);
    let mut engine = Engine::new(&model, &sampler, PROMPT_CHUNK);
    let mut conversation = Conversation::new(flags.system.as_deref(), messages, &parsed.params)?;

    for (turn, prompts) in input.batches(flags.prompts.prompt.clone(), flags.chat).enumerate() {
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
        interrupt.during(|is_pressed| {
            generation::answer(&model, &prompts, &mut requests, out, |requests| {
                requests[0].is_interrupted = is_pressed();
                engine.step(requests)
            })
        })?;
        runner::serving::check_all(&requests)?;
        let completion = requests[0]
            .group
            .completions()
            .first()
            .map(|first| first.sequence().text().to_string());
        conversation
            .record(&prompts.prompt[0], completion.as_ref().unwrap_or(&requests[0].streamed));
    }
    engine.timing.report();
    if let Output::Head(head) = &model.network.output
        && let Some(logits) = head.counts().logits.checked_div(head.counts().rows)
    {
        eprintln!("the LM head computed {logits} of {} logits for each token", model.vocab_size);
    }
    Ok(())
}
