//! Rotary position embeddings, with the scalings that Llama models use.

use std::f64::consts::TAU;

use anyhow::{Context, bail};
use candle_core::{DType, Device, Result, Tensor};
use serde::Deserialize;

use super::Config;

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct RopeConfig {
    pub(super) rope_theta: Option<f64>,
    rope_type: Option<String>,
    /// The older name. Some files have both.
    r#type: Option<String>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    attention_factor: Option<f64>,
}

/// How fast each pair of a head's dimensions turns.
pub(super) struct Frequencies {
    radians_per_position: Vec<f64>,
    amplitude: f64,
}

impl RopeConfig {
    pub(super) fn frequencies(&self, config: &Config) -> anyhow::Result<Frequencies> {
        let theta = self.rope_theta.unwrap_or(10_000.0);
        let pairs = config.head_dim() / 2;
        let trained_length =
            self.original_max_position_embeddings.unwrap_or(config.context_length() as f64);
        let factor = || self.factor.context("its rope scaling has no factor");
        // Every scaling slows each pair by `factor`, to a degree between 0 and 1.
        let scaled = |factor: f64, amplitude: f64, degree: &dyn Fn(f64, f64) -> f64| {
            let frequency = |pair: usize| {
                let plain = theta.powf(-(pair as f64) / pairs as f64);
                let degree = degree(pair as f64, plain).clamp(0.0, 1.0);
                plain * (1.0 - degree + degree / factor)
            };
            Frequencies { radians_per_position: (0..pairs).map(frequency).collect(), amplitude }
        };

        Ok(match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            // Dynamic scaling starts only past the context length, where the runner stops.
            "default" | "dynamic" => scaled(1.0, 1.0, &|_, _| 0.0),
            "linear" => scaled(factor()?, 1.0, &|_, _| 1.0),
            "llama3" => {
                let (low, high) =
                    (self.low_freq_factor.unwrap_or(1.0), self.high_freq_factor.unwrap_or(4.0));
                scaled(factor()?, 1.0, &|_, plain| {
                    (high - plain * trained_length / TAU) / (high - low)
                })
            }
            "yarn" => {
                let pair_with_turns =
                    |turns: f64| pairs as f64 * (trained_length / (turns * TAU)).log(theta);
                let first = pair_with_turns(self.beta_fast.unwrap_or(32.0)).floor().max(0.0);
                let last = pair_with_turns(self.beta_slow.unwrap_or(1.0))
                    .ceil()
                    .min(2.0 * pairs as f64 - 1.0);
                let amplitude =
                    self.attention_factor.unwrap_or(1.0 + 0.1 * factor()?.max(1.0).ln());
                scaled(factor()?, amplitude, &|pair, _| (pair - first) / (last - first).max(1e-3))
            }
            other => bail!(
                "its rope type is {other:?}, but must be default, dynamic, linear, llama3 or yarn"
            ),
        })
    }
}

/// The rotations of some positions.
pub(super) struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Frequencies {
    pub(super) fn at(
        &self,
        positions: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Rotation> {
        let table = |wave: fn(f64) -> f64| {
            let row = |&position: &usize| {
                let value =
                    move |radians: &f64| (self.amplitude * wave(position as f64 * radians)) as f32;
                self.radians_per_position.iter().map(value)
            };
            Tensor::from_iter(positions.iter().flat_map(row), device)?
                .reshape((positions.len(), ()))?
                .to_dtype(dtype)
        };
        Ok(Rotation { cos: table(f64::cos)?, sin: table(f64::sin)? })
    }
}

impl Rotation {
    /// Rotates `[tokens, heads, head_dim]`.
    pub(super) fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        candle_nn::rotary_emb::rope_thd(&heads.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}
