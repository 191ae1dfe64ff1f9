//! What can be wrong with a request's settings, and what is worth a warning.

use std::fmt;

use crate::Stage;

/// Settings that cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ParamsError {
    /// The text is not a well-formed document.
    #[error("the settings are not valid {format}: {message}")]
    #[non_exhaustive]
    Syntax {
        /// `"JSON"`, `"YAML"` or `"TOML"`.
        format: &'static str,
        /// The parser's account, with the line.
        message: String,
    },
    /// A value has the wrong type or is out of range.
    #[error("{field} is {value}, but must be {expected}")]
    #[non_exhaustive]
    Invalid {
        /// The parameter's name.
        field: String,
        /// The value given.
        value: String,
        /// The values that it can take.
        expected: String,
    },
    /// A key is not a native parameter.
    #[error("unknown parameter {key}; the nearest name is {nearest}")]
    #[non_exhaustive]
    UnknownKey {
        /// The key given.
        key: String,
        /// The most similar parameter name.
        nearest: &'static str,
    },
    /// Something that may be given once is given twice.
    #[error("{field} has {item} more than once")]
    #[non_exhaustive]
    Repeated {
        /// Where it is repeated.
        field: String,
        /// The key, id or stage.
        item: String,
    },
    /// A token id is past the vocabulary.
    #[error("{field} has token id {id}, but ids must be below the vocabulary size, {vocab_size}")]
    #[non_exhaustive]
    TokenOutOfRange {
        /// The parameter's name.
        field: &'static str,
        /// The id given.
        id: u32,
        /// The sampler's vocabulary size.
        vocab_size: usize,
    },
}

impl ParamsError {
    #[doc(hidden)]
    pub fn invalid(field: &str, value: impl fmt::Display, expected: impl fmt::Display) -> Self {
        Self::Invalid {
            field: field.to_owned(),
            value: value.to_string(),
            expected: expected.to_string(),
        }
    }

    #[doc(hidden)]
    pub fn repeated(field: &str, item: impl fmt::Display) -> Self {
        Self::Repeated { field: field.to_owned(), item: item.to_string() }
    }
}

#[cfg(feature = "candle")]
impl From<ParamsError> for candle_core::Error {
    fn from(error: ParamsError) -> Self {
        Self::wrap(error)
    }
}

/// A setting that was read but will have no effect.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Warning {
    /// The dialect has no such key.
    UnknownKey(String),
    /// The key turns on something that this library does not do.
    Unsupported(String),
    /// The stage is turned on, but `order` leaves it out.
    LeftOutOfOrder(Stage),
    /// The key shapes a random draw, but without `do_sample` decoding is greedy.
    NeedsDoSample(String),
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownKey(key) => write!(f, "{key} is not a known key and has no effect"),
            Self::Unsupported(key) => write!(f, "{key} is not supported and has no effect"),
            Self::LeftOutOfOrder(stage) => {
                write!(f, "{stage} is set but does not run, as order leaves it out")
            }
            Self::NeedsDoSample(key) => {
                write!(f, "{key} has no effect: without do_sample, decoding is greedy")
            }
        }
    }
}
