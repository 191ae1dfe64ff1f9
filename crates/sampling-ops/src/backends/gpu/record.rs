//! A job's record as the kernel writes it.
//!
//! The record starts as [every device's](crate::program::record) does, up to the end of its listing.
//! Then come those of these parts that the job wants, in this order:
//!
//! | part | holds |
//! |---|---|
//! | entropy | one value |
//! | excess | its total, and the drafted token's p and q |
//! | survivors | their number and their ids, or else −∞ and a bit for each token, 24 to a value |

use super::LIST_CAPACITY;
use crate::program::record::RecordShape;
use crate::program::{Excess, Goal, Job, Outcome, Trial};

/// The number of tokens whose bits one value holds. `kernel/records.h` has the same number.
const BITS_OF_FLOAT: usize = 24;

/// Where a record has each part after its listing. A part that the job does not want is empty.
#[derive(Clone, Copy, Default)]
pub(super) struct Places {
    pub(super) entropy: usize,
    pub(super) excess: usize,
    pub(super) survivors: usize,
    /// The length of the whole record.
    pub(super) end: usize,
}

/// All that it takes to read a job's record. It borrows nothing, so the job can have gone by then.
pub(super) struct KernelRecord {
    shape: RecordShape,
    pub(super) places: Places,
    /// Whether the job wants its survivors, and is greedy, so that its token is the only one.
    has_token_alone: bool,
}

impl KernelRecord {
    pub(super) fn of(job: &Job<'_>, goal: Goal, vocab_size: usize) -> Self {
        // A written row stays on the device, so its record is only a header.
        let answers = goal == Goal::Token;
        let shape = if answers { RecordShape::of(job) } else { RecordShape::default() };
        let wants_survivors = answers && job.wants.survivors;
        let length_if = |is_wanted: bool, length: usize| if is_wanted { length } else { 0 };

        let entropy = shape.len();
        let excess = entropy + length_if(answers && job.wants.entropy.is_some(), 1);
        let survivors =
            excess + length_if(answers && matches!(job.trial, Some(Trial::Excess(_))), 3);
        let either_form = vocab_size.min(LIST_CAPACITY).max(vocab_size.div_ceil(BITS_OF_FLOAT));
        let end = survivors + length_if(wants_survivors && !job.is_greedy(), 1 + either_form);
        let has_token_alone = wants_survivors && job.is_greedy();
        Self { shape, places: Places { entropy, excess, survivors, end }, has_token_alone }
    }

    /// Takes one record off the front of `records`, and returns its outcome.
    pub(super) fn unpack(&self, records: &mut &[f32]) -> Outcome {
        let Places { entropy, excess, survivors, end } = self.places;
        let (record, rest) = records.split_at(end);
        *records = rest;
        let mut drawn = self.shape.unpack(&mut &*record)?;
        if let [value] = record[entropy..excess] {
            drawn.entropy = value;
        }
        if let [total, p, q] = record[excess..survivors] {
            drawn.excess = Some(Excess::new(total.into(), p.into(), q.into()));
        }
        if let [count, values @ ..] = &record[survivors..] {
            drawn.survivors = Some(survivors_in(*count, values));
        } else if self.has_token_alone {
            drawn.survivors = Some(vec![drawn.token]);
        }
        Ok(drawn)
    }
}

/// Returns the survivors' ids in ascending order, from either of their two forms.
fn survivors_in(count: f32, values: &[f32]) -> Vec<u32> {
    if count >= 0.0 {
        let mut ids: Vec<u32> = values[..count as usize].iter().map(|&id| id as u32).collect();
        ids.sort_unstable();
        return ids;
    }
    let mut ids = Vec::new();
    for (first, &value) in (0..).step_by(BITS_OF_FLOAT).zip(values) {
        // A value past the vocabulary is −∞, which converts to no bits.
        let mut bits = value as u32;
        while bits != 0 {
            ids.push(first + bits.trailing_zeros());
            bits &= bits - 1;
        }
    }
    ids
}
