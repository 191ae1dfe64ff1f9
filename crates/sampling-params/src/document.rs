//! Telling JSON, YAML and TOML apart, and reading them.

use serde_saphyr::options::NonFiniteFloatPolicy;

use crate::ParamsError;
use crate::value::Value;

/// Reads a document in whichever format its first line of content shows.
pub(crate) fn read(text: &str) -> Result<Value, ParamsError> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let first_line =
        text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    match first_line {
        None => Ok(Value::Null),
        Some(line) if looks_like_toml(line) => toml::from_str(text).map_err(syntax("TOML")),
        Some(line) if line.starts_with(['{', '[']) => {
            serde_json::from_str(text).map_err(syntax("JSON"))
        }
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

fn read_yaml(text: &str) -> Result<Value, ParamsError> {
    let mut options = serde_saphyr::Options::default();
    // YAML 1.2, in which `no` is text; `-.inf` is a valid bias.
    options.strict_booleans = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::PassThrough;
    options.with_snippet = false;
    serde_saphyr::from_str_with_options(text, options).map_err(syntax("YAML"))
}

fn syntax<E: ToString>(format: &'static str) -> impl FnOnce(E) -> ParamsError {
    move |error| ParamsError::Syntax { format, message: error.to_string() }
}
