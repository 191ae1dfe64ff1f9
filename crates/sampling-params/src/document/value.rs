//! The tree of values that a document of any format is read into.
//!
//! `serde_json::Value` would not do: it turns infinities into null and drops repeated keys.

use std::collections::HashSet;
use std::fmt;

use serde::ser::{Error as _, Serialize, Serializer};

use crate::error::DOCUMENT;
use crate::{ParamsError, redact};

/// The entries of a map of settings, each under its name, in the order in which they were written.
pub(crate) type NamedValues = Vec<(String, Value)>;

/// A value in a document. A map keeps its entries in order, and can have a key more than once.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
}

impl Value {
    /// Returns the entries of a map of settings, with each key as text. Null has no entries. Any
    /// other value is an error, and so is a repeated key.
    pub(crate) fn into_settings(self) -> Result<NamedValues, ParamsError> {
        let entries = match self {
            Self::Null => Vec::new(),
            Self::Map(entries) => entries,
            other => {
                let shown = other.without_numbers();
                return Err(ParamsError::invalid(DOCUMENT, shown, "a map of names to values"));
            }
        };
        let settings: NamedValues = entries
            .into_iter()
            .map(|(key, value)| match key {
                Self::Text(name) => (name, value),
                other => (other.to_string(), value),
            })
            .collect();
        let mut names = HashSet::new();
        for (name, _) in &settings {
            if !names.insert(name) {
                return Err(ParamsError::repeated(DOCUMENT, redact::in_name(name)));
            }
        }
        Ok(settings)
    }

    /// Returns the value as it is displayed, but with none of the numbers that the document has in
    /// it. This is for a value in whose place a watermark's key could easily stand.
    pub(crate) fn without_numbers(&self) -> String {
        match self {
            Self::Integer(_) | Self::Float(_) => redact::HIDDEN.into(),
            Self::Text(_) => redact::everywhere(&self.to_string()),
            _ => self.to_string(),
        }
    }

    /// Returns whether the value is `""`, `[]` or `{}`.
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Map(entries) => entries.is_empty(),
            _ => false,
        }
    }

    /// Returns the first value under `key`, if this is a map that has that key.
    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        let Self::Map(entries) = self else {
            return None;
        };
        let is_key = |name: &Self| matches!(name, Self::Text(name) if name == key);
        entries.iter().find(|(name, _)| is_key(name)).map(|(_, value)| value)
    }

    /// Returns the value as an integer. A float such as `40.0` counts as one.
    pub(crate) fn as_integer(&self) -> Option<i128> {
        // A float of this size or more no longer shows which integer was written.
        const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        match *self {
            Self::Integer(integer) => Some(integer),
            Self::Float(float) if float.fract() == 0.0 && float.abs() < EXACT => {
                Some(float as i128)
            }
            _ => None,
        }
    }
}

/// A value is displayed in a short form, for error messages.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The most characters of a text that are shown.
        const LONGEST_QUOTE: usize = 60;
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Text(text) => match text.char_indices().nth(LONGEST_QUOTE) {
                Some((end, _)) => write!(f, "{:?}…", redact::in_text(&text[..end])),
                None => write!(f, "{:?}", redact::in_text(text)),
            },
            Self::List(items) => write!(f, "a list of {}", items.len()),
            Self::Map(entries) => write!(f, "a map of {}", entries.len()),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Integer(integer) => match i64::try_from(*integer) {
                Ok(signed) => serializer.serialize_i64(signed),
                Err(_) => {
                    let unsigned = u64::try_from(*integer).map_err(S::Error::custom)?;
                    serializer.serialize_u64(unsigned)
                }
            },
            Self::Float(float) => serializer.serialize_f64(*float),
            Self::Text(text) => serializer.serialize_str(text),
            Self::List(items) => serializer.collect_seq(items),
            Self::Map(entries) => {
                serializer.collect_map(entries.iter().map(|(key, value)| (key, value)))
            }
        }
    }
}
