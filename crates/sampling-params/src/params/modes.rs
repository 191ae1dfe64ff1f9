//! The parameters whose values are small enums.

use super::field::{Field, integer};
use crate::ParamsError;
use crate::document::value::Value;

/// The kind of values that a request's logprobs hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LogprobsMode {
    /// The log-softmax of the model's own logits, before any processor, mask or penalty.
    #[default]
    RawLogprobs,
    /// The model's own logits.
    RawLogits,
    /// The log-softmax of [`ProcessedLogits`](Self::ProcessedLogits).
    ProcessedLogprobs,
    /// The logits that the token was drawn from. For a greedy row, they are the logits that reached
    /// the temperature.
    ProcessedLogits,
}

impl LogprobsMode {
    const ALL: [Self; 4] =
        [Self::RawLogprobs, Self::RawLogits, Self::ProcessedLogprobs, Self::ProcessedLogits];

    /// Returns the mode's name in settings files.
    pub const fn name(self) -> &'static str {
        match self {
            Self::RawLogprobs => "raw_logprobs",
            Self::RawLogits => "raw_logits",
            Self::ProcessedLogprobs => "processed_logprobs",
            Self::ProcessedLogits => "processed_logits",
        }
    }

    /// Returns whether the values come from the model's own logits, before any processing.
    #[doc(hidden)]
    pub fn is_raw(self) -> bool {
        matches!(self, Self::RawLogprobs | Self::RawLogits)
    }
}

impl Field for LogprobsMode {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        Self::ALL.into_iter().find(|mode| mode.write() == *value).ok_or_else(|| {
            let expected = format!("one of {}", Self::ALL.map(Self::name).join(", "));
            ParamsError::invalid(name, value, expected)
        })
    }

    fn write(&self) -> Value {
        Value::Text(self.name().to_owned())
    }
}

/// The rule for when a beam search ends, once as many beams have finished as the search is wide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EarlyStopping {
    /// The search ends when no running beam would beat the finished ones at its current length. A
    /// document writes this as `false`.
    #[default]
    Heuristic,
    /// The search ends at once. A document writes this as `true`.
    Immediate,
    /// The search ends when no running beam could beat the finished ones at any length. A document
    /// writes this as `"never"`.
    Never,
}

impl Field for EarlyStopping {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let mut all = [Self::Heuristic, Self::Immediate, Self::Never].into_iter();
        all.find(|rule| rule.write() == *value)
            .ok_or_else(|| ParamsError::invalid(name, value, r#"true, false or "never""#))
    }

    fn write(&self) -> Value {
        match self {
            Self::Heuristic => Value::Bool(false),
            Self::Immediate => Value::Bool(true),
            Self::Never => Value::Text("never".to_owned()),
        }
    }
}

/// The number of the likeliest tokens to list beside a token's own logprob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TopCount {
    /// At most this many tokens are listed.
    First(usize),
    /// Every token that has not been removed is listed. A document writes this as `-1`.
    All,
}

impl TopCount {
    /// Returns the most tokens to list from a vocabulary of this size.
    #[doc(hidden)]
    pub fn within(self, vocab_size: usize) -> usize {
        match self {
            Self::First(count) => count.min(vocab_size),
            Self::All => vocab_size,
        }
    }
}

impl From<usize> for TopCount {
    fn from(count: usize) -> Self {
        Self::First(count)
    }
}

impl Field for TopCount {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        if value.as_integer() == Some(-1) {
            return Ok(Self::All);
        }
        let expected = "a whole number, at least 0, or -1 for every token";
        usize::read(name, value)
            .map(Self::First)
            .map_err(|_| ParamsError::invalid(name, value, expected))
    }

    fn write(&self) -> Value {
        match self {
            Self::First(count) => count.write(),
            Self::All => Value::Integer(-1),
        }
    }
}

/// The source of a request's randomness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seed {
    /// Each sequence gets a fresh seed, even if a layer below has a fixed one. A document writes
    /// this as `-1`.
    Random,
    /// The draws use this seed, so they can be repeated.
    Fixed(u64),
}

impl From<u64> for Seed {
    fn from(seed: u64) -> Self {
        Self::Fixed(seed)
    }
}

impl Field for Seed {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        if value.as_integer() == Some(-1) {
            return Ok(Self::Random);
        }
        let expected = "a whole number from 0 to 18446744073709551615, or -1 for a random seed";
        integer(name, value, expected).map(Self::Fixed)
    }

    fn write(&self) -> Value {
        match self {
            Self::Random => Value::Integer(-1),
            Self::Fixed(seed) => Value::Integer((*seed).into()),
        }
    }
}
