//! Telling JSON, YAML and TOML apart, and reading them within limits.

pub(crate) mod modelfile;
pub(crate) mod tree;

use std::borrow::Cow;

use serde::de::DeserializeSeed;
use serde_saphyr::options::NonFiniteFloatPolicy;

use crate::ParamsError;
use crate::value::Value;
use tree::{Budget, MAX_BYTES, MAX_VALUES};

/// The text without its byte order mark and with `\n` line ends, unless it is too long.
pub(crate) fn content(text: &str) -> Result<Cow<'_, str>, ParamsError> {
    if text.len() > MAX_BYTES {
        let (length, limit) = (format!("{} bytes", text.len()), format!("at most {MAX_BYTES}"));
        return Err(ParamsError::invalid("the settings document", length, limit));
    }
    let text = text.trim_start_matches('\u{feff}');
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text.into()
    })
}

/// The first line that is neither blank nor a `#` comment.
fn first_line(text: &str) -> Option<&str> {
    text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Reads a document's [`content`] in whichever format its first line shows.
pub(crate) fn read(text: &str) -> Result<Value, ParamsError> {
    match first_line(text) {
        None => Ok(Value::Null),
        Some(line) if line.starts_with("//") || line.starts_with("/*") => read_json(text),
        Some(line) if looks_like_toml(line) => read_toml(text),
        Some(line) if line.starts_with(['{', '[']) => read_json(text),
        Some(_) => read_yaml(text),
    }
}

/// Whether the line is `key = …` or a `[table]` header.
fn looks_like_toml(line: &str) -> bool {
    if let Some(header) = line.strip_prefix('[') {
        return header.trim_start().starts_with(char::is_alphabetic);
    }
    line.find(['=', ':', '{']).is_some_and(|at| line[at..].starts_with('='))
}

/// JSON, with comments and trailing commas allowed.
pub(crate) fn read_json(text: &str) -> Result<Value, ParamsError> {
    let mut stripped = text.as_bytes().to_vec();
    if json_strip_comments::strip_slice(&mut stripped).is_err() {
        return Err(syntax("JSON")(format!("stray `/` at line {}", stray_slash(text, &stripped))));
    }
    // Block comments lose their line breaks, which errors need for their line numbers.
    text.match_indices('\n').for_each(|(at, _)| stripped[at] = b'\n');
    let mut json = serde_json::Deserializer::from_slice(&stripped);
    let value = Budget::of_document().tree().deserialize(&mut json).map_err(syntax("JSON"))?;
    json.end().map_err(syntax("JSON"))?;
    Ok(value)
}

/// The line of a slash that starts no comment: the last byte blanked before stripping gave up.
fn stray_slash(text: &str, stripped: &[u8]) -> usize {
    let at = text.bytes().zip(stripped).rposition(|(before, &after)| before != after);
    1 + text.bytes().take(at.unwrap_or(0)).filter(|&byte| byte == b'\n').count()
}

fn read_toml(text: &str) -> Result<Value, ParamsError> {
    let toml = toml::Deserializer::parse(text).map_err(syntax("TOML"))?;
    Budget::of_document().tree().deserialize(toml).map_err(syntax("TOML"))
}

fn read_yaml(text: &str) -> Result<Value, ParamsError> {
    let mut options = serde_saphyr::Options::default();
    // YAML 1.2, in which `no` is text; `-.inf` is a valid bias.
    options.strict_booleans = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::PassThrough;
    options.with_snippet = false;
    if let Some(budget) = &mut options.budget {
        // The parser's own limits would refuse a list of every token id.
        (budget.max_nodes, budget.max_events) = (2 * MAX_VALUES, 4 * MAX_VALUES);
    }
    serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        Budget::of_document().tree().deserialize(yaml)
    })
    .map_err(syntax("YAML"))
}

fn syntax<E: ToString>(format: &'static str) -> impl FnOnce(E) -> ParamsError {
    move |error| ParamsError::Syntax { format, message: error.to_string() }
}
