//! Counting the logprobs that a response has to hold, so that one request cannot fill the server's memory with them.
//!
//! The sampler's own budget does not cover these. It counts a prompt's logprobs for nothing and a token's for 8 bytes
//! each, whereas a response repeats the prompt's in each choice, and spells each token out.

use sampling_params::require;

use crate::{ParamsError, SamplingParams, TopCount};

/// The logprobs that one response holds so far, and the most that it may.
#[derive(Clone, Debug)]
pub(super) struct LogprobTally {
    /// The request's own key for the setting that asks for the logprobs.
    key: String,
    /// How many logprobs one token of a prompt has, and one of an output. Each is 0 if the request wants none.
    for_prompt_token: usize,
    for_output_token: usize,
    count: usize,
    limit: usize,
}

impl LogprobTally {
    pub(super) fn new(key: &str, params: &SamplingParams, vocab_size: usize, limit: usize) -> Self {
        let named = params.logprob_token_ids.as_ref().map_or(0, Vec::len);
        let width = |top: Option<TopCount>| 1 + named + top.map_or(0, |top| top.within(vocab_size));
        Self {
            key: key.to_owned(),
            for_prompt_token: if params.prompt_logprobs.is_some() {
                width(params.prompt_logprobs)
            } else {
                0
            },
            for_output_token: if params.wants_logprobs() { width(params.logprobs) } else { 0 },
            count: 0,
            limit,
        }
    }

    /// Counts the logprobs of this many more tokens of prompts and of outputs, and fails if they are past the limit.
    pub(super) fn add(
        &mut self,
        prompt_tokens: usize,
        output_tokens: usize,
    ) -> Result<(), ParamsError> {
        let of_prompts = prompt_tokens.saturating_mul(self.for_prompt_token);
        let of_outputs = output_tokens.saturating_mul(self.for_output_token);
        self.count = self.count.saturating_add(of_prompts).saturating_add(of_outputs);
        require!(
            self.count <= self.limit,
            &self.key,
            format_args!("asking for {} values or more in one response", self.count),
            "small enough for at most {}, this server's limit",
            self.limit
        );
        Ok(())
    }
}
