//! The GPU kernel: one upload, two launches and one read-back for a batch.
//!
//! Each job's program is [encoded](encode) as words. The first launch reads each [view] of a row once,
//! on the whole card, and the second runs each job on a group of threads. The logic is written once, in
//! `kernel/`, over the few definitions that each file in `platform/` supplies.

mod cache;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod cuda_workspace;
#[cfg(feature = "emulator")]
pub(crate) mod emulator;
pub(crate) mod encode;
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
use crate::program::record::Layout;
use crate::program::{Backend, Few, Goal, Job, Outcome, Primitive, Submitted, Token};
use crate::{Error, Fallback, Logits};
use launch::{Builder, Kept, Launch};

/// The tokens that the kernel can hold in order.
const LIST_CAPACITY: usize = 1024;

/// A card keeps idle workspaces of at most this many bytes, on it and on the host together.
#[cfg(any(feature = "cuda", feature = "metal"))]
const MOST_IDLE_BYTES: usize = 256 << 20;

/// A launch that is on its way.
struct Queued {
    /// What stays on the device, in a storage of its own.
    kept: Option<Tensor>,
    /// Waits for the records, and where the platform allows it for no later work.
    records: Box<dyn FnOnce() -> candle_core::Result<Vec<f32>> + Send>,
}

/// The kernel, compiled for one card.
trait Kernel: Send + Sync {
    /// Whether one launch can read any number of tensors.
    fn reads_anywhere(&self) -> bool {
        false
    }

    fn launch(&self, launch: Launch) -> candle_core::Result<Queued>;

    /// Gets the card going on what has been launched, for a caller that will not wait for it yet.
    fn start(&self, _device: &Device) -> candle_core::Result<()> {
        Ok(())
    }
}

/// Why a card has no kernel.
enum Failure {
    /// Trying again would give the same, as with a compile error or a wrong result.
    Lasting(String),
    /// The next call tries again, as after running out of memory.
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

/// A kernel as a back end. It answers [`NeedsHost`](crate::program::RowFault) for a row with more survivors than it can sort.
pub(crate) struct Gpu(Arc<dyn Kernel>);

impl Gpu {
    #[cfg(feature = "emulator")]
    pub(crate) fn emulated() -> Self {
        Self(Arc::new(emulator::Emulator::from_environment()))
    }

    /// The kernel of a device. At first use, it must agree with `reference` on trial rows.
    pub(crate) fn of(device: &Device, reference: &dyn Backend) -> Result<Self, Fallback> {
        let kernel = cache::kernel_of(device, reference);
        kernel.map(Self).map_err(|reason| Fallback { device: device.location(), reason })
    }

    /// Queues the jobs.
    pub(crate) fn submit(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        tokens: &[Token],
    ) -> Result<Submitted, Error> {
        let (kept, wait) = self.queue(
            logits,
            jobs,
            if tokens.is_empty() { Kept::Nothing } else { Kept::Tokens(tokens) },
        )?;
        self.0.start(logits.device())?;
        let tokens = kept.map_or_else(|| empty(0, DType::U32, logits.device()), Ok)?;
        Ok(Submitted { tokens, wait: Box::new(wait) })
    }

    /// What stays on the device, and the wait for the outcomes.
    fn queue(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        kept: Kept<'_>,
    ) -> candle_core::Result<(
        Option<Tensor>,
        impl FnOnce() -> candle_core::Result<Few<Outcome>> + use<>,
    )> {
        let (vocab_size, reads_anywhere) = (logits.vocab_size(), self.0.reads_anywhere());
        if !jobs.iter().all(|job| job.is_within(vocab_size)) {
            candle_core::bail!("a job reaches outside the logits");
        }
        let rows: Few<usize> = jobs.iter().map(|job| job.row).collect();
        let drafts: Vec<&Tensor> = jobs.iter().filter_map(Job::draft).collect();
        let sites = sites::of_logits(logits, &rows, reads_anywhere)?;
        let draft_sites = sites::of_drafts(&drafts, logits.device(), reads_anywhere)?;

        let goal = if let Kept::Rows = kept { Goal::Row } else { Goal::Token };
        let layout = |job| if goal == Goal::Row { Layout::default() } else { Layout::of(job) };
        let (layouts, mut draft_sites) =
            (Few::from_iter(jobs.iter().map(layout)), draft_sites.iter());
        let mut builder = Builder::new(logits.device(), 0..vocab_size, jobs.len(), kept);
        for ((job, site), layout) in jobs.iter().zip(&sites).zip(&layouts) {
            let draft =
                job.draft().and_then(|draft| Some((draft_sites.next()?, draft.elem_count())));
            builder.add((job.row, site), draft, layout.len(), |words| {
                encode::encode(job, goal, vocab_size, words)
            });
        }
        let Queued { kept, records } = self.0.launch(builder.finish()?)?;
        Ok((kept, move || {
            let mut records = &records()?[..];
            Ok(layouts.iter().map(|layout| layout.unpack(&mut records)).collect())
        }))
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
        let (rows, wait) =
            self.queue(logits, jobs, if goal == Goal::Row { Kept::Rows } else { Kept::Nothing })?;
        let (mut outcomes, width) = (wait()?, logits.vocab_size());
        for (job, outcome) in outcomes.iter_mut().enumerate() {
            if let (Some(rows), Ok(drawn)) = (&rows, outcome) {
                // Reading a view back would copy every row.
                drawn.row = Some(rows.narrow(0, job * width, width)?.force_contiguous()?);
            }
        }
        Ok(outcomes)
    }
}

/// Whether the GPU kernel runs this kind of primitive.
pub fn kernel_supports(primitive: Primitive) -> bool {
    matches!(primitive, Primitive::Common | Primitive::Normalize)
}

/// Whether the kernel might hand the job back, as a cut by curvature needs every survivor in order.
pub(crate) fn may_hand_back(job: &Job<'_>, vocab_size: usize) -> bool {
    let ops = job.steps.iter().filter_map(|step| job.op_of(step));
    let mut on_wide_row =
        ops.take_while(|op| !matches!(op, Op::Keep(Cut::Count, ..=LIST_CAPACITY)));
    vocab_size > LIST_CAPACITY
        && on_wide_row
            .any(|op| matches!(op, Op::Keep(Cut::Curvature(_) | Cut::SurvivorCurvature(_), _)))
}
