//! Speculative decoding: something cheap drafts several tokens, and one pass of the model checks them.
//!
//! Each of the model's rows goes through the request's whole pipeline, with the history, grammar
//! and state that it would have had in plain decoding.
//!
//! ```
//! use sampling_engine::candle_core::{Device, Tensor};
//! use sampling_engine::speculation::Draft;
//! use sampling_engine::{Batch, Sampler, SamplingParams};
//!
//! let sampler = Sampler::new(3);
//! let mut sequence = sampler.sequence(&SamplingParams::builder().temperature(0.0).build()?, &[0])?;
//! let draft = Draft::new([1, 1]);
//!
//! let mut batch = Batch::new();
//! batch.push_draft(&sequence, 0..1, &draft)?; // the model reads the last token, then the draft
//! let logits = Tensor::new(&[[0f32, 9., 0.], [0., 0., 9.], [9., 0., 0.]], &Device::Cpu)?;
//! let verified = sampler.verify(&logits, &batch, [&mut sequence], &[draft])?;
//! assert_eq!((verified.rows[0].clone()?.accepted, sequence.output()), (1, &[1, 2][..]));
//! # Ok::<(), sampling_engine::candle_core::Error>(())
//! ```

pub(crate) mod check;
mod drafter;
mod ngram;

pub use crate::batch::draft::{Acceptance, Draft, Relaxed};
use crate::{Logprobs, RowError, Sample};
pub use drafter::Drafter;
pub use ngram::NgramDrafter;

/// What one sequence got from [`Sampler::verify`](crate::Sampler::verify).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// How many of the drafted tokens were accepted.
    pub accepted: usize,
    /// The accepted tokens, and then one of the model's own, all of them committed. The model's own token is
    /// missing if the sequence ended before it, or if its row failed. A prompt chunk has no samples.
    pub samples: Vec<Sample>,
    /// The prompt tokens that this step's rows predict, as pairs of a position in the prompt and that token's
    /// logprobs. It is empty unless the request has `prompt_logprobs`.
    pub prompt_logprobs: Vec<(usize, Logprobs)>,
}

impl Verdict {
    /// The tokens that the sequence has kept. A sample with a [`rewind`](Sample::rewind) has none.
    fn tokens(&self) -> impl Iterator<Item = u32> {
        self.samples.iter().filter(|sample| sample.rewind.is_none()).map(|sample| sample.token)
    }
}

/// What a batch got from [`Sampler::verify`](crate::Sampler::verify).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verified {
    /// A result for each sequence, in the order pushed. A sequence whose result is an error is unchanged.
    pub rows: Vec<Result<Verdict, RowError>>,
}

impl Verified {
    /// Every sequence's new tokens, laid end to end. A token that a banned string has refused is not among them.
    pub fn tokens(&self) -> Vec<u32> {
        self.rows.iter().flatten().flat_map(Verdict::tokens).collect()
    }

    /// Where each sequence's share of [`tokens`](Self::tokens) starts, and then the total number of tokens.
    pub fn offsets(&self) -> Vec<usize> {
        let mut offsets = vec![0];
        let mut total = 0;
        for row in &self.rows {
            if let Ok(verdict) = row {
                total += verdict.tokens().count();
            }
            offsets.push(total);
        }
        offsets
    }
}
