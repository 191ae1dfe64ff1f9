//! Stand-ins for the sampling in candle-transformers, with its signatures and its distributions.
//!
//! ```
//! // use candle_transformers::generation::{LogitsProcessor, Sampling};
//! // use candle_transformers::utils::apply_repeat_penalty;
//! use sampling_engine::compat::{LogitsProcessor, Sampling, apply_repeat_penalty};
//! # use sampling_engine::candle_core::{Device, Tensor};
//!
//! let mut processor = LogitsProcessor::from_sampling(7, Sampling::TopK { k: 1, temperature: 0.8 });
//! let logits = Tensor::new(&[4f32, 3.0, 0.0], &Device::Cpu)?;
//! assert_eq!(processor.sample(&apply_repeat_penalty(&logits, 2.0, &[0])?)?, 1);
//! # Ok::<(), sampling_engine::candle_core::Error>(())
//! ```
//!
//! A seed gives other tokens here than it does in candle-transformers. A NaN logit or a negative temperature is an
//! error, and a temperature below 0.00001 is greedy.

use candle_core::{DType, Device, Result, Tensor};
use sampling_ops::backend::{penalize_tokens, tempered_probabilities};
use sampling_params::range;

use crate::{ParamsBuilder, RowError, SamplingParams, Stage, stateless};

/// How a [`LogitsProcessor`] chooses a token. A `p` that is not strictly between 0 and 1 turns the nucleus cut off.
#[derive(Clone, Debug, PartialEq)]
pub enum Sampling {
    /// Takes the likeliest token.
    ArgMax,
    /// Draws from every token.
    All {
        /// The divisor of the logits.
        temperature: f64,
    },
    /// Draws from the `k` likeliest tokens.
    TopK {
        /// How many of the likeliest tokens are kept. It must be at least 1.
        k: usize,
        /// The divisor of the logits.
        temperature: f64,
    },
    /// Draws from the nucleus: the fewest likeliest tokens whose probabilities add up to `p`.
    TopP {
        /// The probability that the nucleus must reach.
        p: f64,
        /// The divisor of the logits.
        temperature: f64,
    },
    /// Draws from the tokens that are both among the `k` likeliest and in the nucleus.
    TopKThenTopP {
        /// How many of the likeliest tokens are kept. It must be at least 1.
        k: usize,
        /// The probability that the nucleus must reach, as a share of the whole row and not of the `k` tokens.
        p: f64,
        /// The divisor of the logits.
        temperature: f64,
    },
    /// Draws from every token, as [`All`](Self::All) does. Unlike candle's variant of this name, it follows the seed.
    GumbelSoftmax {
        /// The divisor of the logits. At 0 or below, the likeliest token is taken.
        temperature: f64,
    },
}

/// Draws one token at each call, from one row of logits.
#[derive(Clone, Debug)]
pub struct LogitsProcessor {
    sampling: Sampling,
    seed: u64,
    /// The number of draws so far, which gives each draw its own noise.
    position: u32,
}

/// The values of any [`Sampling`], in one form.
struct DrawSettings {
    /// The divisor of the logits. 0 takes the likeliest token.
    temperature: f64,
    /// How many of the likeliest tokens are kept. `None` keeps them all.
    k: Option<usize>,
    /// The probability that the nucleus must reach. 1 keeps every token.
    p: f64,
}

impl DrawSettings {
    /// The settings of `sampling`, or an error for a value that is out of range.
    fn checked(sampling: &Sampling) -> Result<Self> {
        let uncut = |temperature| Self { temperature, k: None, p: 1.0 };
        let mut settings = match *sampling {
            Sampling::ArgMax | Sampling::GumbelSoftmax { temperature: ..=0.0 } => uncut(0.0),
            Sampling::All { temperature } | Sampling::GumbelSoftmax { temperature } => {
                uncut(temperature)
            }
            Sampling::TopK { k, temperature } => Self { k: Some(k), ..uncut(temperature) },
            Sampling::TopP { p, temperature } => Self { p, ..uncut(temperature) },
            Sampling::TopKThenTopP { k, p, temperature } => Self { temperature, k: Some(k), p },
        };
        if let Some(k) = settings.k {
            range::check_positive_count("k", k)?;
        }
        range::NON_NEGATIVE.check("temperature", settings.temperature as f32)?;
        if settings.p <= 0.0 || settings.p >= 1.0 {
            settings.p = 1.0;
        }
        // Only a NaN can still be out of range.
        range::UNIT.check("p", settings.p as f32)?;
        Ok(settings)
    }
}

