//! Parameters that are maps with names of their own.

use super::field::Field;
use crate::document::value::Value;
use crate::{ParamsError, refuse, require};

/// A parameter's map, whose keys are all known.
pub(super) struct Record<'a> {
    pub(super) name: &'a str,
    pub(super) value: &'a Value,
}

impl<'a> Record<'a> {
    /// Its errors quote no value, as that could be a watermark's key.
    pub(super) fn new(name: &'a str, value: &'a Value, keys: &[&str]) -> Result<Self, ParamsError> {
        let expected = format!("a map with some of {}", keys.join(", "));
        let Value::Map(entries) = value else { refuse!(name, "not a map", "{expected}") };
        for (at, (key, _)) in entries.iter().enumerate() {
            match key {
                _ if entries[..at].iter().any(|(earlier, _)| earlier == key) => {
                    return Err(ParamsError::repeated(name, key));
                }
                Value::Text(key) if keys.contains(&key.as_str()) => {}
                _ => refuse!(name, format!("a map with {key}"), "{expected}"),
            }
        }
        Ok(Self { name, value })
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a Value> {
        self.value.get(key).filter(|&value| *value != Value::Null)
    }

    pub(super) fn field(&self, key: &str) -> String {
        format!("{}.{key}", self.name)
    }

    pub(super) fn read_or<T: Field>(&self, key: &str, default: T) -> Result<T, ParamsError> {
        self.get(key).map_or(Ok(default), |value| T::read(&self.field(key), value))
    }

    /// Refuses all but the one value that is supported.
    pub(super) fn require(&self, key: &str, only: Value) -> Result<(), ParamsError> {
        let value = self.get(key).unwrap_or(&only);
        require!(*value == only, &self.field(key), value, "{only}, as nothing else is supported");
        Ok(())
    }
}

pub(super) fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.into_iter().map(|(key, value)| (Value::Text(key.into()), value)).collect())
}

/// Ends an output whose last tokens are `min_count` copies of one pattern.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RepetitionDetection {
    /// The most tokens in a pattern. 0 is off.
    pub max_pattern_size: usize,
    /// The fewest. 0 means 1.
    pub min_pattern_size: usize,
    /// At least 2.
    pub min_count: usize,
}

impl RepetitionDetection {
    /// For patterns of any size up to `max_pattern_size`.
    pub fn new(max_pattern_size: usize, min_count: usize) -> Self {
        Self { max_pattern_size, min_pattern_size: 0, min_count }
    }
}

impl Field for RepetitionDetection {
    fn validate(&self) -> Result<(), ParamsError> {
        let Self { max_pattern_size, min_pattern_size, min_count } = *self;
        require!(
            min_pattern_size <= max_pattern_size,
            "repetition_detection.min_pattern_size",
            min_pattern_size,
            "at most max_pattern_size, {max_pattern_size}"
        );
        let is_off = max_pattern_size == 0;
        require!(
            is_off || min_count >= 2,
            "repetition_detection.min_count",
            min_count,
            "at least 2"
        );
        Ok(())
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let record =
            Record::new(name, value, &["max_pattern_size", "min_pattern_size", "min_count"])?;
        Ok(Self {
            max_pattern_size: record.read_or("max_pattern_size", 0)?,
            min_pattern_size: record.read_or("min_pattern_size", 0)?,
            min_count: record.read_or("min_count", 0)?,
        })
    }

    fn write(&self) -> Value {
        map([
            ("max_pattern_size", self.max_pattern_size.write()),
            ("min_pattern_size", self.min_pattern_size.write()),
            ("min_count", self.min_count.write()),
        ])
    }
}
