//! A Llama that runs sequences of different lengths as one batch.
//!
//! The sequences' new tokens are laid end to end, so there is no padding. The linear layers see
//! them all at once, and attention runs for each sequence over that sequence's own cache.

mod config;
mod layer;
mod rope;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, RmsNorm, VarBuilder};

pub use config::Config;
use layer::{KeysAndValues, Layer, Span};
use rope::Frequencies;

/// What the model remembers of one sequence. Clones share memory.
#[derive(Clone, Default)]
pub struct KvCache {
    layers: Vec<Option<KeysAndValues>>,
    tokens: usize,
}

impl KvCache {
    /// How many tokens the model has read.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Forgets all but the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) -> Result<()> {
        if tokens >= self.tokens {
            return Ok(());
        }
        self.tokens = tokens;
        self.layers.iter_mut().flatten().try_for_each(|layer| layer.truncate(self.tokens))
    }
}

/// The network.
pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Tensor,
    frequencies: Frequencies,
    context_length: usize,
}

impl Llama {
    /// Makes a Llama of `weights`, which are all in `dtype` on `device`.
    pub fn new(
        config: &Config,
        weights: HashMap<String, Tensor>,
        dtype: DType,
        device: &Device,
    ) -> anyhow::Result<Self> {
        let weights = VarBuilder::from_tensors(weights, dtype, device);
        let body = weights.pp("model");
        let embedding =
            candle_nn::embedding(config.vocab_size, config.hidden_size, body.pp("embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            embedding.embeddings().clone()
        } else {
            weights.get((config.vocab_size, config.hidden_size), "lm_head.weight")?
        };
        let layer = |index: usize| Layer::load(index, config, &body.pp("layers").pp(index));
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: candle_nn::rms_norm(config.hidden_size, config.norm_epsilon(), body.pp("norm"))?,
            head,
            frequencies: config.rope().frequencies(config)?,
            context_length: config.context_length(),
        })
    }

    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// Reads each sequence's new tokens, at least one, and returns the states of them all, as
    /// `[tokens, hidden_size]`.
    pub fn forward(&self, batch: &mut [(&[u32], &mut KvCache)]) -> Result<Tensor> {
        let device = self.embedding.embeddings().device();
        let (mut ids, mut positions, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        for (tokens, cache) in batch {
            ids.extend_from_slice(tokens);
            positions.extend(cache.tokens..cache.tokens + tokens.len());
            let causal_mask = (tokens.len() > 1)
                .then(|| causal_mask(cache.tokens, tokens.len(), device))
                .transpose()?;
            cache.tokens += tokens.len();
            cache.layers.resize(self.layers.len(), None);
            spans.push(Span { tokens: tokens.len(), causal_mask, past: &mut cache.layers });
        }

        let mut hidden = self.embedding.forward(&Tensor::new(ids, device)?)?;
        let rotation = self.frequencies.at(&positions, hidden.dtype(), device)?;
        for layer in &self.layers {
            hidden = layer.forward(&hidden, &rotation, &mut spans)?;
        }
        self.norm.forward(&hidden)
    }

    /// The `[vocab, hidden_size]` matrix that turns states into logits.
    pub fn head(&self) -> &Tensor {
        &self.head
    }
}

fn causal_mask(past: usize, new: usize, device: &Device) -> Result<Tensor> {
    let row = |query: usize| {
        (0..past + new).map(move |key| if key <= past + query { 0.0 } else { f32::NEG_INFINITY })
    };
    Tensor::from_iter((0..new).flat_map(row), device)?.reshape((new, past + new))
}