impl LogitsProcessor {
    /// Makes a processor from the usual two options. With no temperature, or one below 10⁻⁷, it takes the likeliest
    /// token.
    pub fn new(seed: u64, temperature: Option<f64>, top_p: Option<f64>) -> Self {
        let sampling = match (temperature, top_p) {
            (None | Some(..1e-7), _) => Sampling::ArgMax,
            (Some(temperature), None) => Sampling::All { temperature },
            (Some(temperature), Some(p)) => Sampling::TopP { p, temperature },
        };
        Self::from_sampling(seed, sampling)
    }

    /// Makes a processor that chooses as `sampling` says. The values in `sampling` are not checked until a draw.
    pub fn from_sampling(seed: u64, sampling: Sampling) -> Self {
        Self { sampling, seed, position: 0 }
    }

    /// Draws the next token. `logits` is `[vocab]` or `[1, vocab]`.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or the logits have another shape, a NaN, or no finite value.
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        self.draw(logits, DrawSettings::checked(&self.sampling)?)
    }

    /// Draws the next token, after `f` has changed the probabilities. `f` gets them after the
    /// temperature and before any cut, and is not called for `ArgMax` or `GumbelSoftmax`.
    ///
    /// # Errors
    ///
    /// - A setting is out of range.
    /// - The logits are not `[vocab]` or `[1, vocab]`, or have a NaN or no finite value.
    /// - `f` leaves a probability that is negative or not finite, or leaves none above 0.
    pub fn sample_f(&mut self, logits: &Tensor, f: impl FnOnce(&mut [f32])) -> Result<u32> {
        if matches!(self.sampling, Sampling::ArgMax | Sampling::GumbelSoftmax { .. }) {
            return self.sample(logits);
        }
        let settings = DrawSettings::checked(&self.sampling)?;
        let mut weights = tempered_probabilities(&one_row(logits)?, settings.temperature as f32)?
            .map_err(RowError::from)?;
        f(&mut weights);
        // candle measures the nucleus in the weights as they are left, with no renormalising.
        let total: f64 = weights.iter().copied().map(f64::from).sum();
        let p = if settings.p < 1.0 { (settings.p / total).min(1.0) } else { 1.0 };
        // `check` makes the error, and is called only for a weight that needs one.
        let is_invalid = |weight: &f32| !range::NON_NEGATIVE.contains(*weight);
        if let Some(weight) = weights.iter().copied().find(is_invalid) {
            range::NON_NEGATIVE.check("a probability left by the hook", weight)?;
        }
        for weight in &mut weights {
            *weight = weight.ln();
        }
        // The weights have had the temperature already.
        let remaining = DrawSettings { temperature: 1.0, p, ..settings };
        self.draw(&Tensor::new(weights, &Device::Cpu)?, remaining)
    }

    /// Draws a token with the noise of the current position, and moves to the next position if that succeeds.
    fn draw(&mut self, logits: &Tensor, settings: DrawSettings) -> Result<u32> {
        // Cutting the nucleus before the top k measures it on the whole row, as candle does.
        let params: ParamsBuilder = SamplingParams::builder()
            .order([Stage::Temperature, Stage::TopP, Stage::TopK])
            .temperature(settings.temperature as f32)
            .top_p(settings.p as f32)
            .top_k(settings.k.unwrap_or(0));
        let token =
            stateless::draw(&one_row(logits)?, params, self.seed, self.position)?.remove(0)?;
        self.position = self.position.wrapping_add(1);
        Ok(token)
    }
}

/// Turns `[vocab]` or `[1, vocab]` logits into `[vocab]`, in a dtype that the kernel reads.
fn one_row(logits: &Tensor) -> Result<Tensor> {
    let ([_] | [1, _]) = logits.dims() else {
        let expected = "[vocab] or [1, vocab]".to_owned();
        return Err(crate::Error::shape("logits", logits.dims(), expected).into());
    };
    match logits.dtype() {
        DType::BF16 | DType::F16 => logits.flatten_all(),
        _ => logits.flatten_all()?.to_dtype(DType::F32),
    }
}

/// Divides the positive logits of the tokens in `context` by `penalty`, and multiplies the negative
/// ones. `logits` is `[vocab]`, and stays on its device. Ids past its end are skipped.
///
/// # Errors
///
/// `penalty` is not finite and above 0, or `logits` is not `[vocab]`.
pub fn apply_repeat_penalty(logits: &Tensor, penalty: f32, context: &[u32]) -> Result<Tensor> {
    range::POSITIVE.check("penalty", penalty)?;
    penalize_tokens(logits, penalty, context)
}
