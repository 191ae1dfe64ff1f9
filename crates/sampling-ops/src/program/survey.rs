//! What a rank can find out about its own columns of a row. Ids are those of the whole row.

use std::ops::Range;

use super::op::Op;
use crate::{BLOCK, Error, Logits};

/// A rank's columns of a row, after some ops that change each logit by itself.
pub(crate) struct Part<'a> {
    pub(crate) row: usize,
    pub(crate) ops: Vec<Op<'a>>,
}

/// What to find out about a part, besides its maximum.
#[derive(Default)]
pub(crate) struct Question {
    pub(crate) wants_masses: bool,
    /// How many of its first ranks.
    pub(crate) leaders: usize,
    /// The tokens whose logits are wanted. They need not be its own.
    pub(crate) named: Vec<u32>,
    /// Count the logits that are at least this one, which is above −∞.
    pub(crate) least: Option<f32>,
}

pub(crate) struct Answer {
    /// If there is one, the rest is [blank](Self::blank).
    pub(crate) first_nan: Option<u32>,
    /// +∞ also if an op met logits so large that its result depends on the rest of the row.
    pub(crate) max: f32,
    /// The weight of each of the part's [blocks](blocks_of), against that maximum.
    pub(crate) masses: Vec<f32>,
    /// In order. They are fewer if fewer survive.
    pub(crate) leaders: Vec<(u32, f32)>,
    pub(crate) named: Vec<f32>,
    pub(crate) count: u32,
}

impl Answer {
    /// As if the part had no survivor.
    pub(crate) fn blank(question: &Question) -> Self {
        let (max, named) = (f32::NEG_INFINITY, vec![f32::NEG_INFINITY; question.named.len()]);
        Self { first_nan: None, max, masses: Vec::new(), leaders: Vec::new(), named, count: 0 }
    }
}

/// A back end that answers questions where the logits are.
pub(crate) trait Surveyor {
    /// `logits` holds the tokens `columns`. Neither that nor `questions` is empty.
    fn survey(
        &self,
        logits: &Logits<'_>,
        columns: Range<usize>,
        questions: &[(&Part<'_>, &Question)],
    ) -> Result<Vec<Answer>, Error>;
}

/// The blocks of the whole row that hold any of these tokens.
pub(crate) fn blocks_of(columns: &Range<usize>) -> Range<usize> {
    columns.start / BLOCK..columns.end.div_ceil(BLOCK)
}
