//! What can be wrong with a request's settings.

use std::fmt;

/// Settings that cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ParamsError {
    /// The text is not a well-formed document, or is nested or expanded past the limits.
    #[error("the settings are not valid {format}: {message}")]
    #[non_exhaustive]
    Syntax {
        /// `"JSON"`, `"YAML"`, `"TOML"` or `"Modelfile syntax"`.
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
    #[error("unknown parameter {key}; the nearest name is {nearest}{advice}")]
    #[non_exhaustive]
    UnknownKey {
        /// The key given.
        key: String,
        /// The most similar parameter name.
        nearest: &'static str,
        /// The end of the message, which names any dialects that have the key.
        advice: String,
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
    /// Two settings cannot both apply.
    #[error("{first} and {second} cannot both be set: {reason}")]
    #[non_exhaustive]
    Conflict {
        /// One key, with its value.
        first: String,
        /// The other.
        second: String,
        /// Why they exclude each other.
        reason: &'static str,
    },
    /// A parameter holds text, and the sampler has no vocabulary to turn it into tokens.
    #[error("{field} holds text, but the sampler has no vocabulary; give one to its builder")]
    #[non_exhaustive]
    NoVocabulary {
        /// The parameter's name.
        field: &'static str,
    },
    /// A request for several sequences was given to a call that makes one.
    #[error(
        "{field} is {value}, but a sequence is one sample; use Sampler::group for this request"
    )]
    #[non_exhaustive]
    NeedsGroup {
        /// `n`, `best_of` or `beam_width`.
        field: &'static str,
        /// Its value, above 1.
        value: usize,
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

/// `refuse!(field, value, "expected")` returns [`ParamsError::Invalid`]. The text is a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! refuse {
    ($field:expr, $value:expr, $($expected:tt)+) => {
        return Err($crate::ParamsError::invalid($field, $value, format_args!($($expected)+)).into())
    };
}

/// `require!(condition, field, value, "expected")` [refuses](refuse) a value unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! require {
    ($condition:expr, $($refusal:tt)+) => {
        let true = ($condition) else { $crate::refuse!($($refusal)+) };
    };
}

/// The text, without its middle if it is long. A message can quote its input, which can be huge.
pub(crate) fn excerpt(text: impl fmt::Display) -> String {
    const START: usize = 600;
    const END: usize = 300;
    let text = text.to_string();
    if text.len() <= START + END {
        return text;
    }
    format!(
        "{}…{}",
        &text[..text.floor_char_boundary(START)],
        &text[text.ceil_char_boundary(text.len() - END)..]
    )
}

impl ParamsError {
    #[doc(hidden)]
    #[cold]
    pub fn invalid(field: &str, value: impl fmt::Display, expected: impl fmt::Display) -> Self {
        Self::Invalid { field: excerpt(field), value: excerpt(value), expected: excerpt(expected) }
    }

    pub(crate) fn conflict(
        first: impl fmt::Display,
        second: impl fmt::Display,
        reason: &'static str,
    ) -> Self {
        Self::Conflict { first: excerpt(first), second: excerpt(second), reason }
    }

    /// The same error about a parameter that the user knows by another name.
    pub(crate) fn renamed(mut self, native: &str, key: &str) -> Self {
        if let Self::Invalid { field, .. } | Self::Repeated { field, .. } = &mut self {
            // A short name such as `n` is also part of other words.
            let rename = |word: &str| match word.strip_prefix(native) {
                Some(rest) if rest.is_empty() || rest.starts_with('[') => format!("{key}{rest}"),
                _ => word.to_owned(),
            };
            *field = field.split(' ').map(rename).collect::<Vec<_>>().join(" ");
        }
        self
    }

    #[doc(hidden)]
    pub fn no_vocabulary(field: &'static str) -> Self {
        Self::NoVocabulary { field }
    }

    #[doc(hidden)]
    pub fn repeated(field: &str, item: impl fmt::Display) -> Self {
        Self::Repeated { field: excerpt(field), item: excerpt(item) }
    }
}

#[cfg(feature = "candle")]
impl From<ParamsError> for candle_core::Error {
    fn from(error: ParamsError) -> Self {
        Self::wrap(error)
    }
}
