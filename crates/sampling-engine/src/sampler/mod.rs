//! The sampler and its public calls. Each call that takes logits goes through [`call`].

mod batched;
mod builder;
mod call;
mod draft;
mod execute;
mod pending;
mod processed;
mod rows;
mod sharded;
mod verify;
mod verify_groups;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{Device, Tensor};
use rayon::prelude::*;
use sampling_ops::backend::{Router, project};
use sampling_params::{ParamsError, SamplingParams};

use crate::callbacks::Callback;
use crate::cost::Cost;
use crate::request::Setup;
use crate::request::admitted::Admitted;
use crate::request::policy::Policy;
use crate::rules::needs::Need;
use crate::rules::others::BATCH_PROCESSOR;
use crate::{
    Error, Fallback, Group, Logits, RowEdits, Sequence, Snapshot, SnapshotError, Vocabulary,
};
pub use builder::SamplerBuilder;
use call::Call;
pub use pending::{Pending, PendingBatch, PendingDraft, PendingGroups, PendingVerification};
pub use rows::Distribution;
pub use sharded::ShardedSampler;

/// A closure that the caller has given to [`SamplerBuilder::batch_processor`].
type BatchProcessor = dyn Fn(&Tensor, &[&Sequence]) -> candle_core::Result<Tensor> + Send + Sync;

/// How a [`Sampler`] computes. The paths give the same tokens, except where rounding decides a near-tie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SamplingPath {
    /// One fused kernel reads the logits in place: the CPU's, or with the `cuda` or `metal`
    /// feature that of the logits' device. If the device's kernel is missing or fails its first-use check, the
    /// sampler takes the [`Host`](Self::Host) path, and [`Sampler::last_fallback`] says why.
    #[default]
    Fused,
    /// The filters' [plain forms](crate::filters::plain) run on the logits' own device. They are far slower, and are the readable
    /// definition of each stage. A row that the filters cannot run goes to the CPU kernel.
    Tensor,
    /// The CPU kernel runs every row. If the logits are on another device, the rows that are needed are copied.
    Host,
    /// The GPU kernel's source runs on the CPU, with its threads in a shuffled order. This path is for tests.
    #[cfg(feature = "emulator")]
    Emulated,
}

/// How many rows each fused kernel has run for a [`Sampler`] and its clones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowCounts {
    /// The rows that the GPU kernel has run.
    pub gpu: u64,
    /// The rows that the CPU kernel has run. With logits on a GPU, these are the rows that had to be copied.
    pub cpu: u64,
}

/// Draws tokens for one vocabulary. It holds nothing of any request, so threads can share it.
#[derive(Clone, Debug)]
pub struct Sampler {
    /// What requests are compiled against: the vocabulary, the limits and the defaults.
    setup: Setup,
    path: SamplingPath,
    /// Chooses each job's back end. Clones share it, and so share its counts and its last fallback.
    router: Arc<Router>,
    /// The batch processors, in the order in which they run.
    processors: Vec<Callback<BatchProcessor>>,
}

impl Sampler {
    /// Makes a sampler for token ids below `vocab_size`. Any further columns of the logits are padding,
    /// and are never read.
    ///
    /// The size must be from 1 to 2²⁴, which [`sequence`](Self::sequence) checks.
    pub fn new(vocab_size: usize) -> Self {
        let setup = Setup {
            vocab_size,
            table: None,
            compiler: None,
            tool_format: None,
            thinking_markers: None,
            padded_size: None,
            marking: None,
            policy: Policy::default(),
        };
        Self { setup, path: SamplingPath::Fused, router: Arc::default(), processors: Vec::new() }
    }

    /// Starts to build a sampler for token ids below `vocab_size`. Its options begin as those of [`Sampler::new`].
    pub fn builder(vocab_size: usize) -> SamplerBuilder {
        SamplerBuilder(Self::new(vocab_size))
    }

    /// The number of tokens in the vocabulary, without any padding.
    pub fn vocab_size(&self) -> usize {
        self.setup.vocab_size
    }

    /// The vocabulary that the sampler was [built with](SamplerBuilder::vocabulary), if it has one.
    pub fn vocabulary(&self) -> Option<&dyn Vocabulary> {
        self.setup.table.as_ref().map(|table| &*table.vocabulary)
    }

    /// The path that this sampler takes.
    pub fn path(&self) -> SamplingPath {
        self.path
    }

    /// How many rows each fused kernel has run for this sampler and its clones. Rows that the filters of the tensor
    /// path have run are not counted.
    pub fn row_counts(&self) -> RowCounts {
        let Router { gpu_jobs, cpu_jobs, .. } = &*self.router;
        RowCounts { gpu: gpu_jobs.load(Relaxed), cpu: cpu_jobs.load(Relaxed) }
    }

