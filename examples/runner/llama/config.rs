//! A Llama's `config.json`.

use anyhow::{Result, ensure};
use candle_nn::Activation;
use serde::Deserialize;
use serde_json::Value;

use super::rope::RopeConfig;

/// The sizes and options of a model. Defaults are those of transformers.
#[derive(Debug, Deserialize)]
pub struct Config {
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_hidden_layers: usize,
    pub(super) num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<Activation>,
    rms_norm_eps: Option<f64>,
    max_position_embeddings: Option<usize>,
    #[serde(default)]
    pub(super) tie_word_embeddings: bool,
    #[serde(default)]
    pub(super) attention_bias: bool,
    #[serde(default)]
    pub(super) mlp_bias: bool,
    rope_theta: Option<f64>,
    /// transformers 4 has `rope_scaling` and `rope_theta`; transformers 5 has both in `rope_parameters`.
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
}

impl Config {
    /// Reads the file's contents, and refuses sizes and options that the network cannot have.
    pub fn new(json: Value) -> Result<Self> {
        let config = Self::deserialize(json)?;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "num_attention_heads is {heads}, but must be a positive multiple of num_key_value_heads, {kv_heads}"
        );
        // An unsupported rope type is refused before the weights are downloaded.
        config.rope().frequencies(&config)?;
        Ok(config)
    }

    pub(super) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub(super) fn activation(&self) -> Activation {
        self.hidden_act.unwrap_or(Activation::Silu)
    }

    pub(super) fn norm_epsilon(&self) -> f64 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    pub(super) fn context_length(&self) -> usize {
        self.max_position_embeddings.unwrap_or(2048)
    }

    pub(super) fn rope(&self) -> RopeConfig {
        let mut rope = self
            .rope_parameters
            .as_ref()
            .or(self.rope_scaling.as_ref())
            .cloned()
            .unwrap_or_default();
        rope.rope_theta = rope.rope_theta.or(self.rope_theta);
        rope
    }
}
