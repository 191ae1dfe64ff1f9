//! The parameters that hold a grammar.

use serde::de::IgnoredAny;

use super::field::Field;
use crate::{JsonSchema, JsonText, ParamsError, SamplingParams, refuse, require};

pub(crate) const ONE_GRAMMAR: &str = "the output can follow only one grammar";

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
    Rules(String),
    /// From `structural_tag`.
    Tags(String),
    /// From `tools`, as a structural tag.
    Tools(String),
}

impl Grammar {
    /// The parameter that it came from.
    pub fn field(&self) -> &'static str {
        match self {
            Self::Json(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Choice(_) => "choice",
            Self::Rules(_) => "grammar",
            Self::Tags(_) => "structural_tag",
            Self::Tools(_) => "tools",
        }
    }

    /// The size of its text.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(schema) => schema.as_str().len(),
            Self::Regex(text) | Self::Rules(text) | Self::Tags(text) | Self::Tools(text) => {
                text.len()
            }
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
            self.grammar.clone().map(Grammar::Rules),
            self.structural_tag.as_ref().map(|tag| Grammar::Tags(tag.as_str().into())),
        ]
        .into_iter()
        .flatten()
    }

    pub(crate) fn has_reasoning_end(&self) -> bool {
        self.reasoning_end.is_some() || self.reasoning_end_token_ids.is_some()
    }

    pub(crate) fn validate_grammar(&self) -> Result<(), ParamsError> {
        let mut fields = self.grammars().map(|grammar| grammar.field());
        if let Some((first, second)) = fields.next().zip(fields.next()) {
            return Err(ParamsError::conflict(first, second, ONE_GRAMMAR));
        }
        let (text, ids) = (self.reasoning_end.as_ref(), self.reasoning_end_token_ids.as_ref());
        if text.is_some() && ids.is_some() {
            let reason = "they are two forms of one setting";
            return Err(ParamsError::conflict("reasoning_end", "reasoning_end_token_ids", reason));
        }
        for (field, length) in [
            ("choice", self.choice.as_ref().map(Vec::len)),
            ("grammar_triggers", self.grammar_triggers.as_ref().map(Vec::len)),
            ("reasoning_start", self.reasoning_start.as_ref().map(String::len)),
            ("reasoning_end", text.map(String::len)),
            ("reasoning_end_token_ids", ids.map(Vec::len)),
        ] {
            require!(length != Some(0), field, "empty", "not empty, or unset");
        }
        for (field, json) in [
            ("json_schema", self.json_schema.as_ref().map(JsonSchema::as_str)),
            ("structural_tag", self.structural_tag.as_ref().map(JsonText::as_str)),
            ("tools", self.tools.as_ref().map(JsonText::as_str)),
        ] {
            if let Some((json, Err(error))) =
                json.map(|json| (json, serde_json::from_str::<IgnoredAny>(json)))
            {
                refuse!(field, json.to_owned().write(), "valid JSON ({error})");
            }
        }
        Ok(())
    }
}
