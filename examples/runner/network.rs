//! A model's network, whether it is the runner's own Llama or one of candle-transformers' models.

use anyhow::Result;
use candle_core::{Device, Tensor};
use sampling_engine::{Batch, Head};

use crate::llama::{self, Llama};
use crate::stock::{self, Stock};

/// The layers that turn tokens into rows.
pub enum Body {
    /// The runner's own Llama, which reads all the sequences of a batch in one pass.
    Llama(Llama),
    /// One of candle-transformers' models, which reads one sequence at a time.
    Stock(Stock),
}

/// What a [`Body`]'s rows are, and how they become logits.
pub enum Output {
    /// The rows are logits already, because the model keeps its hidden states to itself.
    Logits,
    /// The rows are hidden states, to be multiplied by these `[columns, width]` weights.
    Weights(Tensor),
    /// The rows are hidden states, to be sampled from through this head.
    Head(Head),
}

impl Output {
    /// The output of a model whose LM head has these `weights`.
    pub fn of(weights: &Tensor, wants_head: bool) -> Result<Self> {
        if wants_head {
            return Ok(Self::Head(Head::new(weights, None)?));
        }
        Ok(Self::Weights(weights.clone()))
    }
}

/// Everything between tokens and the sampler.
pub struct Network {
    /// The layers that turn tokens into rows.
    pub body: Body,
    /// How those rows become logits.
    pub output: Output,
    /// The device that has the weights.
    pub device: Device,
    /// The most tokens that a sequence can have.
    pub context_length: usize,
}

/// What a network remembers of one sequence. A clone goes on by itself.
#[derive(Clone)]
pub enum Cache {
    /// The keys and values of the runner's own Llama.
    Llama(llama::KvCache),
    /// The state of one of candle-transformers' models.
    Stock(stock::Cache),
}

impl Cache {
    /// How many tokens the network has been given.
    pub fn tokens(&self) -> usize {
        match self {
            Self::Llama(cache) => cache.tokens(),
            Self::Stock(cache) => cache.tokens(),
        }
    }

    /// Forgets all but the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) -> Result<()> {
        match self {
            Self::Llama(cache) => cache.truncate(tokens)?,
            Self::Stock(cache) => cache.truncate(tokens),
        }
        Ok(())
    }
}

impl Network {
    /// The cache of a sequence that has no tokens yet.
    pub fn new_cache(&self) -> Cache {
        match self.body {
            Body::Llama(_) => Cache::Llama(llama::KvCache::default()),
            Body::Stock(_) => Cache::Stock(stock::Cache::default()),
        }
    }

    /// Reads each sequence's new tokens, and returns the rows that `batch` asks for.
    pub fn forward(&self, chunks: Vec<(&[u32], &mut Cache)>, batch: &Batch) -> Result<Tensor> {
        let (mut for_llama, mut for_stock) = (Vec::new(), Vec::new());
        for (tokens, cache) in chunks {
            match cache {
                Cache::Llama(cache) => for_llama.push((tokens, cache)),
                Cache::Stock(cache) => for_stock.push((tokens, cache)),
            }
        }
        match &self.body {
            Body::Llama(llama) => Ok(batch.select(&llama.forward(&mut for_llama)?)?),
            Body::Stock(stock) => stock.forward(for_stock, batch.rows()),
        }
    }
}
