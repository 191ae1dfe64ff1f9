//! Command-line flags that the examples share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_core::DType;
use clap::{Args, ValueEnum};
use sampling_engine::{Dialect, Layer, Modelfile};
use serde::Serialize;
use serde_json::{Value, json};

use crate::files::read_text;

/// A floating-point type.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum FloatType {
    /// 32 bits.
    F32,
    /// 16 bits, with the range of f32.
    Bf16,
    /// 16 bits, IEEE.
    F16,
}

impl From<FloatType> for DType {
    fn from(float: FloatType) -> Self {
        match float {
            FloatType::F32 => Self::F32,
            FloatType::Bf16 => Self::BF16,
            FloatType::F16 => Self::F16,
        }
    }
}

/// What to ask, and how to print the answers.
#[derive(Debug, Args)]
pub struct PromptFlags {
    /// What to ask. Repeat it to run several prompts as one batch
    #[arg(long, value_name = "TEXT", required = true, allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// Print one JSON line for each prompt, in place of streamed text
    #[arg(long)]
    pub json: bool,
}

/// Sampling settings from a file and from flags.
#[derive(Debug, Args)]
#[command(
    next_help_heading = "Sampling (flags win over --params, which wins over the model's defaults)"
)]
pub struct SamplingFlags {
    /// A settings file: JSON, YAML, TOML or a Modelfile
    #[arg(long, value_name = "FILE")]
    params: Option<PathBuf>,
    /// Whose names and defaults the file uses: native, hf, openai, aphrodite, aphrodite-0.6, llama.cpp, ollama, textgen, kobold or lmstudio [default: ollama for a Modelfile, and otherwise native]
    #[arg(long, value_name = "NAME", requires = "params")]
    dialect: Option<Dialect>,
    /// Write JSON that fits the JSON Schema in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["grammar", "regex", "choice"])]
    json_schema: Option<PathBuf>,
    /// Follow the Lark or GBNF grammar in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["regex", "choice"])]
    grammar: Option<PathBuf>,
    /// Let the model call the tools in this file: the `tools` list of an OpenAI request
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

/// Named as the native parameters are, so that they are read and checked as a document is.
#[derive(Debug, Args, Serialize)]
struct Overrides {
    /// 0 is greedy; above 0 turns sampling on, whatever the model's file says
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    temperature: Option<f64>,
    /// Keep this many of the likeliest tokens; 0 or -1 is off
    #[arg(long, allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Keep the likeliest tokens up to this much probability; 1 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    top_p: Option<f64>,
    /// Keep tokens with this fraction of the highest probability; 0 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    min_p: Option<f64>,
    /// Keep the most typical tokens up to this much probability; 1 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    typical_p: Option<f64>,
    /// Keep logits within this many standard deviations of the highest; 0 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    top_n_sigma: Option<f64>,
    /// How often to remove the top choices; 0 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    xtc_probability: Option<f64>,
    /// The probability that makes a token a top choice
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    xtc_threshold: Option<f64>,
    /// Hold the surprise near a target with mirostat 1 or 2; 0 is off
    #[arg(long, allow_negative_numbers = true)]
    mirostat: Option<i64>,
    /// Mirostat's target surprise, in bits
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    mirostat_tau: Option<f64>,
    /// Weaken tokens that are in the prompt or output; 1 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    repetition_penalty: Option<f64>,
    /// Subtract this for each time that a token is in the output
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    frequency_penalty: Option<f64>,
    /// Subtract this once from tokens that are in the output
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    presence_penalty: Option<f64>,
    /// Penalise only this many of the latest tokens
    #[arg(long, allow_negative_numbers = true)]
    penalty_last_n: Option<i64>,
    /// Penalise extending a repeat; 0 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    dry_multiplier: Option<f64>,
    /// Never repeat a run of this many tokens; 0 is off
    #[arg(long, allow_negative_numbers = true)]
    no_repeat_ngram_size: Option<i64>,
    /// Never write this text. Repeat the flag for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    bad_words: Option<Vec<String>>,
    /// Take back any tokens that would write this text. Repeat the flag for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    banned_strings: Option<Vec<String>>,
    /// Steer away from what the negative prompt would lead to; 1 is off
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    guidance_scale: Option<f64>,
    /// That prompt, which is used as it is [default: the prompt's last token]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative_prompt: Option<String>,
    /// auto, required or none
    #[arg(long, value_name = "CHOICE")]
    tool_choice: Option<String>,
    /// Whether one answer can have several calls
    #[arg(long, value_name = "true|false")]
    parallel_tool_calls: Option<bool>,
    /// The stages to run, separated by commas
    #[arg(long, value_name = "STAGES", value_delimiter = ',')]
    order: Option<Vec<String>>,
    /// Repeats a run; -1 is random
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i128>,
    /// The fewest tokens to generate
    #[arg(long, allow_negative_numbers = true)]
    min_tokens: Option<i64>,
    /// The most tokens to generate [default: 256]
    #[arg(long, allow_negative_numbers = true)]
    max_tokens: Option<i64>,
    /// Write only what matches this regular expression
    #[arg(long, allow_hyphen_values = true)]
    regex: Option<String>,
    /// Write one of these texts. Repeat the flag for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    choice: Option<Vec<String>>,
    /// The text that opens the thinking [default: the chat template's, unless --reasoning-end is given]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reasoning_start: Option<String>,
    /// The text that ends the thinking, after which a grammar applies [default: the chat template's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reasoning_end: Option<String>,
    /// Force the end of the thinking after this many tokens of it
    #[arg(long, allow_negative_numbers = true)]
    thinking_budget: Option<i64>,
    /// Write this text before a forced end of the thinking
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    thinking_budget_message: Option<String>,
    /// End the output before this text. Repeat the flag for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Option<Vec<String>>,
    /// Show each token's logprob, with the N likeliest tokens in its place; -1 is all
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    logprobs: Option<i64>,
    /// The same for the prompt's tokens
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    prompt_logprobs: Option<i64>,
    /// raw_logprobs, raw_logits, processed_logprobs or processed_logits
    #[arg(long, value_name = "MODE")]
    logprobs_mode: Option<String>,
    /// How many completions to give for each prompt
    #[arg(short, long, allow_negative_numbers = true)]
    n: Option<i64>,
    /// Draw this many samples, and give the N likeliest
    #[arg(long, allow_negative_numbers = true)]
    best_of: Option<i64>,
    /// Search with this many beams in place of drawing; 1 is off
    #[arg(long, allow_negative_numbers = true)]
    beam_width: Option<i64>,
    /// Above 0, the beam search favours longer completions
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    length_penalty: Option<f64>,
}

/// JSON would write an infinity or NaN as null, which means "not set".
fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("must be a finite number")
}

