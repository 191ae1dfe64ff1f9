//! Choosing the back end of each job.
//!
//! The router knows no setting. It asks the preferred back end whether it supports each primitive of a job, and
//! gives the job to the CPU kernel, which supports them all, if it does not.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use candle_core::{Device, Tensor};

use super::cpu::Cpu;
use super::gpu::Gpu;
use super::gpu::filtering::GpuFilters;
use super::lock;
use super::sharded::wire::Wire;
use super::tensor::TensorOps;
use super::weighing::Weighing;
use crate::device::{check_not_capturing, is_capturing, moved_into, upload};
use crate::program::filter::FilterKernel;
use crate::program::survey::Surveyor;
use crate::program::{Backend, Few, Goal, Job, Outcome, RowFault, Submitted, Token, split};
use crate::{Error, Fallback, Logits};

/// The CPU kernel, with the trials of drafted tokens. It runs any job.
pub(super) const HOST: Weighing<Cpu> = Weighing(Cpu);

/// Returns the kernel that runs filters on `device`, or `None` if they must run as plain ops there.
///
/// # Errors
///
/// Fails while the device is capturing a graph, unless its kernel has been tried before and works. The
/// first use reads trial rows back, and the plain ops would capture uploads from freed memory.
pub(crate) fn filter_kernel(device: &Device) -> Result<Option<Box<dyn FilterKernel>>, Error> {
    if device.is_cpu() {
        return Ok(Some(Box::new(Cpu)));
    }
    let is_capturing = is_capturing(device)?;
    if is_capturing && !GpuFilters::is_settled(device) {
        return Err(Error::CapturingFirstFilter);
    }
    match GpuFilters::of(device, &Cpu) {
        Ok(kernel) => Ok(Some(Box::new(kernel))),
        Err(fallback) if is_capturing => Err(fallback.into()),
        Err(fallback) => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| eprintln!("warning: filters run as plain ops, as {fallback}"));
            Ok(None)
        }
    }
}

/// Runs jobs on the back end that is preferred, and on the CPU kernel where that one cannot.
#[derive(Debug, Default)]
pub struct Router {
    route: Route,
    /// Whether it is an error to fall back from a GPU to the CPU kernel.
    pub is_strict: bool,
    /// How many jobs a GPU kernel has answered.
    pub gpu_jobs: AtomicU64,
    /// How many jobs the CPU kernel has answered.
    pub cpu_jobs: AtomicU64,
    last_fallback: Mutex<Option<Fallback>>,
}

/// Which back end to prefer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Route {
    /// The kernel of the logits' device.
    #[default]
    Device,
    /// The CPU kernel.
    Host,
    /// The filters' plain forms.
    Tensor,
    /// The GPU kernel, run on the CPU.
    #[cfg(feature = "emulator")]
    Emulator,
}

/// Where one job goes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Destination {
    Preferred,
    Host,
    /// The GPU kernel lacks one of the job's primitives, and a strict router may not use the host in its place.
    Nowhere,
}

impl Router {
    /// A router that has run no job yet.
    pub fn new(route: Route, is_strict: bool) -> Self {
        Self { route, is_strict, ..Self::default() }
    }

    /// Why a whole batch last went from a GPU to the CPU kernel.
    pub fn last_fallback(&self) -> Option<Fallback> {
        lock(&self.last_fallback).clone()
    }

