//! The parameters that hold a grammar.

use serde::de::IgnoredAny;

use crate::field::Field;
use crate::value::Value;
use crate::{ParamsError, SamplingParams};

/// A JSON Schema, as text. That keeps the order of its properties, which the output follows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JsonSchema(String);

impl JsonSchema {
    /// The text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for JsonSchema {
    fn from(json: String) -> Self {
        Self(json)
    }
}

impl From<&str> for JsonSchema {
    fn from(json: &str) -> Self {
        Self(json.to_owned())
    }
}

impl Field for JsonSchema {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Text(json) => Ok(Self(json.clone())),
            Value::Map(_) | Value::Bool(true) => {
                serde_json::to_string(value).map(Self).map_err(|error| {
                    ParamsError::invalid(
                        name,
                        value,
                        format!("a schema that JSON can hold ({error})"),
                    )
                })
            }
            _ => Err(ParamsError::invalid(name, value, "a JSON Schema, or its text")),
        }
    }

    fn write(&self) -> Value {
        Value::Text(self.0.clone())
    }
}

/// A request's one grammar.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grammar {
    /// From `json_schema`.
    Json(JsonSchema),
    /// From `regex`.
    Regex(String),
    /// From `choice`.
    Choice(Vec<String>),
    /// From `grammar`.
    Lark(String),
}

impl Grammar {
    /// The parameter that it came from.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Json(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Choice(_) => "choice",
            Self::Lark(_) => "grammar",
        }
    }

    /// The size of its text.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(JsonSchema(text)) | Self::Regex(text) | Self::Lark(text) => text.len(),
            Self::Choice(texts) => texts.iter().map(String::len).sum(),
        }
    }
}

impl SamplingParams {
    /// The grammars that are set, of which valid parameters have one at most.
    #[doc(hidden)]
    pub fn grammars(&self) -> impl Iterator<Item = Grammar> + use<> {
        [
            self.json_schema.clone().map(Grammar::Json),
            self.regex.clone().map(Grammar::Regex),
            self.choice.clone().map(Grammar::Choice),
            self.grammar.clone().map(Grammar::Lark),
        ]
        .into_iter()
        .flatten()
    }

    /// These defaults, less the settings that `upper` replaces under another name.
    pub(crate) fn giving_way_to(mut self, upper: &Self) -> Self {
        if upper.grammars().next().is_some() {
            (self.json_schema, self.regex, self.choice, self.grammar) = (None, None, None, None);
        }
        if upper.has_reasoning_end() {
            (self.reasoning_end, self.reasoning_end_token_ids) = (None, None);
        }
        self
    }

    pub(crate) fn has_reasoning_end(&self) -> bool {
        self.reasoning_end.is_some() || self.reasoning_end_token_ids.is_some()
    }

    pub(crate) fn validate_grammar(&self) -> Result<(), ParamsError> {
        let conflict = |first: &str, second: &str, reason: &'static str| {
            Err(ParamsError::Conflict {
                first: first.to_owned(),
                second: second.to_owned(),
                reason,
            })
        };
        let mut fields = self.grammars().map(|grammar| grammar.field());
        if let Some((first, second)) = fields.next().zip(fields.next()) {
            return conflict(first, second, "the output can follow only one grammar");
        }
        if self.reasoning_end.is_some() && self.reasoning_end_token_ids.is_some() {
            return conflict(
                "reasoning_end",
                "reasoning_end_token_ids",
                "they are two forms of one setting",
            );
        }
        for (field, is_empty) in [
            ("choice", self.choice.as_ref().is_some_and(Vec::is_empty)),
            ("reasoning_end", self.reasoning_end.as_ref().is_some_and(String::is_empty)),
            (
                "reasoning_end_token_ids",
                self.reasoning_end_token_ids.as_ref().is_some_and(Vec::is_empty),
            ),
        ] {
            if is_empty {
                return Err(ParamsError::invalid(field, "empty", "not empty, or unset"));
            }
        }
        self.json_schema.iter().try_for_each(|schema| match serde_json::from_str(schema.as_str()) {
            Ok(IgnoredAny) => Ok(()),
            Err(error) => Err(ParamsError::invalid(
                "json_schema",
                schema.write(),
                format!("valid JSON ({error})"),
            )),
        })
    }
}
