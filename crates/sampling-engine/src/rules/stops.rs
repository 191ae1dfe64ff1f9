//! The reasons for which a sequence ends, and the rules that check its stop tokens, length limits and repetition.

use std::fmt;

use sampling_params::plan::Filled;
use sampling_params::{ParamsError, RepetitionDetection, SamplingParams, require};

/// How many draws banned strings can discard for each token that the length limits allow, and how many more besides. The
/// second lets a very short output try enough tokens.
const DISCARDS_PER_TOKEN: usize = 3;
const FURTHER_DISCARDS: usize = 32;

/// Why a sequence ended. If several reasons hold at once, the one that is listed first here is reported.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The output ended with this token of `stop_token_ids`, which stays as its last token.
    StopToken(u32),
    /// The output's text reached this string of `stop`.
    StopString(String),
    /// The grammar, or a [`Constraint`](crate::Constraint), is complete and allows nothing more.
    Grammar,
    /// The last `early_stop_window` tokens were all near-certain.
    Loop,
    /// A [`Stopper`](crate::Stopper) ended the sequence, and gave this reason.
    Custom(String),
    /// The output reached `max_tokens`, or banned strings have discarded all the draws that this limit allows.
    MaxTokens,
    /// The prompt and output together reached `max_total_tokens`.
    MaxTotalTokens,
    /// The prompt and output together filled the sampler's
    /// [context](crate::SamplerBuilder::context_length), or the negative prompt and the output did.
    ContextLength,
    /// The output ended with copies of one pattern, as `repetition_detection` describes. A repetition in the
    /// thinking ends only the thinking.
    Repetition,
}

impl FinishReason {
    /// Returns `"stop"` or `"length"`, as in OpenAI's API.
    pub fn as_str(&self) -> &'static str {
        if self.is_length() { "length" } else { "stop" }
    }

    /// Whether a length limit cut the output short.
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

/// The compiled form of a request's stop tokens, length limits, and tests for loops and repetition.
#[derive(Debug)]
pub(crate) struct StopRules {
    /// The distinct stop tokens, in ascending order.
    tokens: Vec<u32>,
    /// Whether `ignore_eos` lets the output go on after a stop token.
    ignores_tokens: bool,
    /// The request's numeric settings with their defaults. A maximum length that is not set is `usize::MAX`.
    limits: Filled,
    repetition: Option<RepetitionDetection>,
    /// The sampler's own limit on the prompt and output together, or `usize::MAX` if it has none.
    context_length: usize,
    /// The most tokens that fit the context after the negative prompt, or `usize::MAX` if the request has none.
    room_after_negative_prompt: usize,
}

impl StopRules {
    pub(crate) fn new(params: &SamplingParams, context_length: usize) -> Self {
        let mut tokens = params.stop_token_ids.clone().unwrap_or_default();
        tokens.sort_unstable();
        tokens.dedup();
        Self {
            tokens,
            ignores_tokens: params.ignore_eos == Some(true),
            limits: params.filled(),
            repetition: params.repetition_detection,
            context_length,
            room_after_negative_prompt: usize::MAX,
        }
    }

    /// Makes the output fit the context after a negative prompt of `length` tokens too, and refuses one that leaves no
    /// room. `field` is the parameter that it came from.
    pub(crate) fn share_context_with(
        &mut self,
        field: &str,
        length: usize,
    ) -> Result<(), ParamsError> {
        let context = self.context_length;
        require!(
            context > length,
            &format!("the number of tokens in {field}"),
            length,
            "below the context length, {context}"
        );
        if context < usize::MAX {
            self.room_after_negative_prompt = context - length;
        }
        Ok(())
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
        // A position must fit in 32 bits, because it is one word of the counter from which the noise is made.
        let context = self.context_length.min(u32::MAX as usize);
        require!(
            context > length,
            "the number of tokens in prompt",
            length,
            "below the context length, {context}"
        );
        Ok(())
    }

    /// Whether [`Self::is_loop`] is on, so that each draw has to report its token's probability.
    pub(crate) fn watches_for_loops(&self) -> bool {
        self.limits.early_stop_window > 0
    }

    /// Whether each of the last `early_stop_window` tokens had a probability above `early_stop_threshold`. A model that
    /// is sure of token after token is usually repeating itself.
    ///
    /// `probabilities` has the newest token first. A token whose probability is not known breaks the run.
    pub(crate) fn is_loop(&self, probabilities: impl Iterator<Item = Option<f32>>) -> bool {
        if !self.watches_for_loops() {
            return false;
        }
        let window = self.limits.early_stop_window;
        let threshold = self.limits.early_stop_threshold;
        let is_sure = |probability: &Option<f32>| probability.is_some_and(|p| p > threshold);
        probabilities.take(window).take_while(is_sure).count() == window
    }

