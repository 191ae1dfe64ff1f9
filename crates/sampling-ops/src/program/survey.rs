//! The questions that a rank of a sharded sampler can answer about its own columns of a row. Every
//! token id here is that of the whole row.

use std::ops::Range;

use super::op::Op;
use crate::{BLOCK, Error, Logits};

/// A rank's columns of a row, after some ops that change each logit by itself.
pub(crate) struct Part<'a> {
    /// The index of the row in the call's logits.
    pub(crate) row: usize,
    /// The masks, edits and division to apply, in order.
    pub(crate) ops: Vec<Op<'a>>,
}

/// What to find out about a part, besides its maximum.
#[derive(Default)]
pub(crate) struct Question {
    /// Whether the mass of each of the part's blocks is wanted.
    pub(crate) wants_masses: bool,
    /// How many of the part's first ranks are wanted.
    pub(crate) leaders: usize,
    /// The tokens whose logits are wanted. They need not be among the part's own columns.
    pub(crate) named: Vec<u32>,
    /// If this is set, the logits that are at least this value are counted. The value must be above
    /// −∞.
    pub(crate) least: Option<f32>,
}

/// The answer to a [`Question`] about a part.
pub(crate) struct Answer {
    /// The part's first token whose logit is NaN. If it has one, the other fields are
    /// [blank](Self::blank).
    pub(crate) first_nan: Option<u32>,
    /// The part's largest logit. It is also +∞ if an op met logits so large that its result depends
    /// on the rest of the row.
    pub(crate) max: f32,
    /// The sum of exp(logit − `max`) over each of the part's [blocks](blocks_of).
    pub(crate) masses: Vec<f32>,
    /// The ids and logits of the part's first ranks, in order. There are fewer than were asked for
    /// if fewer tokens survive.
    pub(crate) leaders: Vec<(u32, f32)>,
    /// The logit of each named token, or −∞ if another rank holds the token.
    pub(crate) named: Vec<f32>,
    /// How many of the part's logits reach the question's `least`.
    pub(crate) count: u32,
}

impl Answer {
    /// Returns the answer of a part that has no survivor.
    pub(crate) fn blank(question: &Question) -> Self {
        Self {
            first_nan: None,
            max: f32::NEG_INFINITY,
            masses: Vec::new(),
            leaders: Vec::new(),
            named: vec![f32::NEG_INFINITY; question.named.len()],
            count: 0,
        }
    }
}

/// A back end that answers questions where the logits are.
pub(crate) trait Surveyor {
    /// Answers each question about its part. `logits` holds the tokens `columns` of the whole row.
    /// Neither `columns` nor `questions` may be empty.
    ///
    /// # Errors
    ///
    /// Fails if the device does.
    fn survey(
        &self,
        logits: &Logits<'_>,
        columns: Range<usize>,
        questions: &[(&Part<'_>, &Question)],
    ) -> Result<Vec<Answer>, Error>;
}

/// Returns the blocks of the whole row that hold any of the tokens `columns`.
pub(crate) fn blocks_of(columns: &Range<usize>) -> Range<usize> {
    columns.start / BLOCK..columns.end.div_ceil(BLOCK)
}
