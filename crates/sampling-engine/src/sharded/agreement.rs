//! Making sure that every rank is at the same point of a call, with the same rows.
//!
//! The ranks compare their jobs before they draw, and their tokens before they commit. Each such comparison takes up
//! to three rounds.
//!
//! 1. Every rank sends a header: its phase, its number of rows, and one digest of all its rows. A header has a fixed
//!    length, so ranks that have fallen out of step still meet in this round. If the headers match, that is all.
//! 2. If only the digests differ, every rank sends a mark for each row, and so all learn which rows differ. The length
//!    of this round depends on the batch, which is safe now that the numbers of rows are known to match.
//! 3. Every rank sends a message for each row that differs, so that all can fail that row with the same error.

use sampling_ops::backend::{Goal, Job, Wire, encode_for_comparison};

use crate::{Error, RowError};

/// The length of a row's message, in u32 words. A longer error is cut, and a shorter one is padded with zeros.
const MESSAGE_WORDS: usize = 64;

/// The index of the [`CallPhase`] in a header.
const PHASE_WORD: usize = 0;
/// The index of the number of rows in a header.
const ROW_COUNT_WORD: usize = 1;
/// The index of the digest of all the rows' marks in a header.
const DIGEST_WORD: usize = 2;

/// The point of a call at which a rank compares itself with the others.
#[derive(Clone, Copy, PartialEq)]
enum CallPhase {
    /// The rank is about to run its jobs.
    Drawing,
    /// The rank is about to commit its tokens.
    Committing,
    /// The rank's call has failed as a whole.
    Failed,
}

/// A row as a rank sees it: a digest of its job or of its tokens, or the error that it has failed with.
type RowDigest<'a> = Result<u32, &'a RowError>;

/// What a rank tells the others about one row.
#[derive(Clone, Copy, PartialEq)]
struct RowMark {
    has_failed: bool,
    /// The row's digest, or that of its error's message if it has failed.
    digest: u32,
}

impl RowMark {
    /// How many words a mark is sent as.
    const WORDS: usize = 2;

    fn of(row: &RowDigest<'_>) -> Self {
        match row {
            Ok(digest) => Self { has_failed: false, digest: *digest },
            Err(error) => {
                Self { has_failed: true, digest: crc32fast::hash(error.to_string().as_bytes()) }
            }
        }
    }

    fn to_words(self) -> [u32; Self::WORDS] {
        [self.has_failed.into(), self.digest]
    }

    /// Reads the mark of `row` from the marks that one rank has sent.
    fn read(marks: &[u32], row: usize) -> Self {
        let words = &marks[row * Self::WORDS..];
        Self { has_failed: words[0] == 1, digest: words[1] }
    }
}

/// A row that is not the same on every rank.
struct DifferingRow {
    row: usize,
    /// The rank whose message becomes the row's error: the first on which the row has failed, or else the first that
    /// differs from rank 0.
    rank: usize,
}

