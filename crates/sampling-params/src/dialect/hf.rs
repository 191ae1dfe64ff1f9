//! The `generation_config.json` of Hugging Face transformers.

use std::collections::BTreeMap;

use crate::field::Field;
use crate::value::Value;
use crate::{Layer, ParamsError, SamplingParams, Stage, Warning, range};

pub(crate) const DEFAULT_TOP_K: usize = 50;

const ORDER: [Stage; 9] = [
    Stage::Penalties,
    Stage::Temperature,
    Stage::TopH,
    Stage::TopK,
    Stage::TopP,
    Stage::MinP,
    Stage::TypicalP,
    Stage::EpsilonCutoff,
    Stage::EtaCutoff,
];

/// Keys that do not change which token is drawn.
const UNRELATED: &[&str] = &[
    "_commit_hash",
    "_from_model_config",
    "_original_object_hash",
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "attn_implementation",
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "cache_prompt",
    "chat_format",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "generation_kwargs",
    "is_assistant",
    "low_memory",
    "max_matching_ngram_size",
    "messages",
    "model",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "num_ctx",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "renormalize_logits",
    "return_dict_in_generate",
    "return_legacy_cache",
    "stream",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
];

/// Features that are not implemented, each with the numbers that leave it off.
const UNSUPPORTED: &[(&str, &[f32])] = &[
    ("bad_words_ids", &[]),
    ("begin_suppress_tokens", &[]),
    ("constraints", &[]),
    ("diversity_penalty", &[0.0]),
    ("dola_layers", &[]),
    ("early_stopping", &[]),
    ("encoder_no_repeat_ngram_size", &[0.0]),
    ("encoder_repetition_penalty", &[1.0]),
    ("epsilon_cutoff", &[0.0]),
    ("eta_cutoff", &[0.0]),
    ("exponential_decay_length_penalty", &[]),
    ("force_words_ids", &[]),
    ("forced_bos_token_id", &[]),
    ("forced_decoder_ids", &[]),
    ("forced_eos_token_id", &[]),
    ("guidance_scale", &[1.0]),
    ("length_penalty", &[1.0]),
    ("max_time", &[]),
    ("min_length", &[0.0]),
    ("min_new_tokens", &[0.0]),
    ("no_repeat_ngram_size", &[0.0]),
    ("num_beam_groups", &[1.0]),
    ("num_beams", &[1.0]),
    ("num_return_sequences", &[1.0]),
    ("penalty_alpha", &[0.0]),
    ("remove_invalid_values", &[]),
    ("stop_strings", &[]),
    ("token_healing", &[]),
    ("top_h", &[0.0, 1.0]),
    ("typical_p", &[1.0]),
    ("watermarking_config", &[]),
];

pub(crate) fn read(settings: &[(String, Value)]) -> Result<Layer, ParamsError> {
    let mut layer = Layer {
        implied: SamplingParams {
            top_k: Some(DEFAULT_TOP_K),
            order: Some(ORDER.to_vec()),
            ..SamplingParams::default()
        },
        greedy_by_default: true,
        ..Layer::default()
    };
    for (key, value) in settings.iter().filter(|(_, value)| *value != Value::Null) {
        let params = &mut layer.stated;
        match key.as_str() {
            "temperature" | "top_k" | "top_p" | "min_p" | "repetition_penalty" | "seed" => {
                params.set(key, value)?;
            }
            "do_sample" => layer.do_sample = Some(bool::read(key, value)?),
            "max_new_tokens" => params.max_tokens = Some(length(key, value)?),
            "max_length" => layer.fallback_total_tokens = Some(length(key, value)?),
            "suppress_tokens" => params.banned_token_ids = Some(Field::read(key, value)?),
            "eos_token_id" => params.stop_token_ids = Some(one_or_more_ids(key, value)?),
            "sequence_bias" => {
                params.logit_bias = Some(sequence_bias(key, value, &mut layer.warnings)?)
            }
            _ => layer.warnings.extend(warning(key, value)),
        }
    }
    Ok(layer)
}

/// Checked here, so that the error names the key that the user wrote.
fn length(key: &str, value: &Value) -> Result<usize, ParamsError> {
    let length = usize::read(key, value)?;
    range::check_positive_count(key, length)?;
    Ok(length)
}

fn one_or_more_ids(key: &str, value: &Value) -> Result<Vec<u32>, ParamsError> {
    match value {
        Value::List(_) => Field::read(key, value),
        _ => Ok(vec![u32::read(key, value)?]),
    }
}

/// Reads `[[ids, bias], …]`. As in transformers, the last entry for a token counts.
fn sequence_bias(
    key: &str,
    value: &Value,
    warnings: &mut Vec<Warning>,
) -> Result<BTreeMap<u32, f32>, ParamsError> {
    let Value::List(entries) = value else {
        return Err(ParamsError::invalid(key, value, "a list of [token ids, bias] pairs"));
    };
    let mut biases = BTreeMap::new();
    for entry in entries {
        let (ids, bias) = match entry {
            Value::List(pair) if pair.len() == 2 => {
                (Vec::<u32>::read(key, &pair[0])?, f32::read(key, &pair[1])?)
            }
            _ => {
                let field = format!("an entry in {key}");
                return Err(ParamsError::invalid(&field, entry, "a [token ids, bias] pair"));
            }
        };
        range::BIAS.check(&format!("a bias in {key}"), bias)?;
        match ids[..] {
            [id] => drop(biases.insert(id, bias)),
            _ => warnings.push(Warning::Unsupported(format!("{key} for the sequence {ids:?}"))),
        }
    }
    Ok(biases)
}

fn warning(key: &str, value: &Value) -> Option<Warning> {
    if UNRELATED.contains(&key) {
        return None;
    }
    let Some((_, off_values)) = UNSUPPORTED.iter().find(|(name, _)| *name == key) else {
        return Some(Warning::UnknownKey(key.to_owned()));
    };
    let is_off = match value {
        Value::Bool(is_on) => !is_on,
        Value::List(items) => items.is_empty(),
        _ => f32::read(key, value).is_ok_and(|number| off_values.contains(&number)),
    };
    (!is_off).then(|| Warning::Unsupported(key.to_owned()))
}
