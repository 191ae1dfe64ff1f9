//! The settings of the three watermarks, and their detectors.
//!
//! ```
//! # use sampling_engine::candle_core::{DType, Device, Tensor};
//! use sampling_engine::watermark::{self, KeyedGumbel};
//! use sampling_engine::{Sampler, SamplingParams};
//!
//! let params = SamplingParams::builder().watermark_config(KeyedGumbel::new(42)).build()?;
//! let sampler = Sampler::new(500);
//! let logits = Tensor::zeros(500, DType::F32, &Device::Cpu)?;
//! let mut sequence = sampler.sequence(&params, &[1])?;
//! for _ in 0..30 {
//!     sampler.step(&logits, [&mut sequence])?;
//! }
//! assert_eq!(watermark::detect(&params, sequence.output(), 500)?.watermarked, Some(true));
//! # Ok::<(), sampling_engine::candle_core::Error>(())
//! ```

mod green;
mod gumbel;
mod synth_id;

pub use sampling_params::{ContextScope, GreenList, KeyedGumbel, SynthId, WatermarkingConfig};
use sampling_params::{ParamsError, SamplingParams, range, refuse};

/// What a detector found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Detection {
    /// How many tokens count.
    pub scored: usize,
    /// The green tokens among them, or the sum of SynthID's bits.
    pub hits: Option<usize>,
    /// A green list's z-score, SynthID's mean bit, or the sum of the keyed draw's evidence.
    pub score: f64,
    /// The chance of such a score in a text with no mark. SynthID has none.
    pub p_value: Option<f64>,
    /// The peer's own verdict: a z-score above 3, or for the keyed draw a p-value of at most 0.01. SynthID has none.
    pub watermarked: Option<bool>,
    /// For each token that counts, what it adds: 1 if it is green, its mean bit, or its evidence.
    pub evidence: Vec<Option<f64>>,
}

/// Looks for the watermark that `params` sets, in an output's tokens without any stop token.
/// `width` is that of the model's logits, with their padding.
///
/// # Errors
///
/// `params` is invalid or has no watermark, or a token is not below `width`.
pub fn detect(
    params: &SamplingParams,
    tokens: &[u32],
    width: usize,
) -> Result<Detection, ParamsError> {
    params.validate()?;
    range::check_vocab_size(width)?;
    for &id in tokens {
        range::check_token("tokens", id, width)?;
    }
    Ok(match (&params.watermarking_config, &params.watermark_config) {
        (Some(WatermarkingConfig::GreenList(config)), _) => green::detect(config, tokens, width),
        (Some(WatermarkingConfig::SynthId(config)), _) => synth_id::detect(config, tokens),
        (_, Some(config)) => gumbel::detect(config, tokens),
        _ => refuse!(
            "watermarking_config",
            "not set",
            "set, or else watermark_config, to say what to look for"
        ),
    })
}

impl Detection {
    /// The count and the sum of some evidence, from which each detector works out the rest.
    fn of(evidence: Vec<Option<f64>>) -> Self {
        Self {
            scored: evidence.iter().flatten().count(),
            // An empty sum is −0, which adding zero makes +0.
            score: evidence.iter().flatten().sum::<f64>() + 0.0,
            evidence,
            ..Self::default()
        }
    }
}
