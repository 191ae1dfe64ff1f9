//! Watermarks, and their detectors.
//!
//! ```
//! # use sampling_engine::candle_core::{DType, Device, Tensor};
//! use sampling_engine::watermark::{self, KeyedGumbel};
//! use sampling_engine::{Sampler, SamplingParams};
//!
//! let params = SamplingParams::builder().watermark_config(KeyedGumbel::new(42)).build()?;
//! let (sampler, logits) = (Sampler::new(500), Tensor::zeros(500, DType::F32, &Device::Cpu)?);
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

use std::fmt;

use sampling_ops::backend::KeyedNoise;
pub use sampling_params::{ContextScope, GreenList, KeyedGumbel, SynthId, WatermarkingConfig};
use sampling_params::{ParamsError, SamplingParams, range, refuse};

use crate::masks::history::History;
use synth_id::Tournament;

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
    tokens.iter().try_for_each(|&id| range::check_token("tokens", id, width))?;
    Ok(match (&params.watermarking_config, &params.watermark_config) {
        (Some(WatermarkingConfig::GreenList(config)), _) => green::detect(config, tokens, width),
        (Some(WatermarkingConfig::SynthId(config)), _) => Tournament::new(config).detect(tokens),
        (_, Some(config)) => gumbel::detect(config, tokens),
        _ => refuse!(
            "watermarking_config",
            "not set",
            "set, or else watermark_config, to say what to look for"
        ),
    })
}

impl Detection {
    fn of(evidence: Vec<Option<f64>>) -> Self {
        Self {
            scored: evidence.iter().flatten().count(),
            score: evidence.iter().flatten().sum::<f64>() + 0.0,
            evidence,
            ..Self::default()
        }
    }
}

/// One request's watermark.
pub(crate) enum Mark {
    Green(GreenList),
    SynthId(Tournament),
    Gumbel(KeyedGumbel),
}

impl Mark {
    pub(crate) fn new(params: &SamplingParams) -> Option<Self> {
        match &params.watermarking_config {
            Some(WatermarkingConfig::GreenList(config)) => Some(Self::Green(config.clone())),
            Some(WatermarkingConfig::SynthId(config)) => {
                Some(Self::SynthId(Tournament::new(config)))
            }
            _ => params.keyed_gumbel().filter(|_| !params.is_greedy()).cloned().map(Self::Gumbel),
        }
    }

    pub(crate) fn is_keyed_draw(&self) -> bool {
        matches!(self, Self::Gumbel(_))
    }

    /// Changes the logits of the survivors of a row of this width.
    pub(crate) fn reshape(&self, history: &History, width: usize, ids: &[u32], logits: &mut [f32]) {
        match self {
            Self::Green(config) => green::favour(config, history, width, ids, logits),
            Self::SynthId(tournament) => tournament.reshape(&history.output, ids, logits),
            Self::Gumbel(_) => {}
        }
    }

    /// The noise of the first attempt at the next token, unless that is a plain draw.
    pub(crate) fn noise(&self, history: &History) -> Option<KeyedNoise> {
        if let Self::Gumbel(config) = self { gumbel::noise(config, history) } else { None }
    }
}

impl fmt::Debug for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mark").finish_non_exhaustive()
    }
}

/// The `width` tokens before a place, with `filler` before the first.
fn context_at(tokens: &[u32], place: usize, width: usize, filler: u32) -> Vec<u32> {
    let missing = std::iter::repeat_n(filler, width.saturating_sub(place));
    missing.chain(tokens[place.saturating_sub(width)..place].iter().copied()).collect()
}