impl SamplingFlags {
    /// The flags over the file, for a program that has no use for a Modelfile's messages.
    pub fn layer(&self) -> Result<Layer> {
        let (layer, messages) = self.layer_and_messages()?;
        if !messages.is_empty() {
            eprintln!("warning: the Modelfile's SYSTEM and MESSAGE are not used");
        }
        Ok(layer)
    }

    /// The flags over the file, and the messages with which a Modelfile starts each conversation.
    pub fn layer_and_messages(&self) -> Result<(Layer, Vec<Value>)> {
        let mut flags = Layer::parse(&serde_json::to_string(&self.overrides)?, Dialect::Native)?;
        for (key, path) in
            [("json_schema", &self.json_schema), ("grammar", &self.grammar), ("tools", &self.tools)]
        {
            if let Some(path) = path {
                let grammar =
                    Layer::parse(&json!({key: read_text(path)?}).to_string(), Dialect::Native);
                flags = grammar.with_context(|| format!("in {}", path.display()))?.over(&flags);
            }
        }
        let Some(path) = &self.params else {
            return Ok((flags, Vec::new()));
        };
        let (file, messages) =
            self.read_file(&read_text(path)?).with_context(|| format!("in {}", path.display()))?;
        Ok((flags.over(&file), messages))
    }

    fn read_file(&self, text: &str) -> Result<(Layer, Vec<Value>)> {
        let Some(modelfile) = Modelfile::parse(text)? else {
            return Ok((Layer::parse(text, self.dialect.unwrap_or_default())?, Vec::new()));
        };
        let layer = Layer::parse(text, self.dialect.unwrap_or(Dialect::Ollama))?;
        for word in modelfile.other_instructions.iter().filter(|&&word| word != "LICENSE") {
            eprintln!(
                "warning: the Modelfile's {word} is not used; --model gives the weights and the template"
            );
        }
        let system = modelfile.system.map(|text| ("system".to_owned(), text));
        let messages = system.into_iter().chain(modelfile.messages);
        Ok((layer, messages.map(|(role, text)| json!({"role": role, "content": text})).collect()))
    }
}
