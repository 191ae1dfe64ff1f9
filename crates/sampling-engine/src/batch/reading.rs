//! From a batch's entries to tasks, and from the tasks' results back to entries.

use sampling_ops::backend::{Drawn, Few};
use sampling_params::require;

use super::Batch;
use crate::sequence::{Draws, Moment, Pick, Task};
use crate::{Error, Logprobs, RowError, Sample, Sequence};

/// What one sequence of a [`Batch`] got from a call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchRow {
    /// The prompt tokens that this step's rows predict, as pairs of a position in the prompt and that token's
    /// logprobs. It is empty unless the request has `prompt_logprobs`.
    pub prompt_logprobs: Vec<(usize, Logprobs)>,
    /// The next token. It is `None` if the model has yet to read the whole sequence.
    pub sample: Option<Sample>,
}

/// The results of the tasks of one entry of a batch.
#[derive(Default)]
pub(crate) struct Reading {
    /// The scored prompt tokens, each paired with its position.
    pub(crate) prompt_logprobs: Vec<(usize, Logprobs)>,
    /// The row of the logits that the entry drew from. `None` if it drew nothing.
    pub(crate) row: Option<usize>,
    /// The sequence's own draw, and then one for each of its forks. It is empty if the entry drew nothing.
    pub(crate) draws: Draws,
}

/// The kind of call that a batch is given to, which decides what the batch may hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallKind {
    /// The call draws each sequence's next token. The batch may hold no drafts, and no sequences that are ahead.
    Drawing,
    /// The call queues its draws, so the batch may hold sequences that are ahead.
    Submitting,
    /// The call verifies drafts, so the batch may hold them. Verification makes its own draws, so the batch's tasks
    /// only score prompts.
    Verifying,
}

/// A batch that has been checked against a call's logits and sequences, and so can turn its places into rows of
/// those logits.
#[derive(Clone, Copy)]
pub(crate) struct FittedBatch<'a> {
    batch: &'a Batch,
    /// Whether the logits have only the needed rows, and not all of the model's.
    is_selected: bool,
    kind: CallKind,
    /// The sampler's vocabulary size.
    vocab_size: usize,
}

impl<'a> FittedBatch<'a> {
    /// Checks that `batch` suits a call of this `kind`, which has this many `rows` of logits and `sequences`.
    pub(crate) fn new(
        batch: &'a Batch,
        rows: usize,
        sequences: usize,
        vocab_size: usize,
        kind: CallKind,
    ) -> Result<Self, Error> {
        if let Some(entry) = batch.entries.iter().find(|entry| entry.draft_len > 0) {
            require!(
                kind == CallKind::Verifying,
                "the length of a draft in the batch",
                entry.draft_len,
                "0 here; Sampler::verify and verify_groups take drafts"
            );
        }
        if let Some(entry) = batch.entries.iter().find(|entry| entry.ahead > 0) {
            require!(
                kind == CallKind::Submitting,
                "the number of steps that a sequence in the batch is ahead",
                entry.ahead,
                "0 here; Sampler::submit_batch and submit_groups can run ahead"
            );
        }
        let pushed = batch.entries.len();
        require!(
            sequences == pushed,
            "the number of sequences",
            sequences,
            "{pushed}, as were pushed to the batch"
        );
        let needed = batch.rows.len();
        let all = batch.tokens();
        require!(
            rows == needed || rows == all,
            "the number of rows of logits",
            rows,
            "the batch's {needed} needed row(s), or all {all}"
        );
        Ok(Self { batch, is_selected: rows == needed, kind, vocab_size })
    }

    /// Returns this batch as a drawing call reads it. A call that verifies drafts needs that for its entries that only draw.
    pub(crate) fn for_drawing(self) -> Self {
        Self { kind: CallKind::Drawing, ..self }
    }

    /// The row of the logits for a *place*, which is an index into the batch's needed rows.
    pub(crate) fn row(&self, place: usize) -> usize {
        if self.is_selected { place } else { self.batch.rows[place] as usize }
    }

    /// The row of the logits that an entry's own task draws from. `None` if the entry has no such task.
    fn drawn_row(&self, entry: usize) -> Option<usize> {
        if self.kind == CallKind::Verifying {
            return None;
        }
        self.batch.entries[entry].draws_from.map(|place| self.row(place))
    }

    /// Adds the tasks of the entry with this index: one for each prompt token that it scores, and then, if the entry
    /// draws, one for `sequence` and one for each of `forks`.
    pub(crate) fn ask<'t>(
        &self,
        entry: usize,
        sequence: &'t Sequence,
        forks: &'t [Sequence],
        tasks: &mut Few<Task<'t>>,
    ) -> Result<(), RowError> {
        let pushed = &self.batch.entries[entry];
        let found = sequence.position();
        if found != pushed.position {
            return Err(RowError::BatchMismatch { found, pushed: pushed.position });
        }
        sequence.check_vocab_size(self.vocab_size)?;

        for (position, place) in pushed.scored() {
            // An id past the vocabulary has no logit. The last token stands in for it, and `read` corrects the score.
            let token = sequence.history().at(position).min(self.vocab_size as u32 - 1);
            let pick = Pick::ScorePrompt(token);
            tasks.push(Task { entry, pick, ..Task::own_row(self.row(place), sequence) });
        }

        tasks.extend(
            [sequence].into_iter().chain(forks).filter_map(|own| self.draw_task(entry, own)),
        );
        Ok(())
    }

    /// The task that draws for `sequence` from the row of the entry with this index, if that entry draws.
    pub(crate) fn draw_task<'t>(&self, entry: usize, sequence: &'t Sequence) -> Option<Task<'t>> {
        let row = self.drawn_row(entry)?;
        let pushed = &self.batch.entries[entry];
        let moment = match pushed.ahead {
            0 => Moment::Next,
            steps => Moment::Ahead(steps),
        };
        let unconditional = pushed.unconditional_from.map(|place| self.row(place));
        Some(Task { unconditional, entry, moment, ..Task::own_row(row, sequence) })
    }

    /// Takes from `results` those of the tasks that [`ask`](Self::ask) added for this entry and this many `forks`.
    pub(crate) fn read(
        &self,
        entry: usize,
        sequence: &Sequence,
        forks: usize,
        results: &mut impl Iterator<Item = Result<Drawn, RowError>>,
    ) -> Result<Reading, RowError> {
        let mut prompt_logprobs = Vec::new();
        for ((position, _), drawn) in self.batch.entries[entry].scored().zip(&mut *results) {
            let token = sequence.history().at(position);
            let mut scores = drawn?.scores.unwrap_or_default();
            if token as usize >= self.vocab_size {
                // The model cannot predict an id past the vocabulary, so that id has no chance and the last rank.
                scores.value = f32::NEG_INFINITY;
                scores.rank = self.vocab_size as u32;
            }
            prompt_logprobs.push((position, Logprobs::new(token, scores)));
        }
        let row = self.drawn_row(entry);
        let draw_count = if row.is_some() { 1 + forks } else { 0 };
        Ok(Reading { prompt_logprobs, row, draws: results.take(draw_count).collect() })
    }
}
