//! Choosing the back end of each job.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, Once};

use candle_core::Device;

use super::cpu::Cpu;
use super::gpu::{Gpu, may_need_host};
use super::lock;
use super::sharded::wire::Wire;
use super::tensor::TensorOps;
use super::weighing::Weighing;
use crate::device::{check_not_capturing, upload};
use crate::program::survey::Surveyor;
use crate::program::{Backend, Few, Goal, Job, Outcome, RowFault, Submitted, Token, split};
use crate::{Error, Fallback, Logits};

/// The CPU kernel, for any job.
pub(super) const HOST: Weighing<Cpu> = Weighing(Cpu);

/// Runs jobs on the back end that is preferred, and on the CPU kernel where that one cannot.
#[derive(Debug, Default)]
pub struct Router {
    route: Route,
    /// Whether it is an error to fall back from a GPU to the CPU kernel.
    pub is_strict: bool,
    /// How many jobs a GPU kernel has answered.
    pub gpu_jobs: AtomicU64,
    /// How many the CPU kernel has.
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
    /// The filters.
    Tensor,
    /// The GPU kernel, run on the CPU.
    #[cfg(feature = "emulator")]
    Emulator,
}

impl Router {
    /// With counts of 0.
    pub fn new(route: Route, is_strict: bool) -> Self {
        Self { route, is_strict, ..Self::default() }
    }

    /// Why a whole batch last went from a GPU to the CPU kernel.
    pub fn last_fallback(&self) -> Option<Fallback> {
        lock(&self.last_fallback).clone()
    }

    /// Each job's outcome.
    #[inline]
    pub fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        let stays_together = jobs.len() == 1 || logits.as_head().is_some();
        if stays_together && self.route == Route::Device && logits.device().is_cpu() {
            return self.on_host(logits, jobs, goal);
        }
        // The caller's own stages run on the calling thread, which need not hold up the others.
        let is_built_in = |job: &Job<'_>| !job.needs_host();
        split(jobs.into(), is_built_in, |&is_built_in, jobs| match is_built_in {
            true => self.as_preferred(logits, jobs, goal),
            false => self.on_host(logits, &jobs, goal),
        })
    }

    /// Whether a job can be [submitted](Self::submit): it is sure not to come back to the host.
    pub fn can_submit(&self, job: &Job<'_>, vocab_size: usize) -> bool {
        !job.needs_host() && (self.is_strict || !may_need_host(job, vocab_size))
    }

    /// Runs the jobs, and does not wait for a GPU kernel.
    pub fn submit(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        tokens: &[Token],
    ) -> Result<Submitted, Error> {
        if !jobs.is_empty()
            && let Some(gpu) = self.gpu_or_fall_back(logits.device())?
        {
            self.gpu_jobs.fetch_add(jobs.len() as u64, Relaxed);
            return gpu.submit(logits, jobs, tokens);
        }
        let outcomes = self.run(logits, jobs, Goal::Token)?;
        let token = |token: &Token| match *token {
            Token::Known(token) => token,
            Token::OfJob(job) => outcomes[job].as_ref().map_or(0, |drawn| drawn.token),
        };
        let tokens = upload(tokens.iter().map(token).collect(), tokens.len(), logits.device())?;
        Ok(Submitted { tokens, wait: Box::new(|| Ok(outcomes)) })
    }

    /// Each job's outcome, where `logits` is one rank's columns. Every rank has the same jobs.
    pub fn run_sharded(
        &self,
        wire: &mut Wire<'_>,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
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

    /// Gets the kernel of `device` ready, if this route would use one.
    pub fn warm_up(&self, device: &Device) -> Result<(), Error> {
        check_not_capturing(device)?;
        Ok(self.gpu(device).map(drop)?)
    }

    #[inline]
    fn on_host(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        self.cpu_jobs.fetch_add(jobs.len() as u64, Relaxed);
        HOST.run(logits, jobs, goal)
    }

    fn as_preferred(
        &self,
        logits: &Logits<'_>,
        jobs: Few<Job<'_>>,
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        let outcomes = match self.gpu_or_fall_back(logits.device())? {
            Some(gpu) => gpu.run(logits, &jobs, goal)?,
            None if self.route == Route::Tensor => {
                return Weighing(TensorOps).run(logits, &jobs, goal);
            }
            None => return self.on_host(logits, &jobs, goal),
        };
        let is_handed_back = |(_, outcome): &(Job<'_>, Outcome)| {
            !self.is_strict && matches!(outcome, Err(RowFault::NeedsHost))
        };
        split(jobs.into_iter().zip(outcomes).collect(), is_handed_back, |&is_handed_back, tried| {
            let (jobs, outcomes): (Few<Job<'_>>, Few<Outcome>) = tried.into_iter().unzip();
            if is_handed_back {
                return self.on_host(logits, &jobs, goal);
            }
            self.gpu_jobs.fetch_add(jobs.len() as u64, Relaxed);
            Ok(outcomes)
        })
    }

    fn gpu(&self, device: &Device) -> Result<Option<Gpu>, Fallback> {
        match self.route {
            Route::Device if !device.is_cpu() => Gpu::of(device, &HOST).map(Some),
            #[cfg(feature = "emulator")]
            Route::Emulator => Ok(Some(Gpu::emulated())),
            _ => Ok(None),
        }
    }

    fn gpu_or_fall_back(&self, device: &Device) -> Result<Option<Gpu>, Fallback> {
        match self.gpu(device) {
            Err(fallback) if !self.is_strict => {
                // The calls that take no sampler have no other way to tell.
                static WARNING: Once = Once::new();
                WARNING.call_once(|| eprintln!("warning: rows go to the CPU, as {fallback}"));
                *lock(&self.last_fallback) = Some(fallback);
                Ok(None)
            }
            gpu => gpu,
        }
    }
}
