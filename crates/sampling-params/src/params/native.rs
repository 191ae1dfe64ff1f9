//! The parameters as a map with the library's own names, which is also their serde form.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::document::value::Value;
use crate::error::excerpt;
use crate::{ParamsError, SamplingParams, redact};

/// Keys that are not about sampling, and that pass silently in every dialect.
#[rustfmt::skip]
pub(crate) const UNRELATED_EVERYWHERE: &[&str] = &[
    "_from_model_config", "bos_token_id", "cache_prompt", "messages", "model", "num_ctx",
    "pad_token_id", "prompt", "stream", "transformers_version",
];

/// Reads a document in the native dialect. It checks names and types, but not ranges.
pub(crate) fn read(settings: &[(String, Value)]) -> Result<SamplingParams, ParamsError> {
    let mut params = SamplingParams::default();
    for (key, value) in settings {
        let is_parameter = params.set(key, value)?;
        if !is_parameter && !UNRELATED_EVERYWHERE.contains(&key.as_str()) {
            return Err(ParamsError::UnknownKey {
                key: excerpt(redact::in_name(key)),
                nearest: nearest_name(key),
                advice: String::new(),
            });
        }
    }
    Ok(params)
}

/// Returns the parameter name that is most like `key`, for the error about an unknown key.
fn nearest_name(key: &str) -> &'static str {
    // No parameter's name is longer than this, and a huge key must not cost a huge comparison.
    const COMPARED_CHARS: usize = 32;
    let key: String = key.chars().take(COMPARED_CHARS).flat_map(char::to_lowercase).collect();
    let similarity = |name: &str| strsim::jaro_winkler(&key, name);
    let names = SamplingParams::NAMES.iter().copied();
    names.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).unwrap_or_default()
}

impl Serialize for SamplingParams {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let value = self.to_value();
        if serializer.is_human_readable() {
            return value.serialize(serializer);
        }
        // Compact formats know fields by position, so a new field would spoil stored data. They get
        // the map as JSON text instead.
        let json = serde_json::to_string(&value).map_err(ser::Error::custom)?;
        serializer.serialize_str(&json)
    }
}

impl<'de> Deserialize<'de> for SamplingParams {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = if deserializer.is_human_readable() {
            Value::deserialize(deserializer)?
        } else {
            Value::Text(String::deserialize(deserializer)?)
        };
        // Inside a tagged enum, serde reports even a compact format as human-readable, so JSON text
        // can arrive by either branch.
        let value = match value {
            Value::Text(json) => serde_json::from_str(&json).map_err(de::Error::custom)?,
            map => map,
        };
        let settings = value.into_settings().map_err(de::Error::custom)?;
        read(&settings).map_err(de::Error::custom)
    }
}
