//! Telling the formats of a settings document apart, and reading each one within limits.

pub(crate) mod body;
pub(crate) mod json;
mod modelfile;
#[cfg(feature = "toml")]
mod toml;
mod tree;
pub(crate) mod value;
#[cfg(feature = "yaml")]
mod yaml;

use std::borrow::Cow;

use crate::error::{DOCUMENT, excerpt};
use crate::{ParamsError, redact, require};
use tree::MAX_BYTES;
use value::Value;

pub use modelfile::Modelfile;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The syntax in which a settings document is written.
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

/// Returns the text without its byte order mark and with `\n` line ends. It refuses a text that is
/// longer than [`MAX_BYTES`].
pub(crate) fn content(text: &str) -> Result<Cow<'_, str>, ParamsError> {
    let length = format_args!("{} bytes", text.len());
    require!(text.len() <= MAX_BYTES, DOCUMENT, length, "at most {MAX_BYTES}");
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    if !text.contains('\r') {
        return Ok(text.into());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").into())
}

/// Returns the first line that is neither blank nor a `#` comment.
fn first_line(text: &str) -> Option<&str> {
    text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))
}

impl Format {
    /// Tells the format from the first line of a document's [`content`].
    pub(crate) fn of(text: &str) -> Self {
        let line = first_line(text).unwrap_or_default();
        if modelfile::is_instruction(line) {
            Self::Modelfile
        } else if line.starts_with("//") || line.starts_with("/*") {
            // This test comes before the one for TOML, because a comment can hold an `=`.
            Self::Json
        } else if looks_like_toml(line) {
            Self::Toml
        } else if line.starts_with(['{', '[']) {
            Self::Json
        } else {
            Self::Yaml
        }
    }

    /// Reads a document's [`content`]. A document with only blank lines and `#` comments is null.
    pub(crate) fn read(self, text: &str) -> Result<Value, ParamsError> {
        if first_line(text).is_none() {
            return Ok(Value::Null);
        }
        match self {
            Self::Json => json::read_json(text),
            Self::Modelfile => modelfile::read(text).map_err(syntax(modelfile::SYNTAX)),
            #[cfg(feature = "yaml")]
            Self::Yaml => yaml::read(text),
            #[cfg(feature = "toml")]
            Self::Toml => toml::read(text),
            #[cfg(not(all(feature = "yaml", feature = "toml")))]
            _ => crate::refuse!(
                "the format",
                format!("{self:?}"),
                "one whose feature is in this build"
            ),
        }
    }
}

/// Returns whether the line is `key = …` or a `[table]` header.
fn looks_like_toml(line: &str) -> bool {
    if let Some(header) = line.strip_prefix('[') {
        return header.trim_start().starts_with(char::is_alphabetic);
    }
    line.find(['=', ':', '{']).is_some_and(|at| line[at..].starts_with('='))
}

/// Returns the number, counted from 1, of the line that holds the byte at `offset`.
fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Returns a function that turns a parser's error into a [`ParamsError::Syntax`] about `format`.
fn syntax<E: std::fmt::Display>(format: &'static str) -> impl FnOnce(E) -> ParamsError {
    move |error| {
        let message = excerpt(redact::in_message(&error.to_string()));
        ParamsError::Syntax { format, message }
    }
}
