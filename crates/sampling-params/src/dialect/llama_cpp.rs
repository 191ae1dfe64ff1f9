//! The requests of llama.cpp's server.

use super::deferred::{Adaptive, Dynatemp, UNLIMITED};
use super::reader::{Reader, Setting, Unsupported, check_sampler_count, sampler_names};
use super::{bias, formats, outputs};
use crate::Stage::{self, *};
use crate::document::value::Value;
use crate::{Layer, LogprobsMode, ParamsError, Seed, Warning, range, refuse};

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
const DEFAULT_TOP_LOGPROBS: usize = 20;
const LETTERS: &str = "edskypmxta";

#[rustfmt::skip]
pub(super) const UNRELATED: &[&str] = &[
    "backend_sampling", "chat_format", "chat_template_kwargs", "generation_prompt",
    "id_slot", "image_data", "input_extra", "input_prefix", "input_suffix",
    "lora", "n_cache_reuse", "n_ctx", "n_discard", "n_keep",
    "parse_tool_calls", "preserved_tokens", "reasoning_format",
    "reasoning_in_content", "response_fields", "return_progress", "return_tokens", "slot_id",
    "speculative.n_max", "speculative.n_min", "speculative.p_min", "stream_options",
    "t_max_prompt_ms", "thinking_forced_open", "timings_per_token", "user",
];

pub(super) const UNSUPPORTED: &Unsupported =
    &[("n_indent", &[0.0]), ("t_max_predict_ms", &[0.0, -1.0]), ("tfs_z", &[1.0])];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    Ok(read_keys(settings)?.finish(UNRELATED, UNSUPPORTED))
}

/// Also for the programs that run llama.cpp, once their keys have been translated.
pub(super) fn read_keys(settings: Vec<(String, Value)>) -> Result<Reader, ParamsError> {
    let mut reader = Reader::new(settings, ORDER);
    let Layer { implied, deferred, .. } = &mut reader.layer;
    (implied.temperature, implied.top_k) = (Some(0.8), Some(40));
    (implied.top_p, implied.min_p) = (Some(0.95), Some(0.05));
    (implied.penalty_last_n, implied.penalize_prompt) = (Some(64), Some(true));
    (implied.dry_last_n, implied.mirostat_renormalize) = (Some(64), Some(true));
    (deferred.samples_by_default, deferred.greedy_needs_place) = (Some(true), true);
    deferred.with_mirostat =
        Some((&[Temperature], "with mirostat, llama.cpp runs only temperature"));

    for (key, least) in [("temperature", 0), ("top_k", 0), ("top_n_sigma", 0), ("min_keep", 1)] {
        reader.raise(key, least);
    }
    reader.replace("dry_base", |base| base < 1.0, &Value::Float(1.75));
    #[rustfmt::skip]
    reader.copy(&[
        "adaptive_decay", "dry_allowed_length", "dry_base", "dry_multiplier",
        "dry_sequence_breakers", "dynatemp_exponent", "frequency_penalty", "min_keep", "min_p",
        "mirostat", "mirostat_eta", "mirostat_tau", "presence_penalty", "temperature",
        "top_k", "top_n_sigma", "top_p", "typical_p", "xtc_probability", "xtc_threshold",
    ])?;
    reader.rename("repetition_penalty", &["repeat_penalty"])?;
    reader.rename("ban_eos", &["ignore_eos"])?;
    reader.layer.stated.penalty_last_n = reader.window(&["repeat_last_n"], &[-1])?;
    reader.layer.stated.dry_last_n = reader.window(&["dry_penalty_last_n"], &[-1])?;
    if let Some(setting) = reader.take("seed") {
        let seed =
            setting.value.as_integer().ok_or_else(|| setting.invalid("a whole number"))? as u32;
        reader.layer.stated.seed =
            Some(if seed == u32::MAX { Seed::Random } else { Seed::Fixed(seed.into()) });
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
    if let Some(limit) = reader.take_first(&["n_predict", "max_completion_tokens", "max_tokens"]) {
        reader.layer.stated.max_tokens = Some(token_limit(&limit)?.max(1));
    }
    if let Some(budget) = reader.take_first(&["reasoning_budget_tokens", "thinking_budget_tokens"])
    {
        reader.layer.stated.thinking_budget = Some(token_limit(&budget)?);
    }
    read_dynatemp_range(&mut reader)?;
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

pub(super) fn read_dynatemp_range(reader: &mut Reader) -> Result<(), ParamsError> {
    if let Some(width) = reader.read(&["dynatemp_range"])? {
        range::FINITE.check("dynatemp_range", width)?;
        reader.layer.deferred.dynatemp = Some(Dynatemp::AroundTemperature(width));
    }
    Ok(())
}

fn read_grammars(reader: &mut Reader) -> Result<(), ParamsError> {
    if let Some(grammar) = reader.take("grammar") {
        reader.ignore(
            &[("json_schema", &[])],
            "llama.cpp ignores it beside a grammar, even an empty one",
        );
        if !grammar.value.is_empty() {
            reader.state("grammar", &grammar)?;
        }
    }
    formats::plain(reader, "json_schema", "json_schema")?;
    formats::response_format(reader)?;
    formats::tools(reader)?;
    let (is_lazy, triggers) = (reader.read(&["grammar_lazy"])?, reader.take("grammar_triggers"));
    if is_lazy == Some(true) && reader.layer.stated.grammars().next().is_some() {
        let triggers = match triggers.map(|setting| setting.value) {
            Some(Value::List(triggers)) if !triggers.is_empty() => triggers,
            other => refuse!(
                "grammar_triggers",
                other.unwrap_or(Value::Null),
                "a list of at least one, with grammar_lazy"
            ),
        };
        reader.layer.stated.grammar_triggers =
            Some(triggers.iter().map(trigger).collect::<Result<_, _>>()?);
    }
    Ok(())
}

/// As a regular expression. The types are a token, a word, a pattern, and a pattern for the whole text.
fn trigger(trigger: &Value) -> Result<String, ParamsError> {
    match (trigger.get("type").and_then(Value::as_integer), trigger.get("value")) {
        (Some(0 | 1), Some(Value::Text(word))) => Ok(regex_syntax::escape(word)),
        (Some(2), Some(Value::Text(pattern))) => Ok(pattern.clone()),
        (Some(3), Some(Value::Text(pattern))) => Ok(format!("^(?:{pattern})$")),
        _ => refuse!(
            "an entry in grammar_triggers",
            trigger,
            "a map with a type from 0 to 3, and a text as its value"
        ),
    }
}

fn read_outputs(reader: &mut Reader) -> Result<(), ParamsError> {
    reader.rename("n", &["n_cmpl", "n"])?;
    outputs::stop_strings(reader, "stop")?;
    outputs::logprobs(reader)?;
    if reader.layer.deferred.has_logprobs == Some(true) {
        reader.layer.implied.logprobs = Some(DEFAULT_TOP_LOGPROBS.into());
    }
    read_grammars(reader)?;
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
        Some(0..) => setting.read(),
        _ => Err(setting.invalid("a whole number, at least 0, or -1 for no limit")),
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
            // Older presets list a sampler that has been removed.
            None if name == "tfs_z" => {}
            None if ADAPTIVE_P.contains(&name.as_str()) => lists_adaptive = true,
            None => reader.warn(Warning::Unsupported(format!("{name} in samplers"))),
        }
    }
    reader.layer.stated.order = Some(order);
    reader.layer.deferred.lists_adaptive = Some(lists_adaptive);
    Ok(())
}
