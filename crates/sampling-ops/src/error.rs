//! Faults of a whole call, as opposed to one row.

use candle_core::{DType, DeviceLocation};
use sampling_params::ParamsError;

/// A call that cannot run at all: its tensors do not fit, or the device failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor has the wrong shape.
    #[error("{name} has shape {found:?}, but must be {expected}")]
    #[non_exhaustive]
    Shape {
        /// The name of the tensor.
        name: &'static str,
        /// The dimensions that the tensor has.
        found: Vec<usize>,
        /// A description of the shapes that are accepted.
        expected: String,
    },
    /// A tensor has the wrong element type.
    #[error("{name} has dtype {}, but must be {expected}", found.as_str())]
    #[non_exhaustive]
    DType {
        /// The name of the tensor.
        name: &'static str,
        /// The element type that the tensor has.
        found: DType,
        /// A description of the element types that are accepted.
        expected: &'static str,
    },
    /// There is not one row of logits for each sequence.
    #[error(
        "logits has {rows} row(s), but there must be one for each of the {sequences} sequence(s)"
    )]
    #[non_exhaustive]
    RowCount {
        /// The number of rows in the logits.
        rows: usize,
        /// The number of sequences in the call.
        sequences: usize,
    },
    /// The logits are narrower than the vocabulary.
    #[error(
        "logits has {columns} column(s), but must have at least the vocabulary size, {vocab_size}"
    )]
    #[non_exhaustive]
    TooFewColumns {
        /// The width of the logits.
        columns: usize,
        /// The vocabulary size.
        vocab_size: usize,
    },
    /// The collective of a sharded sampler failed.
    #[error("the collective failed: {0}")]
    Collective(Box<dyn std::error::Error + Send + Sync>),
    /// The ranks of a sharded sampler were not given the same work, or another rank's call failed.
    #[error("the ranks disagree: {message}")]
    #[non_exhaustive]
    RanksDisagree {
        /// What the ranks disagree on.
        message: String,
    },
    /// A value is out of range.
    #[error(transparent)]
    Params(#[from] ParamsError),
    /// candle or the device failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// The logits' GPU has no kernel that works, and the sampler may not use the host in its place.
    #[error(transparent)]
    Fallback(#[from] Fallback),
    /// The logits' CUDA stream is capturing a graph, which would replay this step's settings and noise.
    #[error(
        "the CUDA stream is capturing a graph: sample after the capture has ended, and after each replay"
    )]
    Capturing,
    /// The first filter on a card was called during a graph's capture, in which its kernel cannot be tried.
    #[error(
        "the CUDA stream is capturing a graph, and no filter has run on its card yet: run one before the capture"
    )]
    CapturingFirstFilter,
    /// A chain was to be changed after a CUDA graph had captured it. A replay would not see the change.
    #[error(
        "a CUDA graph holds this chain's values, so they cannot change: change a clone, and capture that"
    )]
    Captured,
}

/// Why the rows on a GPU cannot be sampled there.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the sampler's kernel does not work on {device:?}: {reason}")]
#[non_exhaustive]
pub struct Fallback {
    /// The GPU that holds the rows.
    pub device: DeviceLocation,
    /// What went wrong: a missing feature, a compile error, a lack of memory or a wrong result.
    pub reason: String,
}

impl Error {
    /// Refuses a dtype that the kernels cannot read.
    pub(crate) fn check_logits_dtype(found: DType) -> Result<(), Self> {
        match found {
            DType::F32 | DType::BF16 | DType::F16 => Ok(()),
            _ => Err(Self::DType { name: "logits", found, expected: "f32, bf16 or f16" }),
        }
    }

    /// Checks that there is one row of logits for each sequence.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::RowCount`] if the two numbers differ.
    #[doc(hidden)]
    pub fn check_row_count(rows: usize, sequences: usize) -> Result<(), Self> {
        if rows == sequences { Ok(()) } else { Err(Self::RowCount { rows, sequences }) }
    }

    /// Makes an [`Error::RanksDisagree`], which another crate cannot construct directly.
    #[doc(hidden)]
    pub fn ranks_disagree(message: String) -> Self {
        Self::RanksDisagree { message }
    }

    /// Makes an [`Error::Shape`], which another crate cannot construct directly.
    #[doc(hidden)]
    pub fn shape(name: &'static str, found: &[usize], expected: String) -> Self {
        Self::Shape { name, found: found.to_vec(), expected }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(inner) => inner,
            other => Self::wrap(other),
        }
    }
}