    /// Runs the jobs, and gives each one's outcome.
    #[inline]
    pub fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        if jobs.is_empty() {
            Ok(Few::new())
        } else if self.route == Route::Device && logits.device().is_cpu() {
            self.run_on_host(logits, jobs, goal)
        } else {
            self.run_routed(logits, jobs, goal)
        }
    }

    /// Whether a job can be [submitted](Self::submit), because its row is sure not to be needed on the host.
    pub fn can_submit(&self, job: &Job<'_>, logits: &Logits<'_>) -> bool {
        let Ok(Some(gpu)) = self.gpu(logits.device()) else {
            // Without a GPU kernel, `submit` runs every job at once.
            return true;
        };
        self.destination_beside_gpu(&gpu, job, Goal::Token) == Destination::Preferred
    }

    /// Runs jobs that [can be submitted](Self::can_submit), and does not wait for a GPU kernel.
    ///
    /// `tokens` go into `target` if there is one, which must be a contiguous u32 vector on the logits'
    /// device, and exactly as long. With [`Goal::Row`], `tokens` must be empty.
    pub fn submit(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
        (tokens, target): (&[Token], Option<&Tensor>),
    ) -> Result<Submitted, Error> {
        if !jobs.is_empty()
            && let Some(gpu) = self.gpu_or_fall_back(logits.device())?
        {
            self.gpu_jobs.fetch_add(jobs.len() as u64, Relaxed);
            return gpu.submit(logits, jobs, goal, (tokens, target));
        }
        let outcomes = self.run(logits, jobs, goal)?;
        let id_of = |token: &Token| match *token {
            Token::Known(id) => id,
            Token::OfJob(job) => outcomes[job].as_ref().map_or(0, |drawn| drawn.token),
        };
        let ids = upload(tokens.iter().map(id_of).collect(), tokens.len(), logits.device())?;
        Ok(Submitted { tokens: moved_into(ids, target)?, wait: Box::new(|| Ok(outcomes)) })
    }

    /// Gives each job's outcome, where `logits` is one rank's columns. Every rank has the same jobs.
    pub fn run_sharded(
        &self,
        wire: &mut Wire<'_>,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        // A rank whose GPU fails must still take part in the rounds, or the others would wait for ever.
        let gpu = self.gpu_or_fall_back(logits.device()).unwrap_or_else(|fallback| {
            wire.put_off(fallback.into());
            None
        });
        let surveyor = gpu.as_ref().map(|gpu| gpu as &dyn Surveyor);
        let (outcomes, gathered) = wire.draw(logits, surveyor, &HOST, jobs, goal)?;
        let on_host = if gpu.is_some() { gathered } else { jobs.len() };
        self.cpu_jobs.fetch_add(on_host as u64, Relaxed);
        self.gpu_jobs.fetch_add((jobs.len() - on_host) as u64, Relaxed);
        Ok(outcomes)
    }

    /// Whether rows on `device` go to a GPU kernel, for which a step costs more than its rows do.
    pub fn uses_gpu(&self, device: &Device) -> bool {
        self.gpu(device).is_ok_and(|gpu| gpu.is_some())
    }

    /// Whether a job on these logits may [want its row](crate::program::Wants::row). That takes the CPU kernel, on rows
    /// that are on the CPU already and that it need not compute.
    pub fn keeps_rows(&self, logits: &Logits<'_>) -> bool {
        matches!(self.route, Route::Device | Route::Host)
            && logits.device().is_cpu()
            && !logits.is_of_head()
    }

    /// Gets the kernel of `device` ready, if this route would use one.
    pub fn warm_up(&self, device: &Device) -> Result<(), Error> {
        check_not_capturing(device)?;
        self.gpu(device)?;
        Ok(())
    }

    #[inline]
    fn run_on_host(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        self.cpu_jobs.fetch_add(jobs.len() as u64, Relaxed);
        HOST.run(logits, jobs, goal)
    }

    #[inline(never)]
    fn run_routed(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        if self.route == Route::Tensor {
            return self.run_beside_tensor_ops(logits, jobs, goal);
        }
        let Some(gpu) = self.gpu_or_fall_back(logits.device())? else {
            return self.run_on_host(logits, jobs, goal);
        };
        let destination = |job: &Job<'_>| self.destination_beside_gpu(&gpu, job, goal);
        split(jobs.into(), destination, |&destination, jobs| match destination {
            Destination::Preferred => {
                self.gpu_jobs.fetch_add(jobs.len() as u64, Relaxed);
                gpu.run(logits, &jobs, goal)
            }
            Destination::Host => self.run_on_host(logits, &jobs, goal),
            Destination::Nowhere => Ok(jobs.iter().map(|_| Err(RowFault::NeedsHost)).collect()),
        })
    }

    fn run_beside_tensor_ops(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        let backend = Weighing(TensorOps);
        let is_supported = |job: &Job<'_>| {
            job.first_unsupported(goal, |primitive| backend.supports(primitive)).is_none()
        };
        split(jobs.into(), is_supported, |&is_supported, jobs| {
            if is_supported {
                backend.run(logits, &jobs, goal)
            } else {
                self.run_on_host(logits, &jobs, goal)
            }
        })
    }

    fn destination_beside_gpu(&self, gpu: &Gpu, job: &Job<'_>, goal: Goal) -> Destination {
        match job.first_unsupported(goal, |primitive| gpu.supports(primitive)) {
            None => Destination::Preferred,
            // A caller who adds a closure has asked for the row on the host, so even a strict router takes it there.
            Some(_) if self.is_strict && job.custom.is_empty() => Destination::Nowhere,
            Some(_) => Destination::Host,
        }
    }

    /// The GPU kernel that this route uses for rows on `device`, if it uses one.
    fn gpu(&self, device: &Device) -> Result<Option<Gpu>, Fallback> {
        match self.route {
            Route::Device if !device.is_cpu() => Gpu::of(device, &HOST).map(Some),
            #[cfg(feature = "emulator")]
            Route::Emulator => Ok(Some(Gpu::emulated())),
            _ => Ok(None),
        }
    }

    /// As [`gpu`](Self::gpu), but a kernel that does not work is an error only for a strict router.
    fn gpu_or_fall_back(&self, device: &Device) -> Result<Option<Gpu>, Fallback> {
        match self.gpu(device) {
            Err(fallback) if !self.is_strict => {
                // The stateless calls have no sampler to ask for `last_fallback`, so the process warns once.
                static WARNING: Once = Once::new();
                WARNING.call_once(|| eprintln!("warning: rows go to the CPU, as {fallback}"));
                *lock(&self.last_fallback) = Some(fallback);
                Ok(None)
            }
            gpu => gpu,
        }
    }
}
