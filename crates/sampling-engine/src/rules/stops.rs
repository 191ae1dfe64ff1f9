//! When a sequence ends.

use std::fmt;

use sampling_params::plan::Filled;
use sampling_params::{ParamsError, RepetitionDetection, SamplingParams, require};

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
    /// A [`Stopper`](crate::Stopper)'s own reason.
    Custom(String),
    /// The output reached `max_tokens`.
    MaxTokens,
    /// The prompt and output together reached `max_total_tokens`.
    MaxTotalTokens,
    /// The prompt and output together filled the sampler's
    /// [context](crate::SamplerBuilder::context_length).
    ContextLength,
    /// The output ended with copies of one pattern, as `repetition_detection` describes.
    Repetition,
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
            Self::Repetition => f.write_str("repetition"),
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
    limits: Filled,
    repetition: Option<RepetitionDetection>,
    context_length: usize,
}

impl StopRules {
    pub(crate) fn new(params: &SamplingParams, context_length: usize) -> Self {
        let mut tokens = params.stop_token_ids.clone().unwrap_or_default();
        tokens.sort_unstable();
        tokens.dedup();
        let ignores_tokens = params.ignore_eos == Some(true);
        Self {
            tokens,
            ignores_tokens,
            limits: params.filled(),
            repetition: params.repetition_detection,
            context_length,
        }
    }

    /// Refuses a prompt that leaves no room for a token.
    pub(crate) fn check_prompt(&self, length: usize) -> Result<(), ParamsError> {
        let most = self.limits.max_total_tokens;
        require!(
            most > length,
            "max_total_tokens",
            most,
            "more than the {length} tokens of the prompt"
        );
        // A position is a 32-bit word of the noise's counter.
        let context = self.context_length.min(u32::MAX as usize);
        require!(
            context > length,
            "the prompt's length",
            length,
            "below the context length, {context}"
        );
        Ok(())
    }

    pub(crate) fn watches_for_loops(&self) -> bool {
        self.limits.early_stop_window > 0
    }

    /// A model that is sure of token after token is as a rule repeating itself. `probabilities` has
    /// the newest first.
    pub(crate) fn is_loop(&self, probabilities: impl Iterator<Item = Option<f32>>) -> bool {
        let mut run = probabilities.take_while(|&it| it > Some(self.limits.early_stop_threshold));
        self.watches_for_loops() && run.nth(self.limits.early_stop_window - 1).is_some()
    }

    /// Whether `output` and then `token` end with enough copies of one pattern.
    #[inline]
    pub(crate) fn is_repetition(&self, output: &[u32], token: u32) -> bool {
        let Some(rule) = self
            .repetition
            .filter(|rule| rule.max_pattern_size > 0 && output.len() + 1 >= self.limits.min_tokens)
        else {
            return false;
        };
        let length = output.len() + 1;
        (rule.min_pattern_size.max(1)..=rule.max_pattern_size.min(length / rule.min_count)).any(
            |size| {
                let copies = &output[length - size * rule.min_count..];
                output[output.len() - size] == token
                    && copies[size..].iter().rev().eq(copies[..copies.len() - size].iter().rev())
            },
        )
    }

    /// The longest output after a prompt that has been checked, if anything limits it.
    pub(crate) fn longest_output(&self, prompt_len: usize) -> Option<usize> {
        let (most, total) =
            (self.limits.max_tokens, self.limits.max_total_tokens.min(self.context_length));
        (most.min(total) < usize::MAX).then(|| most.min(total - prompt_len))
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
        output_len < self.limits.min_tokens || total_len < self.limits.min_total_tokens
    }

    /// The limit that an output, or a whole sequence, of this many tokens has reached.
    pub(crate) fn limit_reached(&self, output: usize, total: usize) -> Option<FinishReason> {
        if output >= self.limits.max_tokens {
            Some(FinishReason::MaxTokens)
        } else if total >= self.limits.max_total_tokens {
            Some(FinishReason::MaxTotalTokens)
        } else if total >= self.context_length {
            Some(FinishReason::ContextLength)
        } else {
            None
        }
    }
}
