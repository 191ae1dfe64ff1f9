//! Ollama's requests, and the parameters of its Modelfiles.

use super::deferred::UNLIMITED;
use super::reader::{Reader, Unsupported};
use super::{formats, llama_cpp};
use crate::document::value::Value;
use crate::{Layer, ParamsError, Warning};

#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "context", "f16_kv", "images", "keep_alive", "logits_all", "low_vram", "main_gpu", "num_batch",
    "num_gpu", "num_gqa", "num_keep", "num_thread", "numa", "raw", "rope_frequency_base",
    "rope_frequency_scale", "shift", "suffix", "system", "template", "think", "truncate",
    "use_mlock", "use_mmap", "vocab_only",
    "draft_num_predict", "mirostat_eta", "mirostat_tau", "penalize_newline",
];

/// The options that reach its llama.cpp.
#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "frequency_penalty", "min_p", "num_predict", "presence_penalty", "repeat_last_n", "repeat_penalty",
    "seed", "stop", "temperature", "top_k", "top_p", "typical_p",
];
const BESIDE_OPTIONS: &[&str] = &["format", "logprobs", "tools", "top_logprobs"];

/// The other keys of llama.cpp.
#[rustfmt::skip]
const IGNORED: &Unsupported = &[
    ("adaptive_decay", &[0.9]), ("adaptive_target", &[-1.0]), ("dry_allowed_length", &[2.0]),
    ("dry_base", &[1.75]), ("dry_multiplier", &[0.0]), ("dry_penalty_last_n", &[-1.0, 0.0, 64.0]),
    ("dry_sequence_breakers", &[]), ("dynatemp_exponent", &[1.0]), ("dynatemp_range", &[0.0]),
    ("grammar", &[]), ("grammar_lazy", &[]), ("grammar_triggers", &[]), ("ignore_eos", &[]),
    ("json_schema", &[]), ("logit_bias", &[]), ("max_completion_tokens", &[]), ("max_tokens", &[-1.0]),
    ("min_keep", &[0.0, 1.0]), ("mirostat", &[0.0]), ("n", &[1.0]), ("n_cmpl", &[1.0]),
    ("n_predict", &[-1.0]), ("n_probs", &[0.0]), ("parallel_tool_calls", &[]), ("post_sampling_probs", &[]),
    ("reasoning_budget_tokens", &[-1.0]), ("response_format", &[]), ("samplers", &[]), ("tfs_z", &[1.0]),
    ("thinking_budget_tokens", &[-1.0]), ("tool_choice", &[]), ("top_n_sigma", &[-1.0, 0.0]),
    ("xtc_probability", &[0.0]), ("xtc_threshold", &[0.1]),
];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    let (settings, misplaced) = with_options_lifted(settings)?;
    let is_read = |(key, _): &(String, Value)| {
        OPTIONS.contains(&key.as_str()) || BESIDE_OPTIONS.contains(&key.as_str())
    };
    let (read, others) = settings.into_iter().partition(is_read);

    let mut reader = llama_cpp::read_keys(read)?;
    (reader.layer.implied.top_p, reader.layer.implied.min_p) = (Some(0.9), Some(0.0));
    reader.layer.implied.logprobs = None;
    if let Some(limit) = reader.take("num_predict") {
        let is_unlimited = limit.value.as_integer().is_some_and(|count| count <= 0);
        reader.layer.stated.max_tokens =
            Some(if is_unlimited { UNLIMITED } else { limit.read()? });
    }
    formats::ollama_format(&mut reader)?;

    let mut rest = Reader::new(others, &[]);
    rest.ignore(IGNORED, "Ollama ignores it");
    misplaced
        .into_iter()
        .for_each(|key| rest.warn(Warning::no_effect(key, "Ollama reads it only inside options")));
    let Layer { warnings, mut keys, .. } = rest.finish(UNRELATED, &[]);
    keys.used = [OPTIONS, BESIDE_OPTIONS, &["options"]].concat();
    reader.layer.warnings.extend(warnings);
    Ok(Layer { keys, ..reader.layer })
}

type Settings = Vec<(String, Value)>;

/// A request keeps its settings under `options`; a model's stored parameters have them at the top.
/// Also gives the options that a request has in the wrong place.
fn with_options_lifted(mut settings: Settings) -> Result<(Settings, Vec<String>), ParamsError> {
    settings.retain(|(_, value)| *value != Value::Null);
    let Some(at) = settings.iter().position(|(key, _)| key == "options") else {
        return Ok((settings, Vec::new()));
    };
    let mut options = match settings.remove(at).1 {
        map @ Value::Map(_) => map.into_settings()?,
        other => return Err(ParamsError::invalid("options", other, "a map of names to values")),
    };
    let (misplaced, beside): (Settings, Settings) =
        settings.into_iter().partition(|(key, _)| OPTIONS.contains(&key.as_str()));
    options.retain(|(key, _)| {
        !BESIDE_OPTIONS.contains(&key.as_str()) || beside.iter().all(|(other, _)| other != key)
    });
    options.extend(beside);
    Ok((
        options,
        misplaced.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, _)| key).collect(),
    ))
}
