//! Each setting that changes a row, as a tensor op on the sampler's own kernels.
//!
//! A filter takes logits of shape `[vocab]` or `[rows, vocab]` in f32, bf16 or f16, and returns new
//! f32 logits of the same shape, with −∞ for the tokens that it removes. It stays on the logits'
//! device and reads nothing back. Rows are independent, and a NaN stays a NaN in every filter
//! but [`remove_invalid_values`].
//!
//! Values come in a [`PerRow`], which is checked when it is made and can be kept from step to step.
//! Each stage has a value for "off" that leaves its row exactly as it was.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use sampling_ops::filters::{self, PerRow};
//!
//! let device = Device::Cpu;
//! let heat = PerRow::scalar(0.5, &device)?; // for every row
//! let k = PerRow::new(&[1, 2], &device)?; // one for each row
//!
//! let logits = Tensor::new(&[[1f32, 3., 2.], [1., 3., 2.]], &device)?;
//! let logits = filters::top_k(&filters::temperature(&logits, &heat)?, &k)?;
//! let gone = f32::NEG_INFINITY;
//! assert_eq!(logits.to_vec2::<f32>()?, [[gone, 6., gone], [gone, 6., 4.]]);
//! # Ok::<(), sampling_ops::Error>(())
//! ```
//!
//! | for | use |
//! |---|---|
//! | several filters at about the cost of one | a [`Chain`] |
//! | a token, the first ranks or logprobs, from filtered logits | [`draw`], [`first_ranks`] and [`logprobs`] |
//! | a filter's definition in candle's own ops | [`plain`] |
//!
//! *Rank* orders tokens by logit, from the largest, with ties going to the lower id. *p* is the
//! softmax over the survivors, and *H* its entropy, −Σ p ln p. A *table* is a tensor with an entry
//! for each token, such as a mask or the counts of a history.
//!
//! # CUDA graphs
//!
//! A filter or a chain can be captured in a CUDA graph, once any filter has run on that card outside
//! a capture. A replay reads the logits and the tables as they then are, so update those tensors in
//! place. Keep them alive for as long as the graph, and so too a [`TokenBias`] or [`GreenTokens`], which
//! holds a table. A `PerRow` never changes, so the graph holds its values. [`draw`] and
//! [`synth_id`] cannot be captured.
//!
//! # Errors
//!
//! A filter fails if the logits have another shape or dtype, or no columns, or more than 2²⁴; if a
//! [`PerRow`] or a table has neither one row nor one for each row of the logits; if a table has another
//! width or dtype than the filter names; or if the tensors are not on one device. During a graph's
//! capture, it fails with [`Error::CapturingFirstFilter`] if no
//! filter has run on the card before.

mod appending;
mod chain;
mod cuts;
mod edits;
mod link;
mod maps;
mod results;
mod settings;

use candle_core::Tensor;

use crate::Error;
use crate::backends::router::filter_kernel;
use crate::plain::rows::checked_matrix;
pub use crate::plain::{
    DrawSeed, GreenTokens, NO_TOKEN, PerRow, Ranks, SynthIdBits, TimestampRules, TokenBias,
    count_padded_ids, drop_padding, kind, repeat_lengths, token_counts, token_mask,
};
use crate::program::filter::{FilterCall, FilterKernel};
pub use chain::Chain;
pub use cuts::{
    epsilon_cutoff, eta_cutoff, greedy, min_p, mirostat_v1, mirostat_v2, survivor_tail_free,
    tail_free, top_a, top_h, top_k, top_n_sigma, top_p, typical_p, xtc, xtc_sparing,
};
pub use edits::{
    allow_tokens, ban_tokens, dry, encoder_repetition_penalty, frequency_presence_penalty,
    green_list, length_decay, logit_bias, repetition_penalty, repetition_penalty_from_ids,
    timestamp_rules,
};
pub use maps::{
    adaptive_p, dynamic_temperature, guidance, remove_invalid_values, resolve_infinities,
    smoothing, synth_id, temperature,
};
pub use results::{draw, first_ranks, logprobs, probabilities};

/// The definition of each filter, in candle's own tensor ops.
///
/// Each function here has the signature and the result of its namesake in [`filters`](super::filters),
/// up to rounding, and is far slower. These forms are what the kernels are tested against, what
/// `SamplingPath::Tensor` runs, and what a filter falls back to on a device with no working kernel.
pub mod plain {
    pub use crate::plain::{
        adaptive_p, allow_tokens, ban_tokens, draw, dry, dynamic_temperature,
        encoder_repetition_penalty, epsilon_cutoff, eta_cutoff, first_ranks,
        frequency_presence_penalty, greedy, green_list, guidance, length_decay, logit_bias,
        logprobs, min_p, mirostat_v1, mirostat_v2, probabilities, remove_invalid_values,
        repetition_penalty, repetition_penalty_from_ids, resolve_infinities, smoothing,
        survivor_tail_free, synth_id, tail_free, temperature, timestamp_rules, top_a, top_h, top_k,
        top_n_sigma, top_p, typical_p, xtc, xtc_sparing,
    };
}

/// A device's kernel, with a call that has no ops yet.
type Started<'a> = (Box<dyn FilterKernel>, FilterCall<'a>);

/// Checks a caller's logits, and starts a call on their device's kernel. Returns `None` if the plain form
/// must answer, because there is no row or no kernel.
fn start<'a>(logits: &Tensor) -> Result<Option<Started<'a>>, Error> {
    let matrix = checked_matrix(logits)?;
    if matrix.dim(0)? == 0 {
        return Ok(None);
    }
    let Some(kernel) = filter_kernel(logits.device())? else { return Ok(None) };
    Ok(Some((kernel, FilterCall::new(&matrix)?)))
}
