//! Drawing a draft from a draft model, or from a model's extra prediction heads.

use sampling_ops::backend::Rows;

use super::Draft;
use crate::sampler::{Pick, Task};
use crate::sequence::Role;
use crate::{Error, Logits, RowEdits, RowError, Sample, Sampler, Sequence, filters};

/// A throwaway copy of a sequence, which runs ahead of it.
///
/// It has the request's settings, grammar and noise, so it draws the model's own token whenever
/// the two distributions are close.
#[derive(Clone, Debug)]
#[must_use]
pub struct Drafter {
    sequence: Sequence,
    draft: Draft,
}

impl Drafter {
    /// Starts where `sequence` stands.
    pub fn new(sequence: &Sequence) -> Self {
        let mut sequence = sequence.clone();
        sequence.role = Role::Draft { logprobs: None };
        Self { sequence, draft: Draft::default() }
    }

    /// Keeps each token's whole distribution, for [rejection sampling](super::Acceptance::Rejection).
    /// Ask for this before the first token.
    pub fn with_probabilities(mut self) -> Self {
        self.draft.probabilities.get_or_insert_default();
        self
    }

    /// Gives each sample its processed logprobs, with the `top` likeliest tokens.
    pub fn with_logprobs(mut self, top: usize) -> Self {
        self.sequence.role = Role::Draft { logprobs: Some(top) };
        self
    }

    /// The copy, with the tokens drafted so far. Stop drafting once it has finished.
    pub fn sequence(&self) -> &Sequence {
        &self.sequence
    }

    /// The tokens drafted.
    pub fn into_draft(self) -> Draft {
        self.draft
    }
}

impl Sampler {
    /// Adds a token to each draft, from a row of the draft model's logits for each.
    /// A drafter whose row fails keeps the tokens that it has.
    pub fn draft<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        drafters: impl IntoIterator<Item = &'a mut Drafter>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let (logits, drafters): (Logits<'_>, Vec<&mut Drafter>) =
            (logits.into(), drafters.into_iter().collect());
        let samples =
            self.sample_with(logits, drafters.iter().map(|drafter| &drafter.sequence), &[])?;

        let is_kept =
            |&row: &usize| samples[row].is_ok() && drafters[row].draft.probabilities.is_some();
        let kept: Vec<usize> = (0..drafters.len()).filter(is_kept).collect();
        let task = |&row: &usize| Task {
            sequence: &drafters[row].sequence,
            row,
            edits: RowEdits::new(),
            pick: Pick::Draw,
        };
        let filtered = self.filter(
            &Rows::new(logits, self.vocab_size())?,
            &kept.iter().map(task).collect::<Vec<_>>(),
        )?;

        let (mut samples, mut distributions) = (samples, vec![None; drafters.len()]);
        for (row, logits) in kept.into_iter().zip(filtered) {
            match logits {
                Ok(logits) => distributions[row] = Some(filters::probabilities(&logits)?),
                Err(error) => samples[row] = Err(error),
            }
        }
        for ((Drafter { sequence, draft }, sample), distribution) in
            drafters.into_iter().zip(&samples).zip(distributions)
        {
            if let Ok(sample) = sample {
                sequence.apply(sample);
                draft.tokens.push(sample.token);
                draft.probabilities.iter_mut().for_each(|rows| rows.extend(distribution.clone()));
            }
        }
        Ok(samples)
    }
}
