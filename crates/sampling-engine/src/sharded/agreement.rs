//! Making sure that every rank is at the same point with the same rows.
//!
//! Each phase of a call opens with a round of one fixed length, so ranks that have fallen out of
//! step still meet in it. Rounds whose length depends on the batch come only after it has matched.

use std::hash::{Hash, Hasher};

use sampling_ops::backend::{Job, Masks, Wire};

use crate::{Error, RowError};

/// How many words of a row's error other ranks get.
const MESSAGE_WORDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Drawing,
    Settling,
    /// This rank's call has failed as a whole.
    Failed,
}

/// How a row differs between ranks, with the first rank that shows it.
#[derive(Clone, Copy)]
enum Difference {
    Failed(usize),
    OtherToken(usize),
}

/// The same in every release of Rust, unlike the standard hasher.
pub(super) fn digest(value: impl Hash) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    value.hash(&mut hasher);
    hasher.finish() as u32
}

pub(super) fn digest_of_job(job: &Job<'_>) -> u32 {
    let (allowed, bitmask, bias, forced) = match job.masks {
        Masks::Edits { allowed, bitmask, bias } => (allowed, bitmask, bias, None),
        Masks::Forced(token) => (None, None, &[][..], Some(token)),
    };
    let bias: Vec<(u32, u32)> = bias.iter().map(|&(id, bias)| (id, bias.to_bits())).collect();
    let settings = format!(
        "{:?}",
        (job.row, job.starts_normalized, job.steps, job.choice, job.key, job.wants)
    );
    digest((settings, allowed, bitmask, bias, forced, job.counts, job.repeats))
}

/// `rows` has a digest of each row, or its error. Returns the rows that have failed on some rank,
/// unless they have failed alike on all.
pub(super) fn agree(
    wire: &mut Wire<'_>,
    phase: Phase,
    rows: &[Result<u32, RowError>],
) -> Result<Vec<(usize, RowError)>, Error> {
    let mark = |row: &Result<u32, RowError>| {
        row.as_ref().map_or_else(|error| [1, digest(error.to_string())], |&digest| [0, digest])
    };
    let marks: Vec<u32> = rows.iter().flat_map(mark).collect();
    let round = wire.exchange(&[phase as u32, rows.len() as u32, digest(&marks)])?;
    let headers: Vec<&[u32]> = round.readers().iter_mut().map(|words| words.take(3)).collect();

    let differing =
        |word: usize| headers.iter().position(|header| header[word] != headers[0][word]);
    if let Some(rank) = headers.iter().position(|header| header[0] == Phase::Failed as u32) {
        return Err(Error::ranks_disagree(format!("the call failed on rank {rank}")));
    }
    if let Some(rank) = differing(0) {
        return Err(Error::ranks_disagree(format!(
            "ranks 0 and {rank} are at different points of a call"
        )));
    }
    if let Some(rank) = differing(1) {
        return Err(Error::ranks_disagree(format!(
            "ranks 0 and {rank} have batches of different sizes"
        )));
    }
    if differing(2).is_none() {
        return Ok(Vec::new());
    }
    let failed = find_failures(wire, phase, &marks)?;
    share_errors(wire, rows, failed)
}

/// Each row that differs between ranks.
fn find_failures(
    wire: &mut Wire<'_>,
    phase: Phase,
    marks: &[u32],
) -> Result<Vec<(usize, Difference)>, Error> {
    let round = wire.exchange(marks)?;
    let (mut ranks, mut failed) = (round.readers(), Vec::new());
    for row in 0..marks.len() / 2 {
        let marks: Vec<&[u32]> = ranks.iter_mut().map(|words| words.take(2)).collect();
        let Some(other) = marks.iter().position(|mark| *mark != marks[0]) else { continue };
        match marks.iter().position(|mark| mark[0] == 1) {
            Some(rank) => failed.push((row, Difference::Failed(rank))),
            // Given the same rows, only a caller's closure or a near-tie on unlike CPUs can do this.
            None if phase == Phase::Settling => failed.push((row, Difference::OtherToken(other))),
            None => {
                let message = format!(
                    "ranks 0 and {other} have other settings, seeds or tokens for row {row}"
                );
                return Err(Error::ranks_disagree(message));
            }
        }
    }
    Ok(failed)
}

fn share_errors(
    wire: &mut Wire<'_>,
    rows: &[Result<u32, RowError>],
    failed: Vec<(usize, Difference)>,
) -> Result<Vec<(usize, RowError)>, Error> {
    let mut words = Vec::new();
    for &(row, _) in &failed {
        let mut text =
            rows[row].as_ref().err().map(RowError::to_string).unwrap_or_default().into_bytes();
        text.resize(4 * MESSAGE_WORDS, 0);
        words.extend(text.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    }
    let round = wire.exchange(&words)?;
    let mut ranks = round.readers();
    let error = |(row, difference): (usize, Difference)| {
        let texts: Vec<&[u32]> = ranks.iter_mut().map(|words| words.take(MESSAGE_WORDS)).collect();
        let error = match difference {
            Difference::Failed(rank) => {
                let bytes: Vec<u8> =
                    texts[rank].iter().flat_map(|word| word.to_le_bytes()).collect();
                RowError::OnRank {
                    rank,
                    message: String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned(),
                }
            }
            Difference::OtherToken(rank) => {
                RowError::OnRank { rank, message: "it chose another token than rank 0".to_owned() }
            }
        };
        (row, error)
    };
    Ok(failed.into_iter().map(error).collect())
}
