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
//! A seed gives other tokens than it does there. A NaN logit or a negative temperature is an
//! error, and a temperature below 0.00001 is greedy.

use candle_core::{DType, Device, Result, Tensor};
use sampling_ops::backend::{penalize_tokens, tempered_probabilities};
use sampling_params::range;

use crate::{ParamsBuilder, RowError, SamplingParams, Stage, stateless};

/// How a [`LogitsProcessor`] chooses. A `p` that is not strictly between 0 and 1 is off.
#[derive(Clone, Debug, PartialEq)]
pub enum Sampling {
    /// The likeliest token.
    ArgMax,
    /// A draw from every token.
    All {
        /// Divides the logits.
        temperature: f64,
    },
    /// A draw from the likeliest tokens.
    TopK {
        /// How many; at least 1.
        k: usize,
        /// Divides the logits.
        temperature: f64,
    },
    /// A draw from the nucleus.
    TopP {
        /// Its probability.
        p: f64,
        /// Divides the logits.
        temperature: f64,
    },
    /// A draw from the tokens that pass both cuts.
    TopKThenTopP {
        /// How many of the likeliest tokens; at least 1.
        k: usize,
        /// The nucleus's share of the whole row, and not of those `k` tokens.
        p: f64,
        /// Divides the logits.
        temperature: f64,
    },
    /// As [`All`](Self::All). Here it follows the seed too.
    GumbelSoftmax {
        /// Divides the logits. At 0 or below, this is [`ArgMax`](Self::ArgMax).
        temperature: f64,
    },
}

/// Draws one token at each call, from one row of logits.
#[derive(Clone, Debug)]
pub struct LogitsProcessor {
    sampling: Sampling,
    seed: u64,
    /// The number of draws so far.
    position: u32,
}

/// A [`Sampling`], with 1 and `None` for what it lacks.
struct Settings {
    temperature: f64,
    k: Option<usize>,
    p: f64,
}

impl LogitsProcessor {
    /// With no temperature, or one below 10⁻⁷, this is [`Sampling::ArgMax`].
    pub fn new(seed: u64, temperature: Option<f64>, top_p: Option<f64>) -> Self {
        let sampling = match (temperature, top_p) {
            (None | Some(..1e-7), _) => Sampling::ArgMax,
            (Some(temperature), None) => Sampling::All { temperature },
            (Some(temperature), Some(p)) => Sampling::TopP { p, temperature },
        };
        Self::from_sampling(seed, sampling)
    }

    /// The values in `sampling` are checked at each draw.
    pub fn from_sampling(seed: u64, sampling: Sampling) -> Self {
        Self { sampling, seed, position: 0 }
    }

    /// The next token. `logits` is `[vocab]` or `[1, vocab]`.
    ///
    /// # Errors
    ///
    /// A setting is out of range, or the logits have another shape, a NaN, or no finite value.
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        self.draw(logits, self.settings()?)
    }

    /// As [`sample`](Self::sample), after `f` has changed the probabilities. It gets them after the
    /// temperature and before any cut, and is not called for `ArgMax` or `GumbelSoftmax`.
    ///
    /// # Errors
    ///
    /// As `sample`, or `f` leaves a probability that is negative or not finite.
    pub fn sample_f(&mut self, logits: &Tensor, f: impl FnOnce(&mut [f32])) -> Result<u32> {
        if matches!(self.sampling, Sampling::ArgMax | Sampling::GumbelSoftmax { .. }) {
            return self.sample(logits);
        }
        let settings = self.settings()?;
        let mut weights = tempered_probabilities(&one_row(logits)?, settings.temperature as f32)?
            .map_err(RowError::from)?;
        f(&mut weights);
        // candle measures the nucleus in the weights as they are left, with no renormalising.
        let total: f64 = weights.iter().copied().map(f64::from).sum();
        let p = if settings.p < 1.0 { (settings.p / total).min(1.0) } else { 1.0 };
        if let Some(&weight) = weights.iter().find(|&&weight| !range::NON_NEGATIVE.contains(weight))
        {
            range::NON_NEGATIVE.check("a probability left by the hook", weight)?;
        }
        weights.iter_mut().for_each(|weight| *weight = weight.ln());
        self.draw(
            &Tensor::new(weights, &Device::Cpu)?,
            Settings { temperature: 1.0, p, ..settings },
        )
    }

    fn settings(&self) -> Result<Settings> {
        let (temperature, k, p) = match self.sampling {
            Sampling::ArgMax | Sampling::GumbelSoftmax { temperature: ..=0.0 } => (0.0, None, 1.0),
            Sampling::All { temperature } | Sampling::GumbelSoftmax { temperature } => {
                (temperature, None, 1.0)
            }
            Sampling::TopK { k, temperature } => (temperature, Some(k), 1.0),
            Sampling::TopP { p, temperature } => (temperature, None, p),
            Sampling::TopKThenTopP { k, p, temperature } => (temperature, Some(k), p),
        };
        k.map_or(Ok(()), |k| range::check_positive_count("k", k))?;
        range::NON_NEGATIVE.check("temperature", temperature as f32)?;
        let p = if p <= 0.0 || p >= 1.0 { 1.0 } else { p };
        range::UNIT.check("p", p as f32)?;
        Ok(Settings { temperature, k, p })
    }

    fn draw(&mut self, logits: &Tensor, Settings { temperature, k, p }: Settings) -> Result<u32> {
        // Cutting the nucleus first measures it on the whole row.
        let params: ParamsBuilder = SamplingParams::builder()
            .order([Stage::Temperature, Stage::TopP, Stage::TopK])
            .temperature(temperature as f32)
            .top_p(p as f32)
            .top_k(k.unwrap_or(0));
        let token =
            stateless::draw(&one_row(logits)?, params, self.seed, self.position)?.remove(0)?;
        self.position = self.position.wrapping_add(1);
        Ok(token)
    }
}

/// `[vocab]`, in a dtype that the kernel reads.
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
/// ones. `logits` is `[vocab]`, and stays on its device. Ids past it are skipped.
///
/// # Errors
///
/// `penalty` is not finite and above 0, or `logits` has another shape.
pub fn apply_repeat_penalty(logits: &Tensor, penalty: f32, context: &[u32]) -> Result<Tensor> {
    range::POSITIVE.check("penalty", penalty)?;
    penalize_tokens(logits, penalty, context)
}
