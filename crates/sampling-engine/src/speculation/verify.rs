//! Verifying a batch in rounds: each takes one row of every sequence that is still being checked.
//! So rows after a rejection are never read, and each row sees its sequence as plain decoding would.

use sampling_ops::backend::Rows;

use super::check::{Check, Move};
use super::target::Target;
use super::{Draft, Verdict, Verified};
use crate::sampler::{Pick, Task, WholeRows};
use crate::sequence::Checkpoint;
use crate::{Batch, Error, Logits, ParamsError, RowEdits, RowError, Sampler, Sequence};

impl Sampler {
    /// Checks each sequence's draft against the model's logits, and commits the accepted tokens and
    /// one more. `drafts` has the one [pushed](Batch::push_draft) with each sequence; that of a
    /// sequence pushed without one is empty.
    ///
    /// Afterwards, cut each sequence's cache to all of its tokens but the last.
    pub fn verify<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        drafts: &[Draft],
    ) -> Result<Verified, Error> {
        let rows = Rows::new(logits.into(), self.vocab_size())?;
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        if drafts.len() != sequences.len() {
            let expected = format!("{}, one for each sequence", sequences.len());
            return Err(ParamsError::invalid("the number of drafts", drafts.len(), expected).into());
        }
        let readers: Vec<(&Sequence, &[Sequence])> =
            sequences.iter().map(|sequence| (&**sequence, &[][..])).collect();
        let readings =
            self.read_where(&mut WholeRows(self, rows.clone()), batch, &readers, &[], false)?;
        let starts: Vec<Checkpoint> =
            sequences.iter().map(|sequence| sequence.checkpoint()).collect();

        let mut checks = Vec::with_capacity(sequences.len());
        for (((sequence, draft), entry), reading) in
            sequences.into_iter().zip(drafts).zip(&batch.entries).zip(readings)
        {
            let start = reading.and_then(|reading| {
                check_lengths(draft, entry.draft_len).map_err(RowError::InvalidDraft)?;
                Ok(Verdict { prompt_logprobs: reading.prompt_logprobs, ..Verdict::default() })
            });
            checks.push(Check::new(sequence, draft, entry.draws_from, start));
        }

        let (row_of, mut result) = (batch.row_finder(rows.count())?, Ok(()));
        while result.is_ok() && !checks.iter().all(Check::is_done) {
            let open = checks.iter_mut().filter(|check| !check.is_done()).collect();
            result = self.round(&rows, &row_of, open);
        }
        for (check, start) in checks.iter_mut().zip(starts) {
            if result.is_err() || check.has_failed() {
                check.sequence.return_to(start);
            }
        }
        result.map(|()| Verified { rows: checks.into_iter().map(Check::into_result).collect() })
    }

    fn round(
        &self,
        rows: &Rows<'_>,
        row_of: &impl Fn(usize) -> usize,
        checks: Vec<&mut Check<'_>>,
    ) -> Result<(), Error> {
        fn task<'t>(check: &'t Check<'_>, row: usize, pick: Pick) -> Task<'t> {
            Task { sequence: check.sequence, row, edits: RowEdits::new(), pick }
        }

        let (mut moves, mut weighed) = (Vec::<(&mut Check<'_>, Move)>::new(), Vec::new());
        for check in checks {
            match check.blind_move() {
                Some(next) => moves.push((check, next)),
                None => weighed.push(check),
            }
        }
        let tasks: Vec<Task<'_>> =
            weighed.iter().map(|check| task(check, row_of(check.place()), Pick::Draw)).collect();
        let distributions = self.filter(rows, &tasks)?;
        for (check, filtered) in weighed.into_iter().zip(distributions) {
            match filtered {
                Ok(filtered) => {
                    moves.extend(check.weigh(&Target::new(&filtered)?)?.map(|next| (check, next)))
                }
                Err(error) => check.fail(error),
            }
        }

        let tasks: Vec<Task<'_>> = moves
            .iter()
            .map(|(check, next)| task(check, row_of(check.place()), next.pick()))
            .collect();
        let (draws, _) = self.draw(rows, &tasks, &[])?;
        moves.into_iter().zip(draws).for_each(|((check, made), drawn)| check.record(made, drawn));
        Ok(())
    }
}

fn check_lengths(draft: &Draft, pushed: usize) -> Result<(), ParamsError> {
    let rows = draft.probabilities.as_ref().map(Vec::len);
    for (field, length) in [
        ("the draft's length", Some(draft.tokens.len())),
        ("the draft's number of distributions", rows),
    ] {
        if let Some(length) = length.filter(|&length| length != pushed) {
            return Err(ParamsError::invalid(
                field,
                length,
                format!("{pushed}, the length that was pushed"),
            ));
        }
    }
    Ok(())
}
