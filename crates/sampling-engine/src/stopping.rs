//! When a sequence ends.

use std::fmt;

use sampling_params::{ParamsError, SamplingParams};

/// Why a sequence ended. A stop token wins over a limit that is reached with it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FinishReason {
    /// This one of `stop_token_ids`, which is the last token of the output.
    StopToken(u32),
    /// The output reached `max_tokens`.
    MaxTokens,
    /// The prompt and output together reached `max_total_tokens`.
    MaxTotalTokens,
}

impl FinishReason {
    /// `"stop"` or `"length"`, as in OpenAI's API.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::StopToken(_) => "stop",
            Self::MaxTokens | Self::MaxTotalTokens => "length",
        }
    }
}

impl fmt::Display for FinishReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StopToken(token) => write!(f, "stop token {token}"),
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
}

impl StopRules {
    pub(crate) fn new(params: &SamplingParams, prompt_len: usize) -> Result<Self, ParamsError> {
        let max_total_tokens = params.max_total_tokens.unwrap_or(usize::MAX);
        if max_total_tokens <= prompt_len {
            let expected = format!("more than the {prompt_len} tokens of the prompt");
            return Err(ParamsError::invalid("max_total_tokens", max_total_tokens, expected));
        }
        let mut tokens = params.stop_token_ids.clone().unwrap_or_default();
        tokens.sort_unstable();
        Ok(Self {
            tokens,
            ignores_tokens: params.ignore_eos.unwrap_or(false),
            min_tokens: params.min_tokens.unwrap_or(0),
            min_total_tokens: params.min_total_tokens.unwrap_or(0),
            max_tokens: params.max_tokens.unwrap_or(usize::MAX),
            max_total_tokens,
        })
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn is_stop_token(&self, token: u32) -> bool {
        self.tokens.binary_search(&token).is_ok()
    }

    /// Whether stop tokens cannot be drawn yet.
    pub(crate) fn is_too_short(&self, output_len: usize, total_len: usize) -> bool {
        output_len < self.min_tokens || total_len < self.min_total_tokens
    }

    /// Whether a sequence ends with `token`. The lengths include it.
    pub(crate) fn check(
        &self,
        token: u32,
        output_len: usize,
        total_len: usize,
    ) -> Option<FinishReason> {
        if !self.ignores_tokens && self.is_stop_token(token) {
            return Some(FinishReason::StopToken(token));
        }
        self.limit_reached(output_len, total_len)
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
        } else {
            None
        }
    }
}
