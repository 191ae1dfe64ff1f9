//! The GPU kernel, which takes two launches for a batch.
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
mod record;
mod sites;
#[cfg(any(feature = "cuda", feature = "metal", test))]
mod source;
mod survey;
mod view;

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::lock;
use crate::device::empty;
use crate::program::{Backend, Few, Goal, Job, Outcome, Primitive, Submitted, Token};
use crate::{Error, Fallback, Logits};
use launch::{Builder, Kept, Launch};
use record::KernelRecord;
use sites::JobSites;

/// The most tokens that the kernel can hold in sorted order.
const LIST_CAPACITY: usize = 1024;

/// A card keeps idle workspaces of at most this many bytes, on it and on the host together.
#[cfg(any(feature = "cuda", feature = "metal"))]
const MOST_IDLE_BYTES: usize = 256 << 20;

/// A launch that has been given to the device, and may not have finished.
struct Queued {
    /// The output that stays on the device.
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

/// A kernel as a back end.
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

    /// Launches the jobs without waiting for them, and gathers `tokens` into a tensor on the device.
    /// That is `target` if there is one, which must be a contiguous u32 vector there, and exactly as long.
    /// With [`Goal::Row`], `tokens` must be empty.
    pub(crate) fn submit(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
        (tokens, target): (&[Token], Option<&Tensor>),
    ) -> Result<Submitted, Error> {
        let kept = match goal {
            Goal::Row => Kept::Rows,
            Goal::Token if tokens.is_empty() => Kept::Nothing,
            Goal::Token => Kept::Tokens(tokens, target),
        };
        let (kept_tokens, wait) = self.queue(logits, jobs, kept)?;
        self.0.start(logits.device())?;
        let tokens = match kept_tokens {
            Some(tokens) => tokens,
            None => empty(0, DType::U32, logits.device())?,
        };
        Ok(Submitted { tokens, wait: Box::new(wait) })
    }

    /// Encodes the jobs and launches the kernel. Returns the tokens that stay on the device, if `kept`
    /// asks for those, and a closure that waits for the jobs' outcomes.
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
        let sites = JobSites::new(logits, jobs, self.0.reads_anywhere())?;
        let goal = if let Kept::Rows = kept { Goal::Row } else { Goal::Token };
        let shapes: Few<KernelRecord> =
            jobs.iter().map(|job| KernelRecord::of(job, goal, vocab_size)).collect();

        let mut builder = Builder::new(logits.device(), 0..vocab_size, jobs.len(), kept);
        for ((job, rows), shape) in jobs.iter().zip(sites.rows_of(jobs)).zip(&shapes) {
            builder.add(rows, shape.places.end, |words| {
                encode::encode_job(job, goal, vocab_size, shape.places, words)
            });
        }

        let Queued { kept, records } = self.0.launch(builder.finish()?)?;
        let (tokens, rows) = if goal == Goal::Row { (None, kept) } else { (kept, None) };
        let wait = move || {
            let records = records()?;
            let mut unread = &records[..];
            let mut outcomes: Few<Outcome> =
                shapes.iter().map(|shape| shape.unpack(&mut unread)).collect();
            if let Some(rows) = rows {
                hand_out_rows(&rows, vocab_size, &mut outcomes)?;
            }
            Ok(outcomes)
        };
        Ok((tokens, wait))
    }
}

/// Gives each job that has not failed its row of `rows`.
fn hand_out_rows(rows: &Tensor, width: usize, outcomes: &mut [Outcome]) -> candle_core::Result<()> {
    for (job, outcome) in outcomes.iter_mut().enumerate() {
        if let Ok(drawn) = outcome {
            // Each row gets a storage of its own, because reading a view back to the host would copy
            // all the rows.
            drawn.row = Some(rows.narrow(0, job * width, width)?.force_contiguous()?);
        }
    }
    Ok(())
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
        let (_, wait) = self.queue(logits, jobs, kept)?;
        Ok(wait()?)
    }
}

/// Whether the GPU kernel runs this kind of primitive. The kinds are listed, so that a new one goes to the
/// CPU kernel until this one has code for it.
pub fn kernel_supports(primitive: Primitive) -> bool {
    use Primitive::*;
    matches!(
        primitive,
        Common
            | Normalize
            | Repair
            | ReportEntropy
            | ListSurvivors
            | Guide
            | KeepRanges
            | PreferFrom
            | Favour
            | Tournament
            | DrawKeyed
    )
}
