//! Telling JSON, YAML and TOML apart, and reading them within limits.

pub(crate) mod body;
mod modelfile;
#[cfg(any(feature = "toml", feature = "yaml"))]
mod nesting;
mod tree;
pub(crate) mod value;

use std::borrow::Cow;

use serde::de::DeserializeSeed;

use crate::error::excerpt;
use crate::{ParamsError, require};
use tree::{Budget, MAX_BYTES};
use value::Value;

/// How a settings document is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// JSON, with comments and trailing commas allowed.
    Json,
    /// YAML 1.2. It needs the `yaml` feature.
    Yaml,
    /// TOML. It needs the `toml` feature.
    Toml,
    /// The `PARAMETER` lines of an Ollama Modelfile, for [`Dialect::Ollama`](crate::Dialect::Ollama).
    Modelfile,
}

/// The text without its byte order mark and with `\n` line ends, unless it is too long.
pub(crate) fn content(text: &str) -> Result<Cow<'_, str>, ParamsError> {
    let length = format_args!("{} bytes", text.len());
    require!(text.len() <= MAX_BYTES, "the settings document", length, "at most {MAX_BYTES}");
    let text = text.trim_start_matches('\u{feff}');
    let has_returns = text.contains('\r');
    Ok(if has_returns {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text.into()
    })
}

/// The first line that is neither blank nor a `#` comment.
fn first_line(text: &str) -> Option<&str> {
    text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))
}

impl Format {
    /// The format that the first line of a document's [`content`] shows.
    pub(crate) fn of(text: &str) -> Self {
        match first_line(text).unwrap_or_default() {
            line if modelfile::is_instruction(line) => Self::Modelfile,
            line if line.starts_with("//") || line.starts_with("/*") => Self::Json,
            line if looks_like_toml(line) => Self::Toml,
            line if line.starts_with(['{', '[']) => Self::Json,
            _ => Self::Yaml,
        }
    }

    /// Reads a document's [`content`].
    pub(crate) fn read(self, text: &str) -> Result<Value, ParamsError> {
        match self {
            _ if first_line(text).is_none() => Ok(Value::Null),
            Self::Json => read_json(text),
            Self::Modelfile => modelfile::read(text).map_err(syntax("Modelfile syntax")),
            #[cfg(feature = "yaml")]
            Self::Yaml => read_yaml(text),
            #[cfg(feature = "toml")]
            Self::Toml => read_toml(text),
            #[cfg(not(all(feature = "yaml", feature = "toml")))]
            _ => crate::refuse!(
                "the format",
                format!("{self:?}"),
                "one whose feature is in this build"
            ),
        }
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
    let stripped = with_infinities_quoted(&stripped);
    let mut json = serde_json::Deserializer::from_slice(&stripped);
    let value = Budget::of_document().tree().deserialize(&mut json).map_err(syntax("JSON"))?;
    json.end().map_err(syntax("JSON"))?;
    Ok(value)
}

/// Python writes a bare `-Infinity`, which is not JSON. A number can be that word in quotes.
fn with_infinities_quoted(json: &[u8]) -> Cow<'_, [u8]> {
    let (mut quoted, mut copied, mut is_in_text) = (Vec::new(), 0, false);
    let mut bytes = json.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_text = !is_in_text,
            b'I' if !is_in_text && json[at..].starts_with(b"Infinity") => {
                let (start, end) =
                    (at - usize::from(json[..at].ends_with(b"-")), at + "Infinity".len());
                quoted.extend([&json[copied..start], b"\"", &json[start..end], b"\""].concat());
                copied = end;
            }
            _ => {}
        }
    }
    if copied == 0 { json.into() } else { [&quoted, &json[copied..]].concat().into() }
}

/// The line of a slash that starts no comment: the last byte blanked before stripping gave up.
fn stray_slash(text: &str, stripped: &[u8]) -> usize {
    let at = text.bytes().zip(stripped).rposition(|(before, &after)| before != after);
    1 + text.bytes().take(at.unwrap_or(0)).filter(|&byte| byte == b'\n').count()
}

#[cfg(feature = "toml")]
fn read_toml(text: &str) -> Result<Value, ParamsError> {
    nesting::check_toml(text).map_err(syntax("TOML"))?;
    // The parser quotes the line, which can hold a watermark's key.
    let fault = |error: toml::de::Error| {
        let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
        syntax("TOML")(format!(
            "{} at line {}",
            error.message().trim_end(),
            1 + before.filter(|&&byte| byte == b'\n').count()
        ))
    };
    Budget::of_document()
        .tree()
        .deserialize(toml::Deserializer::parse(text).map_err(fault)?)
        .map_err(fault)
}

#[cfg(feature = "yaml")]
fn read_yaml(text: &str) -> Result<Value, ParamsError> {
    nesting::check_yaml(text).map_err(syntax("YAML"))?;
    let mut options = serde_saphyr::Options::default();
    // YAML 1.2, in which `no` is text; `-.inf` is a valid bias.
    options.strict_booleans = true;
    options.non_finite_float_policy = serde_saphyr::options::NonFiniteFloatPolicy::PassThrough;
    options.with_snippet = false;
    if let Some(budget) = &mut options.budget {
        // The parser's own limits would refuse a list of every token id.
        let values = tree::most_expanded_values(text.len());
        (budget.max_nodes, budget.max_events) = (2 * values, 4 * values);
        // Each anchor keeps a copy of all that is inside it.
        budget.max_recorded_anchor_events = budget.max_recorded_anchor_events.min(values / 2);
    }
    serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
        Budget::of_expanding(text.len()).tree().deserialize(yaml)
    })
    .map_err(syntax("YAML"))
}

fn syntax<E: std::fmt::Display>(format: &'static str) -> impl FnOnce(E) -> ParamsError {
    move |error| ParamsError::Syntax { format, message: excerpt(error) }
}
