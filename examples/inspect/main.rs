//! Shows what settings do to logits, stage by stage.
//!
//! ```text
//! cargo run --release --example inspect -- examples/inspect/requests.jsonl
//! ```

mod answer;
mod explain;
mod request;
#[cfg(test)]
mod tests;
mod view;

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use runner::files::read_text;
use runner::flags::FloatType;
use sampling_engine::{Dialect, Sampler, SamplingPath};
use serde_json::{Value, json};

use answer::Answer;
use request::{Loader, Question, Request};

/// Shows what settings do to logits, stage by stage. docs/examples.md describes the file.
#[derive(Debug, Parser)]
struct Flags {
    /// One JSON request on each line
    #[arg(value_name = "FILE.jsonl", required_unless_present = "explain")]
    file: Option<PathBuf>,
    /// Say what a settings file means, in place of answering requests
    #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "json", "batch", "path", "dtype"])]
    explain: Option<PathBuf>,
    /// Whose names and defaults that file uses
    #[arg(long, value_name = "NAME", default_value_t, requires = "explain")]
    dialect: Dialect,
    /// Print one JSON line for each request
    #[arg(long)]
    json: bool,
    /// Which implementation computes
    #[arg(long, default_value = "fused")]
    path: PathName,
    /// Cast the logits to this first [default: as stored]
    #[arg(long)]
    dtype: Option<FloatType>,
    /// Send requests of equal width and vocabulary through one call
    #[arg(long)]
    batch: bool,
    /// Run on the CPU even if this was built for a GPU
    #[arg(long)]
    cpu: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum PathName {
    Fused,
    Tensor,
    /// The CPU kernel, on rows copied from the GPU
    Host,
    /// The GPU kernel on the CPU. It needs the `emulator` feature
    Emulated,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    if let Some(file) = &flags.explain {
        return explain::show(&read_text(file)?, flags.dialect, out)
            .with_context(|| format!("in {}", file.display()));
    }
    let file = flags.file.as_ref().context("no file was given")?;
    let path = match flags.path {
        PathName::Fused => SamplingPath::Fused,
        PathName::Tensor => SamplingPath::Tensor,
        PathName::Host => SamplingPath::Host,
        #[cfg(feature = "emulator")]
        PathName::Emulated => SamplingPath::Emulated,
        #[cfg(not(feature = "emulator"))]
        PathName::Emulated => {
            anyhow::bail!("--path emulated needs a build with --features emulator")
        }
    };
    let folder = file.parent().unwrap_or(Path::new(""));
    let device = runner::model::device(flags.cpu || matches!(flags.path, PathName::Emulated));
    // The answers must be the chosen path's, and not those of a fall back to the host.
    Sampler::builder(1).path(path).build().warm_up(&device)?;
    let mut loader = Loader::new(folder, path, flags.dtype.map(Into::into), device);
    let text = read_text(file)?;
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let (ids, requests): (Vec<Value>, Vec<Result<Question>>) =
        lines.map(|(line, number)| loader.read(line, number)).unzip();

    let mut answers = answer_all(&requests, flags.batch)?;
    for (index, (id, request)) in ids.iter().zip(requests).enumerate() {
        let request = match request {
            Ok(Question::Detection(mut verdict)) => {
                verdict["id"] = id.clone();
                if flags.json {
                    writeln!(out, "{verdict}")?
                } else {
                    writeln!(out, "{verdict:#}\n")?
                }
                continue;
            }
            Ok(Question::Draw(request)) => Ok(request),
            Err(error) => Err(error),
        };
        let outcome = request.and_then(|request| {
            let answer = answers.remove(&index).context("the request was not answered")?;
            Ok((request, answer?))
        });
        match outcome {
            Ok((request, answer)) if flags.json => {
                writeln!(out, "{}", answer.to_json(id, &request))?
            }
            Ok((request, answer)) => view::show(id, &request, &answer, out)?,
            Err(error) if flags.json => {
                writeln!(out, "{}", json!({"id": id, "error": format!("{error:#}")}))?
            }
            Err(error) => writeln!(out, "{}\n  error: {error:#}\n", view::title(id))?,
        }
    }
    Ok(())
}

/// The answer to each readable request, by its index.
fn answer_all(
    requests: &[Result<Question>],
    batch: bool,
) -> Result<HashMap<usize, Result<Answer>>> {
    let mut calls: HashMap<_, Vec<(usize, &Request)>> = HashMap::new();
    for (index, request) in requests.iter().enumerate() {
        if let Ok(Question::Draw(request)) = request {
            let shape =
                (request.logits.elem_count(), request.logits.dtype(), request.sampler.vocab_size());
            calls.entry((shape, (!batch).then_some(index))).or_default().push((index, request));
        }
    }
    let mut answers = HashMap::new();
    for call in calls.into_values() {
        let (indices, requests): (Vec<usize>, Vec<&Request>) = call.into_iter().unzip();
        answers.extend(indices.into_iter().zip(answer::answer_together(&requests)?));
    }
    Ok(answers)
}
