//! Handing a back end the rows that can be sampled, and putting its answers back among the rest.

use candle_core::{DType, Tensor};
use sampling_ops::backend::{Job, RowFault};

use crate::sequence::PendingJob;
use crate::{Error, RowEdits, RowError, Sequence};

/// `logits` is `[sequences, vocab]`. `work` gives a result for each job, and is never given none.
pub(crate) fn run<T>(
    logits: &Tensor,
    sequences: &[&Sequence],
    edits: &[RowEdits<'_>],
    work: impl Fn(&Tensor, &[Job<'_>]) -> candle_core::Result<Vec<Result<T, RowFault>>>,
) -> Result<Vec<Result<T, RowError>>, Error> {
    if !edits.is_empty() && edits.len() != sequences.len() {
        let expected = format!("[{}], one for each sequence, or empty", sequences.len());
        return Err(Error::shape("edits", &[edits.len()], expected));
    }
    let vocab_size = logits.dim(1)?;

    // Rows with processors are changed in a copy, and read from there.
    let mut copies: Vec<f32> = Vec::new();
    let mut rows: Vec<Result<PendingJob<'_>, RowError>> = Vec::with_capacity(sequences.len());
    for (row, sequence) in sequences.iter().enumerate() {
        let pending =
            sequence.prepare(row, vocab_size, edits.get(row).copied().unwrap_or_default());
        rows.push(match pending {
            Ok(mut pending) if sequence.has_processors() => {
                // Reading back a view would copy all of its backing storage.
                let mut copy =
                    logits.get(row)?.force_contiguous()?.to_dtype(DType::F32)?.to_vec1()?;
                sequence.process(&mut copy).map(|()| {
                    pending.row = copies.len() / vocab_size;
                    copies.append(&mut copy);
                    pending
                })
            }
            other => other,
        });
    }

    let jobs = |is_copied: bool| -> Vec<Job<'_>> {
        let rows = rows.iter().flatten().filter(|row| row.sequence.has_processors() == is_copied);
        rows.map(PendingJob::job).collect()
    };
    let (plain_jobs, copied_jobs) = (jobs(false), jobs(true));
    let mut results = [Vec::new(), Vec::new()];
    if !plain_jobs.is_empty() {
        results[0] = work(logits, &plain_jobs)?;
    }
    if !copied_jobs.is_empty() {
        let copies = Tensor::from_vec(copies, (copied_jobs.len(), vocab_size), logits.device())?;
        results[1] = work(&copies, &copied_jobs)?;
    }

    let mut results = results.map(Vec::into_iter);
    let result_of = |row: Result<PendingJob<'_>, RowError>| match row {
        Ok(pending) => {
            let result = results[usize::from(pending.sequence.has_processors())].next()?;
            Some(result.map_err(RowError::from_fault))
        }
        Err(error) => Some(Err(error)),
    };
    Ok(rows.into_iter().filter_map(result_of).collect())
}
