//! The filters that give every token a new logit. Each is a [`Chain`] of one.

use candle_core::Tensor;

use super::chain::Chain;
use crate::Error;
use crate::plain::{PerRow, SynthIdBits, kind};

/// Divides each logit z by the temperature T. A row with T below 0.00001 keeps only its first rank,
/// as with [`greedy`](super::greedy).
///
/// If dividing a row's maximum would overflow, the row becomes (z − max) / T, which is the same
/// distribution.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[1f32, 3.], &Cpu)?;
/// let changed = filters::temperature(&logits, &PerRow::scalar(0.5, &Cpu)?)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [2., 6.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `temperature` is on another device, or has neither one value nor one
/// for each row.
pub fn temperature(
    logits: &Tensor,
    temperature: &PerRow<kind::Temperature>,
) -> Result<Tensor, Error> {
    Chain::new().temperature(temperature).apply(logits)
}

/// Applies a [`temperature`] that rises with the row's entropy H.
///
/// The temperature is `min` + (`max` − `min`) · (H / ln survivors)^`exponent`. A row with one
/// survivor, or whose `max` is 0, is left as it is.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[4f32, 4.], &Cpu)?; // flat, so T is the maximum
/// let min = PerRow::scalar(1.0, &Cpu)?;
/// let max = PerRow::scalar(2.0, &Cpu)?;
/// let exponent = PerRow::scalar(1.0, &Cpu)?;
/// let changed = filters::dynamic_temperature(&logits, &min, &max, &exponent)?;
/// assert_eq!(changed.round()?.to_vec1::<f32>()?, [2., 2.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `min`, `max` or `exponent` is on another device, or has neither one
/// value nor one for each row.
pub fn dynamic_temperature(
    logits: &Tensor,
    min: &PerRow<kind::DynatempMin>,
    max: &PerRow<kind::DynatempMax>,
    exponent: &PerRow<kind::DynatempExponent>,
) -> Result<Tensor, Error> {
    Chain::new().dynamic_temperature(min, max, exponent).apply(logits)
}

/// Reshapes each logit by the square and the cube of its distance from the maximum.
///
/// With d = z − max, f the `factor` and c the `curve`, the new logit is max − f·(3 − c)/2·d² + f·(c
/// − 1)/2·d³. A curve above 3 lifts close rivals above the first rank.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[5f32, 4., 3.], &Cpu)?;
/// let factor = PerRow::scalar(0.5, &Cpu)?;
/// let curve = PerRow::scalar(1.0, &Cpu)?;
/// let changed = filters::smoothing(&logits, &factor, &curve)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [5., 4.5, 3.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `factor` or `curve` is on another device, or has neither one value nor
/// one for each row.
pub fn smoothing(
    logits: &Tensor,
    factor: &PerRow<kind::SmoothingFactor>,
    curve: &PerRow<kind::SmoothingCurve>,
) -> Result<Tensor, Error> {
    Chain::new().smoothing(factor, curve).apply(logits)
}

/// Gives the highest logits to the tokens whose probability is nearest to `target`.
///
/// With d = |p − `target`| / 0.3, each survivor's new logit is 5 − 10d² / (1 + d). This filter is
/// only the reshaping, for a fixed target. A sampler also moves the target after each draw.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0f32, 0.], &Cpu)?;
/// let changed = filters::adaptive_p(&logits, &PerRow::scalar(0.5, &Cpu)?)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [5., 5.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `target` is on another device, or has neither one value nor one for
/// each row.
pub fn adaptive_p(logits: &Tensor, target: &PerRow<kind::AdaptiveTarget>) -> Result<Tensor, Error> {
    Chain::new().adaptive_p(target).apply(logits)
}

/// Gives u + `scale` · (c − u), where c is the log-softmax of `logits` and u that of `unconditional`, the model's
/// logits after a negative prompt. Where c or u is −∞, a token gets c. A scale of 1 turns guidance off, and
/// leaves the row's logits as they are.
///
/// `unconditional` has one row for all or one for each. A NaN in either row leaves no logprob defined, and so makes
/// the whole row NaN.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.5f32, 0.5], &Cpu)?.log()?;
/// let unconditional = Tensor::new(&[0.8f32, 0.2], &Cpu)?.log()?;
/// let guided = filters::guidance(&logits, &unconditional, &PerRow::scalar(2.0, &Cpu)?)?;
/// // The second token gains, because the negative prompt made it less likely.
/// let probabilities = filters::probabilities(&guided)?.to_vec1::<f32>()?;
/// assert!((probabilities[1] - 0.8).abs() < 1e-5);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `scale` is on another device, or has neither one value nor one for
/// each row. `unconditional` must be a tensor of f32, bf16 or f16 on the same device, of shape
/// `[vocab]`, `[1, vocab]` or `[rows, vocab]`.
pub fn guidance(
    logits: &Tensor,
    unconditional: &Tensor,
    scale: &PerRow<kind::GuidanceScale>,
) -> Result<Tensor, Error> {
    Chain::new().guidance(unconditional, scale).apply(logits)
}

/// For each key in turn, multiplies each token's p by its bit plus the sum of p over the tokens whose bit is 0.
/// The result is ln p. A survivor whose p reaches 0 stays one, with the lowest finite logit.
///
/// A row whose context came shortly before is left as it is.
///
/// ```
/// # use candle_core::{DType, Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, SynthIdBits};
/// # use sampling_params::SynthId;
/// let bits = SynthIdBits::new(&SynthId::new(3, [11, 12, 13]), &[[4, 9]], 100, &Cpu)?;
/// let marked = filters::synth_id(&Tensor::zeros(100, DType::F32, &Cpu)?, &bits)?;
/// // The tokens that win all three rounds are now some three times as likely as the 0.01 that each had.
/// assert!(marked.exp()?.max(0)?.to_scalar::<f32>()? > 0.025);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `bits` is on another device, is for another vocabulary size, or has
/// neither one output nor one for each row.
pub fn synth_id(logits: &Tensor, bits: &SynthIdBits) -> Result<Tensor, Error> {
    Chain::new().synth_id(bits).apply(logits)
}

/// Turns NaN into 0, and an infinity into the nearest finite number.
///
/// This brings back the tokens that an earlier filter removed, so run it before any mask.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[f32::NAN, f32::INFINITY, 2.], &Cpu)?;
/// let repaired = filters::remove_invalid_values(&logits)?;
/// assert_eq!(repaired.to_vec1::<f32>()?, [0., f32::MAX, 2.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn remove_invalid_values(logits: &Tensor) -> Result<Tensor, Error> {
    Chain::new().remove_invalid_values().apply(logits)
}

/// Keeps only the tokens at +∞ in each row that has any, and gives them a logit of 0, so that they
/// are equally likely. Rows without +∞ are unchanged.
///
/// The sampler runs this filter after the masks and the bias, and before any other stage.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[1f32, f32::INFINITY], &Cpu)?;
/// let changed = filters::resolve_infinities(&logits)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [f32::NEG_INFINITY, 0.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn resolve_infinities(logits: &Tensor) -> Result<Tensor, Error> {
    Chain::new().resolve_infinities().apply(logits)
}
