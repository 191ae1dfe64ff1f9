//! The shapes of OpenAI's responses that come from the sampler, as serde types.
//!
//! JSON has no −∞, so a token that was removed has a logprob of −9999.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::sequence::logprobs::finite;
use crate::{FinishReason, Logprobs, Message, Vocabulary};

/// One token of a chat completion's `logprobs.content`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The token itself.
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    /// The likeliest tokens in its place, best first.
    pub top_logprobs: Vec<TokenLogprob>,
}

/// A token with its logprob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// Its text, with U+FFFD for part of a character.
    pub token: String,
    /// Its value.
    pub logprob: f32,
    /// Its exact bytes.
    pub bytes: Vec<u8>,
}

/// The `logprobs` of a chat completion's choice, or of one streamed chunk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChatLogprobs {
    /// An entry for each token.
    pub content: Vec<TokenLogprobs>,
}

/// The `logprobs` of a legacy completion's choice. Each list has an entry for each token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompletionLogprobs {
    /// Their texts.
    pub tokens: Vec<String>,
    /// Their values. The first token of an echoed prompt has none.
    pub token_logprobs: Vec<Option<f32>>,
    /// The values of the likeliest tokens, and of the token itself, by their texts.
    pub top_logprobs: Vec<Option<Map<String, Value>>>,
    /// How many characters the tokens before have.
    pub text_offset: Vec<usize>,
    /// How many all of them have.
    #[serde(skip)]
    characters: usize,
}

impl TokenLogprob {
    fn new((id, logprob): (u32, f32), vocabulary: &dyn Vocabulary) -> Self {
        let bytes = vocabulary.token_bytes(id).unwrap_or_default();
        Self {
            token: String::from_utf8_lossy(bytes).into(),
            logprob: finite(logprob),
            bytes: bytes.into(),
        }
    }
}

impl ChatLogprobs {
    /// Of some samples' logprobs, in order.
    pub fn new<'a>(
        logprobs: impl IntoIterator<Item = &'a Logprobs>,
        vocabulary: &dyn Vocabulary,
    ) -> Self {
        let entry = |logprobs: &Logprobs| TokenLogprobs {
            chosen: TokenLogprob::new((logprobs.token, logprobs.logprob), vocabulary),
            top_logprobs: logprobs
                .top
                .iter()
                .map(|&top| TokenLogprob::new(top, vocabulary))
                .collect(),
        };
        Self { content: logprobs.into_iter().map(entry).collect() }
    }
}

impl CompletionLogprobs {
    /// For a request with `echo`, give the prompt's first token as `unscored`, and its logprobs before the samples'.
    pub fn new<'a>(
        unscored: Option<u32>,
        logprobs: impl IntoIterator<Item = &'a Logprobs>,
        vocabulary: &dyn Vocabulary,
    ) -> Self {
        let mut all = Self::default();
        unscored
            .into_iter()
            .for_each(|id| all.push(TokenLogprob::new((id, 0.0), vocabulary), None));
        for TokenLogprobs { chosen, top_logprobs } in
            ChatLogprobs::new(logprobs, vocabulary).content
        {
            let mut top = Map::new();
            for rival in top_logprobs.iter().chain([&chosen]) {
                top.entry(&rival.token).or_insert(rival.logprob.into());
            }
            all.push(chosen, Some(top));
        }
        all
    }

    fn push(&mut self, token: TokenLogprob, top: Option<Map<String, Value>>) {
        self.text_offset.push(self.characters);
        // A character counts for the token in which it starts.
        self.characters += token.bytes.iter().filter(|byte| !matches!(byte, 0x80..0xC0)).count();
        self.token_logprobs.push(top.as_ref().map(|_| token.logprob));
        self.tokens.push(token.token);
        self.top_logprobs.push(top);
    }
}

/// A chat completion's `finish_reason`: `"stop"`, `"length"` or `"tool_calls"`.
pub fn finish_reason(reason: &FinishReason, message: &Message) -> &'static str {
    if reason.is_length() || message.tool_calls.is_empty() { reason.as_str() } else { "tool_calls" }
}
