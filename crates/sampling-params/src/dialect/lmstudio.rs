//! LM Studio's presets, which are translated into requests to the llama.cpp that it runs.
//!
//! An old preset has llama.cpp's own keys, with a few renamed, under `inference_params`. A new one
//! has a list of `{key, value}` fields under `operation.fields`.

use super::layer::KnownKeys;
use super::llama_cpp;
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, refuse};

/// The start of the name of every field that is about generating text.
const PREFIX: &str = "llm.prediction.";

/// A field of a new preset that holds one number.
struct NumberField {
    /// The field's name, without [`PREFIX`].
    name: &'static str,
    llama_cpp_key: &'static str,
    /// The number that stands for the field while its box is not checked.
    unchecked: f64,
}

impl NumberField {
    const fn new(name: &'static str, llama_cpp_key: &'static str, unchecked: f64) -> Self {
        Self { name, llama_cpp_key, unchecked }
    }
}

const NUMBER_FIELDS: [NumberField; 15] = [
    NumberField::new("temperature", "temperature", 1.0),
    NumberField::new("topKSampling", "top_k", 0.0),
    NumberField::new("topPSampling", "top_p", 1.0),
    NumberField::new("minPSampling", "min_p", 0.0),
    NumberField::new("repeatPenalty", "repeat_penalty", 1.0),
    NumberField::new("maxPredictedTokens", "n_predict", -1.0),
    NumberField::new("seed", "seed", -1.0),
    NumberField::new("logProbs", "n_probs", 0.0),
    NumberField::new("reasoning.budgetTokens", "reasoning_budget_tokens", -1.0),
    NumberField::new("llama.presencePenalty", "presence_penalty", 0.0),
    NumberField::new("llama.frequencyPenalty", "frequency_penalty", 0.0),
    NumberField::new("llama.xtcProbability", "xtc_probability", 0.0),
    NumberField::new("llama.xtcThreshold", "xtc_threshold", 0.1),
    NumberField::new("llama.locallyTypicalSampling", "typical_p", 1.0),
    NumberField::new("llama.tailFreeSampling", "tfs_z", 1.0),
];

/// In a new preset, a field whose name starts with one of these is not about sampling.
const UNRELATED_FIELDS: [&str; 8] = [
    "systemPrompt",
    "promptTemplate",
    "context",
    "tool",
    "speculativeDecoding.",
    "vision.",
    "reasoning.",
    "llama.cpuThreads",
];
/// In an old preset, a key that starts with one of these is not about sampling.
const UNRELATED_PARAMS: [&str; 7] = [
    "input_prefix",
    "input_suffix",
    "pre_prompt",
    "n_threads",
    "memory_f16",
    "multiline_input",
    "lora_",
];

pub(super) fn read(document: NamedValues) -> Result<Layer, ParamsError> {
    let mut old = NamedValues::new();
    let mut new = NamedValues::new();
    for (key, value) in document {
        match (key.as_str(), value) {
            (_, Value::Null) => {}
            ("inference_params", params @ Value::Map(_)) => old = params.into_settings()?,
            ("operation", operation @ Value::Map(_)) => match operation.get("fields") {
                None => {}
                Some(Value::List(fields)) => {
                    for field in fields {
                        translate_field(field, &mut new)?;
                    }
                }
                Some(other) => refuse!("operation.fields", other, "a list"),
            },
            ("inference_params" | "operation", other) => {
                refuse!(&key, other, "a map of names to values")
            }
            _ => {}
        }
    }
    let is_new = !new.is_empty();
    let translated = old.into_iter().filter_map(translate_old).chain(new);
    // Going by way of a map refuses a setting that the translation has produced twice.
    let entries = translated.map(|(key, value)| (Value::Text(key), value)).collect();
    let settings = Value::Map(entries).into_settings()?;
    let mut reader =
        llama_cpp::read_keys(settings).map_err(|error| with_preset_name(error, is_new))?;
    reader.layer.implied.repetition_penalty = Some(1.1);
    let keys = KnownKeys { used: vec!["inference_params", "operation"], warned: Vec::new() };
    Ok(Layer { keys, ..reader.finish(llama_cpp::UNRELATED, llama_cpp::UNSUPPORTED) })
}

