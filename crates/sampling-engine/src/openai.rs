//! The shapes of OpenAI's responses that come from the sampler, as serde types.
//!
//! JSON has no −∞, so a token that was removed has a logprob of −9999.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::sequence::logprobs::finite;
use crate::{FinishReason, Logprobs, Message, ToolCall, Vocabulary};

/// One token of a chat completion's `logprobs.content`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The token that is at this position.
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    /// The likeliest tokens at this position, best first.
    pub top_logprobs: Vec<TokenLogprob>,
}

/// A token with its logprob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token's text, with U+FFFD in place of any incomplete character.
    pub token: String,
    /// The natural logarithm of the token's probability, or −9999 if the token was removed.
    pub logprob: f32,
    /// The token's exact bytes.
    pub bytes: Vec<u8>,
}

/// The `logprobs` of a chat completion's choice, or of one streamed chunk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChatLogprobs {
    /// One entry for each token, in order.
    pub content: Vec<TokenLogprobs>,
}

/// The `logprobs` of a legacy completion's choice. Each list has an entry for each token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompletionLogprobs {
    /// The text of each token.
    pub tokens: Vec<String>,
    /// The logprob of each token. The first token of an echoed prompt has none.
    pub token_logprobs: Vec<Option<f32>>,
    /// For each position, the logprobs of the likeliest tokens and of the token itself, keyed by
    /// their texts.
    pub top_logprobs: Vec<Option<Map<String, Value>>>,
    /// For each token, the number of characters in the tokens before it.
    pub text_offset: Vec<usize>,
    /// The number of characters in all the tokens so far, which is the next token's offset.
    #[serde(skip)]
    characters: usize,
}

impl TokenLogprob {
    fn new(id: u32, logprob: f32, vocabulary: &dyn Vocabulary) -> Self {
        let bytes = vocabulary.token_bytes(id).unwrap_or_default();
        Self {
            token: String::from_utf8_lossy(bytes).into(),
            logprob: finite(logprob),
            bytes: bytes.into(),
        }
    }
}

impl ChatLogprobs {
    /// Converts the logprobs of consecutive samples.
    pub fn new<'a>(
        logprobs: impl IntoIterator<Item = &'a Logprobs>,
        vocabulary: &dyn Vocabulary,
    ) -> Self {
        let entry = |logprobs: &Logprobs| TokenLogprobs {
            chosen: TokenLogprob::new(logprobs.token, logprobs.logprob, vocabulary),
            top_logprobs: logprobs
                .top
                .iter()
                .map(|&(id, logprob)| TokenLogprob::new(id, logprob, vocabulary))
                .collect(),
        };
        Self { content: logprobs.into_iter().map(entry).collect() }
    }
}

impl CompletionLogprobs {
    /// Converts the logprobs of consecutive tokens.
    ///
    /// For a request with `echo`, give the prompt's first token as `unscored`, and put the logprobs
    /// of the rest of the prompt before those of the samples.
    pub fn new<'a>(
        unscored: Option<u32>,
        logprobs: impl IntoIterator<Item = &'a Logprobs>,
        vocabulary: &dyn Vocabulary,
    ) -> Self {
        let mut all = Self::default();
        if let Some(id) = unscored {
            all.push(TokenLogprob::new(id, 0.0, vocabulary), None);
        }
        let scored = ChatLogprobs::new(logprobs, vocabulary).content;
        for TokenLogprobs { chosen, top_logprobs } in scored {
            // Two tokens can have the same text. The likelier one comes first, and keeps the key.
            let mut top = Map::new();
            for rival in top_logprobs.iter().chain([&chosen]) {
                top.entry(&rival.token).or_insert(rival.logprob.into());
            }
            all.push(chosen, Some(top));
        }
        all
    }

    /// Appends a token to every list. A token without `top` is unscored, and its logprob is unused.
    fn push(&mut self, token: TokenLogprob, top: Option<Map<String, Value>>) {
        self.text_offset.push(self.characters);
        // A character counts for the token in which it starts, so UTF-8's continuation bytes are
        // left out.
        self.characters += token.bytes.iter().filter(|byte| !matches!(byte, 0x80..0xC0)).count();
        self.token_logprobs.push(top.as_ref().map(|_| token.logprob));
        self.tokens.push(token.token);
        self.top_logprobs.push(top);
    }
}

/// Returns a chat completion's `finish_reason`: `"stop"`, `"length"` or `"tool_calls"`. It is the last of those only if
/// the message has calls, every one of them is whole, and `tool_choice` did not name the function.
pub fn finish_reason(reason: &FinishReason, message: &Message) -> &'static str {
    let calls = &message.tool_calls;
    let has_calls =
        !calls.is_empty() && calls.iter().all(ToolCall::is_whole) && !message.is_call_named;
    if has_calls && !reason.is_length() { "tool_calls" } else { reason.as_str() }
}
