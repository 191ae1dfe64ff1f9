//! Reading and writing a parameter whose value is a map with a fixed set of keys.

use super::field::Field;
use crate::document::value::Value;
use crate::{ParamsError, refuse, require};

/// A parameter's map, in which every key is known and occurs once.
pub(super) struct Record<'a> {
    /// The parameter's name, which errors put before the key.
    name: &'a str,
    value: &'a Value,
}

impl<'a> Record<'a> {
    /// Checks that `value` is a map whose keys are all among `keys`. The errors quote no value,
    /// because a value could be a watermark's secret key.
    pub(super) fn new(name: &'a str, value: &'a Value, keys: &[&str]) -> Result<Self, ParamsError> {
        let expected = format!("a map with some of {}", keys.join(", "));
        let Value::Map(entries) = value else { refuse!(name, "not a map", "{expected}") };
        for (at, (key, _)) in entries.iter().enumerate() {
            if entries[..at].iter().any(|(earlier, _)| earlier == key) {
                return Err(ParamsError::repeated(name, key));
            }
            let is_known = matches!(key, Value::Text(key) if keys.contains(&key.as_str()));
            require!(is_known, name, format!("a map with {}", key.without_numbers()), "{expected}");
        }
        Ok(Self { name, value })
    }

    /// Returns the value under `key`, or `None` if it is missing or null.
    pub(super) fn get(&self, key: &str) -> Option<&'a Value> {
        self.value.get(key).filter(|&value| *value != Value::Null)
    }

    /// Returns the name by which errors refer to `key`, such as `watermark_config.key`.
    pub(super) fn field(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    pub(super) fn read_or<T: Field>(&self, key: &str, default: T) -> Result<T, ParamsError> {
        match self.get(key) {
            Some(value) => T::read(&self.field(key), value),
            None => Ok(default),
        }
    }

    /// Refuses any value under `key` other than `only`, the one that is supported.
    pub(super) fn require(&self, key: &str, only: Value) -> Result<(), ParamsError> {
        let value = self.get(key).unwrap_or(&only);
        require!(*value == only, &self.field(key), value, "{only}, as nothing else is supported");
        Ok(())
    }
}

/// Makes a map whose keys are text.
pub(super) fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.into_iter().map(|(key, value)| (Value::Text(key.into()), value)).collect())
}
