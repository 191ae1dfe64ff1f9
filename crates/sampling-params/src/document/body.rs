//! Reading only the settings from the JSON body of a request.
//!
//! A chat's messages can be far larger than its settings, so they are skipped, or else kept as their text.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::json::with_infinities_quoted;
use super::tree::DocumentBudget;
use super::value::Value;
use super::{BYTE_ORDER_MARK, syntax};
use crate::ParamsError;

/// The keys that are not wanted and not null, each with the JSON text of its value.
type Others = Vec<(String, Box<RawValue>)>;

/// Reads the top-level map of a request's body.
///
/// A value that is not wanted is skipped. Its key stays, so that it can still give a warning, and
/// gets the value `true`, or null if the skipped value was null.
struct BodyVisitor<'a> {
    budget: &'a DocumentBudget,
    /// Returns whether the value under a key is needed.
    is_wanted: &'a dyn Fn(&str) -> bool,
    /// Whether the text of each skipped value is kept.
    keeps_others: bool,
}

impl<'de> Visitor<'de> for BodyVisitor<'_> {
    type Value = (Value, Others);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of names to values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        let mut others = Vec::new();
        while let Some(key) = map.next_key_seed(self.budget.tree())? {
            let value = match &key {
                Value::Text(name) if (self.is_wanted)(name) => {
                    map.next_value_seed(self.budget.tree())?
                }
                Value::Text(name) if self.keeps_others => match map.next_value()? {
                    Some(text) => {
                        others.push((name.clone(), text));
                        Value::Bool(true)
                    }
                    None => Value::Null,
                },
                _ => match map.next_value::<Option<IgnoredAny>>()? {
                    Some(IgnoredAny) => Value::Bool(true),
                    None => Value::Null,
                },
            };
            entries.push((key, value));
        }
        Ok((Value::Map(entries), others))
    }
}

/// Reads a body's JSON text, keeping only the values whose keys are wanted.
pub(crate) fn from_text(
    text: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Value, ParamsError> {
    Ok(read(text, is_wanted, false)?.0)
}

/// Reads a body's JSON text as [`from_text`] does, and also returns the text of the other values.
pub(crate) fn with_others(
    text: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<(Value, Others), ParamsError> {
    read(text, is_wanted, true)
}

/// Reads JSON in which `Infinity` can stand bare.
fn read(
    text: &str,
    is_wanted: &dyn Fn(&str) -> bool,
    keeps_others: bool,
) -> Result<(Value, Others), ParamsError> {
    let read_strictly = |text: &[u8]| {
        let mut json = serde_json::Deserializer::from_slice(text);
        let visitor =
            BodyVisitor { budget: &DocumentBudget::of_document(), is_wanted, keeps_others };
        let body = json.deserialize_map(visitor).map_err(syntax("JSON"))?;
        json.end().map_err(syntax("JSON"))?;
        Ok(body)
    };
    let text = text.trim_start_matches(BYTE_ORDER_MARK).as_bytes();
    // A bare `Infinity` is rare, so a large body is searched for one only if it fails to parse.
    read_strictly(text).or_else(|_: ParamsError| read_strictly(&with_infinities_quoted(text)))
}

/// Reads a body that has been parsed already, copying only the values whose keys are wanted.
pub(crate) fn from_value(
    value: &serde_json::Value,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Value, ParamsError> {
    let visitor =
        BodyVisitor { budget: &DocumentBudget::of_document(), is_wanted, keeps_others: false };
    Ok(value.deserialize_map(visitor).map_err(syntax("JSON"))?.0)
}