    /// Compiles the kernel for `device` and tries it against the CPU's, which takes seconds and would
    /// otherwise delay the first call. It is done once for each card and process. On the CPU, or on
    /// a path that uses no GPU kernel, this does nothing.
    ///
    /// # Errors
    ///
    /// - [`Error::Fallback`] says why rows on `device` cannot be sampled there. After a passing fault, such as a lack
    ///   of memory, the next call tries again.
    /// - [`Error::Capturing`] means that the device's CUDA stream is capturing a graph.
    pub fn warm_up(&self, device: &Device) -> Result<(), Error> {
        self.router.warm_up(device)
    }

    /// Why this sampler or a clone last had to copy a whole batch from a GPU to the host, if it has.
    pub fn last_fallback(&self) -> Option<Fallback> {
        self.router.last_fallback()
    }

    /// Validates and compiles a request for one sample, and makes its sequence. The prompt may be empty, and may hold
    /// ids past the vocabulary.
    ///
    /// # Errors
    ///
    /// - A value is out of range or past one of the sampler's limits, or the request [costs](Self::cost) too much.
    /// - A parameter holds text, and the sampler has no vocabulary.
    /// - The prompt leaves no room for a token.
    /// - `n`, `best_of` or `beam_width` is above 1. Such a request needs [`group`](Self::group).
    pub fn sequence(
        &self,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Sequence, ParamsError> {
        params.check_single()?;
        Sequence::new(&self.setup, params, prompt)
    }

    /// Validates and compiles any request, including one with `n`, `best_of` or `beam_width` above 1, and makes its
    /// group. The prompt may be empty, and may hold ids past the vocabulary.
    ///
    /// # Errors
    ///
    /// - A value is out of range or past one of the sampler's limits, or the request [costs](Self::cost) too much.
    /// - A parameter holds text, and the sampler has no vocabulary.
    /// - The prompt leaves no room for a token.
    /// - A beam search would never end, or has too many stop tokens for its width.
    pub fn group(&self, params: &SamplingParams, prompt: &[u32]) -> Result<Group, ParamsError> {
        Group::new(Sequence::new(&self.setup, params, prompt)?)
    }

    /// Estimates the most that a request with this prompt can cost, without compiling it. This is what
    /// [`max_step_work`](SamplerBuilder::max_step_work) and [`max_request_bytes`](SamplerBuilder::max_request_bytes) limit,
    /// and it is returned even if it is past those.
    ///
    /// # Errors
    ///
    /// A value is out of range or past its own limit, or the prompt leaves no room for a token.
    pub fn cost(&self, params: &SamplingParams, prompt: &[u32]) -> Result<Cost, ParamsError> {
        Ok(Admitted::new(&self.setup, params, prompt.len())?.estimate(&self.setup, prompt).total())
    }

    /// Makes the sequence that a snapshot was taken of. This sampler's limits apply to it.
    ///
    /// # Errors
    ///
    /// The snapshot is corrupt, from a later release or for another vocabulary, or its settings are refused.
    pub fn restore(&self, snapshot: &Snapshot) -> Result<Sequence, SnapshotError> {
        snapshot.open(&self.setup)
    }

    /// Makes the next masks of `sequences` on rayon's threads, so that a step finds them ready.
    /// Call it on another thread while the model runs. If a mask cannot be made, the step reports the error.
    pub fn prepare_masks<'a>(&self, sequences: impl IntoIterator<Item = &'a Sequence>) {
        let is_due = |sequence: &&Sequence| sequence.is_constrained() && sequence.is_ready();
        let due: Vec<&Sequence> = sequences.into_iter().filter(is_due).collect();
        // A step waits for a mask that is being made, so this call too has only the budget of one step.
        for sequence in &due {
            sequence.request().meter.start_step();
        }
        due.into_par_iter().for_each(Sequence::prepare_mask);
    }

    /// Computes the `[rows, vocab_size]` logits of `[rows, width]` hidden states: their product with a
    /// `[columns, width]` embedding, plus a `[columns]` bias. The padding is never computed.
    ///
    /// # Errors
    ///
    /// The shapes, dtypes or devices do not fit each other or the vocabulary.
    pub fn project(
        &self,
        hidden: &Tensor,
        embedding: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        project(hidden, embedding, bias, self.vocab_size())
    }

    /// What the sampler compiles requests against.
    pub(crate) fn setup(&self) -> &Setup {
        &self.setup
    }

    /// The name of the first setting that has `need`, among the sampler's own and those of `sequence`.
    fn setting_with(&self, need: Need, sequence: &Sequence) -> Option<&'static str> {
        if !self.processors.is_empty() && BATCH_PROCESSOR.has(need) {
            return Some(BATCH_PROCESSOR.name);
        }
        sequence.setting_with(need)
    }

    /// Checks the logits' shape, dtype and device, and starts a call that is not sharded.
    #[inline]
    fn call<'a, 'w>(
        &'a self,
        logits: Logits<'a>,
        edits: &'a [RowEdits<'a>],
    ) -> Result<Call<'a, 'w>, Error> {
        Ok(Call::new(self, logits.checked(self.vocab_size())?, edits, None))
    }
}
