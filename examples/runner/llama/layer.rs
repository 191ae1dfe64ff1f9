//! One transformer layer.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Activation, Linear, RmsNorm, VarBuilder, linear_b, rms_norm};

use super::Config;
use super::rope::Rotation;

/// One sequence's keys and values in one layer, each `[kv_heads, tokens, head_dim]`.
#[derive(Clone)]
pub(super) struct KeysAndValues(Tensor, Tensor);

impl KeysAndValues {
    pub(super) fn truncate(&mut self, tokens: usize) -> Result<()> {
        *self = Self(self.0.narrow(1, 0, tokens)?, self.1.narrow(1, 0, tokens)?);
        Ok(())
    }
}

/// One sequence's share of a forward pass.
pub(super) struct Span<'a> {
    pub(super) tokens: usize,
    /// −∞ where a new token would see a later one. A single new token needs none.
    pub(super) causal_mask: Option<Tensor>,
    /// By layer.
    pub(super) past: &'a mut [Option<KeysAndValues>],
}

pub(super) struct Layer {
    index: usize,
    head_dim: usize,
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl Layer {
    pub(super) fn load(index: usize, config: &Config, weights: &VarBuilder<'_>) -> Result<Self> {
        let (hidden, inner, head_dim) =
            (config.hidden_size, config.intermediate_size, config.head_dim());
        let (queries, keys) = (config.num_attention_heads * head_dim, config.kv_heads() * head_dim);
        let norm = |name: &str| rms_norm(hidden, config.norm_epsilon(), weights.pp(name));
        let attention = |from: usize, to: usize, name: &str| {
            linear_b(from, to, config.attention_bias, weights.pp("self_attn").pp(name))
        };
        let mlp = |from: usize, to: usize, name: &str| {
            linear_b(from, to, config.mlp_bias, weights.pp("mlp").pp(name))
        };
        Ok(Self {
            index,
            head_dim,
            attention_norm: norm("input_layernorm")?,
            query: attention(hidden, queries, "q_proj")?,
            key: attention(hidden, keys, "k_proj")?,
            value: attention(hidden, keys, "v_proj")?,
            output: attention(queries, hidden, "o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: mlp(hidden, inner, "gate_proj")?,
            up: mlp(hidden, inner, "up_proj")?,
            down: mlp(inner, hidden, "down_proj")?,
            activation: config.activation(),
        })
    }

    /// `hidden` is `[tokens, hidden_size]`, with the spans' tokens one after another.
    pub(super) fn forward(
        &self,
        hidden: &Tensor,
        rotation: &Rotation,
        spans: &mut [Span<'_>],
    ) -> Result<Tensor> {
        let hidden =
            (hidden + self.attention(&self.attention_norm.forward(hidden)?, rotation, spans)?)?;
        let normed = self.mlp_norm.forward(&hidden)?;
        let inner =
            (self.activation.forward(&self.gate.forward(&normed)?)? * self.up.forward(&normed)?)?;
        hidden + self.down.forward(&inner)?
    }

    fn attention(
        &self,
        input: &Tensor,
        rotation: &Rotation,
        spans: &mut [Span<'_>],
    ) -> Result<Tensor> {
        let heads = |projection: &Linear| {
            projection.forward(input)?.reshape((input.dim(0)?, (), self.head_dim))
        };
        let queries = (rotation.apply(&heads(&self.query)?)? / (self.head_dim as f64).sqrt())?;
        let keys = rotation.apply(&heads(&self.key)?)?;
        let values = heads(&self.value)?;

        let mut attended = Vec::with_capacity(spans.len());
        let mut start = 0;
        for span in spans {
            let by_head =
                |all: &Tensor| all.narrow(0, start, span.tokens)?.transpose(0, 1)?.contiguous();
            let mut seen = KeysAndValues(by_head(&keys)?, by_head(&values)?);
            if let Some(past) = &span.past[self.index] {
                seen = KeysAndValues(
                    Tensor::cat(&[&past.0.contiguous()?, &seen.0], 1)?,
                    Tensor::cat(&[&past.1.contiguous()?, &seen.1], 1)?,
                );
            }
            attended.push(attend(&by_head(&queries)?, &seen, span.causal_mask.as_ref())?);
            span.past[self.index] = Some(seen);
            start += span.tokens;
        }
        self.output.forward(&Tensor::cat(&attended, 0)?)
    }
}

/// From `[heads, tokens, head_dim]` queries to `[tokens, heads * head_dim]`.
fn attend(
    queries: &Tensor,
    KeysAndValues(keys, values): &KeysAndValues,
    mask: Option<&Tensor>,
) -> Result<Tensor> {
    let (heads, tokens, head_dim) = queries.dims3()?;
    let (kv_heads, length, _) = keys.dims3()?;
    // Stacking the heads that share keys saves repeating the keys.
    let mut scores =
        queries.reshape((kv_heads, (), head_dim))?.matmul(&keys.t()?)?.to_dtype(DType::F32)?;
    if let Some(mask) = mask {
        scores = scores
            .reshape((heads, tokens, length))?
            .broadcast_add(mask)?
            .reshape(scores.shape())?;
    }
    let mixed =
        candle_nn::ops::softmax_last_dim(&scores)?.to_dtype(values.dtype())?.matmul(values)?;
    mixed.reshape((heads, tokens, head_dim))?.transpose(0, 1)?.reshape((tokens, heads * head_dim))
}
