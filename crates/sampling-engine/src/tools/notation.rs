//! The syntaxes in which models write a call's arguments.

use super::template::{self, Part};
use crate::vocabulary::TokenTable;
use crate::vocabulary::marker::Marker;

/// The text that stands for the quotation mark in Gemma's arguments.
const GEMMA_QUOTE: &str = "<|\"|>";

/// How a model writes the arguments of a call. Give it to
/// [`ToolFormat::with_arguments`](crate::ToolFormat::with_arguments). Whatever the syntax, a message has the arguments
/// as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ArgumentSyntax(Syntax);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Syntax {
    #[default]
    Json,
    Python,
    Gemma,
    /// The string is the template of one argument.
    Tagged(String),
}

impl ArgumentSyntax {
    /// A JSON object: `{"port": "Oban", "days": 2}`.
    pub const JSON: Self = Self(Syntax::Json);
    /// Python's keyword arguments, with their brackets: `(port='Oban', days=2)`.
    pub const PYTHON: Self = Self(Syntax::Python);
    /// Gemma's objects, with bare keys and a token for the quotation mark: `{port:<|"|>Oban<|"|>,days:2}`.
    pub const GEMMA: Self = Self(Syntax::Gemma);

    /// Each argument is written as `template`, which holds `{key}` and then `{value}`, with a fixed text before, between
    /// and after them.
    ///
    /// A string has no quotation marks, so the schema decides a value's type. Any other value is JSON. If `{value}` has
    /// white space beside it, one line break on either side of a value is no part of it. The text between `{key}` and
    /// `{value}` can be split once, by white space that stands for any or none, or by a `{word}` of letters and digits.
    /// Some models name the value's type in such a word, which the message leaves out.
    ///
    /// In the call's template, `{arguments}` must be followed by a fixed text, which ends the arguments.
    pub fn tagged(template: impl Into<String>) -> Self {
        Self(Syntax::Tagged(template.into()))
    }

    pub(crate) fn qwen_xml() -> Self {
        Self::tagged("<parameter={key}>\n{value}\n</parameter>")
    }

    pub(crate) fn glm_xml() -> Self {
        Self::tagged("<arg_key>{key}</arg_key> <arg_value>{value}</arg_value>")
    }

    /// Whether the arguments have no end of their own, and so run up to a fixed text.
    pub(crate) fn needs_closing(&self) -> bool {
        matches!(self.0, Syntax::Tagged(_))
    }

    /// Compiles the syntax for a vocabulary. `closing` is the text that ends tagged arguments. An error says what the
    /// template must be.
    pub(crate) fn compile(
        &self,
        closing: &str,
        table: &TokenTable,
    ) -> Result<Notation, &'static str> {
        Ok(match &self.0 {
            Syntax::Json => Notation::Json,
            Syntax::Python => Notation::Python,
            Syntax::Gemma => {
                Notation::Gemma { quote: Marker::with_special_tokens(GEMMA_QUOTE, table) }
            }
            Syntax::Tagged(template) => {
                Notation::Tagged(Box::new(Tags::new(template, closing, table)?))
            }
        })
    }
}

/// An [`ArgumentSyntax`] that has been compiled for a vocabulary.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Notation {
    Json,
    Python,
    Gemma { quote: Marker },
    Tagged(Box<Tags>),
}

/// The fixed texts of tagged arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tags {
    pub(crate) before_key: Marker,
    pub(crate) after_key: Marker,
    /// What follows `after_key` and any white space. It can be empty, and the value then follows `after_key` at once.
    pub(crate) before_value: Marker,
    /// Whether a word stands between `after_key` and `before_value`, in place of the white space.
    pub(crate) has_word: bool,
    pub(crate) after_value: Marker,
    /// Whether a line break on either side of a value is no part of it.
    pub(crate) is_padded: bool,
    /// What follows the last argument. It is empty in a structural tag, where the tag's own end follows.
    pub(crate) closing: Marker,
}

impl Tags {
    fn new(template: &str, closing: &str, table: &TokenTable) -> Result<Self, &'static str> {
        const NEEDS_TEXTS: &str = "one whose template of arguments has a text before, between and after {key} and {value}";
        let (before_key, rest) = template.split_once("{key}").ok_or(NEEDS_TEXTS)?;
        let (between, after_value) = rest.split_once("{value}").ok_or(NEEDS_TEXTS)?;
        let is_space = |character: char| character.is_ascii_whitespace();
        let around_word = between.split_once("{word}");
        let (after_key, before_value) =
            around_word.or(between.trim().split_once(is_space)).unwrap_or((between, ""));

        let has_placeholder = |text: &str| {
            template::parse(text).iter().any(|part| !matches!(part, Part::Text(_) | Part::Space))
        };
        if [before_key, after_key, before_value, after_value].into_iter().any(has_placeholder) {
            return Err(
                "one whose template of arguments has no placeholder but {key}, {value} and one {word} between them",
            );
        }
        let marker = |text: &str| Marker::with_special_tokens(text.trim(), table);
        let tags = Self {
            before_key: marker(before_key),
            after_key: marker(after_key),
            before_value: marker(before_value),
            has_word: around_word.is_some(),
            after_value: marker(after_value),
            is_padded: between.ends_with(is_space) || after_value.starts_with(is_space),
            closing: marker(closing),
        };
        let lacks_text = tags.before_key.is_empty()
            || tags.after_key.is_empty()
            || tags.after_value.is_empty()
            || (tags.has_word && tags.before_value.is_empty());
        if lacks_text { Err(NEEDS_TEXTS) } else { Ok(tags) }
    }
}

impl Notation {
    /// All the notation's markers.
    pub(crate) fn markers(&self) -> Vec<&Marker> {
        match self {
            Self::Json | Self::Python => Vec::new(),
            Self::Gemma { quote } => vec![quote],
            Self::Tagged(tags) => {
                vec![
                    &tags.before_key,
                    &tags.after_key,
                    &tags.before_value,
                    &tags.after_value,
                    &tags.closing,
                ]
            }
        }
    }
}
