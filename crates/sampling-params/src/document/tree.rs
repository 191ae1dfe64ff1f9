//! Building a [`Value`] from any serde format, within limits.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::value::Value;

/// The longest document, and the most text that its YAML aliases can expand to.
pub(super) const MAX_BYTES: usize = 16 << 20;
/// The most keys and values, with YAML aliases expanded.
pub(super) const MAX_VALUES: usize = 1 << 21;
pub(super) const MAX_DEPTH: usize = 64;

#[cfg(feature = "yaml")]
pub(super) fn most_expanded_values(length: usize) -> usize {
    ((1 << 13) + 2 * length).min(MAX_VALUES)
}

/// What a document may still hold.
pub(super) struct Budget {
    values: Allowance,
    bytes: Allowance,
}

struct Allowance {
    limit: usize,
    spent: Cell<usize>,
}

impl Budget {
    pub(super) fn of_document() -> Self {
        Self::new(MAX_VALUES, MAX_BYTES)
    }

    /// For a text of this length whose aliases can repeat its parts.
    #[cfg(feature = "yaml")]
    pub(super) fn of_expanding(length: usize) -> Self {
        Self::new(most_expanded_values(length), ((1 << 18) + 64 * length).min(MAX_BYTES))
    }

    fn new(values: usize, bytes: usize) -> Self {
        let [values, bytes] = [values, bytes].map(|limit| Allowance { limit, spent: Cell::new(0) });
        Self { values, bytes }
    }

    pub(super) fn tree(&self) -> Tree<'_> {
        Tree { budget: self, depth: 0 }
    }
}

/// Only the depth is limited: stored parameters must open, however large they are.
impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Budget::new(usize::MAX, usize::MAX).tree().deserialize(deserializer)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tree<'a> {
    budget: &'a Budget,
    depth: usize,
}

impl Tree<'_> {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("nesting goes past the limit of {MAX_DEPTH} levels")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl Allowance {
    fn spend<E: de::Error>(&self, cost: usize, unit: &str) -> Result<(), E> {
        self.spent.update(|spent| spent.saturating_add(cost));
        match self.limit {
            limit if self.spent.get() > limit => {
                Err(E::custom(format!("the document goes past the limit of {limit} {unit}")))
            }
            _ => Ok(()),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Tree<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.budget.values.spend(1, "values")?;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Tree<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sampling settings")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.deserialize(deserializer)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(Value::Bool(flag))
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Value, E> {
        Ok(Value::Integer(integer.into()))
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Value, E> {
        Ok(Value::Integer(integer.into()))
    }

    fn visit_i128<E>(self, integer: i128) -> Result<Value, E> {
        Ok(Value::Integer(integer))
    }

    fn visit_f64<E>(self, float: f64) -> Result<Value, E> {
        Ok(Value::Float(float))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.budget.bytes.spend(text.len(), "bytes of text")?;
        Ok(Value::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let items = std::iter::from_fn(|| list.next_element_seed(inner).transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let entries = std::iter::from_fn(|| map.next_entry_seed(inner, inner).transpose());
        let entries: Vec<(Value, Value)> = entries.collect::<Result<_, _>>()?;
        match entries.as_slice() {
            // Numbers arrive like this if any crate in the program turns on serde_json's
            // `arbitrary_precision`.
            [(Value::Text(key), Value::Text(digits))] if key == "$serde_json::private::Number" => {
                let integer = digits.parse().map(Value::Integer);
                integer.or_else(|_| digits.parse().map(Value::Float)).map_err(de::Error::custom)
            }
            _ => Ok(Value::Map(entries)),
        }
    }
}
