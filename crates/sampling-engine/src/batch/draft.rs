//! The drafted tokens that a batch can hold.

use candle_core::Tensor;

use crate::ParamsError;

/// Proposed next tokens for one sequence, and how to judge them. The default has none.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Draft {
    pub(crate) tokens: Vec<u32>,
    /// A `[vocab]` row for each token.
    pub(crate) probabilities: Option<Vec<Tensor>>,
    pub(crate) acceptance: Acceptance,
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
    /// As [`Rejection`](Self::Rejection), but the draft is judged as a whole, so that a later token can make up for an
    /// earlier one. On average it accepts at least as many. Draw the draft with
    /// [`Drafter::for_block_verification`](crate::speculation::Drafter::for_block_verification).
    Block,
}

/// The lossy rule. A token is accepted if it is in the shortest prefix of the first
/// `max_candidate_len` ranks that reaches the request's `top_p`, or in those ranks at all if none does.
///
/// Failing that, a token of rank 2 is accepted if the next `verify_window` drafted tokens each have
/// rank 1. They are accepted with it, and the check ends there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relaxed {
    pub(crate) max_candidate_len: usize,
    pub(crate) verify_window: usize,
}

impl Relaxed {
    /// The defaults are 5 and 2.
    ///
    /// # Errors
    ///
    /// `max_candidate_len` is 0.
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
