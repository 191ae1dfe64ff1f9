//! The value of `repetition_detection`.

use super::field::Field;
use super::records::{Record, map};
use crate::document::value::Value;
use crate::{ParamsError, require};

/// Ends an output whose last tokens are `min_count` copies of one pattern. While the model thinks,
/// it ends only the thinking, by forcing the end marker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RepetitionDetection {
    /// The most tokens in a pattern. 0 is off.
    pub max_pattern_size: usize,
    /// The fewest tokens in a pattern. 0 means 1.
    pub min_pattern_size: usize,
    /// The number of copies of a pattern that counts as a repetition. It must be at least 2.
    pub min_count: usize,
}

impl RepetitionDetection {
    /// Detects `min_count` copies of a pattern of any size up to `max_pattern_size`.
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
