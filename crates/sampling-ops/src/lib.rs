//! The arithmetic of sampling, with no notion of a request.
//!
//! [`filters`] has each setting that changes a row as a tensor op, and [`Generator`] is the seeded
//! noise. The kernels behind those ops also run the sampler of `sampling-engine`, which re-exports
//! this crate's items.

#![warn(clippy::missing_errors_doc)]

#[allow(clippy::missing_errors_doc, reason = "only hidden items can fail")]
mod backends;
mod compat;
mod device;
mod error;
pub mod filters;
#[cfg(feature = "cuda")]
mod foreign;
mod head;
mod logits;
mod noise;
mod plain;
mod program;
mod simd;
mod testing;
mod threads;

#[cfg(feature = "mpi")]
pub use backends::sharded::mpi::Mpi;
#[cfg(feature = "nccl")]
pub use backends::sharded::nccl::Nccl;
pub use backends::sharded::wire::{Collective, Traffic};
pub use error::{Error, Fallback};
#[cfg(feature = "cuda")]
pub use foreign::CudaLogits;
pub use head::{Head, HeadCounts};
pub use logits::Logits;
pub use noise::Generator;
#[doc(hidden)]
pub use testing::{is_stand_in, test_device};

/// Token ids form blocks of this many, for the draw and for long sums.
const BLOCK: usize = 256;

/// For `sampling-engine` and the benchmarks only, and outside the stability promise.
#[doc(hidden)]
pub mod backend {
    pub use crate::backends::cpu::Cpu;
    #[cfg(feature = "cuda")]
    pub use crate::backends::gpu::cuda;
    #[cfg(feature = "emulator")]
    pub use crate::backends::gpu::emulator::{EmulatedWork, take_emulated_work};
    pub use crate::backends::gpu::encode::encode_for_comparison;
    pub use crate::backends::gpu::kernel_supports;
    #[cfg(feature = "metal")]
    pub use crate::backends::gpu::metal;
    #[cfg(feature = "cuda")]
    pub use crate::backends::gpu::nvrtc;
    pub use crate::backends::router::{Route, Router};
    pub use crate::backends::sharded::shards_support;
    pub use crate::backends::sharded::wire::Wire;
    pub use crate::compat::{penalize_tokens, tempered_probabilities};
    pub use crate::device::{as_matrix, empty, upload};
    pub use crate::head::{ComputedRows, project};
    pub use crate::noise::{DrawKey, GreenSet, KeyedNoise, Tournament};
    pub use crate::plain::repeats::{Repeats, continuations, unbroken_continuations};
    pub use crate::plain::softmax::log_softmax;
    pub use crate::plain::timestamps::TimestampIds;
    pub use crate::program::*;
    pub use crate::simd::level::{set_thread_simd_level, simd_levels};
}
