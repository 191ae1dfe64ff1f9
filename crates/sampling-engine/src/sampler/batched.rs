//! The calls that take a [`Batch`].

use sampling_ops::backend::{Drawn, Job, Outcome};

use super::tasks::{Pick, Results, Task};
use super::{RowReader, Sampler, settled};
use crate::batch::Entry;
use crate::{Batch, BatchRow, Error, Logits, Logprobs, ParamsError, RowEdits, RowError, Sequence};

/// What the logits hold for one entry of a batch.
pub(crate) struct Reading {
    pub(crate) prompt_logprobs: Vec<(usize, Logprobs)>,
    /// The row that it drew from, if it did.
    pub(crate) row: Option<usize>,
    /// The sequence's draw and then each of its forks', or none.
    pub(crate) draws: Results<Drawn>,
}

impl Sampler {
    /// As [`sample_with`](Self::sample_with), for the sequences of `batch`, in the order pushed.
    ///
    /// `logits` has either all of the model's rows, or only [the needed ones](Batch::rows).
    pub fn sample_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        self.sample_batch_from(&mut self.whole(logits.into())?, batch, sequences, edits)
    }

    pub(crate) fn sample_batch_from<'a>(
        &self,
        reader: &mut dyn RowReader,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Results<BatchRow>, Error> {
        let readers: Vec<(&Sequence, &[Sequence])> =
            sequences.into_iter().map(|sequence| (sequence, &[][..])).collect();
        let readings = self.read(reader, batch, &readers, edits)?.into_iter().zip(readers);
        let batch_rows = readings.map(|(reading, (sequence, _))| {
            let Reading { prompt_logprobs, mut draws, .. } = reading?;
            let sample = draws.pop().map(|drawn| sequence.sample_of(drawn?)).transpose()?;
            Ok(BatchRow { prompt_logprobs, sample })
        });
        settled(reader, batch_rows.collect(), |row| {
            row.sample.iter().map(|sample| sample.token).collect()
        })
    }

    /// As [`sample_batch`](Self::sample_batch), and then appends each token to its sequence.
    pub fn step_batch<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        edits: &[RowEdits<'_>],
    ) -> Result<Vec<Result<BatchRow, RowError>>, Error> {
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        let rows =
            self.sample_batch(logits, batch, sequences.iter().map(|sequence| &**sequence), edits)?;
        for (sequence, row) in sequences.into_iter().zip(&rows) {
            row.iter().flat_map(|row| &row.sample).for_each(|sample| sequence.apply(sample));
        }
        Ok(rows)
    }

    /// `readers` has each entry's sequence, with the forks of it that draw from the same row.
    pub(crate) fn read(
        &self,
        reader: &mut dyn RowReader,
        batch: &Batch,
        readers: &[(&Sequence, &[Sequence])],
        edits: &[RowEdits<'_>],
    ) -> Result<Results<Reading>, Error> {
        if let Some(entry) = batch.entries.iter().find(|entry| entry.draft_len > 0) {
            let expected = "0 here; Sampler::verify takes drafts";
            return Err(ParamsError::invalid(
                "the length of a draft in the batch",
                entry.draft_len,
                expected,
            )
            .into());
        }
        self.read_where(reader, batch, readers, edits, true)
    }

    /// As [`read`](Self::read), with only the prompt logprobs unless it `draws`.
    pub(crate) fn read_where(
        &self,
        reader: &mut dyn RowReader,
        batch: &Batch,
        readers: &[(&Sequence, &[Sequence])],
        edits: &[RowEdits<'_>],
        draws: bool,
    ) -> Result<Results<Reading>, Error> {
        if readers.len() != batch.entries.len() {
            let expected = format!("{}, as were pushed to the batch", batch.entries.len());
            return Err(
                ParamsError::invalid("the number of sequences", readers.len(), expected).into()
            );
        }
        RowEdits::check_count(edits, readers.len())?;
        let row_of = batch.row_finder(reader.count())?;
        let drawn_row = |entry: &Entry| entry.draws_from.filter(|_| draws).map(&row_of);
        let entries = || batch.entries.iter().zip(readers);

        let (mut tasks, mut scoring) = (Vec::new(), Vec::new());
        for (index, (entry, &(sequence, forks))) in entries().enumerate() {
            if self.check_entry(entry, sequence).is_err() {
                continue;
            }
            for (position, place) in entry.scored() {
                // The value of an id past the vocabulary is filled in afterwards.
                let token = sequence.history.at(position).min(self.vocab_size() as u32 - 1);
                let wants = sequence.request.prompt_wants().unwrap_or_default();
                scoring.push(Job::scoring(row_of(place), token, wants));
            }
            if let Some(row) = drawn_row(entry) {
                let edits = edits.get(index).copied().unwrap_or_default();
                tasks.extend([sequence].into_iter().chain(forks).map(|sequence| Task {
                    sequence,
                    row,
                    edits,
                    pick: Pick::Draw,
                }));
            }
        }

        let (draws, scores) = reader.draw(&tasks, &scoring)?;
        let (mut draws, mut scores) = (draws.into_iter(), scores.into_iter());
        let readings = entries().map(|(entry, &(sequence, forks))| {
            self.check_entry(entry, sequence)?;
            let row = drawn_row(entry);
            let draws = draws.by_ref().take(row.map_or(0, |_| 1 + forks.len())).collect();
            let scores: Vec<(usize, Outcome)> =
                entry.scored().map(|(position, _)| position).zip(&mut scores).collect();
            Ok(Reading { prompt_logprobs: prompt_logprobs(sequence, scores)?, row, draws })
        });
        Ok(readings.collect())
    }

    fn check_entry(&self, entry: &Entry, sequence: &Sequence) -> Result<(), RowError> {
        if sequence.position() != entry.position {
            return Err(RowError::BatchMismatch {
                found: sequence.position(),
                pushed: entry.position,
            });
        }
        sequence.check_vocab_size(self.vocab_size())
    }
}

fn prompt_logprobs(
    sequence: &Sequence,
    outcomes: Vec<(usize, Outcome)>,
) -> Result<Vec<(usize, Logprobs)>, RowError> {
    let vocab_size = sequence.request.plan.vocab_size as u32;
    let mut logprobs = Vec::with_capacity(outcomes.len());
    for (position, outcome) in outcomes {
        let token = sequence.history.at(position);
        if let Some(mut scores) = outcome.map_err(RowError::from_fault)?.scores {
            if token >= vocab_size {
                (scores.value, scores.rank) = (f32::NEG_INFINITY, vocab_size);
            }
            logprobs.push((position, Logprobs::new(token, scores)));
        }
    }
    Ok(logprobs)
}
