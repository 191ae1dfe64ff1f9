//! The whole pipeline as one kernel, on the CPU or on a GPU.

mod cpu;
mod gpu;
mod host;
mod parallel;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::{Result, Tensor};

use crate::batch::{Backend, Job, Outcome, RowFault};
use crate::logits::Rows;
use crate::packed;
use crate::submitted::Submitted;
pub(crate) use cpu::Source;
pub(crate) use cpu::piece::Piece;
pub use cpu::{set_thread_simd_level, simd_levels};
use gpu::Gpu;
#[cfg(feature = "emulator")]
pub use gpu::emulator::take_emulated_loads;
pub use host::Host;

/// The kernel of the logits' device, or the CPU's if that has none that works.
#[derive(Debug, Default)]
pub struct Fused {
    route: Route,
    /// How many jobs a GPU kernel has answered.
    pub kernel_jobs: AtomicU64,
    /// How many the CPU kernel has.
    pub host_jobs: AtomicU64,
}

/// Which kernel to prefer.
#[derive(Clone, Copy, Debug, Default)]
pub enum Route {
    /// That of the logits' device.
    #[default]
    Device,
    /// The CPU's.
    Host,
    /// The GPU's, run on the CPU.
    #[cfg(feature = "emulator")]
    Emulator,
}

impl Fused {
    /// With counts of 0.
    pub fn new(route: Route) -> Self {
        Self { route, ..Self::default() }
    }

    fn gpu(&self, logits: &Rows<'_>) -> Option<Gpu<'_>> {
        match self.route {
            Route::Device => Gpu::of(logits, self),
            Route::Host => None,
            #[cfg(feature = "emulator")]
            Route::Emulator => Some(Gpu::emulated(self)),
        }
    }

    /// The CPU kernel, for this many jobs.
    fn host(&self, jobs: usize) -> Host {
        self.host_jobs.fetch_add(jobs as u64, Relaxed);
        Host
    }
}

impl Backend for Fused {
    fn draw(&self, logits: &Rows<'_>, jobs: &[Job<'_>]) -> Result<Vec<Outcome>> {
        match self.gpu(logits) {
            Some(gpu) => gpu.draw(logits, jobs),
            None => self.host(jobs.len()).draw(logits, jobs),
        }
    }

    fn submit(&self, logits: &Rows<'_>, jobs: &[Job<'_>]) -> Result<Submitted> {
        match self.gpu(logits) {
            Some(gpu) => gpu.submit(logits, jobs),
            None => self.host(jobs.len()).submit(logits, jobs),
        }
    }

    fn filter(
        &self,
        logits: &Rows<'_>,
        jobs: &[Job<'_>],
    ) -> Result<(Tensor, Vec<Option<RowFault>>)> {
        match self.gpu(logits) {
            Some(gpu) => gpu.filter(logits, jobs),
            None => self.host(jobs.len()).filter(logits, jobs),
        }
    }
}

/// What follows the header in each job's record.
#[derive(Clone, Copy)]
enum Work {
    /// The answer to its listing.
    Draw,
    /// Its final logits.
    Filter,
}

impl Work {
    fn record_len(self, job: &Job<'_>, vocab_size: usize) -> usize {
        match self {
            Self::Draw => packed::record_len(job.wants.listing),
            Self::Filter => packed::HEADER + vocab_size,
        }
    }
}
