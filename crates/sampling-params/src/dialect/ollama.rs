//! Ollama's requests, and the parameters of its Modelfiles.

use super::deferred::UNLIMITED;
use super::reader::{KeyReader, OffValues};
use super::{formats, llama_cpp};
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, Warning};

/// Ollama's keys that pass silently, because they are not about sampling or do nothing by
/// themselves.
#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "context", "f16_kv", "images", "keep_alive", "logits_all", "low_vram", "main_gpu", "num_batch",
    "num_gpu", "num_gqa", "num_keep", "num_thread", "numa", "raw", "rope_frequency_base",
    "rope_frequency_scale", "shift", "suffix", "system", "template", "think", "truncate",
    "use_mlock", "use_mmap", "vocab_only",
    "draft_num_predict", "mirostat_eta", "mirostat_tau", "penalize_newline",
];

/// The options that Ollama passes on to the llama.cpp that it runs.
#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "frequency_penalty", "min_p", "num_predict", "presence_penalty", "repeat_last_n", "repeat_penalty",
    "seed", "stop", "temperature", "top_k", "top_p", "typical_p",
];
/// The settings that a request has at its top level, and not under `options`.
const BESIDE_OPTIONS: &[&str] = &["format", "logprobs", "tools", "top_logprobs"];

/// The keys of llama.cpp that Ollama does not pass on.
#[rustfmt::skip]
const IGNORED: &OffValues = &[
    ("adaptive_decay", &[0.9]), ("adaptive_target", &[-1.0]), ("dry_allowed_length", &[2.0]),
    ("dry_base", &[1.75]), ("dry_multiplier", &[0.0]), ("dry_penalty_last_n", &[-1.0, 0.0, 64.0]),
    ("dry_sequence_breakers", &[]), ("dynatemp_exponent", &[1.0]), ("dynatemp_range", &[0.0]),
    ("grammar", &[]), ("grammar_lazy", &[]), ("grammar_triggers", &[]), ("ignore_eos", &[]),
    ("json_schema", &[]), ("logit_bias", &[]), ("max_completion_tokens", &[]), ("max_tokens", &[-1.0]),
    ("max_output_tokens", &[-1.0]), ("reasoning_budget_end_tag", &[]), ("reasoning_budget_end_tags", &[]),
    ("reasoning_budget_message", &[]), ("reasoning_budget_start_tag", &[]),
    ("min_keep", &[0.0, 1.0]), ("mirostat", &[0.0]), ("n", &[1.0]), ("n_cmpl", &[1.0]),
    ("n_predict", &[-1.0]), ("n_probs", &[0.0]), ("parallel_tool_calls", &[]), ("post_sampling_probs", &[]),
    ("reasoning_budget_tokens", &[-1.0]), ("response_format", &[]), ("samplers", &[]), ("tfs_z", &[1.0]),
    ("thinking_budget_tokens", &[-1.0]), ("tool_choice", &[]), ("top_n_sigma", &[-1.0, 0.0]),
    ("xtc_probability", &[0.0]), ("xtc_threshold", &[0.1]),
];

pub(super) fn read(settings: NamedValues) -> Result<Layer, ParamsError> {
    let (settings, misplaced) = with_options_lifted(settings)?;
    let is_read = |(key, _): &(String, Value)| {
        OPTIONS.contains(&key.as_str()) || BESIDE_OPTIONS.contains(&key.as_str())
    };
    let (read, others) = settings.into_iter().partition(is_read);

    let mut reader = llama_cpp::read_keys(read)?;
    reader.layer.implied.top_p = Some(0.9);
    reader.layer.implied.min_p = Some(0.0);
    reader.layer.implied.logprobs = None;
    if let Some(limit) = reader.take("num_predict") {
        let is_unlimited = limit.value.as_integer().is_some_and(|count| count <= 0);
        reader.layer.stated.max_tokens =
            Some(if is_unlimited { UNLIMITED } else { limit.read()? });
    }
    formats::ollama_format(&mut reader)?;

    // The other keys get a reader of their own, so that they give warnings and never take effect.
    let mut rest = KeyReader::new(others, &[]);
    rest.ignore(IGNORED, "Ollama ignores it");
    for key in misplaced {
        rest.warn(Warning::no_effect(key, "Ollama reads it only inside options"));
    }
    let Layer { warnings, mut keys, .. } = rest.finish(UNRELATED, &[]);
    keys.used = [OPTIONS, BESIDE_OPTIONS, &["options"]].concat();
    reader.layer.warnings.extend(warnings);
    Ok(Layer { keys, ..reader.layer })
}

/// Returns the settings as one flat list. A request keeps them under `options`, and a model's
/// stored parameters have them at the top level.
///
/// Also returns the names of the options that a request has wrongly put outside its `options`.
fn with_options_lifted(
    mut settings: NamedValues,
) -> Result<(NamedValues, Vec<String>), ParamsError> {
    settings.retain(|(_, value)| *value != Value::Null);
    let Some(at) = settings.iter().position(|(key, _)| key == "options") else {
        return Ok((settings, Vec::new()));
    };
    let mut options = match settings.remove(at).1 {
        map @ Value::Map(_) => map.into_settings()?,
        other => return Err(ParamsError::invalid("options", other, "a map of names to values")),
    };
    let (misplaced, beside): (NamedValues, NamedValues) =
        settings.into_iter().partition(|(key, _)| OPTIONS.contains(&key.as_str()));
    // A key that belongs beside `options` wins over a copy of it inside them.
    options.retain(|(key, _)| {
        !BESIDE_OPTIONS.contains(&key.as_str()) || beside.iter().all(|(other, _)| other != key)
    });
    options.extend(beside);
    let misplaced = misplaced.into_iter().filter(|(_, value)| !value.is_empty());
    let misplaced_keys = misplaced.map(|(key, _)| key).collect();
    Ok((options, misplaced_keys))
}
