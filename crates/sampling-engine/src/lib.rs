//! The token sampler for candle. Logits go in and tokens come out, for a whole batch in which
//! every request has its own settings.
//!
//! Make one [`Sampler`] for a model, and one [`Sequence`] for each request. After each forward
//! pass, call [`Sampler::step`] with a row of logits for each sequence.
//!
//! ```
//! use sampling_engine::candle_core::{Device, Tensor};
//! use sampling_engine::{Dialect, FinishReason, Sampler, SamplingParams};
//!
//! let sampler = Sampler::new(4);
//! let greedy = SamplingParams::builder().temperature(0.0).stop_token_ids([2]).build()?;
//! let warm = SamplingParams::parse(r#"{"top_k": 2, "seed": 7}"#, Dialect::Native)?.params;
//! let mut sequences = vec![sampler.sequence(&greedy, &[0])?, sampler.sequence(&warm, &[3, 1])?];
//!
//! let logits = Tensor::new(&[[0f32, 1., 5., 2.], [3., 3., 0., 0.]], &Device::Cpu)?;
//! for row in sampler.step(&logits, &mut sequences)? {
//!     println!("{}", row?.token);
//! }
//! assert_eq!(sequences[0].finish_reason(), Some(&FinishReason::StopToken(2)));
//! assert!(sequences[1].output()[0] < 2);
//! # Ok::<(), sampling_engine::candle_core::Error>(())
//! ```
//!
//! # Where to look next
//!
//! | To do this | Use |
//! |---|---|
//! | Read prompts in chunks, or get their logprobs | [`Batch`] |
//! | Serve a request for several samples, or for a beam search | [`Group`] |
//! | Replace candle's own `LogitsProcessor` | [`compat`] |
//! | Draft and verify several tokens at a time | [`speculation`] |
//! | Sample from a vocabulary that is split between ranks | [`sharded`] |
//! | Sample from a model's hidden states | [`Head`] |
//! | Serve OpenAI's API | [`openai`] |
//! | Detect a watermark | [`watermark`] |
//!
//! # Cargo features
//!
//! | Feature | What it adds |
//! |---|---|
//! | `tokenizers` | `TokenizerVocabulary`, for the parameters that hold text |
//! | `guided` | Grammars, and the masks that make tool calls valid |
//! | `cuda`, `metal` | The GPU kernel, for NVIDIA's and for Apple's GPUs |
//! | `mpi`, `nccl` | `sharded::Mpi` and `sharded::Nccl`, which connect the ranks of a sharded sampler |
//! | `yaml`, `toml` | Reading settings in those formats. Both are on by default. |

#![warn(clippy::missing_errors_doc)]
#![forbid(unsafe_code)]

mod batch;
mod callbacks;
mod chunked;
pub mod compat;
mod cost;
mod grammar;
mod group;
mod history;
mod message;
pub mod openai;
mod reading;
mod request;
mod rules;
mod sampler;
mod schema;
mod sequence;
pub mod speculation;
pub mod stateless;
mod text;
mod tools;
mod vocabulary;
pub mod watermark;

/// Sampling from a vocabulary that is split by columns between the ranks of a tensor-parallel model.
///
/// Every rank makes the same calls with the same sequences and its own columns of the logits, and
/// gets the results that a plain [`Sampler`] would give for the whole rows.
pub mod sharded {
    pub(crate) mod agreement;

    #[cfg(feature = "mpi")]
    pub use sampling_ops::Mpi;
    #[cfg(feature = "nccl")]
    pub use sampling_ops::Nccl;
    pub use sampling_ops::{Collective, Traffic};

    pub use crate::sampler::ShardedSampler;
}

pub use batch::{Batch, BatchRow};
pub use candle_core;
pub use cost::Cost;
pub use grammar::Constraint;
pub use group::{Completion, Group, GroupStep};
pub use half;
pub use message::reader::MessageReader;
pub use message::{Message, MessagePart, ToolCall};
pub use rules::edits::RowEdits;
pub use rules::stops::FinishReason;
pub use sampler::{
    Distribution, Pending, PendingBatch, PendingDraft, PendingGroups, PendingVerification,
    RowCounts, Sampler, SamplerBuilder, SamplingPath,
};
#[cfg(feature = "cuda")]
pub use sampling_ops::CudaLogits;
pub use sampling_ops::{Error, Fallback, Generator, Head, HeadCounts, Logits, filters};
pub use sampling_params::{
    AnswerSettings, Dialect, EarlyStopping, Format, JsonSchema, JsonText, Layer, LogprobsMode,
    Modelfile, ParamsBuilder, ParamsError, Parsed, RepetitionDetection, SamplingParams, Seed,
    Stage, ToolChoice, TopCount, Warning,
};
pub use sequence::hooks::{Place, Survivors};
pub use sequence::logprobs::{LogprobTensors, Logprobs};
pub use sequence::stopper::{Progress, Stopper};
pub use sequence::{RowError, Sample, Sequence, Snapshot, SnapshotError};
pub use tools::format::ToolFormat;
pub use tools::notation::ArgumentSyntax;
pub use vocabulary::Vocabulary;
#[cfg(feature = "tokenizers")]
pub use vocabulary::tokenizer::{TokenizerError, TokenizerVocabulary};

/// What each setting declares that it needs. This module exists for the test that checks the manual's table, and is
/// outside the stability promise.
#[doc(hidden)]
pub mod needs {
    pub use crate::rules::SETTINGS;
    pub use crate::rules::needs::{Need, Setting};
}

/// Any error from the caller's own code.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
