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

/// What a job does before its stages. Every id is in the vocabulary.
#[derive(Clone, Copy, Debug)]
pub enum Masks<'a> {
    /// This token's logit is 0, and no other survives. `None` if a mask forbids it.
    Forced(Option<u32>),
    /// The plan's allowed tokens, and these.
    Edits {
        /// Bit `id % 32` of word `id / 32` allows a token. It covers the vocabulary.
        bitmask: Option<&'a [u32]>,
        /// The plan's biases together with this step's, by ascending id. A ban is −∞.
        bias: &'a [(u32, f32)],
    },
}

/// Whether `id` passes a bitmask that covers it, if there is one.
pub fn is_allowed(bitmask: Option<&[u32]>, id: u32) -> bool {
    bitmask.is_none_or(|words| words[id as usize / 32] >> (id % 32) & 1 == 1)
}

/// What a job does after its stages: its selector, in its current state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// Nothing but the draw.
    Plain,
    /// Mirostat's cut.
    Mirostat {
        /// 1 or 2.
        version: u8,
        /// The largest surprise, in bits.
        mu: f32,
        /// Whether the token's probability is taken after the cut.
        renormalize: bool,
    },
    /// Adaptive-p's reshaping around this probability.
    Adaptive(f32),
}

/// One token to draw.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// The row of the logits to read.
    pub row: usize,
    /// What to do to it, compiled for the batch's vocabulary.
    pub plan: &'a Plan,
    /// Its masks at this step.
    pub masks: Masks<'a>,
    /// The penalty window's tokens, by ascending id.
    pub counts: &'a [TokenCount],
    /// The tokens that DRY penalises, by ascending id, each with the length of its repeat.
    pub repeats: &'a [(u32, u32)],
    /// How the token is chosen.
    pub choice: Choice,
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
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Drawn {
    /// Its id.
    pub token: u32,
    /// The logarithm of the probability that the job's selector learns from, if it has one.
    pub log_probability: f32,
}

/// A job's token, or why it has none.
pub type Outcome = Result<Drawn, RowFault>;

/// A way of running plans. `logits` comes from [`logits_matrix`], and `jobs` is not empty.
pub trait Backend {
    /// Each job's token.
    fn draw(&self, logits: &Tensor, jobs: &[Job<'_>]) -> candle_core::Result<Vec<Outcome>>;

    /// The f32 logits that each job draws from, as `[jobs, vocab]`, with −∞ for removed tokens,
    /// and each job's fault. A job with a fault has no survivor.
    fn filter(
        &self,
        logits: &Tensor,
        jobs: &[Job<'_>],
    ) -> candle_core::Result<(Tensor, Vec<Option<RowFault>>)>;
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

/// An outcome in the form in which it leaves a device: a status, a token id and a log-probability.
/// All are f32, which holds every token id exactly.
pub(crate) mod packed {
    use candle_core::{Result, Tensor};

    use super::{Drawn, Outcome, RowFault};

    pub(crate) const WIDTH: usize = 3;
    pub(crate) const DRAWN: f32 = 0.0;
    pub(crate) const NAN: f32 = 1.0;
    pub(crate) const NO_TOKEN: f32 = 2.0;

    pub(crate) fn pack(outcome: Outcome) -> [f32; WIDTH] {
        match outcome {
            Ok(Drawn { token, log_probability }) => [DRAWN, token as f32, log_probability],
            Err(RowFault::NaN(token)) => [NAN, token as f32, 0.0],
            Err(RowFault::NoToken) => [NO_TOKEN, 0.0, 0.0],
        }
    }

    /// Reads back a `[jobs, WIDTH]` tensor.
    pub(crate) fn read(outcomes: &Tensor) -> Result<Vec<Outcome>> {
        let values = outcomes.flatten_all()?.to_vec1::<f32>()?;
        let unpack = |&[status, token, log_probability]: &[f32; WIDTH]| match status {
            DRAWN => Ok(Drawn { token: token as u32, log_probability }),
            NAN => Err(RowFault::NaN(token as u32)),
            _ => Err(RowFault::NoToken),
        };
        Ok(values.as_chunks().0.iter().map(unpack).collect())
    }

    /// As [`read`], where only the faults mean anything.
    pub(crate) fn read_faults(outcomes: &Tensor) -> Result<Vec<Option<RowFault>>> {
        Ok(read(outcomes)?.into_iter().map(Outcome::err).collect())
    }
}
