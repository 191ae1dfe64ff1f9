//! Ollama's requests, and the parameters of its Modelfiles.

use super::{formats, llama_cpp};
use crate::document::value::Value;
use crate::{Layer, ParamsError};

#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "context", "f16_kv", "images", "keep_alive", "logits_all", "low_vram", "main_gpu", "num_batch",
    "num_gpu", "num_gqa", "num_keep", "num_thread", "numa", "raw", "rope_frequency_base",
    "rope_frequency_scale", "shift", "suffix", "system", "template", "think", "tools", "truncate",
    "use_mlock", "use_mmap", "vocab_only",
];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    let mut reader = llama_cpp::read_shared_keys(with_options_lifted(settings)?, "num_predict")?;
    (reader.layer.implied.top_p, reader.layer.implied.min_p) = (Some(0.9), Some(0.0));
    reader.layer.keys.push("options");
    formats::ollama_format(&mut reader)?;
    Ok(reader.finish(UNRELATED, llama_cpp::UNSUPPORTED))
}

/// A request keeps its settings under `options`; a model's stored parameters have them at the top.
fn with_options_lifted(
    mut settings: Vec<(String, Value)>,
) -> Result<Vec<(String, Value)>, ParamsError> {
    let Some(at) = settings.iter().position(|(key, _)| key == "options") else {
        return Ok(settings);
    };
    let mut entries = match settings.remove(at).1 {
        Value::Map(entries) => entries,
        Value::Null => Vec::new(),
        other => return Err(ParamsError::invalid("options", other, "a map of names to values")),
    };
    entries.extend(settings.into_iter().map(|(key, value)| (Value::Text(key), value)));
    entries.retain(|(_, value)| *value != Value::Null);
    Value::Map(entries).into_settings()
}
