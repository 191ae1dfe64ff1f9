//! A sequence as plain data.

mod first_release;
mod v1;

use sampling_params::without_watermark_keys;
use serde::{Deserialize, Serialize};

use super::Sequence;
use crate::ParamsError;
use crate::request::Setup;

const VERSION: u32 = 1;

/// A stored [`Sequence`], which [`Sampler::restore`](crate::Sampler::restore) opens in this
/// release and in every later one. It works with any serde format.
///
/// ```
/// # use sampling_engine::{Sampler, SamplingParams, Snapshot};
/// let sampler = Sampler::new(4);
/// let sequence = sampler.sequence(&SamplingParams::default(), &[1, 2])?;
/// let stored = serde_json::to_string(&sequence.snapshot()?)?;
///
/// let restored = sampler.restore(&serde_json::from_str::<Snapshot>(&stored)?)?;
/// assert_eq!((restored.prompt(), restored.seed()), (sequence.prompt(), sequence.seed()));
/// # Ok::<(), sampling_engine::BoxError>(())
/// ```
// These three fields never change, so that even a format that knows fields by position can tell
// the version of a snapshot that it cannot read.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    version: u32,
    /// The checksum of `state`.
    crc32: u32,
    /// JSON, in the version's own layout.
    state: String,
}

/// Leaves out the state, which can hold a watermark's key.
impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Snapshot")
            .field("version", &self.version)
            .field("bytes", &self.state.len())
            .finish_non_exhaustive()
    }
}

/// A snapshot that cannot be taken or opened.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotError {
    /// Part of the sequence is not plain data.
    #[error("a sequence that {reason} cannot be stored")]
    #[non_exhaustive]
    NotStorable {
        /// Which part.
        reason: &'static str,
    },
    /// A later release wrote it.
    #[error("the snapshot has version {found}, but this release reads versions up to {newest}")]
    #[non_exhaustive]
    Newer {
        /// Its version.
        found: u32,
        /// The version that this release writes.
        newest: u32,
    },
    /// It is not as it was written.
    #[error("the snapshot is corrupt: {message}")]
    #[non_exhaustive]
    Corrupt {
        /// What is wrong with it.
        message: String,
    },
    /// It was taken with other tokens than this sampler has.
    #[error("the snapshot is for another vocabulary: {message}")]
    #[non_exhaustive]
    OtherVocabulary {
        /// How they differ.
        message: String,
    },
    /// This sampler refuses its settings.
    #[error(transparent)]
    Params(#[from] ParamsError),
}

impl From<SnapshotError> for candle_core::Error {
    fn from(error: SnapshotError) -> Self {
        Self::wrap(error)
    }
}

fn corrupt(message: impl ToString) -> SnapshotError {
    SnapshotError::Corrupt { message: message.to_string() }
}

impl Sequence {
    /// All that it takes to go on elsewhere with the same tokens.
    ///
    /// # Errors
    ///
    /// The sequence is a beam, or holds a processor, a stage, a stopper or a constraint of the caller's.
    pub fn snapshot(&self) -> Result<Snapshot, SnapshotError> {
        for (is_obstacle, reason) in [
            (self.hooks.has_processors(), "holds a processor closure"),
            (self.hooks.has_stages(), "holds a stage of the caller's"),
            (self.hooks.has_stoppers(), "holds a stopper of the caller's"),
            (self.grammars.has_attached(), "holds a constraint of the caller's"),
            (self.request.is_beam(), "is one beam of a search"),
        ] {
            if is_obstacle {
                return Err(SnapshotError::NotStorable { reason });
            }
        }
        let state = serde_json::to_string(&v1::State::of(self)).map_err(corrupt)?;
        Ok(Snapshot { version: VERSION, crc32: crc32fast::hash(state.as_bytes()), state })
    }
}

impl Snapshot {
    pub(crate) fn open(&self, setup: &Setup) -> Result<Sequence, SnapshotError> {
        match self.version {
            0 => Err(corrupt("its version is 0")),
            found if found > VERSION => Err(SnapshotError::Newer { found, newest: VERSION }),
            _ if crc32fast::hash(self.state.as_bytes()) != self.crc32 => {
                Err(corrupt("its checksum does not match"))
            }
            // The parser's message can quote the request's watermark key.
            _ => serde_json::from_str::<v1::State>(&self.state)
                .map_err(|error| corrupt(without_watermark_keys(&error.to_string())))?
                .open(setup),
        }
    }
}
