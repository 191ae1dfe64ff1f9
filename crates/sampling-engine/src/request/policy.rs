//! What the operator allows a request, and decides for it.

use sampling_params::{LogprobsMode, ParamsError, SamplingParams, TopCount, Warning};

use crate::grammar::Budget;

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub(crate) max_n: usize,
    pub(crate) max_best_of: usize,
    pub(crate) max_beam_width: usize,
    pub(crate) max_logprobs: usize,
    pub(crate) max_top_k: usize,
    pub(crate) max_list_len: usize,
    pub(crate) max_stop_bytes: usize,
    pub(crate) max_grammar_bytes: usize,
    pub(crate) max_bad_words: usize,
    /// Each stop token is one more candidate for every beam, and a step weighs at most this many.
    pub(crate) max_beam_candidates: usize,
    pub(crate) grammar_budget: Budget,
    pub(crate) grammar_cache: usize,
    pub(crate) grammar_cache_bytes: usize,
    pub(crate) context_length: usize,
    pub(crate) logprobs_mode: LogprobsMode,
    pub(crate) force_greedy: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_n: 1024,
            max_best_of: 1024,
            max_beam_width: 256,
            max_logprobs: usize::MAX,
            max_top_k: usize::MAX,
            max_list_len: 1 << 20,
            max_stop_bytes: 1 << 14,
            max_grammar_bytes: 1 << 20,
            max_bad_words: usize::MAX,
            max_beam_candidates: 1 << 19,
            grammar_budget: Budget::DEFAULT,
            grammar_cache: 64,
            grammar_cache_bytes: 256 << 20,
            context_length: usize::MAX,
            logprobs_mode: LogprobsMode::default(),
            force_greedy: false,
        }
    }
}

impl Policy {
    /// The same, with every limit that a request can reach set for one from a stranger.
    pub(crate) fn for_untrusted_requests(&self) -> Self {
        Self {
            max_n: 128,
            max_best_of: 128,
            max_beam_width: 32,
            max_logprobs: 256,
            max_list_len: 1 << 18,
            max_stop_bytes: 1 << 12,
            max_grammar_bytes: 1 << 18,
            max_bad_words: 4096,
            max_beam_candidates: 1 << 16,
            grammar_budget: Budget::UNTRUSTED,
            ..self.clone()
        }
    }

    /// The parameters that will run.
    pub(crate) fn admit(
        &self,
        params: &SamplingParams,
        vocab_size: usize,
        warnings: &mut Vec<Warning>,
    ) -> Result<SamplingParams, ParamsError> {
        self.check_lists(params)?;
        params.validate()?;
        self.check_counts(params, vocab_size)?;

        let mut params = params.clone();
        let is_rescaled =
            [params.temp_scaled_logprobs, params.top_p_normalized_logprobs].contains(&Some(true));
        if !is_rescaled && (params.beams().is_none() || self.logprobs_mode.is_raw()) {
            params.logprobs_mode.get_or_insert(self.logprobs_mode);
        }
        if self.force_greedy && params.beams().is_none() {
            let reason = "this sampler always decodes greedily";
            let unused = params.make_greedy(|_| true).into_iter();
            warnings.extend(unused.map(|key| Warning::no_effect(key, reason)));
        }
        Ok(params)
    }

    fn check_counts(&self, params: &SamplingParams, vocab_size: usize) -> Result<(), ParamsError> {
        for (field, count, limit) in [
            ("n", params.n, self.max_n),
            ("best_of", params.best_of, self.max_best_of),
            ("beam_width", params.beam_width, self.max_beam_width),
            ("top_k", params.top_k, self.max_top_k),
        ] {
            check(field, count, limit)?;
        }
        for (field, count) in
            [("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)]
        {
            match count {
                Some(TopCount::First(count)) => check(field, Some(count), self.max_logprobs)?,
                Some(_) if vocab_size > self.max_logprobs => {
                    return Err(past_limit(field, "-1 (every token)", self.max_logprobs));
                }
                _ => {}
            }
        }
        let named = params.logprob_token_ids.as_ref().map(Vec::len);
        check("the length of logprob_token_ids", named, self.max_logprobs)
    }

    fn check_lists(&self, params: &SamplingParams) -> Result<(), ParamsError> {
        let len = |ids: &Option<Vec<u32>>| ids.as_ref().map(Vec::len);
        let bytes =
            |texts: &Option<Vec<String>>| Some(texts.iter().flatten().map(String::len).sum());
        let word_ids = params.bad_words_ids.iter().flatten().map(Vec::len).sum();
        for (field, count) in [
            ("the length of allowed_token_ids", len(&params.allowed_token_ids)),
            ("the length of banned_token_ids", len(&params.banned_token_ids)),
            ("the length of begin_banned_token_ids", len(&params.begin_banned_token_ids)),
            ("the length of dry_breaker_ids", len(&params.dry_breaker_ids)),
            ("the length of logprob_token_ids", len(&params.logprob_token_ids)),
            ("the length of stop_token_ids", len(&params.stop_token_ids)),
            ("the length of logit_bias", params.logit_bias.as_ref().map(|biases| biases.len())),
            ("the length of encoder_input_ids", len(&params.encoder_input_ids)),
            ("the length of negative_prompt_ids", len(&params.negative_prompt_ids)),
            ("the length of xtc_spared_ids", len(&params.xtc_spared_ids)),
            (
                "the number of bytes in negative_prompt",
                params.negative_prompt.as_ref().map(String::len),
            ),
            (
                "the number of ids in sequence_bias",
                Some(params.sequence_bias.iter().flatten().map(|it| it.0.len()).sum()),
            ),
            ("the length of stop", params.stop.as_ref().map(Vec::len)),
            ("the number of ids in bad_words_ids", Some(word_ids)),
            ("the number of bytes in bad_words", bytes(&params.bad_words)),
        ] {
            check(field, count, self.max_list_len)?;
        }
        for grammar in params.grammars() {
            let field = format!("the number of bytes in {}", grammar.field());
            check(&field, Some(grammar.bytes()), self.max_grammar_bytes)?;
        }
        check(
            "the length of bad_words",
            params.bad_words.as_ref().map(Vec::len),
            self.max_bad_words,
        )?;
        check(
            "the number of bytes in tools",
            params.tools.as_ref().map(|tools| tools.as_str().len()),
            self.max_grammar_bytes,
        )?;
        check(
            "the number of bytes in grammar_triggers",
            bytes(&params.grammar_triggers),
            self.max_stop_bytes,
        )?;
        check(
            "the number of bytes in banned_strings",
            bytes(&params.banned_strings),
            self.max_stop_bytes.saturating_mul(16),
        )?;
        check(
            "the number of bytes in reasoning_start",
            params.reasoning_start.as_ref().map(String::len),
            self.max_stop_bytes,
        )?;
        let marker = params.reasoning_end.as_ref().map(String::len);
        check("the number of bytes in reasoning_end", marker, self.max_stop_bytes)?;
        check("the number of bytes in stop", bytes(&params.stop), self.max_stop_bytes)
    }
}

fn check(field: &str, count: Option<usize>, limit: usize) -> Result<(), ParamsError> {
    count.filter(|&it| it > limit).map_or(Ok(()), |count| Err(past_limit(field, count, limit)))
}

fn past_limit(field: &str, value: impl std::fmt::Display, limit: usize) -> ParamsError {
    ParamsError::invalid(field, value, format!("at most {limit}, this sampler's limit"))
}
