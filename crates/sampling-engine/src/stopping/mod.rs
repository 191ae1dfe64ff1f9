//! When a sequence ends.

mod stopper;
mod strings;

use std::fmt;

use sampling_params::{ParamsError, SamplingParams};

pub(crate) use stopper::LoopStopper;
pub use stopper::{Progress, Stopper};
pub(crate) use strings::StopStrings;

/// Why a sequence ended. If several hold at once, the first of these is reported.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FinishReason {
    /// This one of `stop_token_ids`, which is the last token of the output.
    StopToken(u32),
    /// This one of `stop`.
    StopString(String),
    /// The grammar, or a [`Constraint`](crate::Constraint), is complete and allows nothing more.
    Grammar,
    /// The last `early_stop_window` tokens were all near-certain.
    Loop,
    /// A [`Stopper`]'s own reason.
    Custom(String),
    /// The output reached `max_tokens`.
    MaxTokens,
    /// The prompt and output together reached `max_total_tokens`.
    MaxTotalTokens,
    /// The prompt and output together filled the sampler's
    /// [context](crate::SamplerBuilder::context_length).
    ContextLength,
}

impl FinishReason {
    /// `"stop"` or `"length"`, as in OpenAI's API.
    pub fn as_str(&self) -> &'static str {
        if self.is_length() { "length" } else { "stop" }
    }

    pub(crate) fn is_length(&self) -> bool {
        matches!(self, Self::MaxTokens | Self::MaxTotalTokens | Self::ContextLength)
    }
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StopToken(token) => write!(f, "stop token {token}"),
            Self::StopString(text) => write!(f, "stop string {text:?}"),
            Self::Grammar => f.write_str("the grammar is complete"),
            Self::Loop => f.write_str("a loop of near-certain tokens"),
            Self::Custom(reason) => f.write_str(reason),
            Self::ContextLength => f.write_str("the context is full"),
            Self::MaxTokens => f.write_str("max_tokens reached"),
            Self::MaxTotalTokens => f.write_str("max_total_tokens reached"),
        }
    }
}

#[derive(Debug)]
pub(crate) struct StopRules {
    /// Ascending.
    tokens: Vec<u32>,
    ignores_tokens: bool,
    min_tokens: usize,
    min_total_tokens: usize,
    max_tokens: usize,
    max_total_tokens: usize,
    context_length: usize,
}

impl StopRules {
    pub(crate) fn new(params: &SamplingParams, context_length: usize) -> Self {
        let mut tokens = params.stop_token_ids.clone().unwrap_or_default();
        tokens.sort_unstable();
        tokens.dedup();
        Self {
            tokens,
            ignores_tokens: params.ignore_eos.unwrap_or(false),
            min_tokens: params.min_tokens.unwrap_or(0),
            min_total_tokens: params.min_total_tokens.unwrap_or(0),
            max_tokens: params.max_tokens.unwrap_or(usize::MAX),
            max_total_tokens: params.max_total_tokens.unwrap_or(usize::MAX),
            context_length,
        }
    }

    /// Refuses a prompt that leaves no room for a token.
    pub(crate) fn check_prompt(&self, length: usize) -> Result<(), ParamsError> {
        if self.max_total_tokens <= length {
            let expected = format!("more than the {length} tokens of the prompt");
            return Err(ParamsError::invalid("max_total_tokens", self.max_total_tokens, expected));
        }
        // A position is a 32-bit word of the noise's counter.
        let context = self.context_length.min(u32::MAX as usize);
        if context <= length {
            let expected = format!("below the context length, {context}");
            return Err(ParamsError::invalid("the prompt's length", length, expected));
        }
        Ok(())
    }

    /// The longest output after a prompt that has been checked, if anything limits it.
    pub(crate) fn longest_output(&self, prompt_len: usize) -> Option<usize> {
        let total = self.max_total_tokens.min(self.context_length);
        (self.max_tokens.min(total) < usize::MAX).then(|| self.max_tokens.min(total - prompt_len))
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The stop tokens, unless they are ignored.
    pub(crate) fn ending_tokens(&self) -> &[u32] {
        if self.ignores_tokens { &[] } else { &self.tokens }
    }

    pub(crate) fn is_stop_token(&self, token: u32) -> bool {
        self.tokens.binary_search(&token).is_ok()
    }

    pub(crate) fn ends_with(&self, token: u32) -> bool {
        !self.ignores_tokens && self.is_stop_token(token)
    }

    /// Whether the next token cannot be a stop token, or complete a stop string.
    pub(crate) fn is_too_short(&self, output_len: usize, total_len: usize) -> bool {
        output_len < self.min_tokens || total_len < self.min_total_tokens
    }

    pub(crate) fn limit_reached(
        &self,
        output_len: usize,
        total_len: usize,
    ) -> Option<FinishReason> {
        if output_len >= self.max_tokens {
            Some(FinishReason::MaxTokens)
        } else if total_len >= self.max_total_tokens {
            Some(FinishReason::MaxTotalTokens)
        } else if total_len >= self.context_length {
            Some(FinishReason::ContextLength)
        } else {
            None
        }
    }
}
