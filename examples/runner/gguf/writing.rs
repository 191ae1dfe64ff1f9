//! Writing a safetensors model as a GGUF file, which gives the tests and the benchmark such files to run.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use serde_json::Value as Json;

use super::names;
use super::tokenizer::{CONTROL, USER_DEFINED};
use crate::files::{ModelFiles, read_json};

/// GGUF's name and transformers' for each size of a model.
const SIZES: [(&str, &str); 8] = [
    ("vocab_size", "vocab_size"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("block_count", "num_hidden_layers"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.sliding_window", "sliding_window"),
];

/// Writes the model in `files` to `path`, with its matrices in `dtype`. Only a byte-level tokenizer goes into the file,
/// and then with SmolLM2's rule for splitting text.
pub fn write(files: &ModelFiles, dtype: GgmlDType, path: &Path) -> Result<()> {
    let config: Json = read_json(&files.require("config.json")?)?;
    let architecture = match config["model_type"].as_str().context("there is no model_type")? {
        "mistral" => "llama",
        "gemma3_text" => "gemma3",
        name => name,
    };
    let size = |key: &str| config[key].as_u64().with_context(|| format!("there is no {key}"));
    let head_dim = size("head_dim").unwrap_or(size("hidden_size")? / size("num_attention_heads")?);
    let mut metadata = metadata_of_network(architecture, &config, head_dim as u32);
    metadata.extend(metadata_of_tokenizer(files, &config)?);

    let weights = files.weights(DType::F32, &Device::Cpu)?;
    let mut tensors = Vec::new();
    for (name, gguf_name) in names::of_tensors(architecture, size("num_hidden_layers")? as usize) {
        let Some(tensor) = weights.get(&name) else { continue };
        let mut tensor = (tensor + names::shift_of(architecture, &name))?;
        let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
        if is_rotated && ["llama", "smollm3"].contains(&architecture) {
            tensor = interleaved(&tensor, head_dim as usize)?;
        }
        let dtype = if tensor.rank() == 2 { dtype } else { GgmlDType::F32 };
        tensors.push((gguf_name, QTensor::quantize(&tensor, dtype)?));
    }

    let mut file = BufWriter::new(File::create(path)?);
    let metadata = Vec::from_iter(metadata.iter().map(|(key, value)| (key.as_str(), value)));
    let tensors = Vec::from_iter(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)));
    gguf_file::write(&mut file, &metadata, &tensors)?;
    Ok(file.flush()?)
}

/// transformers rotates each row of a head's first half with that of its second half. In a Llama's GGUF file those two
/// rows are neighbours.
fn interleaved(weights: &Tensor, head_dim: usize) -> Result<Tensor> {
    let halves = weights.reshape((weights.dim(0)? / head_dim, 2, head_dim / 2, ()))?;
    Ok(halves.transpose(1, 2)?.reshape(weights.shape())?)
}

fn metadata_of_network(architecture: &str, config: &Json, head_dim: u32) -> Vec<(String, Value)> {
    let float = |number: &Json| number.as_f64().map(|number| Value::F32(number as f32));
    let rope = config.get("rope_parameters").unwrap_or(config);
    let sizes =
        SIZES.map(|(name, key)| (name, config[key].as_u64().map(|size| Value::U32(size as u32))));
    let others = [
        ("attention.key_length", Some(Value::U32(head_dim))),
        ("rope.dimension_count", Some(Value::U32(head_dim))),
        ("attention.layer_norm_rms_epsilon", float(&config["rms_norm_eps"])),
        ("rope.freq_base", float(&rope.get("full_attention").unwrap_or(rope)["rope_theta"])),
    ];
    let own = sizes.into_iter().chain(others);
    let own = own.filter_map(|(name, value)| Some((format!("{architecture}.{name}"), value?)));
    own.chain([("general.architecture".to_owned(), text(architecture))]).collect()
}

fn metadata_of_tokenizer(files: &ModelFiles, config: &Json) -> Result<Vec<(String, Value)>> {
    let mut metadata = Vec::new();
    let mut add = |name: &str, value: Value| metadata.push((format!("tokenizer.{name}"), value));
    for name in ["bos_token_id", "eos_token_id"] {
        if let Some(id) = config[name].as_u64() {
            add(&format!("ggml.{name}"), Value::U32(id as u32));
        }
    }
    let tokenizer: Json = files.json("tokenizer.json")?.unwrap_or_default();
    let (Some(vocabulary), Some(merges)) =
        (tokenizer["model"]["vocab"].as_object(), tokenizer["model"]["merges"].as_array())
    else {
        return Ok(metadata);
    };

    let mut tokens = Vec::from_iter(vocabulary);
    tokens.sort_by_key(|(_, id)| id.as_u64());
    let added = tokenizer["added_tokens"].as_array().map_or(&[][..], Vec::as_slice);
    let type_of = |id: &Json| match added.iter().find(|token| token["id"] == *id) {
        Some(token) if token["special"] == true => CONTROL,
        Some(_) => USER_DEFINED,
        None => 1,
    };
    add("ggml.model", text("gpt2"));
    add("ggml.pre", text("smollm"));
    add("ggml.tokens", Value::Array(tokens.iter().map(|(token, _)| text(token)).collect()));
    add(
        "ggml.token_type",
        Value::Array(tokens.iter().map(|(_, id)| Value::I32(type_of(id) as i32)).collect()),
    );
    add("ggml.merges", Value::Array(merges.iter().filter_map(Json::as_str).map(text).collect()));
    let tokenizer_config: Json = files.json("tokenizer_config.json")?.unwrap_or_default();
    if let Some(template) = tokenizer_config["chat_template"].as_str() {
        add("chat_template", text(template));
    }
    Ok(metadata)
}

fn text(text: &str) -> Value {
    Value::String(text.to_owned())
}