/// Checks that every rank has the same jobs. Each job is paired with whether its row goes through processors.
///
/// A job that has failed on any rank is replaced with an error on all. Jobs that differ in any other way fail the call.
pub(crate) fn on_jobs(
    wire: &mut Wire<'_>,
    mut jobs: Vec<(&mut Result<Job<'_>, RowError>, bool)>,
    vocab_size: usize,
) -> Result<(), Error> {
    let mut rows = Vec::with_capacity(jobs.len());
    for (job, has_processors) in &jobs {
        rows.push(job.as_ref().map(|job| digest_of_job(job, *has_processors, vocab_size)));
    }
    for (row, error) in agree(wire, CallPhase::Drawing, &rows)? {
        let (job, _) = &mut jobs[row];
        **job = Err(error);
    }
    Ok(())
}

/// Checks that every rank has the same tokens, before a call changes anything. A result that has failed on any rank,
/// or whose tokens differ between ranks, is replaced with an error on all.
pub(crate) fn on_tokens<T>(
    wire: &mut Wire<'_>,
    results: &mut [Result<T, RowError>],
    tokens_of: fn(&T) -> Vec<u32>,
) -> Result<(), Error> {
    let mut rows = Vec::with_capacity(results.len());
    for result in &*results {
        rows.push(result.as_ref().map(|value| digest(&tokens_of(value))));
    }
    for (row, error) in agree(wire, CallPhase::Committing, &rows)? {
        results[row] = Err(error);
    }
    Ok(())
}

/// Fails the call of the other ranks, which are waiting to exchange headers.
pub(crate) fn announce_failure(wire: &mut Wire<'_>) {
    // This round fails on every rank, and this rank already has a better error to return.
    drop(agree(wire, CallPhase::Failed, &[]));
}

/// A digest of all that decides a job's token, other than the logits.
fn digest_of_job(job: &Job<'_>, has_processors: bool, vocab_size: usize) -> u32 {
    // A job's encoded program is its canonical form. A greedy job's program leaves out the noise, so the key is added
    // in order that different seeds are noticed too.
    let row_words = [job.row as u32, has_processors.into()];
    let mut words = [row_words.as_slice(), &job.key.race_words()].concat();
    encode_for_comparison(job, Goal::Token, vocab_size, &mut words);
    digest(&words)
}

/// The CRC-32 of some words. Unlike the standard hasher, it is the same on every platform and in every release of Rust.
fn digest(words: &[u32]) -> u32 {
    crc32fast::hash(&bytes_of(words))
}

fn bytes_of(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Compares `rows` with those of the other ranks. It returns the index of each row that differs, paired with the error
/// that every rank now gives that row. A row that has failed alike on all the ranks does not differ.
fn agree(
    wire: &mut Wire<'_>,
    phase: CallPhase,
    rows: &[RowDigest<'_>],
) -> Result<Vec<(usize, RowError)>, Error> {
    // A fault that was put off until now fails this rank's call, which then announces its failure in this round's
    // place. A call that has failed already only clears the fault.
    if let Some(fault) = wire.fault.take()
        && phase != CallPhase::Failed
    {
        return Err(fault);
    }

    let marks: Vec<u32> = rows.iter().flat_map(|row| RowMark::of(row).to_words()).collect();
    let headers = wire.exchange(&[phase as u32, rows.len() as u32, digest(&marks)])?;
    check_headers(&headers)?;
    if first_differing_rank(&headers, DIGEST_WORD).is_none() {
        return Ok(Vec::new());
    }

    let marks_of_ranks = wire.exchange(&marks)?;
    let differing = differing_rows(&marks_of_ranks, rows.len(), phase)?;
    exchange_errors(wire, rows, &differing)
}

/// Fails the call unless every rank is in the same phase with the same number of rows, and none has failed.
fn check_headers(headers: &[Vec<u32>]) -> Result<(), Error> {
    let has_failed = |header: &Vec<u32>| header[PHASE_WORD] == CallPhase::Failed as u32;
    let message = if let Some(rank) = headers.iter().position(has_failed) {
        format!("the call failed on rank {rank}")
    } else if let Some(rank) = first_differing_rank(headers, PHASE_WORD) {
        format!("ranks 0 and {rank} are at different points of a call")
    } else if let Some(rank) = first_differing_rank(headers, ROW_COUNT_WORD) {
        format!("ranks 0 and {rank} have batches of different sizes")
    } else {
        return Ok(());
    };
    Err(Error::ranks_disagree(message))
}

/// The first rank whose header differs from that of rank 0 at the index `word`.
fn first_differing_rank(headers: &[Vec<u32>], word: usize) -> Option<usize> {
    headers.iter().position(|header| header[word] != headers[0][word])
}

/// Finds the rows whose marks are not the same on every rank.
///
/// Jobs that differ though none has failed mean that the ranks were given different work, which fails the call.
fn differing_rows(
    marks_of_ranks: &[Vec<u32>],
    row_count: usize,
    phase: CallPhase,
) -> Result<Vec<DifferingRow>, Error> {
    let mut differing = Vec::new();
    for row in 0..row_count {
        let marks = || marks_of_ranks.iter().map(|marks| RowMark::read(marks, row));
        let of_first_rank = RowMark::read(&marks_of_ranks[0], row);
        let Some(other) = marks().position(|mark| mark != of_first_rank) else { continue };
        let failed = marks().position(|mark| mark.has_failed);
        if failed.is_none() && phase == CallPhase::Drawing {
            return Err(Error::ranks_disagree(format!(
                "ranks 0 and {other} have other settings, seeds or tokens for row {row}"
            )));
        }
        differing.push(DifferingRow { row, rank: failed.unwrap_or(other) });
    }
    Ok(differing)
}

/// Sends this rank's message for each differing row, and makes each row's error from the message of the rank that it
/// names.
fn exchange_errors(
    wire: &mut Wire<'_>,
    rows: &[RowDigest<'_>],
    differing: &[DifferingRow],
) -> Result<Vec<(usize, RowError)>, Error> {
    let mut own_messages = Vec::new();
    for &DifferingRow { row, .. } in differing {
        let message = match rows[row] {
            Err(error) => error.to_string(),
            // Given the same jobs, only a caller's closure or a near-tie on unlike CPUs gives another token.
            Ok(_) => "it chose another token than rank 0".to_owned(),
        };
        let mut bytes = message.into_bytes();
        bytes.resize(MESSAGE_WORDS * size_of::<u32>(), 0);
        let (words, _) = bytes.as_chunks();
        own_messages.extend(words.iter().copied().map(u32::from_le_bytes));
    }

    let messages_of_ranks = wire.exchange(&own_messages)?;
    let mut errors = Vec::with_capacity(differing.len());
    for (index, &DifferingRow { row, rank }) in differing.iter().enumerate() {
        let bytes = bytes_of(&messages_of_ranks[rank][index * MESSAGE_WORDS..][..MESSAGE_WORDS]);
        // The cut can have fallen inside a character.
        let message = String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
        errors.push((row, RowError::OnRank { rank, message }));
    }
    Ok(errors)
}
