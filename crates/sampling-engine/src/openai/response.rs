//! What a responder gives a server to send.

use std::fmt;

use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{ChatLogprobs, CompletionLogprobs};

/// A whole response, or one chunk of a stream. `to_string` gives its JSON on one line, and `serde_json::to_value` gives
/// a form that you can add keys to.
#[derive(Clone, Debug, Serialize)]
pub struct Response {
    pub(super) id: String,
    pub(super) object: &'static str,
    pub(super) created: u64,
    pub(super) model: String,
    pub(super) choices: Vec<WrittenChoice>,
    /// The counts of tokens. A stream that ends with them has null here in its earlier chunks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prompt_logprobs: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) warnings: Vec<String>,
}

impl fmt::Display for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

/// One entry of `choices`.
#[derive(Clone, Debug, Serialize)]
pub(super) struct WrittenChoice {
    pub(super) index: usize,
    #[serde(flatten)]
    pub(super) content: Content,
    pub(super) logprobs: Option<ChoiceLogprobs>,
    pub(super) finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prompt_logprobs: Option<Box<RawValue>>,
}

/// What a choice says, under the key that has the variant's name.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Content {
    Message(Value),
    Delta(Value),
    Text(String),
}

/// A choice's logprobs. They are most of a response that has any, and as a [`Value`] they would take eight times the memory.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(super) enum ChoiceLogprobs {
    Chat(ChatLogprobs),
    Completion(CompletionLogprobs),
}
