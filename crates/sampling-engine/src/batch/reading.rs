//! From a batch's entries to tasks, and from the tasks' results back to entries.

use sampling_ops::backend::{Drawn, Few};
use sampling_params::require;

use super::Batch;
use crate::sequence::{Draws, Moment, Pick, Task};
use crate::{Error, Logprobs, RowError, Sample, Sequence};

/// What one sequence of a [`Batch`] got.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchRow {
    /// With `prompt_logprobs`, the prompt tokens that this step's rows predict, each after its
    /// position in the prompt.
    pub prompt_logprobs: Vec<(usize, Logprobs)>,
    /// The next token, unless the model has yet to read the whole sequence.
    pub sample: Option<Sample>,
}

/// What the logits hold for one entry of a batch.
#[derive(Default)]
pub(crate) struct Reading {
    pub(crate) prompt_logprobs: Vec<(usize, Logprobs)>,
    /// The row that it drew from, if it did.
    pub(crate) row: Option<usize>,
    /// The sequence's draw and then each of its forks', or none.
    pub(crate) draws: Draws,
}

/// The kind of call that a batch is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Drawing,
    /// Sequences can also be ahead.
    Submitting,
    /// Sequences can also have drafts. Only prompts are scored here, and verification does the drawing.
    Verifying,
}

/// A batch that fits a call's logits and sequences.
pub(crate) struct Layout<'a> {
    batch: &'a Batch,
    /// Whether the logits have only the needed rows, and not all of the model's.
    is_selected: bool,
    purpose: Purpose,
    vocab_size: usize,
}

impl<'a> Layout<'a> {
    pub(crate) fn new(
        batch: &'a Batch,
        rows: usize,
        sequences: usize,
        vocab_size: usize,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        let drafted = batch.entries.iter().map(|entry| entry.draft_len).find(|&length| length > 0);
        if let Some(length) = drafted {
            require!(
                purpose == Purpose::Verifying,
                "the length of a draft in the batch",
                length,
                "0 here; Sampler::verify takes drafts"
            );
        }
        if let Some(steps) = batch.entries.iter().map(|entry| entry.ahead).find(|&steps| steps > 0)
        {
            let field = "the number of steps that a sequence in the batch is ahead";
            require!(
                purpose == Purpose::Submitting,
                field,
                steps,
                "0 here; Sampler::submit_batch can run ahead"
            );
        }
        let (pushed, needed, all) = (batch.entries.len(), batch.rows.len(), batch.tokens());
        require!(
            sequences == pushed,
            "the number of sequences",
            sequences,
            "{pushed}, as were pushed to the batch"
        );
        let field = "the number of rows of logits";
        require!(
            rows == needed || rows == all,
            field,
            rows,
            "the batch's {needed} needed row(s), or all {all}"
        );
        Ok(Self { batch, is_selected: rows == needed, purpose, vocab_size })
    }

    /// The row of the logits for a place.
    pub(crate) fn row(&self, place: usize) -> usize {
        if self.is_selected { place } else { self.batch.rows[place] as usize }
    }

    fn drawn_row(&self, entry: usize) -> Option<usize> {
        self.batch.entries[entry]
            .draws_from
            .filter(|_| self.purpose != Purpose::Verifying)
            .map(|place| self.row(place))
    }

    /// Adds an entry's tasks: its prompt's scores, and then a draw for it and for each of `forks`.
    pub(crate) fn ask<'t>(
        &self,
        entry: usize,
        sequence: &'t Sequence,
        forks: &'t [Sequence],
        tasks: &mut Few<Task<'t>>,
    ) -> Result<(), RowError> {
        let (found, pushed) = (sequence.position(), self.batch.entries[entry].position);
        if found != pushed {
            return Err(RowError::BatchMismatch { found, pushed });
        }
        sequence.check_vocab_size(self.vocab_size)?;
        for (position, place) in self.batch.entries[entry].scored() {
            // The value of an id past the vocabulary is filled in afterwards.
            let pick =
                Pick::ScorePrompt(sequence.history().at(position).min(self.vocab_size as u32 - 1));
            tasks.push(Task { entry, pick, ..Task::own_row(self.row(place), sequence) });
        }
        if let Some(row) = self.drawn_row(entry) {
            let drawing = [sequence].into_iter().chain(forks);
            let moment = match self.batch.entries[entry].ahead {
                0 => Moment::Next,
                steps => Moment::Ahead(steps),
            };
            let unconditional =
                self.batch.entries[entry].unconditional_from.map(|place| self.row(place));
            tasks.extend(drawing.map(|sequence| Task {
                unconditional,
                entry,
                moment,
                ..Task::own_row(row, sequence)
            }));
        }
        Ok(())
    }

    /// Takes the results of what [`ask`](Self::ask) added.
    pub(crate) fn read(
        &self,
        entry: usize,
        sequence: &Sequence,
        forks: usize,
        results: &mut impl Iterator<Item = Result<Drawn, RowError>>,
    ) -> Result<Reading, RowError> {
        let mut prompt_logprobs = Vec::new();
        for ((position, _), drawn) in self.batch.entries[entry].scored().zip(&mut *results) {
            let (token, mut scores) =
                (sequence.history().at(position), drawn?.scores.unwrap_or_default());
            if token as usize >= self.vocab_size {
                (scores.value, scores.rank) = (f32::NEG_INFINITY, self.vocab_size as u32);
            }
            prompt_logprobs.push((position, Logprobs::new(token, scores)));
        }
        let row = self.drawn_row(entry);
        Ok(Reading {
            prompt_logprobs,
            row,
            draws: results.take(row.map_or(0, |_| 1 + forks)).collect(),
        })
    }
}
