//! The white space, separators and escapes of JSON.

use llguidance::{JsonCompileOptions, regex_to_lark};
use serde_json::Value;

use super::spelling::JSON_ESCAPES;
use crate::schema::LeftOut;

/// The most bytes of white space between two tokens of a value, so that a model cannot loop in it. Deeply nested JSON
/// that is indented by four still fits.
pub(super) const LONGEST_SPACE: usize = 100;

/// The most bytes of white space between two tags, or between a tag and a value that is no string.
const LONGEST_GAP: usize = 20;

/// The most bytes in an expression of `x-guidance`. It is copied into all the punctuation, and a few bytes can name a
/// large class.
const LONGEST_EXPRESSION: usize = 100;

/// How JSON is laid out. The regular expressions have their slashes escaped.
#[derive(Clone, Debug)]
pub(in crate::grammar) struct Style {
    /// The white space that can stand between two of JSON's tokens. It can match the empty text.
    pub(super) space: String,
    /// The white space that can stand beside the tags of tagged arguments.
    pub(super) gap: String,
    pub(super) item_separator: String,
    pub(super) key_separator: String,
    /// The letters that can follow a backslash.
    pub(super) escapes: String,
    /// The texts that start a tagged string, and any other tagged value, where the tags say which of the two it is.
    pub(in crate::grammar) labels: Option<[&'static str; 2]>,
    /// The texts that no key and no string without a pattern can hold, as it is written. None of them is empty.
    pub(in crate::grammar) excluded: Vec<String>,
    /// Whether keywords that cannot be enforced are left out, and do not refuse the schema.
    is_lenient: bool,
    /// Whether a `oneOf` whose options may overlap is taken for an `anyOf`.
    coerces_one_of: bool,
}

/// Returns an expression for up to `most` bytes of white space.
pub(super) fn space_up_to(most: usize) -> String {
    format!(r"[ \t\n\r]{{0,{most}}}")
}

impl Default for Style {
    fn default() -> Self {
        Self {
            space: space_up_to(LONGEST_SPACE),
            gap: space_up_to(LONGEST_GAP),
            item_separator: ",".into(),
            key_separator: ":".into(),
            escapes: JSON_ESCAPES.into(),
            labels: None,
            excluded: Vec::new(),
            is_lenient: false,
            coerces_one_of: false,
        }
    }
}

impl Style {
    /// Reads the options that a schema has under `x-guidance`, which are llguidance's.
    pub(in crate::grammar) fn of_schema(schema: &Value) -> Result<Self, String> {
        let Some(options) = schema.get("x-guidance") else { return Ok(Self::default()) };
        let options: JsonCompileOptions = serde_json::from_value(options.clone())
            .map_err(|error| format!("x-guidance: {error}"))?;
        // Each expression becomes a part of a longer one, so it has to be whole by itself.
        let embedded = |pattern: &str| {
            if pattern.len() > LONGEST_EXPRESSION {
                return Err(format!(
                    "x-guidance: an expression can have at most {LONGEST_EXPRESSION} bytes"
                ));
            }
            regex_syntax::parse(pattern).map_err(|error| format!("x-guidance: {error}"))?;
            Ok(format!("(?:{})", regex_to_lark(pattern, "")))
        };
        let space = match &options.whitespace_pattern {
            Some(pattern) => embedded(pattern)? + "?",
            None => space_up_to(if options.whitespace_flexible { LONGEST_SPACE } else { 0 }),
        };
        let escapes = options.json_allowed_escapes.unwrap_or(JSON_ESCAPES.into());
        if !escapes.chars().all(|letter| JSON_ESCAPES.contains(letter)) {
            return Err(format!(
                "x-guidance: json_allowed_escapes can only have the letters {JSON_ESCAPES}"
            ));
        }
        Ok(Self {
            space,
            item_separator: embedded(&options.item_separator)?,
            key_separator: embedded(&options.key_separator)?,
            escapes,
            is_lenient: options.lenient,
            coerces_one_of: options.coerce_one_of,
            ..Self::default()
        })
    }

    /// Allows at most this many bytes of white space in a row.
    pub(in crate::grammar) fn limit_space(&mut self, most: usize) {
        self.space = space_up_to(most);
        self.gap = space_up_to(most);
    }

    /// Whether the schema is used although this keyword is left out of it.
    pub(super) fn excuses(&self, left_out: &LeftOut) -> bool {
        self.is_lenient || (self.coerces_one_of && left_out.keyword == "oneOf")
    }
}
