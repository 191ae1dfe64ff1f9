//! The kernel's very source, compiled for the CPU, with a fiber for each GPU thread.

use std::cell::Cell;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor};

use super::{Kernel, Launch, Queued};

/// As in platform/emulator.cpp.
#[repr(C)]
struct Arguments {
    words: *const u32,
    scratch: *mut f32,
    views: *const u32,
    records: *mut f32,
    kept: *mut f32,
    columns: u32,
    rows: u32,
    seed: u64,
    skipped_barrier: i32,
    translate: *const (),
}

#[allow(unsafe_code)]
// SAFETY: this is the signature in platform/emulator.cpp.
unsafe extern "C" {
    fn sampling_emulate(arguments: &Arguments) -> i64;
}

/// What the emulated kernel has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct EmulatedWork {
    /// The logits that it has loaded.
    pub loads: u64,
    /// How many steps it has run, of two launches each.
    pub steps: u64,
    /// The groups of the last step's first launch.
    pub first_groups: usize,
    /// The last step's scratch.
    pub scratch_bytes: usize,
}

thread_local! {
    static WORK: Cell<EmulatedWork> = Cell::default();
    /// Each step runs its threads in another order, and cuts its rows into other chunks.
    static STEPS: Cell<u64> = const { Cell::new(0) };
}

/// What the emulated kernel has done on this thread since the last call.
pub fn take_emulated_work() -> EmulatedWork {
    WORK.take()
}

#[derive(Clone, Copy)]
pub(super) struct Emulator {
    skipped_barrier: i32,
}

impl Emulator {
    /// Only the crate's own tests can leave a barrier out, to show that they would notice.
    pub(super) fn from_environment() -> Self {
        static SKIPPED: LazyLock<Option<i32>> = LazyLock::new(|| {
            std::env::var("SKIP_BARRIER").ok().filter(|_| cfg!(test))?.parse().ok()
        });
        Self { skipped_barrier: SKIPPED.unwrap_or(-1) }
    }
}

impl Kernel for Emulator {
    #[allow(unsafe_code)]
    fn launch(&self, mut launch: Launch) -> Result<Queued> {
        launch.locate(start_of)?;
        let _unchanged: Vec<_> = launch.tensors.iter().map(Tensor::storage_and_layout).collect();
        // A GPU's buffers start with whatever was there, so reading these unwritten must show.
        let lengths =
            [launch.scratch_len, launch.records_len, launch.kept.map_or(0, |kept| kept.1)];
        let [mut scratch, mut records, mut kept] = lengths.map(|length| vec![1e30; length]);
        let seed = STEPS.replace(STEPS.get() + 1);
        let first = Arguments {
            words: launch.words.as_ptr(),
            scratch: scratch.as_mut_ptr(),
            views: launch.words[launch.views.clone()].as_ptr(),
            records: null_mut(),
            kept: null_mut(),
            columns: launch.views.len() as u32,
            rows: (launch.chunks as u32).div_ceil(1 + (seed % 5) as u32),
            seed,
            skipped_barrier: self.skipped_barrier,
            translate: null(),
        };
        let (records_at, kept_at, columns) =
            (records.as_mut_ptr(), kept.as_mut_ptr(), launch.groups as u32);
        let second = Arguments {
            views: null(),
            records: records_at,
            kept: kept_at,
            columns,
            rows: 1,
            ..first
        };

        let mut work = WORK.get();
        for arguments in [first, second] {
            // SAFETY: a `Launch` keeps its offsets inside these buffers and its tensors, which outlive the call.
            let Ok(loads) = u64::try_from(unsafe { sampling_emulate(&arguments) }) else {
                candle_core::bail!("the emulated kernel's threads fell out of step");
            };
            work.loads += loads;
        }
        let (first_groups, scratch_bytes) =
            (launch.views.len() * launch.chunks, size_of_val(&scratch[..]));
        WORK.set(EmulatedWork { steps: work.steps + 1, first_groups, scratch_bytes, ..work });

        let kept = launch.kept.map(|(dtype, _)| match dtype {
            DType::U32 => Tensor::from_iter(kept.into_iter().map(f32::to_bits), &Device::Cpu),
            _ => Tensor::new(kept, &Device::Cpu),
        });
        Ok(Queued { kept: kept.transpose()?, records: Box::new(|| Ok(records)) })
    }
}

fn start_of(tensor: &Tensor) -> Result<u64> {
    let address = match &*tensor.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr().expose_provenance(),
        _ => candle_core::bail!("the emulated kernel reads only f32, bf16 and f16, on the CPU"),
    };
    Ok(address as u64)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::super::source;

    /// In a process of its own, as threads that are out of step can write anywhere.
    fn probe_passes_without(barrier: usize) -> bool {
        let mut probe = Command::new(std::env::current_exe().unwrap());
        probe.arg("the_emulated_kernel_passes_the_probe").env("SKIP_BARRIER", barrier.to_string());
        probe.output().unwrap().status.success()
    }

    #[test]
    fn removing_a_barrier_fails_the_probe() {
        let source = source::read(source::METAL).unwrap();
        let barriers = |source: &str| source.matches(" BARRIER();").count();
        // These two guard only the guess at which a cut starts, and any guess gives the same cut.
        let harmless = barriers(source.split_once("FN float guess_by_weight").unwrap().0);
        let unnoticed: Vec<usize> =
            (0..=barriers(&source)).filter(|&barrier| probe_passes_without(barrier)).collect();
        assert_eq!(
            unnoticed,
            [harmless, harmless + 1, barriers(&source)],
            "the last number is of no barrier"
        );
    }
}
