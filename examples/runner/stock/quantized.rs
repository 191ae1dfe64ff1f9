//! candle-transformers' models for GGUF files.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::smol::quantized_smollm3::QuantizedModelForCausalLM as SmolLm3;
use candle_transformers::models::{quantized_llama, quantized_qwen2, quantized_qwen3};
use sampling_engine::Head;
use serde_json::json;

use super::{Abilities, Cloned, Decoder, Stock, floats, warn_of_rope_scaling};
use crate::gguf::{Gguf, identity, names};
use crate::network::{Body, Network, Output};

/// The values of `general.architecture` that [`load`] takes. Mistral's files have `llama`.
pub const ARCHITECTURES: [&str; 5] = ["gemma3", "llama", "qwen2", "qwen3", "smollm3"];

/// The model for Qwen 2, which is the only one that cannot be cloned.
struct Qwen2(quantized_qwen2::ModelWeights);

impl Decoder for Qwen2 {
    fn read(&mut self, ids: &Tensor, position: usize) -> candle_core::Result<Tensor> {
        if position == 0 {
            self.0.clear_kv_cache();
        }
        self.0.forward(ids, position)
    }

    fn copy(&self) -> Option<Box<dyn Decoder>> {
        None
    }
}

/// Loads the model in `file`. If it `wants_head`, and the model can be made to give its hidden states, they go to a [`Head`].
pub fn load(file: &Gguf, device: &Device, wants_head: bool) -> Result<Network> {
    let architecture = file.architecture()?;
    let scaling = file.text(&format!("{architecture}.rope.scaling.type"));
    if scaling.is_some_and(|kind| kind != "none") || file.has_tensor("rope_freqs.weight") {
        warn_of_rope_scaling();
    }
    if architecture == "gemma3" {
        return load_gemma(file, device);
    }

    let (columns, width) = file.head_shape()?;
    let usual_length = width / file.size("attention.head_count")?;
    let key_length = file.size("attention.key_length").unwrap_or(usual_length);
    ensure!(
        key_length == usual_length || architecture == "qwen3",
        "its attention.key_length is {key_length}, but candle-transformers needs its width over its heads, {usual_length}"
    );

    let (mut content, mut reader) = file.read_again()?;
    let (mut output, mut row_len) = (Output::Logits, columns);
    // SmolLM3's model opens the file for itself, so its head cannot be replaced.
    if wants_head && architecture != "smollm3" {
        let weights = content.tensor(&mut reader, file.head_name(), device)?;
        (output, row_len) = (Output::Head(Head::from_quantized(Arc::new(weights), None)?), width);
        identity::replace_head(&mut content, &mut reader, width);
    }

    let mut context_length = file.size("context_length")?;
    let decoder: Box<dyn Decoder> = match architecture {
        "llama" => {
            context_length = context_length.min(quantized_llama::MAX_SEQ_LEN);
            let model = quantized_llama::ModelWeights::from_gguf(content, &mut reader, device)?;
            Box::new(Cloned(model, quantized_llama::ModelWeights::forward))
        }
        "qwen2" => {
            Box::new(Qwen2(quantized_qwen2::ModelWeights::from_gguf(content, &mut reader, device)?))
        }
        "qwen3" => {
            let model = quantized_qwen3::ModelWeights::from_gguf(content, &mut reader, device)?;
            Box::new(Cloned(model, quantized_qwen3::ModelWeights::forward))
        }
        "smollm3" => {
            // The model's other attention reorders its weights in a way that fits only one size of model.
            ensure!(device.is_cpu(), "a GGUF file of SmolLM3 runs only with --cpu");
            // The model prints its progress to stdout, where the answers go.
            let _silence = gag::Gag::stdout()?;
            Box::new(Cloned(SmolLm3::from_gguf(file.path(), device, true)?, SmolLm3::forward))
        }
        _ => bail!("its architecture is {architecture:?}, but must be one of {ARCHITECTURES:?}"),
    };
    let body = Body::Stock(Stock::new(decoder, Abilities::ALL, (row_len, DType::F32), device)?);
    Ok(Network { body, output, device: device.clone(), context_length })
}

/// Dequantises a Gemma 3 for the float model. candle-transformers' quantised one has SiLU where Gemma has GELU, and drops
/// the sliding window after the prompt.
fn load_gemma(file: &Gguf, device: &Device) -> Result<Network> {
    let layers = file.size("block_count")?;
    let head_dim = file.size("attention.key_length")?;
    // The file does not say how attention is scaled. As llama.cpp does, this tells the 27B model by its 62 layers.
    let width_of_head = file.size("embedding_length")? / file.size("attention.head_count")?;
    let query_scalar = if layers == 62 { width_of_head } else { head_dim };
    let config = floats::Config::new(json!({
        "model_type": "gemma3_text",
        "vocab_size": file.head_shape()?.0,
        "hidden_size": file.size("embedding_length")?,
        "intermediate_size": file.size("feed_forward_length")?,
        "num_hidden_layers": layers,
        "num_attention_heads": file.size("attention.head_count")?,
        "num_key_value_heads": file.size("attention.head_count_kv")?,
        "head_dim": head_dim,
        "query_pre_attn_scalar": query_scalar,
        "max_position_embeddings": file.size("context_length")?,
        "sliding_window": file.size("attention.sliding_window")?,
        "rms_norm_eps": file.float("attention.layer_norm_rms_epsilon").unwrap_or(1e-6),
        "rope_theta": file.float("rope.freq_base").unwrap_or(1e6),
        "rope_local_base_freq": file.float("rope.freq_base_swa").unwrap_or(1e4),
        "hidden_activation": "gelu_pytorch_tanh",
    }))?;

    let (content, mut reader) = file.read_again()?;
    let mut weights = HashMap::new();
    for (name, gguf_name) in names::of_tensors("gemma3", layers) {
        if file.has_tensor(&gguf_name) {
            let tensor = content.tensor(&mut reader, &gguf_name, device)?.dequantize(device)?;
            let shift = names::shift_of("gemma3", &name);
            weights.insert(name, if shift == 0.0 { tensor } else { (tensor - shift)? });
        }
    }
    floats::load(&config, weights, DType::F32, device, false)
}
