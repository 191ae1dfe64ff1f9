//! Runs candle's Whisper on a WAV file, and prints timed segments.
//!
//! ```text
//! cargo run --release --example transcribe -- speech.wav
//! ```

mod audio;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result};
use candle_core::{DType, IndexOp, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::whisper::model::Whisper;
use candle_transformers::models::whisper::{Config, N_SAMPLES, SAMPLE_RATE};
use clap::Parser;
use runner::files::{ModelFiles, read_json, read_text};
use sampling_engine::{Dialect, Layer, Sampler, Sequence};
use serde_json::json;

/// The samples from one timestamp to the next.
const TICK: usize = SAMPLE_RATE / 50;

/// Runs Whisper on a WAV file, and prints timed segments.
#[derive(Debug, Parser)]
struct Flags {
    /// Sound at 16 kHz
    #[arg(value_name = "FILE.wav")]
    file: PathBuf,
    /// A Hugging Face name, or a folder
    #[arg(long, value_name = "ID|DIR", default_value = "openai/whisper-tiny")]
    model: String,
    /// The language that is spoken, for a model that knows several
    #[arg(long, value_name = "CODE", default_value = "en")]
    language: String,
    /// Print each window's tokens and no-speech probability as a JSON line
    #[arg(long)]
    json: bool,
    /// Run on the CPU even if candle was built for a GPU
    #[arg(long)]
    cpu: bool,
}

fn main() -> ExitCode {
    runner::report::exit_code(run(&Flags::parse(), &mut io::stdout().lock()))
}

fn run(flags: &Flags, out: &mut impl Write) -> Result<()> {
    let samples = audio::read(&flags.file)
        .with_context(|| format!("cannot read {}", flags.file.display()))?;
    let (files, device) = (ModelFiles::open(&flags.model)?, runner::model::device(flags.cpu));
    let config: Config = read_json(&files.require("config.json")?)?;
    let tokenizer = runner::model::tokenizer_of(&read_text(&files.require("tokenizer.json")?)?)?;
    let id = |name: &str| {
        tokenizer
            .token_to_id(&format!("<|{name}|>"))
            .with_context(|| format!("the model has no token <|{name}|>"))
    };

    let defaults = read_text(&files.require("generation_config.json")?)?;
    let mut prompt = vec![id("startoftranscript")?];
    if serde_json::from_str::<serde_json::Value>(&defaults)?["is_multilingual"] == true {
        prompt.extend([id(&flags.language)?, id("transcribe")?]);
    }
    let settings = Layer::parse("return_timestamps: true", Dialect::Hf)?;
    let parsed = settings.over(&Layer::parse(&defaults, Dialect::Hf)?).resolve()?;
    parsed.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let sampler =
        Sampler::builder(config.vocab_size).context_length(config.max_target_positions).build();
    let weights = std::fs::read(files.require("model.safetensors")?)?;
    let mut model = Whisper::load(
        &VarBuilder::from_buffered_safetensors(weights, DType::F32, &device)?,
        config,
    )?;

    let (first_timestamp, mut start) = (id("notimestamps")? + 1, 0);
    while start < samples.len() {
        let window = &samples[start..samples.len().min(start + N_SAMPLES)];
        let mel = audio::log_mel(window, model.config.num_mel_bins)?.to_device(&device)?;
        let mut sequence = sampler.sequence(&parsed.params, &prompt)?;
        let no_speech = decode(&mut model, &sampler, &mel, &mut sequence)?;
        if flags.json {
            writeln!(
                out,
                "{}",
                json!({"start": seconds(start), "tokens": sequence.output(), "no_speech_prob": no_speech})
            )?;
        }

        let time = |token: u32| Some(token.checked_sub(first_timestamp)? as usize * TICK);
        let (mut from, mut text, mut is_open) = (0, Vec::new(), false);
        let mut print = |from: usize, to: usize, text: &[u32]| -> Result<()> {
            let text = tokenizer.decode(text, true).map_err(Error::from_boxed)?;
            if !flags.json && !text.trim().is_empty() {
                writeln!(
                    out,
                    "[{:>7.2} → {:>7.2}] {}",
                    seconds(start + from),
                    seconds(start + to),
                    text.trim()
                )?;
            }
            Ok(())
        };
        for &token in sequence.output() {
            let Some(to) = time(token) else {
                text.push(token);
                continue;
            };
            print(from, to, &text)?;
            (from, is_open) = (to, text.is_empty());
            text.clear();
        }
        // A segment that the window cut short is heard again from its start.
        if is_open && from > 0 && start + window.len() < samples.len() {
            start += from;
        } else {
            print(from, window.len(), &text)?;
            start += window.len();
        }
    }
    Ok(())
}

fn seconds(samples: usize) -> f64 {
    samples as f64 / SAMPLE_RATE as f64
}

/// Runs the sequence to its end, and returns the chance that the window has no speech.
fn decode(
    model: &mut Whisper,
    sampler: &Sampler,
    mel: &Tensor,
    sequence: &mut Sequence,
) -> Result<f32> {
    let (sound, mut no_speech) = (model.encoder.forward(mel, true)?, 0.0);
    while sequence.finish_reason().is_none() {
        let is_first = sequence.output().is_empty();
        let tokens = Tensor::new(&*sequence.tokens(), mel.device())?.unsqueeze(0)?;
        let hidden = model.decoder.forward(&tokens, &sound, is_first)?;
        let logits =
            |at: usize| model.decoder.final_linear(&hidden.i((.., at..=at))?)?.flatten_all();
        if is_first {
            no_speech = sampler.no_speech_probability(&logits(0)?, sequence)?;
        }
        sampler.step(&logits(sequence.position() - 1)?, [&mut *sequence])?.remove(0)?;
    }
    Ok(no_speech)
}
