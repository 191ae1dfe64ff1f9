//! The error for settings that cannot be used, and the macros that return it.

use std::fmt;

/// What errors call a whole document, which is no parameter.
pub(crate) const DOCUMENT: &str = "the settings document";

/// The reason why a request's settings cannot be used.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ParamsError {
    /// The text is not a well-formed document, or is nested or expanded past the limits.
    #[error("the settings are not valid {format}: {message}")]
    #[non_exhaustive]
    Syntax {
        /// The format that the text was read as: `"JSON"`, `"YAML"`, `"TOML"` or `"Modelfile
        /// syntax"`.
        format: &'static str,
        /// The parser's description of the fault, usually with its line.
        message: String,
    },
    /// A value has the wrong type or is out of range.
    #[error("{part}{field} is {value}, but must be {expected}")]
    #[non_exhaustive]
    Invalid {
        /// The parameter's name, or a path from it, such as `tools[0].function.name`.
        field: String,
        /// The words that stand before the field in the message, such as `"the length of "`. They are empty if the
        /// value is the whole field's.
        part: String,
        /// The value given.
        value: String,
        /// A description of the values that the parameter can take.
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
        /// The name of the document, map or list that has the repeat.
        field: String,
        /// The key, token id or stage that is repeated.
        item: String,
    },
    /// Two settings cannot both apply.
    #[error("{first} and {second} cannot both be set: {reason}")]
    #[non_exhaustive]
    Conflict {
        /// The first setting's key, followed by its value where that helps.
        first: String,
        /// The second setting's key, followed by its value where that helps.
        second: String,
        /// The reason why the two settings exclude each other.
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
        /// The parameter that asks for several sequences: `n`, `best_of` or `beam_width`.
        field: &'static str,
        /// The parameter's value, which is above 1.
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

/// `refuse!(field, value, "expected")` returns [`ParamsError::Invalid`] from the calling function.
/// The last argument is a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! refuse {
    ($field:expr, $value:expr, $($expected:tt)+) => {
        return Err($crate::ParamsError::invalid($field, $value, format_args!($($expected)+)).into())
    };
}

/// `require!(condition, field, value, "expected")` [refuses](refuse) a value unless the condition
/// holds.
#[doc(hidden)]
#[macro_export]
macro_rules! require {
    ($condition:expr, $($refusal:tt)+) => {
        let true = ($condition) else { $crate::refuse!($($refusal)+) };
    };
}

/// Returns the text, with its middle cut out if it is long. Messages quote their input, which can
/// be huge.
pub(crate) fn excerpt(text: impl fmt::Display) -> String {
    const HEAD_BYTES: usize = 600;
    const TAIL_BYTES: usize = 300;
    let text = text.to_string();
    if text.len() <= HEAD_BYTES + TAIL_BYTES {
        return text;
    }
    let head = &text[..text.floor_char_boundary(HEAD_BYTES)];
    let tail = &text[text.ceil_char_boundary(text.len() - TAIL_BYTES)..];
    format!("{head}…{tail}")
}

impl ParamsError {
    /// The name of the parameter that is at fault, or a path from it. Of two that exclude each other, it is the first.
    /// It is `None` if the fault is the whole document's.
    pub fn parameter(&self) -> Option<&str> {
        let name = match self {
            Self::Syntax { .. } => return None,
            Self::Repeated { field, item } if field == DOCUMENT => return Some(item),
            Self::Invalid { field, .. } | Self::Repeated { field, .. } => field,
            Self::UnknownKey { key, .. } => return Some(key),
            // The key can be followed by its value.
            Self::Conflict { first, .. } => first.split(' ').next()?,
            Self::NoVocabulary { field }
            | Self::NeedsGroup { field, .. }
            | Self::TokenOutOfRange { field, .. } => field,
        };
        if name.contains(' ') { None } else { Some(name) }
    }

    /// Makes a [`ParamsError::Invalid`], shortening any text that is very long.
    ///
    /// `subject` is the field, or a phrase for a part of it that ends with "of" or "in" and the field, such as "the
    /// length of stop".
    #[doc(hidden)]
    #[cold]
    pub fn invalid(subject: &str, value: impl fmt::Display, expected: impl fmt::Display) -> Self {
        let (words, last_word) = subject.split_at(subject.rfind(' ').map_or(0, |space| space + 1));
        let names_part = words.ends_with(" of ") || words.ends_with(" in ");
        let (part, field) = if names_part { (words, last_word) } else { ("", subject) };
        Self::Invalid {
            field: excerpt(field),
            part: excerpt(part),
            value: excerpt(value),
            expected: excerpt(expected),
        }
    }

    pub(crate) fn conflict(
        first: impl fmt::Display,
        second: impl fmt::Display,
        reason: &'static str,
    ) -> Self {
        Self::Conflict { first: excerpt(first), second: excerpt(second), reason }
    }

    /// Replaces the parameter name `native` in the error with `key`, the name that the user wrote.
    pub(crate) fn renamed(mut self, native: &str, key: &str) -> Self {
        if let Self::Invalid { field, .. } | Self::Repeated { field, .. } | Self::Conflict { first: field, .. } = &mut self
            && let Some(rest) = field.strip_prefix(native)
            // Only a whole name is renamed, because a short one such as `n` also starts others. An index or a value
            // can follow it, as in `logit_bias[7]`.
            && (rest.is_empty() || rest.starts_with(['[', ' ']))
        {
            *field = format!("{key}{rest}");
        }
        self
    }

    /// Makes a [`ParamsError::NoVocabulary`].
    #[doc(hidden)]
    pub fn no_vocabulary(field: &'static str) -> Self {
        Self::NoVocabulary { field }
    }

    /// Makes a [`ParamsError::Repeated`], shortening any part that is very long.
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
