//! The filters that single tokens out by their ids: the masks, the penalties and the green list. Each is
//! a [`Chain`] of one.

use candle_core::Tensor;

use super::chain::Chain;
use crate::Error;
use crate::plain::{GreenTokens, PerRow, TimestampRules, TokenBias, kind};

/// Removes the tokens where `mask` is 0. The mask has one row for all rows of logits, or one for
/// each.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let mask = filters::token_mask(&[[0, 3]], 4, &Cpu)?;
/// let kept = filters::allow_tokens(&logits, &mask)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 0, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mask` is not a u8 tensor on the same device, of shape `[vocab]`,
/// `[1, vocab]` or `[rows, vocab]`.
pub fn allow_tokens(logits: &Tensor, mask: &Tensor) -> Result<Tensor, Error> {
    Chain::new().allow_tokens(mask).apply(logits)
}

/// Removes the tokens where `mask` is not 0. The mask has one row for all rows of logits, or one
/// for each.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let mask = filters::token_mask(&[[0, 3]], 4, &Cpu)?;
/// let kept = filters::ban_tokens(&logits, &mask)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 1, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mask` is not a u8 tensor on the same device, of shape `[vocab]`,
/// `[1, vocab]` or `[rows, vocab]`.
pub fn ban_tokens(logits: &Tensor, mask: &Tensor) -> Result<Tensor, Error> {
    Chain::new().ban_tokens(mask).apply(logits)
}

/// Adds each token's bias to its logit. A bias never brings back a removed token.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[1f32, 2.], &Cpu)?;
/// let bias = filters::TokenBias::new(&[[(1, 0.5)]], 2, &Cpu)?;
/// let changed = filters::logit_bias(&logits, &bias)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [1., 2.5]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `bias` is on another device, is for another vocabulary size, or has
/// neither one row nor one for each row of logits.
pub fn logit_bias(logits: &Tensor, bias: &TokenBias) -> Result<Tensor, Error> {
    Chain::new().logit_bias(bias).apply(logits)
}

/// Penalises each token whose count is not 0. A positive logit is divided by `penalty`, and any
/// other logit is multiplied by it.
///
/// The penalty is from Keskar et al., ["CTRL"](https://arxiv.org/abs/1909.05858) (2019), with the
/// rule for negative logits that transformers uses. `counts` has one row for all rows of logits or
/// one for each, and usually covers the prompt too.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[4f32, -4., 4.], &Cpu)?;
/// let counts = filters::token_counts(&[[0, 0, 1]], 3, &Cpu)?;
/// let changed = filters::repetition_penalty(&logits, &counts, &PerRow::scalar(2.0, &Cpu)?)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [2., -8., 4.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `penalty` is on another device, or has neither one value nor one for
/// each row. `counts` must be a u32 tensor on the same device, of shape `[vocab]`, `[1, vocab]` or
/// `[rows, vocab]`.
pub fn repetition_penalty(
    logits: &Tensor,
    counts: &Tensor,
    penalty: &PerRow<kind::RepetitionPenalty>,
) -> Result<Tensor, Error> {
    Chain::new().repetition_penalty(counts, penalty).apply(logits)
}

/// Applies [`repetition_penalty`] to the tokens in `ids`.
///
/// `ids` has one row for all rows of logits or one for each. Negative ids and ids past the
/// vocabulary are ignored, so either can pad the shorter rows.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[4f32, 4.], &Cpu)?;
/// let ids = Tensor::new(&[1i64, -1], &Cpu)?;
/// let changed = filters::repetition_penalty_from_ids(&logits, &ids, &PerRow::scalar(2.0, &Cpu)?)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [4., 2.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `penalty` is on another device, or has neither one value nor one for
/// each row. `ids` must be a u32 or i64 tensor on the same device, of shape `[length]`,
/// `[1, length]` or `[rows, length]`.
pub fn repetition_penalty_from_ids(
    logits: &Tensor,
    ids: &Tensor,
    penalty: &PerRow<kind::RepetitionPenalty>,
) -> Result<Tensor, Error> {
    Chain::new().repetition_penalty_from_ids(ids, penalty).apply(logits)
}

/// Subtracts `frequency` · count + `presence` from the logit of each token whose count is not 0, as
/// OpenAI's API does.
///
/// `counts` has one row for all rows of logits or one for each, and usually covers the output only.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[4f32, 4., 4.], &Cpu)?;
/// let counts = filters::token_counts(&[[0, 0, 1]], 3, &Cpu)?;
/// let frequency = PerRow::scalar(1.0, &Cpu)?;
/// let presence = PerRow::scalar(0.5, &Cpu)?;
/// let changed = filters::frequency_presence_penalty(&logits, &counts, &frequency, &presence)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [1.5, 2.5, 4.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `frequency` or `presence` is on another device, or has neither one
/// value nor one for each row. `counts` must be a u32 tensor on the same device, of shape
/// `[vocab]`, `[1, vocab]` or `[rows, vocab]`.
pub fn frequency_presence_penalty(
    logits: &Tensor,
    counts: &Tensor,
    frequency: &PerRow<kind::FrequencyPenalty>,
    presence: &PerRow<kind::PresencePenalty>,
) -> Result<Tensor, Error> {
    Chain::new().frequency_presence_penalty(counts, frequency, presence).apply(logits)
}

