//! The GPU kernel, which takes one upload, two launches and one read-back for a batch.
//!
//! Each job's program is [encoded](encode) as words. The first launch reads each [view] of a row
//! once, on the whole card, and the second runs each job on a group of threads. The logic is
//! written once, in `kernel/`, over the few definitions that each file in `platform/` supplies.
//!
//! [`filtering`] runs the public filters on the same kernel.

mod cache;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod cuda_workspace;
#[cfg(feature = "emulator")]
pub(crate) mod emulator;
pub(crate) mod encode;
pub(crate) mod filtering;
mod launch;
#[cfg(feature = "metal")]
pub mod metal;
#[cfg(feature = "metal")]
mod metal_workspace;
#[cfg(feature = "cuda")]
pub mod nvrtc;
mod probe;
mod sites;
#[cfg(any(feature = "cuda", feature = "metal", test))]
mod source;
mod survey;
mod view;

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::lock;
use crate::device::empty;
use crate::program::op::{Cut, Op};
use crate::program::record::RecordShape;
use crate::program::{Backend, Few, Goal, Job, Outcome, Primitive, Submitted, Token};
use crate::{Error, Fallback, Logits};
use launch::{Builder, Kept, Launch};

/// The most tokens that the kernel can hold in sorted order.
const LIST_CAPACITY: usize = 1024;

/// A card keeps idle workspaces of at most this many bytes, on it and on the host together.
#[cfg(any(feature = "cuda", feature = "metal"))]
const MOST_IDLE_BYTES: usize = 256 << 20;

/// A launch that has been given to the device, and may not have finished.
struct Queued {
    /// The output that stays on the device, in a storage of its own.
    kept: Option<Tensor>,
    /// Waits for the records and returns them. Where the platform allows it, this does not wait for
    /// work that was queued later.
    records: Box<dyn FnOnce() -> candle_core::Result<Vec<f32>> + Send>,
}

/// The kernel, compiled for one card.
trait Kernel: Send + Sync {
    /// Whether one launch can read any number of tensors.
    fn reads_anywhere(&self) -> bool {
        false
    }

    /// Queues a step's two launches, and does not wait for them.
    fn launch(&self, launch: Launch) -> candle_core::Result<Queued>;

    /// Makes the card begin on what has been launched, for a caller that will not wait for it yet.
    fn start(&self, _device: &Device) -> candle_core::Result<()> {
        Ok(())
    }
}

/// Why a card has no kernel.
enum Failure {
    /// Trying again would fail in the same way, as with a compile error or a wrong result.
    Lasting(String),
    /// The cause may go away, as a lack of memory does, so the next call tries again.
    Passing(String),
}

impl From<candle_core::Error> for Failure {
    fn from(error: candle_core::Error) -> Self {
        Self::Passing(error.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Passing(error.to_string())
    }
}

/// A kernel as a back end. It answers [`NeedsHost`](crate::program::RowFault::NeedsHost) for a row
/// with more survivors than it can sort.
pub(crate) struct Gpu(Arc<dyn Kernel>);

impl Gpu {
    /// Returns the kernel's source run on the CPU, for testing.
    #[cfg(feature = "emulator")]
    pub(crate) fn emulated() -> Self {
        Self(Arc::new(emulator::Emulator::from_environment()))
    }

    /// Returns the kernel of a device. At its first use the kernel is compiled, and must agree with
    /// `reference` on some trial rows.
    pub(crate) fn of(device: &Device, reference: &dyn Backend) -> Result<Self, Fallback> {
        let kernel = cache::kernel_of(device, reference);
        kernel.map(Self).map_err(|reason| Fallback { device: device.location(), reason })
    }

    /// Launches the jobs without waiting for them, and gathers `tokens` into a tensor on the
    /// device.
    pub(crate) fn submit(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        tokens: &[Token],
    ) -> Result<Submitted, Error> {
        let kept = if tokens.is_empty() { Kept::Nothing } else { Kept::Tokens(tokens) };
        let (kept_tokens, wait) = self.queue(logits, jobs, kept)?;
        self.0.start(logits.device())?;
        let tokens = match kept_tokens {
            Some(tokens) => tokens,
            None => empty(0, DType::U32, logits.device())?,
        };
        Ok(Submitted { tokens, wait: Box::new(wait) })
    }

