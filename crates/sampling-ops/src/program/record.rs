//! Outcomes in the form in which they leave a device: one *record* of f32 values for each job. An
//! f32 holds every token id and rank exactly. `backends/gpu/kernel/records.h` must agree with the
//! places and the statuses here.
//!
//! A record has these parts, in this order:
//!
//! | part | present | holds |
//! |---|---|---|
//! | header | always | the status, the token, the three logprobs of a [`Drawn`], and the [`Standing`] |
//! | listing's header | with a listing | the token's logit and rank, and the [`Normalizer`] |
//! | named tokens | with a listing | their logits |
//! | first ranks | with a listing | all their ids, and then all their logits |
//! | entropy | if wanted | one value |
//! | survivors | if wanted | a value for each token, which is 1 for a survivor |
//!
//! The first ranks are in any order, so that no device has to sort. A place among them that is not
//! used has a logit of −∞.

use std::num::NonZeroU32;

use candle_core::{Result, Tensor};

use super::job::{Goal, Job};
use super::op::Slot;
use super::outcome::{Drawn, Normalizer, Outcome, RowFault, Scores, Standing};
use super::split::Few;
use crate::device::stack_rows;

/// The length of a record's header.
pub(crate) const HEADER: usize = 7;
/// The length of a listing's header.
pub(crate) const LISTING_HEADER: usize = 4;

// These are places in a record's header. `Slot` has the places of the three logprobs.
const STATUS: usize = 0;
const TOKEN: usize = 1;
/// With the status [`BAD_DRAFT`], the sum of the draft's probabilities is in this place.
const DRAFT_SUM: usize = 2;
/// A rank of 0 in this place means that the record has no standing.
const STANDING_RANK: usize = 5;
const STANDING_SHARE: usize = 6;

// These are places in a listing's header.
const LISTED_LOGIT: usize = 0;
const LISTED_RANK: usize = 1;
const LISTED_MAX: usize = 2;
const LISTED_LOG_MASS: usize = 3;

/// The status of a job that has its token.
pub(crate) const DRAWN: f32 = 0.0;
/// The status of a row that holds a NaN. The record's token is the first that has one.
pub(crate) const NAN: f32 = 1.0;
/// The status of a row that has no survivor.
pub(crate) const NO_TOKEN: f32 = 2.0;
/// The status of a job that a GPU kernel cannot run.
pub(crate) const NEEDS_HOST: f32 = 3.0;
/// The status of a job whose draft's probabilities are not a distribution.
const BAD_DRAFT: f32 = 4.0;

/// All that it takes to read a job's record, up to the end of its listing. The default is a header
/// alone.
///
/// A shape borrows nothing, so the record can be read after the job has gone.
#[derive(Default)]
pub(crate) struct RecordShape {
    listing: Option<ListingShape>,
}

/// What a job's listing asked for.
struct ListingShape {
    /// How many of the first ranks the record has room for.
    top: usize,
    /// The ids of the named tokens, for which the record has only the logits.
    named: Vec<u32>,
}

impl RecordShape {
    pub(crate) fn of(job: &Job<'_>) -> Self {
        let listing = job.wants.listing;
        Self { listing: listing.map(|it| ListingShape { top: it.top, named: it.named.to_vec() }) }
    }

    /// Returns the number of values in the record.
    pub(crate) fn len(&self) -> usize {
        HEADER + self.listing.as_ref().map_or(0, ListingShape::len)
    }

    /// Takes one record off the front of `records`, and returns its outcome.
    pub(crate) fn unpack(&self, records: &mut &[f32]) -> Outcome {
        let (record, rest) = records.split_at(self.len());
        *records = rest;
        let token = record[TOKEN] as u32;
        match record[STATUS] {
            DRAWN => Ok(Drawn {
                token,
                log_probability: record[Slot::Learnt as usize],
                raw_logprob: record[Slot::Raw as usize],
                untruncated_logprob: record[Slot::Untruncated as usize],
                scores: self.listing.as_ref().map(|listing| listing.unpack(&record[HEADER..])),
                standing: NonZeroU32::new(record[STANDING_RANK] as u32)
                    .map(|rank| Standing { rank, share_before: record[STANDING_SHARE] }),
                ..Drawn::default()
            }),
            NAN => Err(RowFault::NaN(token)),
            NEEDS_HOST => Err(RowFault::NeedsHost),
            BAD_DRAFT => Err(RowFault::bad_draft(record[DRAFT_SUM])),
            _ => Err(RowFault::NoToken),
        }
    }
}

impl ListingShape {
    /// Returns the number of values in the listing, with its header.
    fn len(&self) -> usize {
        LISTING_HEADER + self.named.len() + 2 * self.top
    }

    /// Turns the listing of one record into sorted and normalised scores.
    fn unpack(&self, listing: &[f32]) -> Scores {
        let (header, rest) = listing.split_at(LISTING_HEADER);
        let (named_logits, rest) = rest.split_at(self.named.len());
        let (top_ids, top_logits) = rest.split_at(self.top);

        let mut top = Vec::new();
        for (&id, &logit) in top_ids.iter().zip(top_logits) {
            if logit > f32::NEG_INFINITY {
                top.push((id as u32, logit));
            }
        }
        let named = self.named.iter().copied().zip(named_logits.iter().copied()).collect();
        let scores =
            Scores { value: header[LISTED_LOGIT], rank: header[LISTED_RANK] as u32, top, named };
        scores.finish(Normalizer { max: header[LISTED_MAX], log_mass: header[LISTED_LOG_MASS] })
    }
}

/// Reads back the outcomes of `jobs` from a matrix that has one record in each row.
pub(crate) fn read(records: &Tensor, jobs: &[Job<'_>], goal: Goal) -> Result<Few<Outcome>> {
    if goal == Goal::Row {
        return read_written_rows(records, jobs.len());
    }
    let records: Vec<Vec<f32>> = records.to_vec2()?;
    Ok(jobs.iter().zip(&records).map(|(job, record)| unpack_whole(job, record)).collect())
}

/// Reads records that are each a header and then a whole row of logits. Only the headers are read
/// back, and the rows stay on their device.
fn read_written_rows(records: &Tensor, jobs: usize) -> Result<Few<Outcome>> {
    let mut headers = Vec::with_capacity(jobs);
    for job in 0..jobs {
        headers.push(records.get(job)?.narrow(0, 0, HEADER)?);
    }
    let headers: Vec<Vec<f32>> = stack_rows(&headers)?.to_vec2()?;

    let vocab_size = records.dim(1)? - HEADER;
    let mut outcomes = Few::with_capacity(jobs);
    for (job, header) in headers.iter().enumerate() {
        let row = records.get(job)?.narrow(0, HEADER, vocab_size)?.force_contiguous()?;
        let outcome = RecordShape::default().unpack(&mut &header[..]);
        outcomes.push(outcome.map(|drawn| Drawn { row: Some(row), ..drawn }));
    }
    Ok(outcomes)
}

/// Unpacks a record, with the entropy and the survivors at its end.
fn unpack_whole(job: &Job<'_>, mut record: &[f32]) -> Outcome {
    let mut drawn = RecordShape::of(job).unpack(&mut record)?;
    if job.wants.entropy.is_some() {
        drawn.entropy = record[0];
        record = &record[1..];
    }
    if job.wants.survivors {
        let ids = (0..record.len() as u32).filter(|&id| record[id as usize] == 1.0);
        drawn.survivors = Some(ids.collect());
    }
    Ok(drawn)
}
