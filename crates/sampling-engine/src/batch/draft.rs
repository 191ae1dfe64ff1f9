//! The drafted tokens that a batch can hold.

use std::sync::OnceLock;

use candle_core::Tensor;

use super::draft_row::{DraftRow, Form};
use crate::ParamsError;

/// Proposed next tokens for one sequence, and the rule that judges them. The default draft has no tokens.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Draft {
    pub(crate) tokens: Vec<u32>,
    /// For each token, the distribution that it was drawn from. `None` means that each token was certain.
    pub(crate) rows: Option<Vec<DraftRow>>,
    /// The answer of [`probabilities`](Self::probabilities), once that has been called.
    probabilities: OnceLock<Option<Vec<Tensor>>>,
    pub(crate) acceptance: Acceptance,
}

/// The rule by which a drafted token is accepted. No rule accepts an id past the vocabulary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acceptance {
    /// A token is accepted if the model draws that very token. The output is token for token that of plain decoding.
    #[default]
    Match,
    /// A token is accepted with probability p / q, where p is the model's probability for it and q is the draft's, or
    /// 1 if the draft has no probabilities. After a rejection, the token is drawn from max(p − q, 0). The output has
    /// the model's distribution, but other tokens than plain decoding gives for the seed.
    ///
    /// This is the rule of [Leviathan et al. (2022)](https://arxiv.org/abs/2211.17192).
    Rejection,
    /// A token is accepted if it is among the model's favourites. This changes the output's distribution.
    Relaxed(Relaxed),
    /// Every token is accepted, unless a grammar refuses it. This rule is for benchmarks only.
    All,
    /// No token is accepted. This rule is for benchmarks only.
    Never,
    /// The draft is judged as a whole, so that a later token can make up for an earlier one. The output has the
    /// model's distribution, and on average at least as many tokens are accepted as with
    /// [`Rejection`](Self::Rejection). Draw the draft with
    /// [`Drafter::for_block_verification`](crate::speculation::Drafter::for_block_verification).
    ///
    /// This is the block verification of [Sun et al. (2024)](https://arxiv.org/abs/2403.10444).
    Block,
}

/// The settings of [`Acceptance::Relaxed`], which judges a drafted token by its rank in the model's distribution.
///
/// A token is accepted if it is in the shortest prefix of the first
/// `max_candidate_len` ranks that reaches the request's `top_p`, or in those ranks at all if none does.
///
/// Failing that, a token of rank 2 is accepted if the next `verify_window` drafted tokens each have
/// rank 1. Those tokens are accepted with it, and the rest of the draft is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relaxed {
    /// The worst rank, counted from 1, at which a token is accepted by itself.
    pub(crate) max_candidate_len: usize,
    /// How many tokens of rank 1 must follow a token of rank 2 that is not accepted by itself.
    pub(crate) verify_window: usize,
}

impl Relaxed {
    /// Makes the rule's settings. [`Relaxed::default`] has a `max_candidate_len` of 5 and a `verify_window` of 2.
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
    /// Makes a draft of these tokens, which are accepted if they [match](Acceptance::Match) the model's own.
    pub fn new(tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { tokens: tokens.into_iter().collect(), ..Self::default() }
    }

    /// Chooses the rule by which the tokens are accepted.
    pub fn acceptance(mut self, acceptance: Acceptance) -> Self {
        self.acceptance = acceptance;
        self
    }

    /// Gives the distribution that each token was drawn from, as `[vocab]` rows, for
    /// [rejection sampling](Acceptance::Rejection). The rows are not checked until the draft is verified.
    pub fn with_probabilities(self, rows: impl IntoIterator<Item = Tensor>) -> Self {
        self.with_rows(rows.into_iter().map(Form::Probabilities))
    }

    /// Gives the logits that each token was drawn from, as `[vocab]` rows in f32, bf16 or f16, in place of
    /// [probabilities](Self::with_probabilities). A token's distribution is the softmax of its whole row, so apply any
    /// temperature and truncation first. Do not change the rows in place before the draft has been verified.
    pub fn with_logits(self, rows: impl IntoIterator<Item = Tensor>) -> Self {
        self.with_rows(rows.into_iter().map(Form::Logits))
    }

    fn with_rows(self, forms: impl Iterator<Item = Form>) -> Self {
        let rows = Some(forms.map(DraftRow::from).collect());
        Self { rows, probabilities: OnceLock::new(), ..self }
    }

    /// The drafted tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The distribution that each token was drawn from, as `[vocab]` rows of probabilities. It is `None` if the draft
    /// has no distributions, or has a row of a wrong shape or dtype, which verifying it reports.
    pub fn probabilities(&self) -> Option<&[Tensor]> {
        let of_row = |row: &DraftRow| row.probabilities(0).ok().cloned();
        self.probabilities
            .get_or_init(|| self.rows.as_ref()?.iter().map(of_row).collect())
            .as_deref()
    }
}
