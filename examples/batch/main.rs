//! A small continuous-batching runner: OpenAI requests in, OpenAI responses out, one JSON line each.
//!
//! ```text
//! cargo run --release --example batch -- examples/batch/requests.jsonl
//! ```

mod line;
#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use runner::model::{DEFAULT_MAX_TOKENS, Model, ModelFlags};
use runner::serving::Engine;
use serde_json::Value;

use line::Line;

/// Runs a file of requests, which join the batch as others leave it. Results go to stdout as they
/// finish. docs/examples.md describes both formats.
#[derive(Debug, Parser)]
struct Flags {
    /// One chat or completion request on each line; - is stdin
    #[arg(value_name = "FILE.jsonl", default_value = "-")]
    file: PathBuf,
    /// The most prompts that run at once
    #[arg(long, value_name = "N", default_value = "8")]
    max_running: NonZeroUsize,
    /// The most tokens of one prompt that a step reads
    #[arg(long, value_name = "N", default_value = "64")]
    chunk: NonZeroUsize,
    #[command(flatten)]
    model: ModelFlags,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    // As bytes, so that a line that is not UTF-8 fails alone.
    let mut file = Vec::new();
    if flags.file.as_os_str() == "-" {
        io::stdin().read_to_end(&mut file).context("cannot read stdin")?;
    } else {
        file = std::fs::read(&flags.file)
            .with_context(|| format!("cannot read {}", flags.file.display()))?;
    }
    let lines =
        file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file).split(|&byte| byte == b'\n');
    let lines: Vec<(&[u8], usize)> =
        lines.zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty()).collect();

    let model = Model::load(&flags.model)?;
    let api = runner::job::api_of(&model, DEFAULT_MAX_TOKENS)?;
    let mut engine = Engine::new(&model, api.sampler(), flags.chunk.get());

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {msg}")?;
    let progress = ProgressBar::new(lines.len() as u64).with_style(style);
    let mut failures = 0;
    let mut finish = |result: Value| {
        failures += usize::from(result.get("error").is_some());
        progress.inc(1);
        progress.suspend(|| writeln!(out, "{result}").and_then(|()| out.flush()))
    };

    let mut waiting = lines.iter();
    let mut running: Vec<Line> = Vec::new();
    while waiting.len() > 0 || !running.is_empty() {
        while running.len() < flags.max_running.get()
            && let Some(&(line, number)) = waiting.next()
        {
            match Line::start(line, number, &api, &model) {
                Ok(line) => running.push(line),
                Err(refusal) => finish(refusal)?,
            }
        }
        let prompts = running.iter_mut().flat_map(|line| &mut line.job.prompts);
        engine.step(prompts.filter(|prompt| prompt.is_running()).take(flags.max_running.get()))?;
        for mut line in std::mem::take(&mut running) {
            match line.result() {
                Some(result) => finish(result)?,
                None => running.push(line),
            }
        }
        progress.set_message(format!("{} running, {} tokens", running.len(), engine.timing.tokens));
    }

    progress.finish_and_clear();
    eprintln!("{} request(s), of which {failures} failed", lines.len());
    engine.timing.report();
    Ok(())
}
