//! The keys with which servers' requests ask for a grammar.

use super::reader::{KeyReader, KeyedValue};
use crate::document::json::read_json;
use crate::document::value::Value;
use crate::params::grammar::ONE_GRAMMAR;
use crate::{ParamsError, Warning, redact, refuse};

/// The schema that a request for "JSON mode" stands for.
const ANY_OBJECT: &str = r#"{"type": "object"}"#;

/// The names of one kind of grammar in vLLM's requests.
struct VllmGrammar {
    /// The native parameter that holds this kind.
    native: &'static str,
    /// The top-level key, which vLLM had before `structured_outputs`.
    old_key: &'static str,
    /// The path of the key inside `structured_outputs`.
    key: &'static str,
}

#[rustfmt::skip]
const VLLM_GRAMMARS: [VllmGrammar; 5] = [
    VllmGrammar { native: "json_schema", old_key: "guided_json", key: "structured_outputs.json" },
    VllmGrammar { native: "regex", old_key: "guided_regex", key: "structured_outputs.regex" },
    VllmGrammar { native: "choice", old_key: "guided_choice", key: "structured_outputs.choice" },
    VllmGrammar { native: "grammar", old_key: "guided_grammar", key: "structured_outputs.grammar" },
    VllmGrammar { native: "structural_tag", old_key: "structural_tag", key: "structured_outputs.structural_tag" },
];

/// Stores a grammar from `key` as the native parameter `name`. It is an error if another key has
/// already given a grammar.
pub(super) fn state_grammar(
    reader: &mut KeyReader,
    name: &str,
    key: &'static str,
    value: Value,
) -> Result<(), ParamsError> {
    if let Some(earlier) = reader.layer.stated.grammars().next() {
        return Err(ParamsError::conflict(
            reader.layer.spellings.key_of(earlier.field()),
            key,
            ONE_GRAMMAR,
        ));
    }
    reader.state(name, &KeyedValue { key, value })
}

/// Reads `key`, which holds a grammar in the same form as the native parameter `name`.
pub(super) fn grammar_key(
    reader: &mut KeyReader,
    name: &str,
    key: &'static str,
) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take(key) {
        state_grammar(reader, name, key, setting.value)?;
    }
    Ok(())
}

/// Reads the `response_format` of OpenAI's chat and completion requests.
pub(super) fn response_format(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take("response_format") {
        read_format(reader, setting)?;
    }
    Ok(())
}

/// Reads `text.format`, which takes the place of `response_format` in OpenAI's Responses API.
pub(super) fn text_format(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(text) = reader.take("text")
        && let Some(format) = text.value.get("format")
    {
        read_format(reader, KeyedValue { key: "text.format", value: format.clone() })?;
    }
    Ok(())
}

/// Reads the map of a `response_format` or a `text.format`, whose `type` names the kind of grammar.
///
/// A chat request has its schema under `json_schema.schema`. The Responses API and llama.cpp have it
/// under `schema`, beside the type.
fn read_format(reader: &mut KeyReader, setting: KeyedValue) -> Result<(), ParamsError> {
    let KeyedValue { key, value } = setting;
    if value.is_empty() || value == Value::Null {
        return Ok(());
    }
    let wrapped_schema = value.get("json_schema").and_then(|wrapper| wrapper.get("schema"));
    let schema = wrapped_schema.or(value.get("schema"));
    let schema = schema.filter(|&schema| *schema != Value::Null).cloned();
    let kind = value.get("type").unwrap_or(&Value::Null);
    let schema = match kind {
        Value::Text(kind) if kind == "text" => return Ok(()),
        Value::Text(kind) if kind == "structural_tag" => {
            return state_grammar(reader, "structural_tag", key, value);
        }
        Value::Text(kind) if kind == "json_object" => {
            schema.unwrap_or(Value::Text(ANY_OBJECT.into()))
        }
        Value::Text(kind) if kind == "json_schema" => schema.ok_or_else(|| {
            ParamsError::invalid(&format!("{key}.json_schema.schema"), "missing", "a JSON Schema")
        })?,
        _ => refuse!(
            &format!("{key}.type"),
            kind,
            "text, json_object, json_schema or structural_tag"
        ),
    };
    state_grammar(reader, "json_schema", key, schema)
}

