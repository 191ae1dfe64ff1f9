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

mod check;
mod drafter;
mod target;
mod verify;

use candle_core::Tensor;

use crate::{Logprobs, ParamsError, RowError, Sample};
pub use drafter::Drafter;

/// Proposed next tokens for one sequence, and how to judge them. The default has none.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Draft {
    tokens: Vec<u32>,
    /// A `[vocab]` row for each token.
    probabilities: Option<Vec<Tensor>>,
    acceptance: Acceptance,
}

/// When a drafted token is accepted. An id past the vocabulary never is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acceptance {
    /// When the model draws that very token. The output is token for token that of plain decoding.
    #[default]
    Match,
    /// With probability p / q, where q is the draft's, or 1 if it has none. Otherwise the token is
    /// drawn from what is left of p. The output has the model's distribution, but other tokens than
    /// plain decoding gives for the seed.
    Rejection,
    /// When it is among the model's favourites. This changes the distribution.
    Relaxed(Relaxed),
    /// Always, unless a grammar refuses it. For benchmarks only.
    All,
    /// Never. For benchmarks only.
    Never,
}

/// The lossy rule. A token is accepted if it is in the shortest prefix of the first
/// `max_candidate_len` ranks that reaches the request's `top_p`, or in those ranks at all if none does.
///
/// Failing that, a token of rank 2 is accepted if the next `verify_window` drafted tokens each have
/// rank 1. They are accepted with it, and the check ends there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relaxed {
    max_candidate_len: usize,
    verify_window: usize,
}

impl Relaxed {
    /// `max_candidate_len` is at least 1. The defaults are 5 and 2.
    pub fn new(max_candidate_len: usize, verify_window: usize) -> Result<Self, ParamsError> {
        sampling_params::range::check_positive_count("max_candidate_len", max_candidate_len)?;
        Ok(Self { max_candidate_len, verify_window })
    }
}

impl Default for Relaxed {
    fn default() -> Self {
        Self { max_candidate_len: 5, verify_window: 2 }
    }
}

impl Draft {
    /// These tokens, to be accepted if they [match](Acceptance::Match).
    pub fn new(tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { tokens: tokens.into_iter().collect(), ..Self::default() }
    }

    /// Chooses the rule.
    pub fn acceptance(mut self, acceptance: Acceptance) -> Self {
        self.acceptance = acceptance;
        self
    }

    /// The distribution that each token was drawn from, as `[vocab]` rows, for
    /// [rejection sampling](Acceptance::Rejection). They are checked when they are verified.
    pub fn with_probabilities(mut self, rows: impl IntoIterator<Item = Tensor>) -> Self {
        self.probabilities = Some(rows.into_iter().collect());
        self
    }

    /// The tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Their distributions, if it has them.
    pub fn probabilities(&self) -> Option<&[Tensor]> {
        self.probabilities.as_deref()
    }
}

/// What one sequence got from [`Sampler::verify`](crate::Sampler::verify).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// How many of the drafted tokens were accepted.
    pub accepted: usize,
    /// Those tokens, and then one of the model's own, all committed. That last one is missing if the
    /// sequence ended before it, or if its row failed. A prompt chunk has no samples.
    pub samples: Vec<Sample>,
    /// As in a [`BatchRow`](crate::BatchRow).
    pub prompt_logprobs: Vec<(usize, Logprobs)>,
}

/// What a batch got from [`Sampler::verify`](crate::Sampler::verify).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verified {
    /// For each sequence. One that failed is unchanged.
    pub rows: Vec<Result<Verdict, RowError>>,
}

impl Verified {
    /// Every sequence's new tokens, laid end to end.
    pub fn tokens(&self) -> Vec<u32> {
        self.rows.iter().flatten().flat_map(|row| &row.samples).map(|sample| sample.token).collect()
    }

    /// Where each sequence's share of [`tokens`](Self::tokens) starts, and then their number.
    pub fn offsets(&self) -> Vec<usize> {
        let mut offsets = vec![0];
        for row in &self.rows {
            offsets
                .push(offsets[offsets.len() - 1] + row.as_ref().map_or(0, |row| row.samples.len()));
        }
        offsets
    }
}
