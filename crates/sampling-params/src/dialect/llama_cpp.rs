//! The requests of llama.cpp's server.

use super::deferred::{Adaptive, Dynatemp, UNLIMITED};
use super::reader::{Reader, Setting, Unsupported, check_sampler_count, sampler_names};
use super::{bias, formats, outputs};
use crate::Stage::{self, *};
use crate::document::value::Value;
use crate::{Layer, LogprobsMode, ParamsError, Seed, Warning, range};

#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, TopNSigma, TopH, TopK, Tfs, TypicalP, TopP, TopA, MinP, EtaCutoff,
    EpsilonCutoff, Xtc, Temperature, Smoothing,
];

/// The spellings in `samplers` of each stage. The first is its letter in the short form.
const SAMPLERS: [(Stage, &[&str]); 9] = [
    (Penalties, &["e", "penalties"]),
    (Dry, &["d", "dry"]),
    (TopNSigma, &["s", "top_n_sigma"]),
    (TopK, &["k", "top_k"]),
    (TypicalP, &["y", "typ_p", "typical_p", "typical", "typ"]),
    (TopP, &["p", "top_p", "nucleus"]),
    (MinP, &["m", "min_p"]),
    (Xtc, &["x", "xtc"]),
    (Temperature, &["t", "temperature", "temp"]),
];
const ADAPTIVE_P: [&str; 2] = ["a", "adaptive_p"];
const LETTERS: &str = "edskypmxta";

#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "backend_sampling", "chat_format", "chat_template_kwargs", "generation_prompt", "grammar_lazy",
    "grammar_triggers", "id_slot", "image_data", "input_extra", "input_prefix", "input_suffix",
    "lora", "n_cache_reuse", "n_ctx", "n_discard", "n_keep", "parallel_tool_calls",
    "parse_tool_calls", "preserved_tokens", "reasoning_format",
    "reasoning_in_content", "response_fields", "return_progress", "return_tokens", "slot_id",
    "speculative.n_max", "speculative.n_min", "speculative.p_min", "stream_options",
    "t_max_prompt_ms", "thinking_forced_open", "timings_per_token", "tool_choice", "tools", "user",
];

pub(super) const UNSUPPORTED: &Unsupported = &[
    ("grammar", &[]),
    ("n_indent", &[0.0]),
    ("t_max_predict_ms", &[0.0, -1.0]),
    ("tfs_z", &[1.0]),
];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    Ok(read_shared_keys(settings, "n_predict")?.finish(UNRELATED, UNSUPPORTED))
}

/// What Ollama reads as this dialect does. The two differ in their key for the token limit.
pub(super) fn read_shared_keys(
    settings: Vec<(String, Value)>,
    limit_key: &'static str,
) -> Result<Reader, ParamsError> {
    let mut reader = Reader::new(settings, ORDER);
    let Layer { implied, deferred, .. } = &mut reader.layer;
    (implied.temperature, implied.top_k) = (Some(0.8), Some(40));
    (implied.top_p, implied.min_p) = (Some(0.95), Some(0.05));
    (implied.penalty_last_n, implied.penalize_prompt) = (Some(64), Some(true));
    implied.mirostat_renormalize = Some(true);
    (deferred.samples_by_default, deferred.mirostat_runs_alone) = (Some(true), true);

    for (key, least) in [("temperature", 0), ("top_k", 0), ("top_n_sigma", 0), ("min_keep", 1)] {
        reader.raise(key, least);
    }
    #[rustfmt::skip]
    reader.copy(&[
        "adaptive_decay", "dry_allowed_length", "dry_base", "dry_multiplier",
        "dry_sequence_breakers", "dynatemp_exponent", "frequency_penalty", "min_keep", "min_p",
        "mirostat", "mirostat_eta", "mirostat_tau", "presence_penalty", "seed", "temperature",
        "top_k", "top_n_sigma", "top_p", "typical_p", "xtc_probability", "xtc_threshold",
    ])?;
    reader.rename("repetition_penalty", &["repeat_penalty"])?;
    reader.rename("ban_eos", &["ignore_eos"])?;
    reader.layer.stated.penalty_last_n = reader.window(&["repeat_last_n"], &[-1])?;
    reader.layer.stated.dry_last_n = reader.window(&["dry_penalty_last_n"], &[-1])?;
    if reader.layer.stated.seed == Some(Seed::Fixed(u32::MAX.into())) {
        reader.layer.stated.seed = Some(Seed::Random);
    }
    reader.layer.take_switches_from_values();

    bias::read(&mut reader)?;
    read_outputs(&mut reader)?;
    // Newlines are always penalised like other tokens.
    if let Some(setting) = reader.take_any(&["penalize_nl", "penalize_newline"])?
        && !setting.read::<bool>()?
        && reader.layer.stated.step(Penalties).is_some()
    {
        reader.warn(Warning::Unsupported(format!("turning {} off", setting.key)));
    }
    if let Some(limit) = reader.take_preferring(limit_key, "max_tokens") {
        reader.layer.stated.max_tokens = Some(token_limit(&limit)?);
    }
    if let Some(width) = reader.read(&["dynatemp_range"])? {
        range::FINITE.check("dynatemp_range", width)?;
        reader.layer.deferred.dynatemp = Some(Dynatemp::AroundTemperature(width));
    }
    if let Some(setting) = reader.take("adaptive_target") {
        reader.layer.deferred.adaptive = Some(if setting.read::<f32>()? < 0.0 {
            Adaptive::Off
        } else {
            reader.state(setting.key, &setting)?;
            Adaptive::IfListed
        });
    }
    if let Some(setting) = reader.take("samplers") {
        read_samplers(&setting, &mut reader)?;
    }
    Ok(reader)
}