/// Reads vLLM's `structured_outputs`, and the keys such as `guided_json` that came before it.
pub(super) fn structured_outputs(reader: &mut KeyReader) -> Result<(), ParamsError> {
    const JSON_OBJECT: &str = "structured_outputs.json_object";
    for grammar in &VLLM_GRAMMARS {
        grammar_key(reader, grammar.native, grammar.old_key)?;
    }
    // The options for whitespace are gathered under llguidance's names, and added to the schema last.
    let mut options = Vec::new();
    if let Some(pattern) = reader.take("guided_whitespace_pattern") {
        options.push(("whitespace_pattern", pattern.value));
    }
    let entries = match reader.take("structured_outputs") {
        None => Vec::new(),
        Some(KeyedValue { value: map @ Value::Map(_), .. }) => map.into_settings()?,
        Some(KeyedValue { key, value }) => {
            refuse!(key, value, "a map with one of json, json_object, regex, choice and grammar")
        }
    };
    for (key, value) in entries {
        if matches!(value, Value::Null | Value::Bool(false)) {
            continue;
        }
        let key = format!("structured_outputs.{key}");
        if let Some(grammar) = VLLM_GRAMMARS.iter().find(|grammar| grammar.key == key) {
            state_grammar(reader, grammar.native, grammar.key, value)?;
        } else if key == JSON_OBJECT && value == Value::Bool(true) {
            state_grammar(reader, "json_schema", JSON_OBJECT, Value::Text(ANY_OBJECT.into()))?;
        } else if key == "structured_outputs.whitespace_pattern" {
            options.push(("whitespace_pattern", value));
        } else if key == "structured_outputs.disable_any_whitespace" {
            options.extend([
                ("whitespace_flexible", Value::Bool(false)),
                ("item_separator", Value::Text(", ".into())),
                ("key_separator", Value::Text(": ".into())),
            ]);
        } else {
            reader.warn(Warning::Unsupported(redact::in_name(&key)));
        }
    }
    add_json_options(reader, options)
}

/// Adds `options` to the request's JSON Schema under `x-guidance`, which is where llguidance reads
/// them. An option that the schema already has keeps its value.
fn add_json_options(
    reader: &mut KeyReader,
    options: Vec<(&str, Value)>,
) -> Result<(), ParamsError> {
    const KEY: &str = "x-guidance";
    let Some(&(first, _)) = options.first() else { return Ok(()) };
    let schema = reader.layer.stated.json_schema.as_ref().map(|schema| read_json(schema.as_str()));
    let Some(Value::Map(mut entries)) = schema.transpose()? else {
        reader.warn(Warning::no_effect(first, "there is no JSON Schema"));
        return Ok(());
    };
    let options_key = Value::Text(KEY.into());
    let mut merged = Vec::new();
    if let Some(at) = entries.iter().position(|(key, _)| *key == options_key)
        && let (_, Value::Map(schemas_own)) = entries.remove(at)
    {
        merged = schemas_own;
    }
    for (key, value) in options {
        let key = Value::Text(key.into());
        if merged.iter().all(|(other, _)| *other != key) {
            merged.push((key, value));
        }
    }
    entries.push((options_key, Value::Map(merged)));
    // The old schema is unset first, because `state` keeps a value that is already there.
    reader.layer.stated.json_schema = None;
    reader.state("json_schema", &KeyedValue { key: "json_schema", value: Value::Map(entries) })
}

/// Reads Ollama's `format`, which is `"json"` or a schema.
pub(super) fn ollama_format(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let Some(setting) = reader.take("format") else {
        return Ok(());
    };
    let schema = match &setting.value {
        Value::Text(text) if text.is_empty() => return Ok(()),
        Value::Text(text) if text == "json" => Value::Text(ANY_OBJECT.into()),
        Value::Map(_) => setting.value,
        _ => return Err(setting.invalid(r#""json" or a JSON Schema"#)),
    };
    state_grammar(reader, "json_schema", setting.key, schema)
}