    pub(crate) fn watches_for_repetition(&self) -> bool {
        self.repetition.is_some_and(|rule| rule.max_pattern_size > 0)
    }

    /// Whether `output` and then `token` end with as many copies of one pattern as `repetition_detection` asks for. An
    /// output that is shorter than `min_tokens` never does.
    #[inline]
    pub(crate) fn is_repetition(&self, output: &[u32], token: u32) -> bool {
        let Some(rule) = self.repetition else { return false };
        let length = output.len() + 1;
        if rule.max_pattern_size == 0 || length < self.limits.min_tokens {
            return false;
        }
        let smallest = rule.min_pattern_size.max(1);
        let largest = rule.max_pattern_size.min(length / rule.min_count);
        (smallest..=largest).any(|size| ends_with_copies(output, token, size, rule.min_count))
    }

    /// Returns the most tokens that can follow a prompt of this length, or `None` if nothing limits them. The prompt
    /// must have passed [`Self::check_prompt`].
    pub(crate) fn longest_output(&self, prompt_len: usize) -> Option<usize> {
        let max_output = self.limits.max_tokens.min(self.room_after_negative_prompt);
        let max_total = self.limits.max_total_tokens.min(self.context_length);
        if max_output == usize::MAX && max_total == usize::MAX {
            return None;
        }
        Some(max_output.min(max_total - prompt_len))
    }

    /// Returns how many draws banned strings can discard after a prompt of this length. Each draw takes a pass of the
    /// model, which the length limits are there to bound.
    pub(crate) fn most_discards(&self, prompt_len: usize) -> usize {
        let longest = self.longest_output(prompt_len).unwrap_or(usize::MAX);
        longest.saturating_mul(DISCARDS_PER_TOKEN).saturating_add(FURTHER_DISCARDS)
    }

    /// Returns the length limit that ends an output with this many discarded draws, if they are too many.
    pub(crate) fn limit_reached_by_discards(
        &self,
        discarded: usize,
        prompt_len: usize,
    ) -> Option<FinishReason> {
        if discarded < self.most_discards(prompt_len) {
            return None;
        }
        let longest = self.longest_output(prompt_len)?;
        self.limit_reached(longest, prompt_len + longest)
    }

    /// Returns the stop tokens in ascending order, even if `ignore_eos` is set.
    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Returns the tokens that end the sequence: the stop tokens, or none if `ignore_eos` is set.
    pub(crate) fn ending_tokens(&self) -> &[u32] {
        if self.ignores_tokens { &[] } else { &self.tokens }
    }

    /// Whether `token` is one of the stop tokens, even if `ignore_eos` is set.
    pub(crate) fn is_stop_token(&self, token: u32) -> bool {
        self.tokens.binary_search(&token).is_ok()
    }

    /// Whether `token` ends the sequence, which a stop token does unless `ignore_eos` is set.
    pub(crate) fn ends_with(&self, token: u32) -> bool {
        !self.ignores_tokens && self.is_stop_token(token)
    }

    /// Whether an output, or a whole sequence, of this many tokens is below its minimum length. The next draw then has
    /// the stop tokens banned, and a stop string that it completes is ignored.
    pub(crate) fn is_too_short(&self, output_len: usize, total_len: usize) -> bool {
        output_len < self.limits.min_tokens || total_len < self.limits.min_total_tokens
    }

    /// Returns the limit that an output, or a whole sequence, of this many tokens has reached.
    pub(crate) fn limit_reached(
        &self,
        output_len: usize,
        total_len: usize,
    ) -> Option<FinishReason> {
        if output_len >= self.limits.max_tokens {
            Some(FinishReason::MaxTokens)
        } else if total_len >= self.limits.max_total_tokens {
            Some(FinishReason::MaxTotalTokens)
        } else if total_len >= self.context_length || output_len >= self.room_after_negative_prompt
        {
            Some(FinishReason::ContextLength)
        } else {
            None
        }
    }
}

/// Whether `output` and then `token` end with `count` copies of a pattern of `size` tokens. `count` is at least 2, and
/// there are enough tokens for that many copies.
///
/// A stretch consists of such copies if each of its tokens equals the one `size` places before it. The comparison
/// starts at the newest token, and ends at the first difference.
#[inline]
fn ends_with_copies(output: &[u32], token: u32, size: usize, count: usize) -> bool {
    if output[output.len() - size] != token {
        return false;
    }
    // The stretch is one token short of the copies, because `token` is not in `output`.
    let stretch = &output[output.len() + 1 - size * count..];
    let later = &stretch[size..];
    let earlier = &stretch[..stretch.len() - size];
    later.iter().rev().eq(earlier.iter().rev())
}
