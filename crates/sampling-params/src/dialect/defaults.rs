//! What a model's `generation_config.json` gives to a request in another dialect.

use super::deferred::Deferred;
use crate::{Dialect, Layer, SamplingParams, Stage, Warning};

/// All that vLLM takes from the file.
#[rustfmt::skip]
const TAKEN_BY_VLLM: &[&str] = &[
    "max_tokens", "min_p", "repetition_penalty", "stop_token_ids", "temperature", "top_k", "top_p",
];

impl Layer {
    pub(super) fn give_way_to(&mut self, request: Dialect) {
        if self.dialect != Dialect::Hf || matches!(request, Dialect::Native | Dialect::Hf) {
            return;
        }
        (self.implied, self.deferred.samples_by_default) = Default::default();
        if !matches!(request, Dialect::OpenAi | Dialect::Aphrodite | Dialect::Aphrodite06) {
            return;
        }
        let (dropped, deferred) =
            (self.stated.keep_only(TAKEN_BY_VLLM), std::mem::take(&mut self.deferred));
        let Deferred { unread_penalties: [frequency, presence], min_length, max_length, .. } =
            deferred;
        (self.stated.frequency_penalty, self.stated.presence_penalty) = (frequency, presence);
        let lengths = [("min_length", min_length.is_some()), ("max_length", max_length.is_some())];
        let keys = switched_on(&dropped).into_iter().chain(lengths).filter(|&(_, is_on)| is_on);
        let reason = "vLLM does not take it from a generation_config.json";
        self.warnings.extend(keys.map(|(key, _)| Warning::no_effect(key, reason)));
    }
}

/// The keys of the file that change sampling, by its names, and whether each is on.
fn switched_on(params: &SamplingParams) -> Vec<(&'static str, bool)> {
    fn has_any<T>(list: &Option<Vec<T>>) -> bool {
        list.iter().flatten().next().is_some()
    }
    let values = params.filled();
    let stages =
        Stage::DEFAULT_ORDER.iter().map(|&stage| (stage.name(), params.step(stage).is_some()));
    let others = [
        ("suppress_tokens", has_any(&params.banned_token_ids)),
        ("begin_suppress_tokens", has_any(&params.begin_banned_token_ids)),
        ("bad_words_ids", has_any(&params.bad_words_ids)),
        (
            "sequence_bias",
            has_any(&params.sequence_bias) || params.logit_bias.iter().flatten().next().is_some(),
        ),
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
