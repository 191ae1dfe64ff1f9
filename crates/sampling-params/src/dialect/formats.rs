//! Grammars, as servers' requests write them.

use super::reader::{Reader, Setting};
use crate::document::read_json;
use crate::document::value::Value;
use crate::params::grammar::ONE_GRAMMAR;
use crate::{ParamsError, Warning, refuse};

const ANY_OBJECT: &str = r#"{"type": "object"}"#;

/// Sets the native parameter `name`, which no other key may have set.
fn state(
    reader: &mut Reader,
    name: &str,
    key: &'static str,
    value: Value,
) -> Result<(), ParamsError> {
    if let Some(earlier) = reader.layer.stated.grammars().next() {
        return Err(ParamsError::conflict(format!("a {}", earlier.field()), key, ONE_GRAMMAR));
    }
    reader.state(name, &Setting { key, value })
}

/// A key that holds what the native parameter `name` does.
pub(super) fn plain(reader: &mut Reader, name: &str, key: &'static str) -> Result<(), ParamsError> {
    reader.take(key).map_or(Ok(()), |setting| state(reader, name, key, setting.value))
}

/// OpenAI's `response_format`. llama.cpp also takes a `schema` beside the type.
pub(super) fn response_format(reader: &mut Reader) -> Result<(), ParamsError> {
    reader.take("response_format").map_or(Ok(()), |setting| format(reader, setting))
}

/// The same in the Responses API.
pub(super) fn text_format(reader: &mut Reader) -> Result<(), ParamsError> {
    let value = reader.take("text").and_then(|text| text.value.get("format").cloned());
    value.map_or(Ok(()), |value| format(reader, Setting { key: "text.format", value }))
}

fn format(reader: &mut Reader, Setting { key, value }: Setting) -> Result<(), ParamsError> {
    if value.is_empty() || value == Value::Null {
        return Ok(());
    }
    let schema =
        value.get("json_schema").and_then(|wrapper| wrapper.get("schema")).or(value.get("schema"));
    let schema = schema.filter(|&schema| *schema != Value::Null).cloned();
    let kind = value.get("type").unwrap_or(&Value::Null);
    let schema = match kind {
        Value::Text(kind) if kind == "text" => return Ok(()),
        Value::Text(kind) if kind == "structural_tag" => {
            return state(reader, "structural_tag", key, value);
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
    state(reader, "json_schema", key, schema)
}

/// vLLM's `structured_outputs`, and the `guided_` keys that came before it.
pub(super) fn structured_outputs(reader: &mut Reader) -> Result<(), ParamsError> {
    const JSON_OBJECT: &str = "structured_outputs.json_object";
    const KINDS: [(&str, &str, &str); 5] = [
        ("json_schema", "guided_json", "structured_outputs.json"),
        ("regex", "guided_regex", "structured_outputs.regex"),
        ("choice", "guided_choice", "structured_outputs.choice"),
        ("grammar", "guided_grammar", "structured_outputs.grammar"),
        ("structural_tag", "structural_tag", "structured_outputs.structural_tag"),
    ];
    KINDS.into_iter().try_for_each(|(name, old_key, _)| plain(reader, name, old_key))?;
    let pattern = reader.take("guided_whitespace_pattern");
    let mut options = Vec::from_iter(pattern.map(|setting| ("whitespace_pattern", setting.value)));
    let entries = match reader.take("structured_outputs") {
        None => Vec::new(),
        Some(Setting { value: Value::Map(entries), .. }) => Value::Map(entries).into_settings()?,
        Some(Setting { key, value }) => {
            refuse!(key, value, "a map with one of json, json_object, regex, choice and grammar")
        }
    };
    for (key, value) in
        entries.into_iter().filter(|(_, value)| !matches!(value, Value::Null | Value::Bool(false)))
    {
        let key = format!("structured_outputs.{key}");
        match KINDS.into_iter().find(|kind| kind.2 == key) {
            Some((name, _, key)) => state(reader, name, key, value)?,
            None if key == JSON_OBJECT && value == Value::Bool(true) => {
                state(reader, "json_schema", JSON_OBJECT, Value::Text(ANY_OBJECT.into()))?;
            }
            None if key == "structured_outputs.whitespace_pattern" => {
                options.push(("whitespace_pattern", value))
            }
            None if key == "structured_outputs.disable_any_whitespace" => options.extend([
                ("whitespace_flexible", Value::Bool(false)),
                ("item_separator", Value::Text(", ".into())),
                ("key_separator", Value::Text(": ".into())),
            ]),
            None => reader.warn(Warning::Unsupported(key)),
        }
    }
    add_json_options(reader, options)
}

/// llguidance reads its options from the schema itself. Those that it has already stay.
fn add_json_options(reader: &mut Reader, options: Vec<(&str, Value)>) -> Result<(), ParamsError> {
    const KEY: &str = "x-guidance";
    let Some(&(first, _)) = options.first() else { return Ok(()) };
    let schema = reader.layer.stated.json_schema.as_ref().map(|schema| read_json(schema.as_str()));
    let Some(Value::Map(mut entries)) = schema.transpose()? else {
        reader.warn(Warning::no_effect(first, "there is no JSON Schema"));
        return Ok(());
    };
    let own = entries
        .iter()
        .position(|(key, _)| *key == Value::Text(KEY.into()))
        .map(|at| entries.remove(at).1);
    let mut merged = if let Some(Value::Map(own)) = own { own } else { Vec::new() };
    for (key, value) in options.into_iter().map(|(key, value)| (Value::Text(key.into()), value)) {
        if merged.iter().all(|(other, _)| *other != key) {
            merged.push((key, value));
        }
    }
    entries.push((Value::Text(KEY.into()), Value::Map(merged)));
    reader.layer.stated.json_schema = None;
    reader.state("json_schema", &Setting { key: "json_schema", value: Value::Map(entries) })
}

/// OpenAI's tools, also under their older names, which clients often send beside the newer ones.
pub(super) fn tools(reader: &mut Reader) -> Result<(), ParamsError> {
    if let Some(tools) =
        reader.take("tools").or(reader.take("functions")).filter(|tools| !tools.value.is_empty())
    {
        reader.state("tools", &tools)?;
    }
    if let Some(choice) = reader.take("tool_choice").or(reader.take("function_call")) {
        match choice.value.get("type") {
            Some(kind) if *kind != Value::Text("function".into()) => {
                reader.warn(Warning::Unsupported(format!("a tool_choice of type {kind}")));
            }
            _ => reader.state("tool_choice", &choice)?,
        }
    }
    reader.copy(&["parallel_tool_calls"])
}

/// Ollama's `format`: `"json"`, or a schema.
pub(super) fn ollama_format(reader: &mut Reader) -> Result<(), ParamsError> {
    let Some(setting) = reader.take("format") else {
        return Ok(());
    };
    let schema = match &setting.value {
        Value::Text(text) if text.is_empty() => return Ok(()),
        Value::Text(text) if text == "json" => Value::Text(ANY_OBJECT.into()),
        Value::Map(_) => setting.value,
        _ => return Err(setting.invalid(r#""json" or a JSON Schema"#)),
    };
    state(reader, "json_schema", setting.key, schema)
}