/// Makes an error name the preset's own key, and not the key of llama.cpp that it was turned into.
fn with_preset_name(mut error: ParamsError, is_new_preset: bool) -> ParamsError {
    if !is_new_preset {
        return error.renamed("stop", "antiprompt");
    }
    for field in &NUMBER_FIELDS {
        error = error.renamed(field.llama_cpp_key, field.name);
    }
    error
}

/// Translates an entry of an old preset for llama.cpp. Returns `None` if it is not about sampling.
fn translate_old((key, value): (String, Value)) -> Option<(String, Value)> {
    if UNRELATED_PARAMS.iter().any(|start| key.starts_with(start)) {
        return None;
    }
    let is_negative = matches!(value, Value::Integer(..0) | Value::Float(..0.0));
    Some(match key.as_str() {
        "temp" => ("temperature".into(), value),
        "antiprompt" => ("stop".into(), value),
        "top_p" if is_negative => (key, Value::Integer(0)),
        _ => (key, value),
    })
}

/// Unwraps a value of the form `{checked, value}`, and returns `None` if its box is not checked. A
/// value that has no box is returned as it is.
fn checked_value<'a>(key: &str, value: &'a Value) -> Result<Option<&'a Value>, ParamsError> {
    match value.get("checked") {
        None => Ok(Some(value)),
        Some(Value::Bool(true)) => Ok(Some(value.get("value").unwrap_or(&Value::Null))),
        Some(Value::Bool(false)) => Ok(None),
        Some(other) => refuse!(&format!("{key}.checked"), other, "true or false"),
    }
}

/// Translates a field of a new preset into llama.cpp's keys, and adds those to `settings`.
fn translate_field(field: &Value, settings: &mut NamedValues) -> Result<(), ParamsError> {
    let malformed = || {
        ParamsError::invalid("an entry in operation.fields", field, "a map with a key and a value")
    };
    let Some(Value::Text(key)) = field.get("key") else {
        return Err(malformed());
    };
    let value = field.get("value").ok_or_else(malformed)?;
    let value = checked_value(key, value)?;
    let mut add = |key: &str, value: Option<&Value>| {
        if let Some(value) = value {
            settings.push((key.to_owned(), value.clone()));
        }
    };
    let part = |name: &str| value.and_then(|value| value.get(name));
    let name = key.strip_prefix(PREFIX).unwrap_or_default();
    if let Some(number) = NUMBER_FIELDS.iter().find(|number| number.name == name) {
        add(number.llama_cpp_key, value.or(Some(&Value::Float(number.unchecked))));
        return Ok(());
    }
    match name {
        "stopStrings" => add("stop", value),
        "llama.logitBias" => add("logit_bias", value),
        "llama.mirostatSampling" => {
            add("mirostat", part("version"));
            add("mirostat_tau", part("targetEntropy"));
            add("mirostat_eta", part("learningRate"));
        }
        "structured" => match part("type") {
            None => {}
            Some(Value::Text(kind)) if kind == "none" => {}
            Some(Value::Text(kind)) if kind == "json" => {
                add("json_schema", part("jsonSchema").or(Some(&Value::Map(Vec::new()))))
            }
            Some(Value::Text(kind)) if kind == "gbnf" => add("grammar", part("gbnfGrammar")),
            Some(other) => refuse!(&format!("{key}.type"), other, "none, json or gbnf"),
        },
        _ => {
            // An unknown field is passed on under its whole name, so that it gives a warning.
            if !UNRELATED_FIELDS.iter().any(|start| name.starts_with(start)) {
                add(key, value);
            }
        }
    }
    Ok(())
}
