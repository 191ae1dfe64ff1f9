//! LM Studio's presets, as requests to the llama.cpp that it runs.

use super::layer::Keys;
use super::llama_cpp;
use crate::document::value::Value;
use crate::{Layer, ParamsError, refuse};

type Settings = Vec<(String, Value)>;

const PREFIX: &str = "llm.prediction.";

/// Each field after the prefix, its key in llama.cpp, and the number that turns it off.
const FIELDS: [(&str, &str, f64); 15] = [
    ("temperature", "temperature", 1.0),
    ("topKSampling", "top_k", 0.0),
    ("topPSampling", "top_p", 1.0),
    ("minPSampling", "min_p", 0.0),
    ("repeatPenalty", "repeat_penalty", 1.0),
    ("maxPredictedTokens", "n_predict", -1.0),
    ("seed", "seed", -1.0),
    ("logProbs", "n_probs", 0.0),
    ("reasoning.budgetTokens", "reasoning_budget_tokens", -1.0),
    ("llama.presencePenalty", "presence_penalty", 0.0),
    ("llama.frequencyPenalty", "frequency_penalty", 0.0),
    ("llama.xtcProbability", "xtc_probability", 0.0),
    ("llama.xtcThreshold", "xtc_threshold", 0.1),
    ("llama.locallyTypicalSampling", "typical_p", 1.0),
    ("llama.tailFreeSampling", "tfs_z", 1.0),
];

/// The starts of the names that are not about sampling, in the new format and in the old.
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
const UNRELATED_PARAMS: [&str; 7] = [
    "input_prefix",
    "input_suffix",
    "pre_prompt",
    "n_threads",
    "memory_f16",
    "multiline_input",
    "lora_",
];

pub(super) fn read(document: Settings) -> Result<Layer, ParamsError> {
    let (mut old, mut new) = (Settings::new(), Settings::new());
    for (key, value) in document {
        match (key.as_str(), value) {
            (_, Value::Null) => {}
            ("inference_params", params @ Value::Map(_)) => old = params.into_settings()?,
            ("operation", operation @ Value::Map(_)) => match operation.get("fields") {
                None => {}
                Some(Value::List(fields)) => {
                    fields.iter().try_for_each(|field| translate(field, &mut new))?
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
    let settings = old.into_iter().filter_map(translate_old).chain(new);
    let settings = Value::Map(settings.map(|(key, value)| (Value::Text(key), value)).collect())
        .into_settings()?;
    let by_own_name = |error: ParamsError| match is_new {
        true => FIELDS.iter().fold(error, |error, (field, key, _)| error.renamed(key, field)),
        false => error.renamed("stop", "antiprompt"),
    };
    let mut reader = llama_cpp::read_keys(settings).map_err(by_own_name)?;
    reader.layer.implied.repetition_penalty = Some(1.1);
    let keys = Keys { used: vec!["inference_params", "operation"], warned: Vec::new() };
    Ok(Layer { keys, ..reader.finish(llama_cpp::UNRELATED, llama_cpp::UNSUPPORTED) })
}

fn translate_old((key, value): (String, Value)) -> Option<(String, Value)> {
    let is_negative = matches!(value, Value::Integer(..0) | Value::Float(..0.0));
    Some(match key.as_str() {
        _ if UNRELATED_PARAMS.iter().any(|start| key.starts_with(start)) => return None,
        "temp" => ("temperature".into(), value),
        "antiprompt" => ("stop".into(), value),
        "top_p" if is_negative => (key, Value::Integer(0)),
        _ => (key, value),
    })
}

fn translate(field: &Value, settings: &mut Settings) -> Result<(), ParamsError> {
    let (Some(Value::Text(key)), Some(value)) = (field.get("key"), field.get("value")) else {
        refuse!("an entry in operation.fields", field, "a map with a key and a value")
    };
    // `None` if its box is not checked.
    let value = match value.get("checked") {
        None => Some(value),
        Some(&Value::Bool(is_checked)) => {
            is_checked.then(|| value.get("value").unwrap_or(&Value::Null))
        }
        Some(other) => refuse!(&format!("{key}.checked"), other, "true or false"),
    };
    let mut add = |key: &str, value: Option<&Value>| {
        settings.extend(value.map(|value| (key.to_owned(), value.clone())))
    };
    let part = |name: &str| value.and_then(|value| value.get(name));
    let name = key.strip_prefix(PREFIX).unwrap_or_default();
    if let Some(&(_, key, off)) = FIELDS.iter().find(|field| field.0 == name) {
        add(key, value.or(Some(&Value::Float(off))));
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
        _ if UNRELATED_FIELDS.iter().any(|start| name.starts_with(start)) => {}
        _ => add(key, value),
    }
    Ok(())
}
