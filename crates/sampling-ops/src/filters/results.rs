//! What a caller takes from filtered logits: their softmax, a token, their first ranks, or logprobs.

use candle_core::Tensor;

use super::start;
use crate::Error;
use crate::device::check_not_capturing;
use crate::plain::draw::keys_of_rows;
use crate::plain::logprobs::chosen_ids;
use crate::plain::ranks::shape_of_ranks;
use crate::plain::{self, DrawSeed, Ranks};
use crate::program::filter::Output;

/// Returns the softmax of each row, in f32. A row with no survivor gives all zeros.
///
/// Each row is summed in blocks, so that small probabilities are not lost from the total.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[7f32, 7., f32::NEG_INFINITY], &Cpu)?;
/// let changed = filters::probabilities(&logits)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [0.5, 0.5, 0.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn probabilities(logits: &Tensor) -> Result<Tensor, Error> {
    let Some((kernel, call)) = start(logits)? else { return plain::probabilities(logits) };
    Ok(kernel.filter(&call, Output::Probabilities)?.floats(logits.dims())?)
}

/// Draws one token from the softmax of each row, as a u32 tensor without the logits' last dimension.
///
/// `seeds` has one seed for each row. With a single seed, row i draws from that seed's stream plus i.
/// A row with a NaN or with no survivor gives [`NO_TOKEN`](super::NO_TOKEN).
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, DrawSeed, NO_TOKEN};
/// let gone = f32::NEG_INFINITY;
/// let logits = Tensor::new(&[[gone, 0.], [gone, gone]], &Cpu)?;
/// let tokens = filters::draw(&logits, &[DrawSeed::new(7, 0)])?;
/// assert_eq!(tokens.to_vec1::<u32>()?, [1, NO_TOKEN]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns, or if there is neither one seed nor one for each row. During a CUDA graph's capture it
/// fails with [`Error::Capturing`], because every replay would draw with the same noise.
pub fn draw(logits: &Tensor, seeds: &[DrawSeed]) -> Result<Tensor, Error> {
    check_not_capturing(logits.device())?;
    let Some((kernel, call)) = start(logits)? else { return plain::draw(logits, seeds) };
    let keys = keys_of_rows(seeds, call.programs.len())?;
    Ok(kernel.filter(&call, Output::Token(&keys))?.ids(&logits.dims()[..logits.rank() - 1])?)
}

/// Returns the first `count` ranks of each row, in order. A NaN counts as a removed token.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let ranks = filters::first_ranks(&Tensor::new(&[2f32, 4., 1., 3.], &Cpu)?, 2)?;
/// assert_eq!(ranks.ids.to_vec1::<u32>()?, [1, 3]);
/// assert_eq!(ranks.logits.to_vec1::<f32>()?, [4., 3.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns, or if `count` is 0 or above the number of columns.
pub fn first_ranks(logits: &Tensor, count: usize) -> Result<Ranks, Error> {
    let Some((kernel, call)) = start(logits)? else { return plain::first_ranks(logits, count) };
    let shape = shape_of_ranks(logits, count)?;
    let outputs = kernel.filter(&call, Output::Ranks(count))?;
    Ok(Ranks { ids: outputs.ids(&shape)?, logits: outputs.floats(&shape)? })
}

/// Returns the log-softmax of each row at that row's `ids`, as an f32 tensor of their shape.
///
/// `ids` is u32 or i64. It has the shape of the logits without their last dimension, for one token of
/// each row, or with any other last dimension, for several. A removed token gets −∞, and so does an id
/// outside the vocabulary, such as [`NO_TOKEN`](super::NO_TOKEN). A token whose logit is NaN gets NaN,
/// and has no share in the other tokens' softmax.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[[5f32, 5.], [0., f32::NEG_INFINITY]], &Cpu)?;
/// let logprobs = filters::logprobs(&logits, &Tensor::new(&[1u32, 0], &Cpu)?)?;
/// assert_eq!(logprobs.to_vec1::<f32>()?, [0.5f32.ln(), 0.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns, or if `ids` has another dtype or shape, or is on another device.
pub fn logprobs(logits: &Tensor, ids: &Tensor) -> Result<Tensor, Error> {
    let Some((kernel, mut call)) = start(logits)?.filter(|_| ids.elem_count() > 0) else {
        return plain::logprobs(logits, ids);
    };
    let chosen = chosen_ids(logits, ids)?;
    let output = Output::Logprobs { ids: call.add_table(&chosen)?, count: chosen.dim(1)? };
    Ok(kernel.filter(&call, output)?.floats(ids.dims())?)
}
