//! The GPU kernel: one upload, one launch and one read-back for a batch.
//!
//! Each job becomes a small [`program`], and a group of threads runs it on the job's row. The logic
//! is written once, in `kernel/`, over the few definitions that each file in `platform/` supplies.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "emulator")]
pub(super) mod emulator;
mod first_use;
mod launch;
#[cfg(feature = "metal")]
mod metal;
mod program;
#[cfg(any(feature = "cuda", feature = "metal", all(test, feature = "emulator")))]
mod source;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Result, Tensor};

use super::{Fused, Work};
use crate::batch::{Backend, Job, Outcome, RowFault};
use crate::logits::Rows;
use crate::packed;
use crate::report::Listing;
use crate::submitted::{Submitted, merge_tokens};
use first_use::kernel_of;
use launch::Launch;

/// Waits for a copy from the device.
type ReadBack = Box<dyn FnOnce() -> Result<Vec<f32>> + Send>;

/// The kernel, compiled for one device.
trait Kernel: Send + Sync {
    /// Queues it. The output is f32, has a storage of its own, and may be longer than asked.
    fn launch(&self, launch: &Launch) -> Result<Tensor>;

    /// Queues a copy of that output, where the platform can wait for it and not for later work.
    fn read_back(&self, output: &Tensor) -> Result<ReadBack> {
        let output = output.clone();
        Ok(Box::new(move || output.to_vec1()))
    }
}

/// A kernel, with the CPU's behind it for the jobs that it hands back.
pub(super) struct Gpu<'a> {
    kernel: Arc<dyn Kernel>,
    fused: &'a Fused,
}

impl<'a> Gpu<'a> {
    #[cfg(feature = "emulator")]
    pub(super) fn emulated(fused: &'a Fused) -> Self {
        Self { kernel: Arc::new(emulator::Emulator::from_environment()), fused }
    }

    /// `None` if the device has no kernel that works.
    pub(super) fn of(logits: &Rows<'_>, fused: &'a Fused) -> Option<Self> {
        Some(Self { kernel: kernel_of(logits.device())?, fused })
    }

    fn count(&self, jobs: usize) {
        self.fused.kernel_jobs.fetch_add(jobs as u64, Relaxed);
    }

    /// `done`, with its gaps filled by the CPU kernel.
    fn finish_on_host<T>(
        &self,
        done: Vec<Option<T>>,
        jobs: &[Job<'_>],
        work: impl FnOnce(super::Host, &[Job<'_>]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let left: Vec<Job<'_>> = jobs
            .iter()
            .zip(&done)
            .filter(|(_, done)| done.is_none())
            .map(|(job, _)| *job)
            .collect();
        self.count(jobs.len() - left.len());
        let rest =
            if left.is_empty() { Vec::new() } else { work(self.fused.host(left.len()), &left)? };
        Ok(fill_gaps(done, rest))
    }
}

impl Backend for Gpu<'_> {
    fn draw(&self, logits: &Rows<'_>, jobs: &[Job<'_>]) -> Result<Vec<Outcome>> {
        let output: Vec<f32> =
            self.kernel.launch(&Launch::new(logits, jobs, Work::Draw)?)?.to_vec1()?;
        let records =
            packed::split(&output[jobs.len()..], jobs.iter().map(|job| job.wants.listing));
        let done = records.map(|(record, listing)| {
            (record[0] != packed::NEEDS_HOST).then(|| packed::unpack(record, listing))
        });
        self.finish_on_host(done.collect(), jobs, |host, jobs| host.draw(logits, jobs))
    }

    /// The tokens cannot wait to see which jobs come back, so any that might are not sent.
    fn submit(&self, logits: &Rows<'_>, jobs: &[Job<'_>]) -> Result<Submitted> {
        let is_kept = |job: &Job<'_>| program::may_need_host(job, logits.vocab_size());
        let (kept, sent): (Vec<Job<'_>>, Vec<Job<'_>>) = jobs.iter().copied().partition(is_kept);
        if sent.is_empty() {
            return self.fused.host(jobs.len()).submit(logits, jobs);
        }
        let drawn = if kept.is_empty() {
            Vec::new()
        } else {
            self.fused.host(kept.len()).draw(logits, &kept)?
        };
        let mut drawn = drawn.into_iter();
        let done: Vec<Option<Outcome>> =
            jobs.iter().map(|job| is_kept(job).then(|| drawn.next()).flatten()).collect();
        let token = |outcome: &Outcome| outcome.as_ref().map_or(0, |drawn| drawn.token);
        let known: Vec<Option<u32>> = done.iter().map(|done| done.as_ref().map(token)).collect();

        let output = self.kernel.launch(&Launch::new(logits, &sent, Work::Draw)?)?;
        let read_back = self.kernel.read_back(&output)?;
        self.count(sent.len());
        let tokens = merge_tokens(&known, &output.narrow(0, 0, sent.len())?.to_dtype(DType::U32)?)?;

        let owned = |listing: Listing<'_>| {
            (
                Listing {
                    named: &[],
                    view: listing.view,
                    is_normalized: listing.is_normalized,
                    top: listing.top,
                },
                listing.named.to_vec(),
            )
        };
        let listings: Vec<Option<(Listing<'static>, Vec<u32>)>> =
            sent.iter().map(|job| job.wants.listing.map(owned)).collect();
        let wait = move || {
            let output = read_back()?;
            let borrowed = listings
                .iter()
                .map(|owned| owned.as_ref().map(|(listing, named)| Listing { named, ..*listing }));
            let records = packed::split(&output[listings.len()..], borrowed);
            Ok(fill_gaps(
                done,
                records.map(|(record, listing)| packed::unpack(record, listing)).collect(),
            ))
        };
        Ok(Submitted { tokens, wait: Box::new(wait) })
    }

    fn filter(
        &self,
        logits: &Rows<'_>,
        jobs: &[Job<'_>],
    ) -> Result<(Tensor, Vec<Option<RowFault>>)> {
        let launch = Launch::new(logits, jobs, Work::Filter)?;
        let records =
            self.kernel.launch(&launch)?.narrow(0, jobs.len(), launch.output_len - jobs.len())?;
        let records = records.reshape((jobs.len(), ()))?;
        let headers: Vec<Vec<f32>> =
            records.narrow(1, 0, packed::HEADER)?.force_contiguous()?.to_vec2()?;
        let filtered = records.narrow(1, packed::HEADER, logits.vocab_size())?;

        let row = |(index, header): (usize, Vec<f32>)| {
            Ok((header[0] != packed::NEEDS_HOST)
                .then_some((filtered.get(index)?, packed::fault(&header))))
        };
        let done = headers.into_iter().enumerate().map(row).collect::<Result<_>>()?;
        let rows = self.finish_on_host(done, jobs, |host, jobs| {
            let (filtered, faults) = host.filter(logits, jobs)?;
            faults
                .into_iter()
                .enumerate()
                .map(|(index, fault)| Ok((filtered.get(index)?, fault)))
                .collect()
        })?;
        let (rows, faults): (Vec<Tensor>, _) = rows.into_iter().unzip();
        Ok((Tensor::stack(&rows, 0)?, faults))
    }
}

fn fill_gaps<T>(done: Vec<Option<T>>, rest: Vec<T>) -> Vec<T> {
    let mut rest = rest.into_iter();
    done.into_iter().filter_map(|done| done.or_else(|| rest.next())).collect()
}
