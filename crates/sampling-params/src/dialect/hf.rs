//! The `generation_config.json` of Hugging Face transformers.

use super::deferred::TRANSFORMERS_TOP_K;
use super::outputs;
use super::reader::{KeyReader, KeyedValue, OffValues};
use crate::Stage::{self, *};
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, Warning, range};

/// The order of transformers, with places for the stages that it lacks.
#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, Temperature, TopNSigma, TopH, TopK, TopP, TopA, MinP, Tfs, TypicalP,
    EpsilonCutoff, EtaCutoff, Smoothing, Xtc,
];

/// The file's keys that are not about sampling, and that pass silently.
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

/// The features of transformers that are not implemented.
const UNSUPPORTED: &OffValues = &[
    ("constraints", &[]),
    ("diversity_penalty", &[0.0]),
    ("dola_layers", &[]),
    ("force_words_ids", &[]),
    ("max_time", &[]),
    ("num_beam_groups", &[1.0]),
    ("penalty_alpha", &[0.0]),
    ("token_healing", &[]),
];

pub(super) fn read(settings: NamedValues) -> Result<Layer, ParamsError> {
    let mut reader = KeyReader::new(settings, ORDER);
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
    reader.layer.deferred.unread_frequency_penalty =
        read_vllm_penalty(&mut reader, "frequency_penalty")?;
    reader.layer.deferred.unread_presence_penalty =
        read_vllm_penalty(&mut reader, "presence_penalty")?;
    read_max_length(&mut reader)?;
    read_stop_tokens(&mut reader)?;
    read_forced_last_token(&mut reader)?;
    read_sequence_bias(&mut reader)?;
    Ok(reader.finish(UNRELATED, UNSUPPORTED))
}

/// Reads a penalty that vLLM takes from the file, but that transformers does not have.
fn read_vllm_penalty(
    reader: &mut KeyReader,
    key: &'static str,
) -> Result<Option<f32>, ParamsError> {
    let penalty = reader.read(&[key])?;
    // Reading has listed the key as used. It moves to the other list, so that no message says that
    // this dialect has it.
    let keys = &mut reader.layer.keys;
    keys.used.pop();
    keys.warned.push(key);
    Ok(penalty)
}

fn read_max_length(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take("max_length") {
        let Ok(length @ 1..) = setting.read::<usize>() else {
            return Err(setting.invalid(range::POSITIVE_COUNT.description));
        };
        reader.layer.deferred.max_length = Some(length);
    }
    Ok(())
}

/// Reads `eos_token_id`, which is one id or a list. A negative id names no token, and is dropped.
fn read_stop_tokens(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let Some(mut setting) = reader.take("eos_token_id") else {
        return Ok(());
    };
    let is_negative = |id: &Value| id.as_integer().is_some_and(|id| id < 0);
    if is_negative(&setting.value) {
        return Ok(());
    }
    if let Value::List(ids) = &mut setting.value {
        ids.retain(|id| !is_negative(id));
    }
    reader.layer.stated.stop_token_ids = Some(one_or_more_ids(&setting)?);
    Ok(())
}

/// Reads `forced_eos_token_id`. Only one token can be forced, so of a list only the first counts.
fn read_forced_last_token(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take("forced_eos_token_id") {
        let ids = one_or_more_ids(&setting)?;
        reader.layer.stated.forced_last_token_id = ids.first().copied();
        if ids.len() > 1 {
            let what = format!("each id after the first in {}", setting.key);
            reader.warn(Warning::Unsupported(what));
        }
    }
    Ok(())
}

/// Reads `sequence_bias`. Its entries for single tokens do not depend on the history, so they become
/// `logit_bias`.
fn read_sequence_bias(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let Some(setting) = reader.take("sequence_bias") else {
        return Ok(());
    };
    reader.state(setting.key, &setting)?;
    let stated = &mut reader.layer.stated;
    let biases = stated.sequence_bias.take().into_iter().flatten();
    let (single, longer): (Vec<_>, Vec<_>) = biases.partition(|(ids, _)| ids.len() == 1);
    stated.logit_bias = Some(single.into_iter().map(|(ids, bias)| (ids[0], bias)).collect());
    if !longer.is_empty() {
        stated.sequence_bias = Some(longer);
    }
    Ok(())
}

fn one_or_more_ids(setting: &KeyedValue) -> Result<Vec<u32>, ParamsError> {
    match setting.value {
        Value::List(_) => setting.read(),
        _ => Ok(vec![setting.read()?]),
    }
}