/// For each token whose count is not 0: z · r if z > 0, and otherwise z / r. Above 1, this favours those tokens.
///
/// `counts` is u32, with one row for all or one for each, and covers the source text.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[4f32, -4., 4.], &Cpu)?;
/// let counts = filters::token_counts(&[[0, 1]], 3, &Cpu)?;
/// let changed = filters::encoder_repetition_penalty(&logits, &counts, &PerRow::scalar(2.0, &Cpu)?)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [8., -2., 4.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `penalty` is on another device, or has neither one value nor one for
/// each row. `counts` must be a u32 tensor on the same device, of shape `[vocab]`, `[1, vocab]` or
/// `[rows, vocab]`.
pub fn encoder_repetition_penalty(
    logits: &Tensor,
    counts: &Tensor,
    penalty: &PerRow<kind::EncoderRepetitionPenalty>,
) -> Result<Tensor, Error> {
    Chain::new().encoder_repetition_penalty(counts, penalty).apply(logits)
}

/// Penalises the tokens that would continue a repeat, the more the longer that repeat is.
///
/// A token whose length L is at least `allowed` loses `multiplier` · `base`^(L − `allowed`) from
/// its logit. `lengths` comes from [`repeat_lengths`](super::repeat_lengths), and has one row for all rows of logits or
/// one for each.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0f32, 0., 0.], &Cpu)?;
/// let lengths = filters::repeat_lengths(&[[0, 1, 2, 0, 1]], &[], 3, &Cpu)?;
/// let multiplier = PerRow::scalar(0.5, &Cpu)?;
/// let base = PerRow::scalar(1.75, &Cpu)?;
/// let allowed = PerRow::scalar(2, &Cpu)?;
/// let changed = filters::dry(&logits, &lengths, &multiplier, &base, &allowed)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [0., 0., -0.5]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `multiplier`, `base` or `allowed` is on another device, or has neither
/// one value nor one for each row. `lengths` must be a u32 tensor on the same device, of shape
/// `[vocab]`, `[1, vocab]` or `[rows, vocab]`.
pub fn dry(
    logits: &Tensor,
    lengths: &Tensor,
    multiplier: &PerRow<kind::DryMultiplier>,
    base: &PerRow<kind::DryBase>,
    allowed: &PerRow<kind::DryAllowedLength>,
) -> Result<Tensor, Error> {
    Chain::new().dry(lengths, multiplier, base, allowed).apply(logits)
}

/// For each token where `stop_mask` is not 0: z + |z| · (`growth` − 1).
///
/// For `exponential_decay_length_penalty`, `growth` is its factor to the power of the tokens past its start.
/// `stop_mask` is u8, with one row for all or one for each.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[4f32, -4., 4.], &Cpu)?;
/// let stop_mask = filters::token_mask(&[[0, 1]], 3, &Cpu)?;
/// let changed = filters::length_decay(&logits, &stop_mask, &PerRow::scalar(1.5, &Cpu)?)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [6., -2., 4.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `growth` is on another device, or has neither one value nor one for
/// each row. `stop_mask` must be a u8 tensor on the same device, of shape `[vocab]`, `[1, vocab]`
/// or `[rows, vocab]`.
pub fn length_decay(
    logits: &Tensor,
    stop_mask: &Tensor,
    growth: &PerRow<kind::LengthGrowth>,
) -> Result<Tensor, Error> {
    Chain::new().length_decay(stop_mask, growth).apply(logits)
}

/// Removes the tokens that Whisper's rules forbid next. Then, if the timestamps together are likelier than each other
/// token, it keeps only those.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, TimestampRules};
/// # use sampling_params::SamplingParams;
/// // Token 0 is text, 1 stops, 2 turns timestamps off, and 3 and 4 are timestamps.
/// let params = SamplingParams::builder().return_timestamps(true).no_timestamps_token_id(2).stop_token_ids([1]);
/// let rules = TimestampRules::new(&params.build()?, &[vec![], vec![3]], &Cpu)?;
/// let kept = filters::timestamp_rules(&Tensor::new(&[[0f32; 5]; 2], &Cpu)?, &rules)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec2::<u8>()?, [[0, 0, 0, 1, 1], [1, 1, 0, 0, 0]]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `rules` is on another device, or has neither one output nor one for
/// each row.
/// It fails too if an id in the rules' settings is past the logits' last column.
pub fn timestamp_rules(logits: &Tensor, rules: &TimestampRules) -> Result<Tensor, Error> {
    Chain::new().timestamp_rules(rules).apply(logits)
}

/// Adds the watermark's bias to the green survivors. The logits may have had their padding dropped.
///
/// ```
/// # use candle_core::{DType, Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, GreenTokens};
/// # use sampling_params::GreenList;
/// // By default a quarter of the tokens get a bias of 2.
/// let green = GreenTokens::new(&GreenList::new(42), &[[7]], 100, &Cpu)?;
/// let marked = filters::green_list(&Tensor::zeros(100, DType::F32, &Cpu)?, &green)?;
/// assert_eq!(marked.sum_all()?.to_scalar::<f32>()?, 50.0);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `green` is on another device, is narrower than the logits, or has
/// neither one history nor one for each row.
pub fn green_list(logits: &Tensor, green: &GreenTokens) -> Result<Tensor, Error> {
    Chain::new().green_list(green).apply(logits)
}
