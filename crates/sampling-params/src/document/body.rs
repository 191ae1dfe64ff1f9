//! A request's body, of which only the settings are read. Its messages can be far larger than they are.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use super::syntax;
use super::tree::Budget;
use super::value::Value;
use crate::ParamsError;

/// A map's entries. A value that is not wanted is skipped, and is `true` in its place unless it is null.
struct Entries<'a> {
    budget: &'a Budget,
    is_wanted: &'a dyn Fn(&str) -> bool,
}

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of names to values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key_seed(self.budget.tree())? {
            let value = match &key {
                Value::Text(name) if (self.is_wanted)(name) => {
                    map.next_value_seed(self.budget.tree())?
                }
                _ => map
                    .next_value::<Option<IgnoredAny>>()?
                    .map_or(Value::Null, |_| Value::Bool(true)),
            };
            entries.push((key, value));
        }
        Ok(Value::Map(entries))
    }
}

pub(crate) fn from_text(
    text: &str,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Value, ParamsError> {
    let text = text.trim_start_matches('\u{feff}').as_bytes();
    read(text, is_wanted).or_else(|_| read(&super::with_infinities_quoted(text), is_wanted))
}

fn read(text: &[u8], is_wanted: &dyn Fn(&str) -> bool) -> Result<Value, ParamsError> {
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = json.deserialize_map(Entries { budget: &Budget::of_document(), is_wanted });
    value.and_then(|value| json.end().map(|()| value)).map_err(syntax("JSON"))
}

pub(crate) fn from_value(
    value: &serde_json::Value,
    is_wanted: &dyn Fn(&str) -> bool,
) -> Result<Value, ParamsError> {
    value
        .deserialize_map(Entries { budget: &Budget::of_document(), is_wanted })
        .map_err(syntax("JSON"))
}
