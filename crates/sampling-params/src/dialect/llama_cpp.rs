//! The requests of llama.cpp's server.

use super::deferred::{Adaptive, Dynatemp, MirostatStages, UNLIMITED};
use super::reader::{KeyReader, KeyedValue, OffValues, check_sampler_count, sampler_names};
use super::{bias, formats, outputs, tools};
use crate::Stage::{self, *};
use crate::document::value::{NamedValues, Value};
use crate::{Layer, LogprobsMode, ParamsError, Seed, Warning, range, redact, refuse};

/// The default order of llama.cpp, with places for the stages that it lacks.
#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, TopNSigma, TopH, TopK, Tfs, TypicalP, TopP, TopA, MinP, EtaCutoff,
    EpsilonCutoff, Xtc, Temperature, Smoothing,
];

/// Each stage's spellings in `samplers`. The first spelling is its letter in the short form.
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
/// The spellings of adaptive-p in `samplers`. It is a selector here, so it has no place in the
/// order.
const ADAPTIVE_P: [&str; 2] = ["a", "adaptive_p"];
/// The number of the likeliest tokens that `logprobs: true` lists when there is no `top_logprobs`.
const DEFAULT_TOP_LOGPROBS: usize = 20;
/// The letters that the short form of `samplers` is made of.
const LETTERS: &str = "edskypmxta";

/// The server's keys that are not about sampling, and that pass silently.
#[rustfmt::skip]
pub(super) const UNRELATED: &[&str] = &[
    "backend_sampling", "chat_format", "chat_template_kwargs", "generation_prompt",
    "id_slot", "image_data", "input", "input_extra", "input_prefix", "input_suffix", "instructions",
    "lora", "n_cache_reuse", "n_ctx", "n_discard", "n_keep",
    "parse_tool_calls", "preserved_tokens", "reasoning_format",
    "reasoning_in_content", "response_fields", "return_progress", "return_tokens", "slot_id",
    "speculative.n_max", "speculative.n_min", "speculative.p_min", "stream_options",
    "t_max_prompt_ms", "thinking_forced_open", "timings_per_token", "user",
];

/// The keys of llama.cpp that are not implemented.
pub(super) const UNSUPPORTED: &OffValues =
    &[("n_indent", &[0.0]), ("t_max_predict_ms", &[0.0, -1.0]), ("tfs_z", &[1.0])];

pub(super) fn read(settings: NamedValues) -> Result<Layer, ParamsError> {
    Ok(read_keys(settings)?.finish(UNRELATED, UNSUPPORTED))
}

/// Reads llama.cpp's keys, and returns the reader unfinished. The dialects of the programs that run
/// llama.cpp call this too, once they have translated their own keys.
pub(super) fn read_keys(settings: NamedValues) -> Result<KeyReader, ParamsError> {
    let mut reader = KeyReader::new(settings, ORDER);
    set_defaults(&mut reader.layer);
    read_stages(&mut reader)?;
    read_seed(&mut reader)?;
    reader.layer.take_switches_from_values();
    bias::read(&mut reader)?;
    read_outputs(&mut reader)?;
    read_newline_switch(&mut reader)?;
    read_limits(&mut reader)?;
    read_budget_texts(&mut reader)?;
    read_dynatemp_range(&mut reader)?;
    read_adaptive_target(&mut reader)?;
    if let Some(setting) = reader.take("samplers") {
        read_samplers(&setting, &mut reader)?;
    }
    Ok(reader)
}

/// Gives the layer llama.cpp's default values, and its rules for greedy decoding and mirostat.
fn set_defaults(layer: &mut Layer) {
    let Layer { implied, deferred, .. } = layer;
    implied.temperature = Some(0.8);
    implied.top_k = Some(40);
    implied.top_p = Some(0.95);
    implied.min_p = Some(0.05);
    implied.penalty_last_n = Some(64);
    implied.penalize_prompt = Some(true);
    implied.dry_last_n = Some(64);
    implied.mirostat_renormalize = Some(true);
    implied.closed_objects = Some(true);
    deferred.samples_by_default = Some(true);
    deferred.greedy_needs_place = true;
    deferred.with_mirostat = Some(MirostatStages {
        order: &[Temperature],
        reason: "with mirostat, llama.cpp runs only temperature",
    });
}

/// Reads the keys that each map to one native parameter, which are mostly those of the stages.
fn read_stages(reader: &mut KeyReader) -> Result<(), ParamsError> {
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
    Ok(())
}