    /// Encodes the jobs and launches the kernel. Returns the output that stays on the device, if
    /// `kept` asks for one, and a closure that waits for the jobs' outcomes.
    fn queue(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        kept: Kept<'_>,
    ) -> candle_core::Result<(
        Option<Tensor>,
        impl FnOnce() -> candle_core::Result<Few<Outcome>> + use<>,
    )> {
        let vocab_size = logits.vocab_size();
        if !jobs.iter().all(|job| job.is_within(vocab_size)) {
            candle_core::bail!("a job reaches outside the logits");
        }
        let reads_anywhere = self.0.reads_anywhere();
        let rows: Few<usize> = jobs.iter().map(|job| job.row).collect();
        let drafts: Vec<&Tensor> = jobs.iter().filter_map(Job::draft).collect();
        let sites = sites::of_logits(logits, &rows, reads_anywhere)?;
        let draft_sites = sites::of_drafts(&drafts, logits.device(), reads_anywhere)?;

        let goal = if let Kept::Rows = kept { Goal::Row } else { Goal::Token };
        let shape_of = |job| match goal {
            // A written row stays on the device, so its record is only a header.
            Goal::Row => RecordShape::default(),
            Goal::Token => RecordShape::of(job),
        };
        let shapes: Few<RecordShape> = jobs.iter().map(shape_of).collect();

        // Only the jobs that have a draft have a site here, so each of them takes the next one.
        let mut draft_sites = draft_sites.iter();
        let mut builder = Builder::new(logits.device(), 0..vocab_size, jobs.len(), kept);
        for ((job, site), shape) in jobs.iter().zip(&sites).zip(&shapes) {
            let draft = match job.draft() {
                Some(draft) => draft_sites.next().map(|site| (site, draft.elem_count())),
                None => None,
            };
            builder.add((job.row, site), draft, shape.len(), |words| {
                encode::encode(job, goal, vocab_size, words)
            });
        }

        let Queued { kept, records } = self.0.launch(builder.finish()?)?;
        let wait = move || {
            let records = records()?;
            let mut unread = &records[..];
            Ok(shapes.iter().map(|shape| shape.unpack(&mut unread)).collect())
        };
        Ok((kept, wait))
    }
}

impl Backend for Gpu {
    fn supports(&self, primitive: Primitive) -> bool {
        kernel_supports(primitive)
    }

    fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        let kept = if goal == Goal::Row { Kept::Rows } else { Kept::Nothing };
        let (rows, wait) = self.queue(logits, jobs, kept)?;
        let mut outcomes = wait()?;
        if let Some(rows) = rows {
            let width = logits.vocab_size();
            for (job, outcome) in outcomes.iter_mut().enumerate() {
                if let Ok(drawn) = outcome {
                    // Each row gets a storage of its own, because reading a view back to the host
                    // would copy all the rows.
                    drawn.row = Some(rows.narrow(0, job * width, width)?.force_contiguous()?);
                }
            }
        }
        Ok(outcomes)
    }
}

/// Whether the GPU kernel runs this kind of primitive.
pub fn kernel_supports(primitive: Primitive) -> bool {
    matches!(primitive, Primitive::Common | Primitive::Normalize)
}

/// Whether the kernel might hand the job back to the host.
///
/// A cut by curvature needs every survivor in sorted order. The survivors are sure to fit the
/// kernel's list only if the vocabulary does, or if a small enough top-k comes first.
pub(crate) fn may_hand_back(job: &Job<'_>, vocab_size: usize) -> bool {
    if vocab_size <= LIST_CAPACITY {
        return false;
    }
    for op in job.steps.iter().filter_map(|step| job.op_of(step)) {
        match op {
            Op::Keep(Cut::Count, ..=LIST_CAPACITY) => return false,
            Op::Keep(Cut::Curvature(_) | Cut::SurvivorCurvature(_), _) => return true,
            _ => {}
        }
    }
    false
}
