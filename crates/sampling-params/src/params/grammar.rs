//! The parameters that hold a grammar.

use serde::de::IgnoredAny;

use super::field::Field;
use crate::{JsonSchema, JsonText, ParamsError, SamplingParams, refuse, require};

/// The reason that an error gives when two grammars are set.
pub(crate) const ONE_GRAMMAR: &str = "the output can follow only one grammar";

/// The source of the grammar that a request's output follows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grammar {
    /// The schema in `json_schema`.
    Json(JsonSchema),
    /// The regular expression in `regex`.
    Regex(String),
    /// The texts in `choice`.
    Choice(Vec<String>),
    /// The rules in `grammar`.
    Rules(String),
    /// The JSON in `structural_tag`.
    Tags(String),
}

impl Grammar {
    /// Returns the name of the parameter that the grammar came from.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Json(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Choice(_) => "choice",
            Self::Rules(_) => "grammar",
            Self::Tags(_) => "structural_tag",
        }
    }

    /// Returns the size of the grammar's text, in bytes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(schema) => schema.as_str().len(),
            Self::Regex(text) | Self::Rules(text) | Self::Tags(text) => text.len(),
            Self::Choice(texts) => texts.iter().map(String::len).sum(),
        }
    }
}

impl SamplingParams {
    /// Returns a copy of each grammar that is set. Valid parameters have at most one. `tools` is
    /// not among them, because its grammar depends on the model's call format.
    #[doc(hidden)]
    pub fn grammars(&self) -> impl Iterator<Item = Grammar> + use<> {
        [
            self.json_schema.clone().map(Grammar::Json),
            self.regex.clone().map(Grammar::Regex),
            self.choice.clone().map(Grammar::Choice),
            self.grammar.clone().map(Grammar::Rules),
            self.structural_tag.as_ref().map(|tag| Grammar::Tags(tag.as_str().into())),
        ]
        .into_iter()
        .flatten()
    }

    /// Returns whether the end of the thinking is set, either as text or as tokens.
    pub(crate) fn has_reasoning_end(&self) -> bool {
        self.reasoning_end.is_some() || self.reasoning_end_token_ids.is_some()
    }

    /// Checks the grammars, the tools and the markers of thinking. Each must be given only once and
    /// not be empty, and one that is JSON must be well-formed.
    pub(crate) fn validate_grammar(&self) -> Result<(), ParamsError> {
        let mut fields = self.grammars().map(|grammar| grammar.field());
        if let Some(first) = fields.next()
            && let Some(second) = fields.next()
        {
            return Err(ParamsError::conflict(first, second, ONE_GRAMMAR));
        }
        if self.reasoning_end.is_some() && self.reasoning_end_token_ids.is_some() {
            let reason = "they are two forms of one setting";
            return Err(ParamsError::conflict("reasoning_end", "reasoning_end_token_ids", reason));
        }
        for (field, length) in [
            ("choice", self.choice.as_ref().map(Vec::len)),
            ("grammar_triggers", self.grammar_triggers.as_ref().map(Vec::len)),
            ("reasoning_start", self.reasoning_start.as_ref().map(String::len)),
            ("reasoning_end", self.reasoning_end.as_ref().map(String::len)),
            ("reasoning_end_token_ids", self.reasoning_end_token_ids.as_ref().map(Vec::len)),
        ] {
            require!(length != Some(0), field, "empty", "not empty, or unset");
        }
        for (field, json) in [
            ("json_schema", self.json_schema.as_ref().map(JsonSchema::as_str)),
            ("structural_tag", self.structural_tag.as_ref().map(JsonText::as_str)),
            ("tools", self.tools.as_ref().map(JsonText::as_str)),
        ] {
            if let Some(json) = json
                && let Err(error) = serde_json::from_str::<IgnoredAny>(json)
            {
                refuse!(field, json.to_owned().write(), "valid JSON ({error})");
            }
        }
        Ok(())
    }
}
