//! The limits that a sampler's operator puts on each request, and the settings that the operator decides for it.

use sampling_params::{LogprobsMode, ParamsError, SamplingParams, TopCount, Warning};

use crate::cost::Cost;
use crate::grammar::Budget;

/// How many times `max_stop_bytes` a request's banned strings can have together.
const BANNED_BYTES_PER_STOP_BYTE: usize = 16;

/// A sampler's limits and overrides, which [`SamplerBuilder`](crate::SamplerBuilder) sets. A limit of `usize::MAX` is
/// no limit.
#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub(crate) max_n: usize,
    pub(crate) max_best_of: usize,
    pub(crate) max_beam_width: usize,
    /// The most tokens that `logprobs`, `prompt_logprobs` or `logprob_token_ids` can list at one position.
    pub(crate) max_logprobs: usize,
    pub(crate) max_top_k: usize,
    /// The most entries in each list of ids, biases or stop strings. It also limits the bytes of `bad_words` and of
    /// `negative_prompt`.
    pub(crate) max_list_len: usize,
    /// The most bytes in the stop strings together, in the grammar's triggers together, and in each marker of the
    /// thinking.
    pub(crate) max_stop_bytes: usize,
    /// The most bytes in the source of a grammar, and in `tools`.
    pub(crate) max_grammar_bytes: usize,
    /// The most entries in `bad_words`, each of which has to be tokenised.
    pub(crate) max_bad_words: usize,
    /// The most candidates that one step of a beam search can weigh. Each stop token adds candidates to every beam, so
    /// this limits the stop tokens of a search.
    pub(crate) max_beam_candidates: usize,
    /// The most that all of a request's settings can cost together.
    pub(crate) max_cost: Cost,
    /// The limits on the work and memory that one grammar can take.
    pub(crate) grammar_budget: Budget,
    /// How many compiled grammars are kept for later requests.
    pub(crate) grammar_cache: usize,
    /// About how many bytes the cached grammars can hold together.
    pub(crate) grammar_cache_bytes: usize,
    /// The most tokens in a sequence's prompt and output together.
    pub(crate) context_length: usize,
    /// The mode of a request that names none.
    pub(crate) logprobs_mode: LogprobsMode,
    /// Whether every request but a beam search is made greedy.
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
            max_cost: Cost::UNLIMITED,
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
    /// Returns this policy with the limits for requests from strangers, which bound what one request can cost.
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
            max_cost: Cost::UNTRUSTED,
            grammar_budget: Budget::UNTRUSTED,
            ..self.clone()
        }
    }

    /// Checks `params` against the limits, validates them, and returns them with the operator's overrides applied.
    pub(crate) fn admit(
        &self,
        params: &SamplingParams,
        vocab_size: usize,
        warnings: &mut Vec<Warning>,
    ) -> Result<SamplingParams, ParamsError> {
        // The sizes are checked first, so that an oversized request is refused before validation reads through it.
        self.check_lists(params)?;
        self.check_texts(params)?;
        params.validate()?;
        self.check_counts(params, vocab_size)?;

        let mut params = params.clone();
        let is_beam_search = params.beams().is_some();
        // Rescaling is defined on raw logprobs, and a beam search can report only raw values.
        let is_rescaled = params.temp_scaled_logprobs == Some(true)
            || params.top_p_normalized_logprobs == Some(true);
        let takes_default_mode = !is_rescaled && (!is_beam_search || self.logprobs_mode.is_raw());
        if takes_default_mode && params.logprobs_mode.is_none() {
            params.logprobs_mode = Some(self.logprobs_mode);
        }
        if self.force_greedy && !is_beam_search {
            for setting in params.make_greedy(|_| true) {
                warnings.push(Warning::no_effect(setting, "this sampler always decodes greedily"));
            }
        }
        Ok(params)
    }

    /// Checks the settings that say how many samples, beams, tokens or logprobs the request wants.
    fn check_counts(&self, params: &SamplingParams, vocab_size: usize) -> Result<(), ParamsError> {
        check("n", params.n.unwrap_or(0), self.max_n)?;
        check("best_of", params.best_of.unwrap_or(0), self.max_best_of)?;
        check("beam_width", params.beam_width.unwrap_or(0), self.max_beam_width)?;
        check("top_k", params.top_k.unwrap_or(0), self.max_top_k)?;
        if let Some(answer) = &params.answer_settings {
            check("answer_settings.top_k", answer.values().top_k.unwrap_or(0), self.max_top_k)?;
        }
        self.check_top_count("logprobs", params.logprobs, vocab_size)?;
        self.check_top_count("prompt_logprobs", params.prompt_logprobs, vocab_size)?;
        let named_count = list_len(&params.logprob_token_ids);
        check("the length of logprob_token_ids", named_count, self.max_logprobs)
    }

    /// Checks how many of the likeliest tokens the setting `field` lists. Asking for them all counts as `vocab_size`.
    fn check_top_count(
        &self,
        field: &str,
        count: Option<TopCount>,
        vocab_size: usize,
    ) -> Result<(), ParamsError> {
        if let Some(TopCount::First(count)) = count {
            check(field, count, self.max_logprobs)
        } else if count.is_some() && vocab_size > self.max_logprobs {
            Err(past_limit(field, "-1 (every token)", self.max_logprobs))
        } else {
            Ok(())
        }
    }

    /// Checks the sizes that `max_list_len` limits.
    fn check_lists(&self, params: &SamplingParams) -> Result<(), ParamsError> {
        let logit_bias_len = params.logit_bias.as_ref().map_or(0, |biases| biases.len());
        let sequence_bias_ids =
            params.sequence_bias.iter().flatten().map(|(ids, _)| ids.len()).sum();
        let bad_word_ids = params.bad_words_ids.iter().flatten().map(Vec::len).sum();
        for (field, size) in [
            ("the length of allowed_token_ids", list_len(&params.allowed_token_ids)),
            ("the length of banned_token_ids", list_len(&params.banned_token_ids)),
            ("the length of begin_banned_token_ids", list_len(&params.begin_banned_token_ids)),
            ("the length of dry_breaker_ids", list_len(&params.dry_breaker_ids)),
            ("the length of logprob_token_ids", list_len(&params.logprob_token_ids)),
            ("the length of stop_token_ids", list_len(&params.stop_token_ids)),
            ("the length of logit_bias", logit_bias_len),
            ("the length of encoder_input_ids", list_len(&params.encoder_input_ids)),
            ("the length of negative_prompt_ids", list_len(&params.negative_prompt_ids)),
            ("the length of xtc_spared_ids", list_len(&params.xtc_spared_ids)),
            ("the number of bytes in negative_prompt", text_len(&params.negative_prompt)),
            ("the number of ids in sequence_bias", sequence_bias_ids),
            ("the length of stop", list_len(&params.stop)),
            ("the number of ids in bad_words_ids", bad_word_ids),
            ("the number of bytes in bad_words", total_bytes(&params.bad_words)),
        ] {
            check(field, size, self.max_list_len)?;
        }
        Ok(())
    }

    /// Checks the texts that have to be compiled, tokenised or searched for, and so have limits of their own.
    fn check_texts(&self, params: &SamplingParams) -> Result<(), ParamsError> {
        for grammar in params.grammars() {
            let field = format!("the number of bytes in {}", grammar.field());
            check(&field, grammar.bytes(), self.max_grammar_bytes)?;
        }
        check("the length of bad_words", list_len(&params.bad_words), self.max_bad_words)?;

        let tools_bytes = params.tools.as_ref().map_or(0, |tools| tools.as_str().len());
        check("the number of bytes in tools", tools_bytes, self.max_grammar_bytes)?;

        let trigger_bytes = total_bytes(&params.grammar_triggers);
        check("the number of bytes in grammar_triggers", trigger_bytes, self.max_stop_bytes)?;

        let banned_bytes = total_bytes(&params.banned_strings);
        let max_banned_bytes = self.max_stop_bytes.saturating_mul(BANNED_BYTES_PER_STOP_BYTE);
        check("the number of bytes in banned_strings", banned_bytes, max_banned_bytes)?;

        for (field, size) in [
            ("the number of bytes in reasoning_start", text_len(&params.reasoning_start)),
            ("the number of bytes in reasoning_end", text_len(&params.reasoning_end)),
            (
                "the number of bytes in thinking_budget_message",
                text_len(&params.thinking_budget_message),
            ),
            ("the number of bytes in stop", total_bytes(&params.stop)),
        ] {
            check(field, size, self.max_stop_bytes)?;
        }
        Ok(())
    }
}

/// Returns the number of entries in a list, or 0 if it is not set.
fn list_len<T>(list: &Option<Vec<T>>) -> usize {
    list.as_ref().map_or(0, Vec::len)
}

/// Returns the number of bytes in a text, or 0 if it is not set.
fn text_len(text: &Option<String>) -> usize {
    text.as_ref().map_or(0, String::len)
}

/// Returns the number of bytes in all the texts of a list, or 0 if it is not set.
fn total_bytes(texts: &Option<Vec<String>>) -> usize {
    texts.iter().flatten().map(String::len).sum()
}

/// Refuses a `count` that is above `limit`, with an error that names `field`.
fn check(field: &str, count: usize, limit: usize) -> Result<(), ParamsError> {
    if count > limit { Err(past_limit(field, count, limit)) } else { Ok(()) }
}

fn past_limit(field: &str, value: impl std::fmt::Display, limit: usize) -> ParamsError {
    ParamsError::invalid(field, value, format!("at most {limit}, this sampler's limit"))
}
