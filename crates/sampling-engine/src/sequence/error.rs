//! How one row can fail.

use sampling_ops::backend::RowFault;

use crate::{FinishReason, ParamsError};

/// Why one sequence has no token. The sequence is unchanged, and the rest of the batch is unaffected.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum RowError {
    /// A logit inside the vocabulary is NaN, even if its token is masked.
    #[error("the logit of token {token} is NaN")]
    #[non_exhaustive]
    NaN {
        /// The first token whose logit is NaN.
        token: u32,
    },
    /// Every token is masked or has a logit of −∞.
    #[error("no token can be drawn: each one is banned, not allowed, or has a logit of -inf")]
    NoToken,
    /// The row's [`RowEdits`](crate::RowEdits) are out of range.
    #[error(transparent)]
    InvalidEdits(ParamsError),
    /// One of the sequence's own processors returned an error or panicked.
    #[error("a logits processor failed: {message}")]
    #[non_exhaustive]
    Processor {
        /// The processor's error with its causes, or the panic's message.
        message: String,
    },
    /// The grammar is invalid or too complex, it refused a token, or the caller's own
    /// [`Constraint`](crate::Constraint) failed.
    #[error("the grammar failed: {message}")]
    #[non_exhaustive]
    Constraint {
        /// The grammar's or the constraint's account of what went wrong.
        message: String,
    },
    /// The sequence's [`Draft`](crate::speculation::Draft) does not fit the batch or the vocabulary.
    #[error(transparent)]
    InvalidDraft(ParamsError),
    /// One of the sequence's own [stoppers](crate::Stopper) panicked.
    #[error("a stopper failed: {message}")]
    #[non_exhaustive]
    Stopper {
        /// The panic's message.
        message: String,
    },
    /// The sample was not drawn for this sequence as it now stands, or its token was changed.
    #[error(
        "the sample was drawn for another seed, stream, history, attempt or number of steps ahead, or its token was changed"
    )]
    StaleSample,
    /// The sequence is not the one that was pushed at its place in the [`Batch`](crate::Batch).
    #[error("the sequence has {found} token(s), but the one pushed in its place had {pushed}")]
    #[non_exhaustive]
    BatchMismatch {
        /// The number of tokens in the sequence that was given.
        found: usize,
        /// The number of tokens that the batch expects the sequence to have.
        pushed: usize,
    },
    /// Only some of a group's beams were read to their ends.
    #[error("the beams of a group must all reach their last token in the same batch")]
    BeamsOutOfStep,
    /// The row failed on one rank of a [sharded sampler](crate::sharded), and so fails on all.
    #[error("the row failed on rank {rank}: {message}")]
    #[non_exhaustive]
    OnRank {
        /// The lowest rank on which the row failed.
        rank: usize,
        /// The start of that rank's error message.
        message: String,
    },
    /// The sequence has already ended.
    #[error("the sequence has already finished: {0}")]
    Finished(FinishReason),
    /// The sequence was made by a sampler with another vocabulary size.
    #[error(
        "the sequence was made for a vocabulary of {sequence} tokens, but the sampler has {sampler}"
    )]
    #[non_exhaustive]
    VocabMismatch {
        /// The sequence's vocabulary size.
        sequence: usize,
        /// The sampler's vocabulary size.
        sampler: usize,
    },
    /// The GPU kernel lacks something that the row needs, and [`strict_gpu`](crate::SamplerBuilder::strict_gpu) forbids
    /// the CPU kernel in its place. The GPU kernel runs every setting of this version.
    #[error("the GPU kernel cannot run this row: sample it with SamplingPath::Host")]
    NeedsHost,
    /// One of the sequence's [own stages](crate::Sequence::add_stage) returned an error or panicked.
    #[error("a stage of the caller's failed: {message}")]
    #[non_exhaustive]
    Stage {
        /// The stage's error with its causes, or the panic's message.
        message: String,
    },
    /// The sequence was [pushed ahead](crate::Batch::push_ahead), and its settings do not allow that.
    #[error(
        "{setting} needs each token on the host before the next is drawn, so this sequence cannot run ahead"
    )]
    #[non_exhaustive]
    NeedsLastToken {
        /// The first setting that needs each token on the host.
        setting: &'static str,
    },
    /// The request has a `guidance_scale`, and the call has no row after its negative prompt.
    #[error(
        "guidance_scale needs the logits after the negative prompt too: give them with Batch::push_unconditional or RowEdits::unconditional"
    )]
    NeedsUnconditional,
    /// The sequence is a beam, or its group's other samples are yet to be forked from it, and it was verified alone.
    #[error(
        "the sequence's next token decides the rest of its group, so it cannot be verified alone: use Sampler::verify_groups"
    )]
    NeedsGroup,
}

impl RowError {
    /// Returns the error for a row of a draft's probabilities that is `found` where it should be `expected`.
    pub(crate) fn bad_draft_row(found: String, expected: impl Into<String>) -> Self {
        Self::InvalidDraft(ParamsError::invalid(
            "a row of the draft's distributions",
            found,
            expected.into(),
        ))
    }
}

#[doc(hidden)]
impl From<RowFault> for RowError {
    fn from(fault: RowFault) -> Self {
        match fault {
            RowFault::NaN(token) => Self::NaN { token },
            RowFault::NoToken => Self::NoToken,
            RowFault::NeedsHost => Self::NeedsHost,
            RowFault::Custom(message) => Self::Stage { message },
            RowFault::BadDraft(found) => Self::bad_draft_row(
                found,
                "probabilities that add up to 1, or logits whose softmax does",
            ),
        }
    }
}

impl From<RowError> for candle_core::Error {
    fn from(error: RowError) -> Self {
        Self::wrap(error)
    }
}
