//! candle-transformers' models for float weights.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::smol::smollm3;
use candle_transformers::models::{gemma3, mistral, qwen2, qwen3};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Abilities, Cloned, Decoder, LONGEST_PASS, Stock, warn_of_rope_scaling};
use crate::network::{Body, Network, Output};

/// The values of `model_type` that [`load`] takes.
pub const MODEL_TYPES: [&str; 5] = ["gemma3_text", "mistral", "qwen2", "qwen3", "smollm3"];

const EMBEDDING: &str = "model.embed_tokens.weight";
const LM_HEAD: &str = "lm_head.weight";

/// A `config.json` in the form that candle-transformers reads.
pub struct Config(Value);

impl Config {
    /// Takes the `config.json` of any version of transformers.
    pub fn new(mut json: Value) -> Result<Self> {
        ensure!(
            json["use_sliding_window"] != true,
            "its use_sliding_window is true, but must be false for candle-transformers"
        );
        // transformers 5 has the rope's settings in `rope_parameters`, and Gemma's for each kind of layer.
        let by_layer = &json["rope_parameters"];
        let rope = by_layer.get("full_attention").unwrap_or(by_layer);
        if !json["rope_scaling"].is_null()
            || rope["rope_type"].as_str().is_some_and(|kind| kind != "default")
        {
            warn_of_rope_scaling();
        }
        let is_tied = json["model_type"] == "gemma3_text" || json["model_type"] == "smollm3";
        let first_global_layer = json["layer_types"]
            .as_array()
            .map(|layers| layers.iter().take_while(|&kind| kind == "sliding_attention").count());
        let missing = [
            ("rope_theta", rope["rope_theta"].clone()),
            ("rope_local_base_freq", by_layer["sliding_attention"]["rope_theta"].clone()),
            ("sliding_window_pattern", json!(first_global_layer.map_or(6, |layer| layer + 1))),
            ("sliding_window", json["max_position_embeddings"].clone()),
            ("use_sliding_window", json!(false)),
            ("max_window_layers", json["num_hidden_layers"].clone()),
            ("num_key_value_heads", json["num_attention_heads"].clone()),
            ("attention_bias", json!(false)),
            ("tie_word_embeddings", json!(is_tied)),
        ];
        for (key, value) in missing {
            if json[key].is_null() {
                json[key] = value;
            }
        }
        // Qwen 2 states a window that it does not use, but candle-transformers would.
        if json["model_type"] == "qwen2" {
            json["sliding_window"] = json["max_position_embeddings"].clone();
        }
        // This can be a list, which candle-transformers refuses although it has no use for it.
        json["eos_token_id"] = Value::Null;

        let config = Self(json);
        let (heads, kv_heads) =
            (config.size("num_attention_heads")?, config.size("num_key_value_heads")?);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads is {heads}, but must be a multiple of num_key_value_heads, {kv_heads}"
        );
        Ok(config)
    }

    fn size(&self, key: &str) -> Result<usize> {
        let size = self.0[key].as_u64().filter(|&size| size > 0);
        Ok(size
            .with_context(|| format!("{key} is {}, but must be a positive integer", self.0[key]))?
            as usize)
    }

    fn typed<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.0).context("in the model's config.json")
    }
}

/// Gemma divides its attention scores by the root of `query_pre_attn_scalar`, but candle-transformers by that of `head_dim`.
/// The norm of the queries, which multiplies by 1 + w, makes up the difference.
fn scale_queries(config: &Config, weights: &mut HashMap<String, Tensor>) -> Result<()> {
    let factor =
        (config.size("head_dim")? as f64 / config.size("query_pre_attn_scalar")? as f64).sqrt();
    for (_, norm) in weights.iter_mut().filter(|(name, _)| name.ends_with("q_norm.weight")) {
        *norm = norm.affine(factor, factor - 1.0)?;
    }
    Ok(())
}

/// Makes a model of `weights`, which have transformers' names and are all in `dtype` on `device`.
pub fn load(
    config: &Config,
    mut weights: HashMap<String, Tensor>,
    dtype: DType,
    device: &Device,
    wants_head: bool,
) -> Result<Network> {
    let head_name = if config.0["tie_word_embeddings"] == true { EMBEDDING } else { LM_HEAD };
    let head =
        weights.get(head_name).with_context(|| format!("the weights have no {head_name}"))?.clone();
    // Mistral's code looks for an LM head even if the embeddings are tied.
    weights.insert(LM_HEAD.to_owned(), head.clone());
    if config.0["model_type"] == "gemma3_text" {
        scale_queries(config, &mut weights)?;
    }
    let weights = VarBuilder::from_tensors(weights, dtype, device);

    let mut context_length = config.size("max_position_embeddings")?;
    let mut abilities = Abilities::ALL;
    let mut gives_states = true;
    let decoder: Box<dyn Decoder> = match config.0["model_type"].as_str() {
        Some("qwen2") => {
            // The mask of a later pass is joined from a part in f32 and a part in the model's dtype.
            abilities.has_later_passes = dtype == DType::F32;
            let model = qwen2::Model::new(&config.typed()?, weights)?;
            Box::new(Cloned(model, |model, ids, position| model.forward(ids, position, None)))
        }
        Some("qwen3") => {
            Box::new(Cloned(qwen3::Model::new(&config.typed()?, weights)?, qwen3::Model::forward))
        }
        Some("smollm3") => {
            abilities.can_fork = false;
            Box::new(Cloned(
                smollm3::Model::new(&config.typed()?, weights)?,
                smollm3::Model::forward,
            ))
        }
        Some("mistral") => {
            // The model applies its window only within a pass, so a sequence has to fit that window.
            context_length = context_length.min(config.size("sliding_window")?);
            gives_states = false;
            Box::new(Cloned(
                mistral::Model::new(&config.typed()?, weights)?,
                mistral::Model::forward,
            ))
        }
        Some("gemma3_text") => {
            // The masks fit the rotating caches only in a first pass that is within the window.
            let mut first_pass = LONGEST_PASS.min(config.size("sliding_window")?);
            // The values of several tokens and several heads are not contiguous, which those caches refuse.
            if config.size("num_key_value_heads")? > 1 {
                first_pass = 1;
            }
            abilities = Abilities { first_pass, has_later_passes: false, can_fork: false };
            gives_states = false;
            let model = gemma3::Model::new(false, &config.typed()?, weights)?;
            Box::new(Cloned(model, gemma3::Model::forward))
        }
        _ => bail!(
            "its model_type is {}, but must be one of {MODEL_TYPES:?}",
            config.0["model_type"]
        ),
    };

    let (columns, width) = head.dims2()?;
    let (output, row_len) = if gives_states {
        (Output::of(&head, wants_head)?, width)
    } else {
        (Output::Logits, columns)
    };
    let body = Body::Stock(Stock::new(decoder, abilities, (row_len, dtype), device)?);
    Ok(Network { body, output, device: device.clone(), context_length })
}
