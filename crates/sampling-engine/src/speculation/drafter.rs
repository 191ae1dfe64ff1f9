//! Drawing a draft from a draft model, or from a model's extra prediction heads.

use super::{Acceptance, Draft};
use crate::batch::draft_row::Form;
use crate::{Sample, Sequence};

/// A throwaway copy of a sequence, which draws a draft with [`Sampler::draft`](crate::Sampler::draft).
///
/// The copy has the request's settings, grammar and noise, so it draws the model's own token whenever
/// the draft model's distribution is close to the model's.
#[derive(Clone, Debug)]
#[must_use]
pub struct Drafter {
    sequence: Sequence,
    draft: Draft,
}

impl Drafter {
    /// Starts an empty draft where `sequence` stands.
    pub fn new(sequence: &Sequence) -> Self {
        let mut sequence = sequence.clone();
        sequence.become_draft(None);
        Self { sequence, draft: Draft::default() }
    }

    /// Keeps each token's whole distribution, for [rejection sampling](super::Acceptance::Rejection).
    /// Ask for this before the first token.
    pub fn with_probabilities(mut self) -> Self {
        self.draft.rows.get_or_insert_default();
        self
    }

    /// Drafts for [block verification](Acceptance::Block). The drafter keeps the distributions, and draws each token
    /// after the first with other noise than the next draft will use at that position. Ask for this before the first
    /// token.
    pub fn for_block_verification(mut self) -> Self {
        self.draft.acceptance = Acceptance::Block;
        self.with_probabilities()
    }

    /// Gives each sample its processed logprobs, with the `top` likeliest tokens.
    pub fn with_logprobs(mut self, top: usize) -> Self {
        self.sequence.become_draft(Some(top));
        self
    }

    /// The copy of the sequence, with the tokens drafted so far. Stop drafting once it has finished.
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// Ends the drafting, and returns the draft to push and verify.
    pub fn into_draft(self) -> Draft {
        self.draft
    }

    pub(crate) fn keeps_probabilities(&self) -> bool {
        self.draft.rows.is_some()
    }

    pub(crate) fn is_for_block_verification(&self) -> bool {
        self.draft.acceptance == Acceptance::Block
    }

    /// Appends a drafted token. `distribution` is the one that it was drawn from, if the drafter keeps those.
    pub(crate) fn add(&mut self, sample: &Sample, distribution: Option<Form>) {
        self.sequence.apply(sample);
        self.draft.tokens.push(sample.token);
        if self.is_for_block_verification() {
            // A token's attempt is its index in the draft. A later draft reaches the same position at a lower index,
            // and so with other noise. A draft is far shorter than the limit on attempts, so this cannot fail.
            _ = self.sequence.set_attempt(self.draft.tokens.len() as u32);
        }
        if let Some(rows) = &mut self.draft.rows
            && let Some(form) = distribution
        {
            rows.push(form.into());
        }
    }
}
