//! Looks for a watermark in a text, and shows which of its tokens count.
//!
//! ```text
//! cargo run --release --example generate -- --params examples/detect/green.json --prompt "Tell a story." > story.txt
//! cargo run --release --example detect -- --params examples/detect/green.json story.txt
//! ```

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result};
use clap::Parser;
use runner::files::read_text;
use runner::source::Source;
use sampling_engine::{Dialect, SamplingParams, watermark};

/// Looks for a watermark in a text, and shows which of its tokens count.
#[derive(Debug, Parser)]
struct Flags {
    /// The text, without its prompt [default: stdin]
    file: Option<PathBuf>,
    /// The settings that it was generated with
    #[arg(long, value_name = "FILE")]
    params: PathBuf,
    /// Whose names the settings use
    #[arg(long, value_name = "NAME", default_value_t)]
    dialect: Dialect,
    /// The model that wrote it. Only its tokenizer and config.json are read
    #[arg(long, value_name = "ID|DIR", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Print the verdict alone, as JSON
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    let parsed = SamplingParams::parse(&read_text(&flags.params)?, flags.dialect)
        .with_context(|| format!("in {}", flags.params.display()))?;
    parsed.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let text = match &flags.file {
        Some(file) => read_text(file)?,
        None => io::read_to_string(io::stdin()).context("cannot read stdin")?,
    };
    let source = Source::open(&flags.model)?;
    let tokenizer = runner::model::tokenizer_of(&source.tokenizer_json()?)?;
    // An editor's line endings are not the model's.
    let text = text.trim_end().replace("\r\n", "\n");
    let encoding = tokenizer.encode(text.as_str(), false).map_err(Error::from_boxed)?;
    let found = watermark::detect(&parsed.params, encoding.get_ids(), source.columns)?;
    if flags.json {
        return Ok(writeln!(out, "{}", runner::answer::detection(&found))?);
    }
    for (&(start, end), evidence) in encoding.get_offsets().iter().zip(&found.evidence) {
        let evidence = evidence.map_or("does not count".to_owned(), |value| format!("{value:.2}"));
        writeln!(
            out,
            "{:<24} {evidence}",
            format!("{:?}", text.get(start..end).unwrap_or_default())
        )?;
    }
    let verdict = match found.watermarked {
        Some(true) => "watermarked",
        Some(false) => "no watermark found",
        None => "SynthID gives a score alone, and an unmarked text's is near 0.5",
    };
    let p_value = found.p_value.map(|p| format!(", p = {p:.2e}")).unwrap_or_default();
    Ok(writeln!(
        out,
        "{verdict}: {} tokens count, score {:.3}{p_value}",
        found.scored, found.score
    )?)
}