/// Reads `seed`. llama.cpp keeps only its low 32 bits, and takes all ones, as in -1, for "random".
fn read_seed(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take("seed") {
        let whole = setting.value.as_integer().ok_or_else(|| setting.invalid("a whole number"))?;
        let seed = match whole as u32 {
            u32::MAX => Seed::Random,
            low_bits => Seed::Fixed(low_bits.into()),
        };
        reader.layer.stated.seed = Some(seed);
    }
    Ok(())
}

/// Warns if the request exempts newlines from its penalties. Here they are always penalised like
/// other tokens.
fn read_newline_switch(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take_any(&["penalize_nl", "penalize_newline"])?
        && !setting.read::<bool>()?
        && reader.layer.stated.step(Penalties).is_some()
    {
        reader.warn(Warning::Unsupported(format!("turning {} off", setting.key)));
    }
    Ok(())
}

/// Reads the limits on the length of the output and of the thinking.
fn read_limits(reader: &mut KeyReader) -> Result<(), ParamsError> {
    // The server copies a Responses request's `max_output_tokens` over its `max_tokens`.
    let spellings = ["n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens"];
    if let Some(limit) = reader.take_first(&spellings) {
        reader.layer.stated.max_tokens = Some(token_limit(&limit)?.max(1));
    }
    if let Some(budget) = reader.take_first(&["reasoning_budget_tokens", "thinking_budget_tokens"])
    {
        reader.layer.stated.thinking_budget = Some(token_limit(&budget)?);
    }
    Ok(())
}

/// Reads the texts that go with the thinking's budget: its markers, and the message that precedes a
/// forced end. An empty marker is skipped, as llama.cpp skips it.
fn read_budget_texts(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.rename("thinking_budget_message", &["reasoning_budget_message"])?;
    if let Some(start) = reader.take("reasoning_budget_start_tag")
        && !start.value.is_empty()
    {
        reader.state("reasoning_start", &start)?;
    }
    let ends = reader.take("reasoning_budget_end_tags");
    let lone_end = reader.take("reasoning_budget_end_tag");
    let Some(setting) = ends.as_ref().or(lone_end.as_ref()) else {
        return Ok(());
    };
    // llama.cpp forces the first tag, so that one is the native marker.
    let mut tags = setting.nonempty_texts()?.into_iter();
    let first = tags.next();
    if tags.any(|tag| Some(tag) != first) {
        reader.warn(Warning::Unsupported(format!("each tag but the first in {}", setting.key)));
    }
    if let Some(lone_end) = &lone_end
        && lone_end.nonempty_texts()?.first().is_some_and(|tag| Some(tag) != first.as_ref())
    {
        reader.warn(Warning::no_effect(lone_end.key, format!("{} replaces it", setting.key)));
    }
    reader.layer.stated.reasoning_end = first;
    Ok(())
}

/// Reads `adaptive_target`. A negative target is off, and any other counts only if `samplers` lists
/// adaptive-p.
fn read_adaptive_target(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let Some(setting) = reader.take("adaptive_target") else {
        return Ok(());
    };
    if setting.read::<f32>()? < 0.0 {
        reader.layer.deferred.adaptive = Some(Adaptive::Off);
    } else {
        reader.state(setting.key, &setting)?;
        reader.layer.deferred.adaptive = Some(Adaptive::IfListed);
    }
    Ok(())
}

/// Reads `dynatemp_range`, the distance of each end of the dynamic temperature from `temperature`.
pub(super) fn read_dynatemp_range(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(width) = reader.read(&["dynatemp_range"])? {
        range::FINITE.check("dynatemp_range", width)?;
        reader.layer.deferred.dynatemp = Some(Dynatemp::AroundTemperature(width));
    }
    Ok(())
}

