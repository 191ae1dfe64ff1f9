//! Outcomes in the form in which they leave a device: f32 records, one after the other.
//! An f32 holds every token id and rank exactly.
//!
//! A record starts with a header: the status, the token, the three logprobs of a [`Drawn`], and
//! the [`Standing`]. For a job with a listing, there follow the token's logit and
//! rank, the [`Normalizer`], the named tokens' logits, and then the ids and the logits of the first
//! ranks. Those are in any order, and places that are not used have a logit of −∞, so that no device
//! has to sort.
//!
//! A back end that supports them ends the record with the entropy, if the job wants it, and then, if it wants the
//! survivors, with a value for each token that is 1 for those.

use std::num::NonZeroU32;

use candle_core::{Result, Tensor};

use super::job::{Goal, Job};
use super::outcome::{Drawn, Normalizer, Outcome, RowFault, Scores, Standing};
use super::split::Few;
use crate::device::stack_rows;

pub(crate) const HEADER: usize = 7;
pub(crate) const LISTING_HEADER: usize = 4;

pub(crate) const DRAWN: f32 = 0.0;
pub(crate) const NAN: f32 = 1.0;
pub(crate) const NO_TOKEN: f32 = 2.0;
/// A GPU kernel hands the job back.
pub(crate) const NEEDS_HOST: f32 = 3.0;
/// The sum of the draft's probabilities follows the token.
const BAD_DRAFT: f32 = 4.0;

/// All that it takes to read a job's record: its listing's number of ranks and named tokens.
/// It borrows nothing, so the record can be read after the job has gone.
#[derive(Default)]
pub(crate) struct Layout(Option<(usize, Vec<u32>)>);

impl Layout {
    pub(crate) fn of(job: &Job<'_>) -> Self {
        Self(job.wants.listing.map(|listing| (listing.top, listing.named.to_vec())))
    }

    pub(crate) fn len(&self) -> usize {
        HEADER + self.0.as_ref().map_or(0, |(top, named)| LISTING_HEADER + named.len() + 2 * top)
    }

    /// Takes one record off the front of `records`.
    pub(crate) fn unpack(&self, records: &mut &[f32]) -> Outcome {
        let record;
        (record, *records) = records.split_at(self.len());
        let (token, listed) = (record[1] as u32, &record[HEADER..]);
        match record[0] {
            DRAWN => Ok(Drawn {
                token,
                log_probability: record[2],
                raw_logprob: record[3],
                untruncated_logprob: record[4],
                scores: self.0.as_ref().map(|(top, named)| scores(listed, *top, named)),
                standing: NonZeroU32::new(record[5] as u32)
                    .map(|rank| Standing { rank, share_before: record[6] }),
                ..Drawn::default()
            }),
            NAN => Err(RowFault::NaN(token)),
            NEEDS_HOST => Err(RowFault::NeedsHost),
            BAD_DRAFT => Err(RowFault::bad_draft(record[2])),
            _ => Err(RowFault::NoToken),
        }
    }
}

/// Reads back the records of `jobs`, which are the rows of a matrix. With the goal of a row, each is a header and then the row, which
/// stays on its device.
pub(crate) fn read(records: &Tensor, jobs: &[Job<'_>], goal: Goal) -> Result<Few<Outcome>> {
    if goal == Goal::Token {
        let records: Vec<Vec<f32>> = records.to_vec2()?;
        return Ok(jobs
            .iter()
            .zip(&records)
            .map(|(job, record)| unpack_whole(job, record))
            .collect());
    }
    let header = |job: usize| records.get(job)?.narrow(0, 0, HEADER);
    let headers = stack_rows(&(0..jobs.len()).map(header).collect::<Result<Vec<_>>>()?)?;
    let outcome = |(job, header): (usize, Vec<f32>)| {
        let row = records.get(job)?.narrow(0, HEADER, records.dim(1)? - HEADER)?;
        let row = Some(row.force_contiguous()?);
        Ok(Layout::default().unpack(&mut &header[..]).map(|drawn| Drawn { row, ..drawn }))
    };
    headers.to_vec2()?.into_iter().enumerate().map(outcome).collect()
}

/// Unpacks a record, with the entropy and the survivors at its end.
fn unpack_whole(job: &Job<'_>, mut record: &[f32]) -> Outcome {
    let mut drawn = Layout::of(job).unpack(&mut record)?;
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

fn scores(listed: &[f32], top: usize, named_ids: &[u32]) -> Scores {
    let (named, ranks) = listed[LISTING_HEADER..].split_at(named_ids.len());
    let ranks = ranks.iter().zip(&ranks[top..]).map(|(&id, &logit)| (id as u32, logit));
    let top = ranks.filter(|&(_, logit)| logit > f32::NEG_INFINITY).collect();
    let named = named_ids.iter().copied().zip(named.iter().copied()).collect();
    let scores = Scores { value: listed[0], rank: listed[1] as u32, top, named };
    scores.finish(Normalizer { max: listed[2], log_mass: listed[3] })
}
