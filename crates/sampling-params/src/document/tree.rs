//! Building a [`Value`] from any serde format, within limits.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::value::Value;

/// The most bytes in a document, and the most bytes of text that its YAML aliases can expand to.
pub(super) const MAX_BYTES: usize = 16 << 20;
/// The most keys and values in a document, with its YAML aliases expanded.
pub(super) const MAX_VALUES: usize = 1 << 21;
/// The most levels of lists and maps inside each other.
pub(super) const MAX_DEPTH: usize = 64;

/// serde_json hands over each number as a map with this one key if any crate in the program turns
/// on its `arbitrary_precision` feature.
const ARBITRARY_PRECISION_KEY: &str = "$serde_json::private::Number";

/// The limits on one document's size, and how much of them reading it has used.
pub(super) struct DocumentBudget {
    /// Every key and value counts 1 towards this allowance, including each list and map.
    values: Allowance,
    /// The bytes of every text, whether a key or a value, count towards this allowance.
    bytes: Allowance,
}

/// One limit, and the amount that has been spent against it.
struct Allowance {
    limit: usize,
    /// This is a `Cell` because the builders of all the levels of a tree share one budget.
    spent: Cell<usize>,
}

impl DocumentBudget {
    /// Returns the budget for a format that has no aliases, and so cannot expand.
    pub(super) fn of_document() -> Self {
        Self::new(MAX_VALUES, MAX_BYTES)
    }

    pub(super) fn new(values: usize, bytes: usize) -> Self {
        Self { values: Allowance::new(values), bytes: Allowance::new(bytes) }
    }

    /// Returns a builder for a top-level value, which spends from this budget.
    pub(super) fn tree(&self) -> TreeBuilder<'_> {
        TreeBuilder { budget: self, depth: 0 }
    }
}

/// Deserialising a `Value` limits only its depth, because stored parameters must open however large
/// they are.
impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DocumentBudget::new(usize::MAX, usize::MAX).tree().deserialize(deserializer)
    }
}

/// A serde seed and visitor that builds one [`Value`], and charges it to a budget.
#[derive(Clone, Copy)]
pub(super) struct TreeBuilder<'a> {
    budget: &'a DocumentBudget,
    /// The number of lists and maps around the value that is being built.
    depth: usize,
}

impl TreeBuilder<'_> {
    /// Returns the builder for the contents of a list or a map, unless they would be too deep.
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("nesting goes past the limit of {MAX_DEPTH} levels")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl Allowance {
    fn new(limit: usize) -> Self {
        Self { limit, spent: Cell::new(0) }
    }

    /// Adds `cost` to what has been spent, and fails if that passes the limit. The error gives the
    /// limit in `unit`.
    fn spend<E: de::Error>(&self, cost: usize, unit: &str) -> Result<(), E> {
        self.spent.update(|spent| spent.saturating_add(cost));
        let limit = self.limit;
        if self.spent.get() > limit {
            return Err(E::custom(format!("the document goes past the limit of {limit} {unit}")));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for TreeBuilder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.budget.values.spend(1, "values")?;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for TreeBuilder<'_> {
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

    /// serde's own method would fail, with an error that quotes what may be a watermark's key.
    fn visit_u128<E>(self, integer: u128) -> Result<Value, E> {
        Ok(integer.try_into().map_or(Value::Float(integer as f64), Value::Integer))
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
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(Value::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry_seed(inner, inner)? {
            entries.push(entry);
        }
        if let [(Value::Text(key), Value::Text(digits))] = entries.as_slice()
            && key == ARBITRARY_PRECISION_KEY
        {
            let integer = digits.parse().map(Value::Integer);
            return integer
                .or_else(|_| digits.parse().map(Value::Float))
                .map_err(de::Error::custom);
        }
        Ok(Value::Map(entries))
    }
}
