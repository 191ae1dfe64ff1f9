//! What a back end is given, and what it answers.

use candle_core::{DType, Tensor};
use sampling_params::plan::Plan;

use crate::random::DrawKey;
use crate::{Error, filters};

/// Token ids form blocks of this many, for the draw and for long sums.
pub(crate) const BLOCK: usize = 256;

/// How often a token is in the penalty window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount {
    /// The token, which is in the vocabulary.
    pub id: u32,
    /// Its occurrences, at least 1.
    pub seen: u32,
    /// Those of them that the frequency and presence penalties count.
    pub counted: u32,
}

/// One token to draw.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// The row of the logits to read.
    pub row: usize,
    /// What to do to it, compiled for the batch's vocabulary.
    pub plan: &'a Plan,
    /// The penalty window's tokens, by ascending id.
    pub counts: &'a [TokenCount],
    /// Where the noise comes from.
    pub key: DrawKey,
}

/// Why a row has no token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowFault {
    /// This is the first token whose logit is NaN.
    NaN(u32),
    /// Nothing survives the masks.
    NoToken,
}

/// A job's token.
pub type Outcome = Result<u32, RowFault>;

/// A way of running plans. `logits` comes from [`logits_matrix`], and `jobs` is not empty.
pub trait Backend {
    /// Each job's token.
    fn draw(&self, logits: &Tensor, jobs: &[Job<'_>]) -> candle_core::Result<Vec<Outcome>>;

    /// The f32 logits that each job draws from, as `[jobs, vocab]`, with −∞ for removed tokens,
    /// and each job's token. The rows of jobs that fail mean nothing.
    fn filter_and_draw(
        &self,
        logits: &Tensor,
        jobs: &[Job<'_>],
    ) -> candle_core::Result<(Tensor, Vec<Outcome>)>;
}

/// Checks the logits of a step and views them as `[rows, vocab_size]`, without copying.
pub fn logits_matrix(
    logits: &Tensor,
    sequences: usize,
    vocab_size: usize,
) -> Result<Tensor, Error> {
    let matrix = match logits.dims() {
        [_] => logits.unsqueeze(0)?,
        [_, _] => logits.clone(),
        [_, 1, _] => logits.squeeze(1)?,
        found => {
            return Err(Error::Shape {
                name: "logits",
                found: found.to_vec(),
                expected: "[vocab], [batch, vocab] or [batch, 1, vocab]".to_owned(),
            });
        }
    };
    let matrix = filters::drop_padding(&matrix, vocab_size)?;
    match matrix.dim(0)? {
        rows if rows == sequences => Ok(matrix),
        rows => Err(Error::RowCount { rows, sequences }),
    }
}

pub(crate) fn check_logits_dtype(logits: &Tensor) -> Result<(), Error> {
    match logits.dtype() {
        DType::F32 | DType::BF16 | DType::F16 => Ok(()),
        found => Err(Error::DType { name: "logits", found, expected: "f32, bf16 or f16" }),
    }
}

/// An outcome as two words, the form in which it leaves a device: a status, then a token id.
pub(crate) mod packed {
    use candle_core::{Result, Tensor};

    use super::{Outcome, RowFault};

    pub(crate) const DRAWN: u32 = 0;
    pub(crate) const NAN: u32 = 1;
    pub(crate) const NO_TOKEN: u32 = 2;

    pub(crate) fn pack(outcome: Outcome) -> [u32; 2] {
        match outcome {
            Ok(token) => [DRAWN, token],
            Err(RowFault::NaN(token)) => [NAN, token],
            Err(RowFault::NoToken) => [NO_TOKEN, 0],
        }
    }

    /// Reads back a `[jobs, 2]` tensor.
    pub(crate) fn read(outcomes: &Tensor) -> Result<Vec<Outcome>> {
        let words = outcomes.flatten_all()?.to_vec1::<u32>()?;
        let unpack = |&[status, token]: &[u32; 2]| match status {
            DRAWN => Ok(token),
            NAN => Err(RowFault::NaN(token)),
            _ => Err(RowFault::NoToken),
        };
        Ok(words.as_chunks().0.iter().map(unpack).collect())
    }
}
