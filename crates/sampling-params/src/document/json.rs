//! Reading JSON as people and Python write it: with comments, trailing commas and bare infinities.

use std::borrow::Cow;

use serde::de::DeserializeSeed;

use super::tree::DocumentBudget;
use super::value::Value;
use super::{line_at, syntax};
use crate::ParamsError;

/// Reads JSON in which comments, trailing commas and a bare `Infinity` are allowed.
pub(crate) fn read_json(text: &str) -> Result<Value, ParamsError> {
    let mut stripped = text.as_bytes().to_vec();
    if json_strip_comments::strip_slice(&mut stripped).is_err() {
        let line = line_of_stray_slash(text, &stripped);
        return Err(syntax("JSON")(format!("stray `/` at line {line}")));
    }
    // Stripping blanks the line breaks in block comments, which errors need for their line numbers.
    for (at, _) in text.match_indices('\n') {
        stripped[at] = b'\n';
    }
    let stripped = with_infinities_quoted(&stripped);
    let mut json = serde_json::Deserializer::from_slice(&stripped);
    let budget = DocumentBudget::of_document();
    let value = budget.tree().deserialize(&mut json).map_err(syntax("JSON"))?;
    json.end().map_err(syntax("JSON"))?;
    Ok(value)
}

/// Puts quotes around each `Infinity` and `-Infinity` that stands outside a string.
///
/// Python writes those words bare, which is not JSON. In quotes they are JSON, and a numeric
/// parameter accepts them. The input is copied only if it has such a word.
pub(super) fn with_infinities_quoted(json: &[u8]) -> Cow<'_, [u8]> {
    const WORD: &[u8] = b"Infinity";
    // `quoted` is the output for the first `copied` bytes of the input.
    let mut quoted = Vec::new();
    let mut copied = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => {
                // The escaped byte is skipped, as it may be a quote that does not end the string.
                bytes.next();
            }
            b'"' => is_in_string = !is_in_string,
            b'I' if !is_in_string && json[at..].starts_with(WORD) => {
                let start = if json[..at].ends_with(b"-") { at - 1 } else { at };
                let end = at + WORD.len();
                quoted.extend_from_slice(&json[copied..start]);
                quoted.push(b'"');
                quoted.extend_from_slice(&json[start..end]);
                quoted.push(b'"');
                copied = end;
            }
            _ => {}
        }
    }
    if copied == 0 {
        return json.into();
    }
    quoted.extend_from_slice(&json[copied..]);
    quoted.into()
}

/// Returns the line of a slash that starts no comment. The stripper reports no position, but that
/// slash is the last byte that it blanked before it gave up.
fn line_of_stray_slash(text: &str, stripped: &[u8]) -> usize {
    let last_blanked = text.bytes().zip(stripped).rposition(|(before, &after)| before != after);
    line_at(text, last_blanked.unwrap_or(0))
}