/// Reads the keys for grammars. A `grammar` wins over a `json_schema`, but loses to the schema of a
/// `response_format`. The triggers count only if `grammar_lazy` is true and there is a grammar.
fn read_grammars(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let grammar = reader.take("grammar");
    if grammar.is_some() {
        reader.ignore(
            &[("json_schema", &[])],
            "llama.cpp ignores it beside a grammar, even an empty one",
        );
    }
    formats::grammar_key(reader, "json_schema", "json_schema")?;
    formats::response_format(reader)?;
    let is_lazy = reader.read(&["grammar_lazy"])?;
    let triggers = reader.take("grammar_triggers");
    if let Some(grammar) = grammar.filter(|grammar| !grammar.value.is_empty()) {
        if reader.layer.stated.json_schema.is_some() {
            // The triggers were written for the grammar, so they are dropped with it.
            reader.warn(Warning::no_effect("grammar", "the schema of response_format replaces it"));
            return Ok(());
        }
        formats::state_grammar(reader, "grammar", grammar.key, grammar.value)?;
    }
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

/// Turns an entry of `grammar_triggers` into a regular expression.
fn trigger(trigger: &Value) -> Result<String, ParamsError> {
    // These are llama.cpp's numbers for the types of trigger.
    const TOKEN: i128 = 0;
    const WORD: i128 = 1;
    const PATTERN: i128 = 2;
    const WHOLE_TEXT_PATTERN: i128 = 3;
    let kind = trigger.get("type").and_then(Value::as_integer);
    match (kind, trigger.get("value")) {
        (Some(TOKEN | WORD), Some(Value::Text(word))) => Ok(regex_syntax::escape(word)),
        (Some(PATTERN), Some(Value::Text(pattern))) => Ok(pattern.clone()),
        (Some(WHOLE_TEXT_PATTERN), Some(Value::Text(pattern))) => Ok(format!("^(?:{pattern})$")),
        _ => refuse!(
            "an entry in grammar_triggers",
            trigger,
            "a map with a type from 0 to 3, and a text as its value"
        ),
    }
}

/// Reads the keys that shape the response: its number of completions, stop strings, logprobs,
/// grammar and tools.
fn read_outputs(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.rename("n", &["n_cmpl", "n"])?;
    outputs::stop_strings(reader, "stop")?;
    outputs::logprobs(reader)?;
    if reader.layer.deferred.has_logprobs == Some(true) {
        reader.layer.implied.logprobs = Some(DEFAULT_TOP_LOGPROBS.into());
    }
    read_grammars(reader)?;
    tools::read(reader)?;
    read_probabilities(reader)
}

/// Reads `n_probs` and `post_sampling_probs`, which are llama.cpp's own keys for logprobs. An
/// `n_probs` above 0 overrides OpenAI's keys, and one of 0 gives way to them.
fn read_probabilities(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let count: Option<usize> = reader.read(&["n_probs"])?;
    let is_processed: Option<bool> = reader.read(&["post_sampling_probs"])?;
    let Layer { stated, deferred, .. } = &mut reader.layer;
    match count {
        Some(0) if stated.logprobs.is_none() => {
            deferred.has_logprobs = deferred.has_logprobs.or(Some(false))
        }
        Some(0) | None => {}
        Some(count) => {
            stated.logprobs = Some(count.into());
            deferred.has_logprobs = None;
        }
    }
    stated.logprobs_mode = is_processed.map(|is_processed| {
        if is_processed { LogprobsMode::ProcessedLogprobs } else { LogprobsMode::RawLogprobs }
    });
    Ok(())
}

/// Reads a number of tokens, and returns [`UNLIMITED`] for -1 and -2.
fn token_limit(setting: &KeyedValue) -> Result<usize, ParamsError> {
    match setting.value.as_integer() {
        // −2 asks to fill the context, which the runner enforces anyway.
        Some(-1 | -2) => Ok(UNLIMITED),
        Some(0..) => setting.read(),
        _ => Err(setting.invalid("a whole number, at least 0, or -1 for no limit")),
    }
}

/// Reads `samplers` as an order. It is a list of names, or one text that holds either letters or
/// names between semicolons or commas.
fn read_samplers(setting: &KeyedValue, reader: &mut KeyReader) -> Result<(), ParamsError> {
    let names = match &setting.value {
        // The name "temp" happens to be made of samplers' letters.
        Value::Text(text)
            if text.chars().all(|letter| LETTERS.contains(letter)) && text != "temp" =>
        {
            check_sampler_count(setting, text.len())?;
            text.chars().map(|letter| Value::Text(letter.into())).collect()
        }
        _ => sampler_names(setting, &[';', ','])?,
    };
    let mut order = Vec::new();
    let mut lists_adaptive = false;
    for name in names {
        let name = setting.with(name).read::<String>()?.replace('-', "_");
        // Older presets list tail-free sampling, which llama.cpp has since removed.
        if name == "tfs_z" {
            continue;
        }
        if ADAPTIVE_P.contains(&name.as_str()) {
            lists_adaptive = true;
            continue;
        }
        match SAMPLERS.iter().find(|(_, spellings)| spellings.contains(&name.as_str())) {
            Some(&(stage, _)) if !order.contains(&stage) => order.push(stage),
            Some(_) => reader.warn(Warning::Unsupported(format!("a second {name} in samplers"))),
            None => {
                reader.warn(Warning::Unsupported(format!("{} in samplers", redact::in_name(&name))))
            }
        }
    }
    reader.layer.stated.order = Some(order);
    reader.layer.deferred.lists_adaptive = Some(lists_adaptive);
    Ok(())
}