fn read_outputs(reader: &mut Reader) -> Result<(), ParamsError> {
    reader.rename("n", &["n_cmpl", "n"])?;
    outputs::stop_strings(reader, "stop")?;
    outputs::logprobs(reader)?;
    formats::plain(reader, "json_schema", "json_schema")?;
    formats::response_format(reader)?;
    let count: Option<usize> = reader.read(&["n_probs"])?;
    let is_processed: Option<bool> = reader.read(&["post_sampling_probs"])?;
    let Layer { stated, deferred, .. } = &mut reader.layer;
    match count {
        Some(0) if stated.logprobs.is_none() => {
            deferred.has_logprobs = deferred.has_logprobs.or(Some(false))
        }
        Some(0) | None => {}
        Some(count) => (stated.logprobs, deferred.has_logprobs) = (Some(count.into()), None),
    }
    stated.logprobs_mode = is_processed.map(|is_processed| {
        if is_processed { LogprobsMode::ProcessedLogprobs } else { LogprobsMode::RawLogprobs }
    });
    Ok(())
}

fn token_limit(setting: &Setting) -> Result<usize, ParamsError> {
    match setting.value.as_integer() {
        // −2 asks to fill the context, which the runner enforces anyway.
        Some(-1 | -2) => Ok(UNLIMITED),
        Some(1..) => setting.read(),
        _ => Err(setting.invalid("a whole number, at least 1, or -1 for no limit")),
    }
}

/// Reads a list of names, or one text of letters or of names between semicolons.
fn read_samplers(setting: &Setting, reader: &mut Reader) -> Result<(), ParamsError> {
    let names = match &setting.value {
        Value::Text(text)
            if text.chars().all(|letter| LETTERS.contains(letter)) && text != "temp" =>
        {
            check_sampler_count(setting, text.len())?;
            text.chars().map(|letter| Value::Text(letter.into())).collect()
        }
        _ => sampler_names(setting, &[';', ','])?,
    };
    let (mut order, mut lists_adaptive) = (Vec::new(), false);
    for name in names {
        let name = setting.with(name).read::<String>()?.replace('-', "_");
        match SAMPLERS.iter().find(|(_, spellings)| spellings.contains(&name.as_str())) {
            Some(&(stage, _)) if !order.contains(&stage) => order.push(stage),
            Some(_) => reader.warn(Warning::Unsupported(format!("a second {name} in samplers"))),
            None if ADAPTIVE_P.contains(&name.as_str()) => lists_adaptive = true,
            None => reader.warn(Warning::Unsupported(format!("{name} in samplers"))),
        }
    }
    reader.layer.stated.order = Some(order);
    reader.layer.deferred.lists_adaptive = Some(lists_adaptive);
    Ok(())
}
