//! What a model's `generation_config.json` gives to a request in another dialect.

use crate::{Dialect, Layer, SamplingParams, Stage, Warning};

/// The native parameters that vLLM takes from a `generation_config.json`. It takes the frequency
/// and presence penalties too, which a layer keeps among its deferred keys.
#[rustfmt::skip]
const TAKEN_BY_VLLM: &[&str] = &[
    "max_tokens", "min_p", "repetition_penalty", "stop_token_ids", "temperature", "top_k", "top_p",
];

impl Layer {
    /// If this layer is a `generation_config.json`, reduces it to what applies under a request in
    /// the dialect `request`.
    ///
    /// Another engine has defaults of its own, so those of transformers go. vLLM and Aphrodite also
    /// take only some of the file's values.
    pub(super) fn give_way_to(&mut self, request: Dialect) {
        if self.dialect != Dialect::Hf || matches!(request, Dialect::Native | Dialect::Hf) {
            return;
        }
        self.implied = SamplingParams::default();
        self.deferred.samples_by_default = None;
        if matches!(request, Dialect::OpenAi | Dialect::Aphrodite | Dialect::Aphrodite06) {
            self.keep_what_vllm_takes();
        }
    }

    /// Drops the settings that vLLM does not take from a `generation_config.json`, with a warning
    /// for each one that is on.
    fn keep_what_vllm_takes(&mut self) {
        let dropped = self.stated.keep_only(TAKEN_BY_VLLM);
        let deferred = std::mem::take(&mut self.deferred);
        self.stated.frequency_penalty = deferred.unread_frequency_penalty;
        self.stated.presence_penalty = deferred.unread_presence_penalty;
        let lengths = [
            ("min_length", deferred.min_length.is_some()),
            ("max_length", deferred.max_length.is_some()),
        ];
        let reason = "vLLM does not take it from a generation_config.json";
        for (key, is_on) in switched_on(&dropped).into_iter().chain(lengths) {
            if is_on {
                self.warnings.push(Warning::no_effect(key, reason));
            }
        }
    }
}

/// Lists the settings of a `generation_config.json` that change sampling, each with whether it is
/// on in `params`. A stage is listed by its native name, and any other setting by the file's key.
fn switched_on(params: &SamplingParams) -> Vec<(&'static str, bool)> {
    fn has_any<T>(list: &Option<Vec<T>>) -> bool {
        list.as_ref().is_some_and(|list| !list.is_empty())
    }
    let values = params.filled();
    let stages =
        Stage::DEFAULT_ORDER.iter().map(|&stage| (stage.name(), params.step(stage).is_some()));
    // The entries of `sequence_bias` for single tokens have been moved to `logit_bias`.
    let has_token_bias = params.logit_bias.as_ref().is_some_and(|biases| !biases.is_empty());
    let others = [
        ("suppress_tokens", has_any(&params.banned_token_ids)),
        ("begin_suppress_tokens", has_any(&params.begin_banned_token_ids)),
        ("bad_words_ids", has_any(&params.bad_words_ids)),
        ("sequence_bias", has_any(&params.sequence_bias) || has_token_bias),
        ("forced_bos_token_id", params.forced_first_token_id.is_some()),
        ("forced_eos_token_id", params.forced_last_token_id.is_some()),
        ("no_repeat_ngram_size", values.no_repeat_ngram_size > 0),
        ("encoder_no_repeat_ngram_size", values.encoder_no_repeat_ngram_size > 0),
        ("encoder_repetition_penalty", values.encoder_repetition_penalty != 1.0),
        ("exponential_decay_length_penalty", params.exponential_decay_length_penalty.is_some()),
        ("guidance_scale", values.guidance_scale != 1.0),
        ("remove_invalid_values", params.remove_invalid_values == Some(true)),
        ("return_timestamps", params.return_timestamps == Some(true)),
        ("watermarking_config", params.watermarking_config.is_some()),
        ("min_new_tokens", values.min_tokens > 0),
        ("num_beams", params.beams().is_some()),
        ("num_return_sequences", values.n > 1),
        ("stop_strings", has_any(&params.stop)),
        ("seed", params.seed.is_some()),
    ];
    stages.chain(others).collect()
}
