//! The library's own names.

use crate::value::Value;
use crate::{ParamsError, SamplingParams};

/// Keys that are not about sampling, and that pass silently in every dialect.
#[rustfmt::skip]
pub(super) const UNRELATED_EVERYWHERE: &[&str] = &[
    "_from_model_config", "bos_token_id", "cache_prompt", "messages", "model", "num_ctx",
    "pad_token_id", "prompt", "stream", "transformers_version",
];

pub(crate) fn read(settings: &[(String, Value)]) -> Result<SamplingParams, ParamsError> {
    let mut params = SamplingParams::default();
    for (key, value) in settings {
        if !params.set(key, value)? && !UNRELATED_EVERYWHERE.contains(&key.as_str()) {
            return Err(ParamsError::UnknownKey { key: key.clone(), nearest: nearest_name(key) });
        }
    }
    Ok(params)
}

fn nearest_name(key: &str) -> &'static str {
    // No name is longer, and a huge key must not cost a huge comparison.
    const COMPARED_CHARS: usize = 32;
    let key: String = key.chars().take(COMPARED_CHARS).flat_map(char::to_lowercase).collect();
    let similarity = |name: &str| strsim::jaro_winkler(&key, name);
    let names = SamplingParams::NAMES.iter().copied();
    names.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default()
}
