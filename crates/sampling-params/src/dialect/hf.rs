//! The `generation_config.json` of Hugging Face transformers.

use super::deferred::TRANSFORMERS_TOP_K;
use super::outputs;
use super::reader::{Reader, Setting, Unsupported};
use crate::Stage::{self, *};
use crate::document::value::Value;
use crate::{Layer, ParamsError, Warning, range};

#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, Temperature, TopNSigma, TopH, TopK, TopP, TopA, MinP, Tfs, TypicalP,
    EpsilonCutoff, EtaCutoff, Smoothing, Xtc,
];

#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "_commit_hash", "_original_object_hash", "assistant_confidence_threshold",
    "assistant_early_exit", "assistant_lookbehind", "attn_implementation", "cache_config",
    "cache_implementation", "chat_format", "compile_config", "decoder_start_token_id",
    "disable_compile", "generation_kwargs", "is_assistant", "low_memory", "max_matching_ngram_size",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "output_attentions",
    "output_hidden_states", "output_logits", "output_scores", "prefill_chunk_size",
    "prompt_lookup_num_tokens", "return_dict_in_generate", "return_legacy_cache",
    "target_lookbehind", "use_cache",
    // Speech models build their prompts from these.
    "alignment_heads", "assistant_token_id", "forced_decoder_ids", "is_multilingual", "lang_to_id",
    "prev_sot_token_id", "task_to_id", "user_token_id",
];

const UNSUPPORTED: &Unsupported = &[
    ("constraints", &[]),
    ("diversity_penalty", &[0.0]),
    ("dola_layers", &[]),
    ("force_words_ids", &[]),
    ("max_time", &[]),
    ("num_beam_groups", &[1.0]),
    ("penalty_alpha", &[0.0]),
    ("token_healing", &[]),
];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    let mut reader = Reader::new(settings, ORDER);
    reader.layer.implied.top_k = Some(TRANSFORMERS_TOP_K);
    reader.layer.deferred.samples_by_default = Some(false);
    reader.layer.deferred.drops_lone_stop_words = true;

    #[rustfmt::skip]
    reader.copy(&[
        "bad_words_ids", "epsilon_cutoff", "eta_cutoff", "min_p", "no_repeat_ngram_size",
        "repetition_penalty", "seed", "temperature", "top_h", "top_k", "top_p", "typical_p",
        "encoder_no_repeat_ngram_size", "encoder_repetition_penalty", "exponential_decay_length_penalty",
        "guidance_scale", "max_initial_timestamp_index", "negative_prompt_ids", "no_timestamps_token_id",
        "remove_invalid_values", "renormalize_logits", "return_timestamps", "watermarking_config",
    ])?;
    reader.rename("banned_token_ids", &["suppress_tokens"])?;
    reader.rename("begin_banned_token_ids", &["begin_suppress_tokens"])?;
    reader.rename("forced_first_token_id", &["forced_bos_token_id"])?;
    reader.rename("max_tokens", &["max_new_tokens"])?;
    reader.rename("min_tokens", &["min_new_tokens"])?;
    reader.copy(&["early_stopping", "length_penalty"])?;
    reader.rename("beam_width", &["num_beams"])?;
    reader.rename("n", &["num_return_sequences"])?;
    outputs::stop_strings(&mut reader, "stop_strings")?;
    reader.layer.deferred.do_sample = reader.read(&["do_sample"])?;
    reader.raise("min_length", 0);
    reader.layer.deferred.min_length = reader.read(&["min_length"])?.filter(|&length| length > 0);
    for (at, key) in ["frequency_penalty", "presence_penalty"].into_iter().enumerate() {
        reader.layer.deferred.unread_penalties[at] = reader.read(&[key])?;
        // transformers itself has no such key.
        reader.layer.keys.warned.extend(reader.layer.keys.used.pop());
    }

    if let Some(setting) = reader.take("max_length") {
        let length = setting.read().ok().filter(|&length: &usize| length > 0);
        let length = length.ok_or_else(|| setting.invalid(range::POSITIVE_COUNT.description))?;
        reader.layer.deferred.max_length = Some(length);
    }
    if let Some(setting) = reader.take("eos_token_id") {
        let is_id = |id: &Value| id.as_integer().is_none_or(|id| id >= 0);
        reader.layer.stated.stop_token_ids = match &setting.value {
            Value::List(ids) => Some(
                setting
                    .with(Value::List(ids.iter().filter(|id| is_id(id)).cloned().collect()))
                    .read()?,
            ),
            id => is_id(id).then(|| one_or_more_ids(&setting)).transpose()?,
        };
    }
    if let Some(setting) = reader.take("forced_eos_token_id") {
        let ids = one_or_more_ids(&setting)?;
        reader.layer.stated.forced_last_token_id = ids.first().copied();
        if ids.len() > 1 {
            reader
                .warn(Warning::Unsupported(format!("each id after the first in {}", setting.key)));
        }
    }
    if let Some(setting) = reader.take("sequence_bias") {
        reader.state(setting.key, &setting)?;
        let biases = reader.layer.stated.sequence_bias.take().into_iter().flatten();
        let (lone, longer): (Vec<_>, Vec<_>) = biases.partition(|(ids, _)| ids.len() == 1);
        reader.layer.stated.logit_bias =
            Some(lone.into_iter().map(|(ids, bias)| (ids[0], bias)).collect());
        reader.layer.stated.sequence_bias = Some(longer).filter(|longer| !longer.is_empty());
    }
    Ok(reader.finish(UNRELATED, UNSUPPORTED))
}

fn one_or_more_ids(setting: &Setting) -> Result<Vec<u32>, ParamsError> {
    match setting.value {
        Value::List(_) => setting.read(),
        _ => Ok(vec![setting.read()?]),
    }
}
