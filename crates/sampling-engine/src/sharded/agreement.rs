//! Making sure that every rank is at the same point with the same rows.
//!
//! Each phase of a call opens with a round of one fixed length, so ranks that have fallen out of
//! step still meet in it. Rounds whose length depends on the batch come only after it has matched.

use sampling_ops::backend::{Goal, Job, Wire, encode};

use crate::{Error, RowError};

/// How many words of a row's error other ranks get.
const MESSAGE_WORDS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Drawing,
    Committing,
    /// This rank's call has failed as a whole.
    Failed,
}

/// Checks that every rank has these jobs, each with whether it has processors. One that has failed on
/// any rank then fails on all.
pub(crate) fn on_jobs(
    wire: &mut Wire<'_>,
    mut jobs: Vec<(&mut Result<Job<'_>, RowError>, bool)>,
    vocab_size: usize,
) -> Result<(), Error> {
    // A job's program is its canonical form. A greedy one leaves out the noise, which a seed sets.
    let canonical = |job: &Job<'_>, is_processed: bool| {
        let mut words =
            [[job.row as u32, is_processed.into()].as_slice(), &job.key.race_words()].concat();
        encode(job, Goal::Token, vocab_size, &mut words);
        words
    };
    let rows = jobs
        .iter()
        .map(|(job, is_processed)| job.as_ref().map(|job| digest(&canonical(job, *is_processed))));
    for (row, error) in agree(wire, Phase::Drawing, &rows.collect::<Vec<_>>())? {
        *jobs[row].0 = Err(error);
    }
    Ok(())
}

/// The last word before a call changes anything: a result fails unless every rank has its tokens.
pub(crate) fn on_tokens<T>(
    wire: &mut Wire<'_>,
    results: &mut [Result<T, RowError>],
    tokens: fn(&T) -> Vec<u32>,
) -> Result<(), Error> {
    let rows: Vec<_> = results.iter().map(|it| it.as_ref().map(|it| digest(&tokens(it)))).collect();
    for (row, error) in agree(wire, Phase::Committing, &rows)? {
        results[row] = Err(error);
    }
    Ok(())
}

/// Fails the call of the other ranks, which are waiting at the start of a phase.
pub(crate) fn announce_failure(wire: &mut Wire<'_>) {
    drop(agree(wire, Phase::Failed, &[]));
}

/// The same on every platform and in every release of Rust, unlike the standard hasher.
fn digest(words: &[u32]) -> u32 {
    crc32fast::hash(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>())
}

/// `rows` has a digest of each row, or its error. Returns the rows that have failed on some rank,
/// unless they have failed alike on all.
fn agree(
    wire: &mut Wire<'_>,
    phase: Phase,
    rows: &[Result<u32, &RowError>],
) -> Result<Vec<(usize, RowError)>, Error> {
    if let Some(fault) = wire.fault.take().filter(|_| phase != Phase::Failed) {
        return Err(fault);
    }
    let disagree = |message: String| Err(Error::ranks_disagree(message));
    let mark = |row: &Result<u32, &RowError>| match row {
        Ok(digest) => [0, *digest],
        Err(error) => [1, crc32fast::hash(error.to_string().as_bytes())],
    };
    let marks: Vec<u32> = rows.iter().flat_map(mark).collect();
    let headers = wire.exchange(&[phase as u32, rows.len() as u32, digest(&marks)])?;
    let differing =
        |word: usize| headers.iter().position(|header| header[word] != headers[0][word]);
    let failed = headers.iter().position(|header| header[0] == Phase::Failed as u32);
    match (failed, differing(0), differing(1), differing(2)) {
        (Some(rank), ..) => return disagree(format!("the call failed on rank {rank}")),
        (_, Some(rank), ..) => {
            return disagree(format!("ranks 0 and {rank} are at different points of a call"));
        }
        (.., Some(rank), _) => {
            return disagree(format!("ranks 0 and {rank} have batches of different sizes"));
        }
        (.., None) => return Ok(Vec::new()),
        _ => {}
    }

    // Each row that differs, with the first rank on which it has failed, or else that differs.
    let (marks, mut differences, mut messages) = (wire.exchange(&marks)?, Vec::new(), Vec::new());
    for (row, own) in rows.iter().enumerate() {
        let marks = || marks.iter().map(|marks| [marks[2 * row], marks[2 * row + 1]]);
        let Some(other) = marks().position(|mark| Some(mark) != marks().next()) else { continue };
        let failed = marks().position(|[has_failed, _]| has_failed == 1);
        if failed.is_none() && phase == Phase::Drawing {
            return disagree(format!(
                "ranks 0 and {other} have other settings, seeds or tokens for row {row}"
            ));
        }
        // Given the same rows, only a caller's closure or a near-tie on unlike CPUs gives another token.
        let text =
            own.map_or_else(RowError::to_string, |_| "it chose another token than rank 0".into());
        let mut text = text.into_bytes();
        text.resize(4 * MESSAGE_WORDS, 0);
        messages.extend(text.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        differences.push((row, failed.unwrap_or(other)));
    }
    let messages = wire.exchange(&messages)?;
    let errors = differences.into_iter().enumerate().map(|(at, (row, rank))| {
        let words = &messages[rank][at * MESSAGE_WORDS..][..MESSAGE_WORDS];
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let message = String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
        (row, RowError::OnRank { rank, message })
    });
    Ok(errors.collect())
}
