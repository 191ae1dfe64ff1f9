//! The GPU kernel's own source, compiled for the CPU so that tests can run it. Each GPU thread is a
//! fiber.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::null;
use std::sync::LazyLock;

use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor};

use super::filtering::{FilterLaunch, FilterLauncher};
use super::{Kernel, Launch, Queued};
use crate::program::filter::Outputs;

/// What the emulator's buffers hold before the kernel writes them. A GPU's buffers start with
/// whatever was there, so a read of an unwritten value must spoil the result.
const GARBAGE: f32 = 1e30;
/// The value of `skipped_barrier` that leaves no barrier out.
const NO_BARRIER: i32 = -1;

/// Which launch to run, numbered as in `platform/emulator.cpp`.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Entry {
    Summarise,
    Finish,
    Write,
}

/// The arguments of one launch. The layout must match `Arguments` in `platform/emulator.cpp`.
#[repr(C)]
struct Arguments {
    entry: Entry,
    words: *const u32,
    scratch: *mut f32,
    /// The places among the words of the first launch's views, or of the third launch's handovers.
    places: *const u32,
    /// A step's records, or a filter's output of floats.
    floats: *mut f32,
    kept: *mut f32,
    /// The width of the grid: the number of `places`, or in the second launch of groups.
    columns: u32,
    /// The height of the grid: the first launch's chunks, 1 in the second, and the third's tiles.
    rows: u32,
    /// The seed for the order in which the threads run.
    seed: u64,
    /// The number of a barrier to leave out, or [`NO_BARRIER`].
    skipped_barrier: i32,
    /// A function from a device's addresses to the host's, for the CUDA stand-in. It is null here.
    translate: *const (),
}

#[allow(unsafe_code)]
// SAFETY: this is the signature in platform/emulator.cpp.
unsafe extern "C" {
    /// Runs one launch. It returns the number of logits loaded, or −1 if the threads fell out of
    /// step.
    fn sampling_emulate(arguments: &Arguments) -> i64;
}

/// What the emulated kernel has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct EmulatedWork {
    /// The number of logits that the kernel has loaded.
    pub loads: u64,
    /// The number of steps that the kernel has run, of two launches each.
    pub steps: u64,
    /// The number of groups that a GPU would have in the last step's first launch.
    pub first_groups: usize,
    /// The size of the last step's scratch.
    pub scratch_bytes: usize,
}

thread_local! {
    static WORK: Cell<EmulatedWork> = Cell::default();
    /// The number of steps run on this thread, which seeds the next one. So each step runs its
    /// threads in another order, and cuts its rows into other chunks.
    static STEPS: Cell<u64> = const { Cell::new(0) };
}

/// Returns what the emulated kernel has done on this thread since the last call, and resets the
/// counts.
pub fn take_emulated_work() -> EmulatedWork {
    WORK.take()
}

/// The kernel on the CPU. It runs a step to its end inside `launch`.
#[derive(Clone, Copy)]
pub(super) struct Emulator {
    /// The number of a barrier to leave out, counted in the order of the source, or [`NO_BARRIER`].
    skipped_barrier: i32,
}

impl Emulator {
    /// Makes an emulator. In this crate's own tests, `SKIP_BARRIER` can name a barrier to leave out,
    /// to show that the tests would notice. Any other build ignores that variable.
    pub(super) fn from_environment() -> Self {
        static SKIPPED: LazyLock<Option<i32>> = LazyLock::new(|| {
            if !cfg!(test) {
                return None;
            }
            std::env::var("SKIP_BARRIER").ok()?.parse().ok()
        });
        Self { skipped_barrier: SKIPPED.unwrap_or(NO_BARRIER) }
    }
}

/// The two outputs of an emulated step or filter. The second holds u32 words as the bits of floats.
struct Emulated {
    floats: Vec<f32>,
    kept: Vec<f32>,
}

impl Emulator {
    /// Runs the first two launches, and the third if there are `handovers`, which are among the words.
    #[allow(unsafe_code)]
    fn run(
        &self,
        mut launch: Launch,
        (floats_len, kept_len): (usize, usize),
        (handovers, tiles): (Range<usize>, usize),
    ) -> Result<Emulated> {
        launch.locate(start_of)?;
        // These guards keep each tensor's storage from being written while the kernel reads it.
        let _read_locks: Vec<_> = launch.tensors.iter().map(Tensor::storage_and_layout).collect();
        let mut scratch = vec![GARBAGE; launch.scratch_len];
        let mut floats = vec![GARBAGE; floats_len];
        let mut kept = vec![GARBAGE; kept_len];
        let seed = STEPS.replace(STEPS.get() + 1);
        // No result may depend on how a row is cut into chunks, so each step divides a GPU's number
        // of chunks by another number from 1 to 5.
        let chunks = (launch.chunks as u32).div_ceil(1 + (seed % 5) as u32);
        let first = Arguments {
            entry: Entry::Summarise,
            words: launch.words.as_ptr(),
            scratch: scratch.as_mut_ptr(),
            places: launch.words[launch.views.clone()].as_ptr(),
            floats: floats.as_mut_ptr(),
            kept: kept.as_mut_ptr(),
            columns: launch.views.len() as u32,
            rows: chunks,
            seed,
            skipped_barrier: self.skipped_barrier,
            translate: null(),
        };
        let second =
            Arguments { entry: Entry::Finish, columns: launch.groups as u32, rows: 1, ..first };
        let third = Arguments {
            entry: Entry::Write,
            places: launch.words[handovers.clone()].as_ptr(),
            columns: handovers.len() as u32,
            rows: tiles as u32,
            ..first
        };

        let mut work = WORK.get();
        for arguments in [first, second, third] {
            // SAFETY: a `Launch` keeps its offsets inside these buffers and its tensors, which outlive the call.
            let Ok(loads) = u64::try_from(unsafe { sampling_emulate(&arguments) }) else {
                candle_core::bail!("the emulated kernel's threads fell out of step");
            };
            work.loads += loads;
        }
        work.steps += 1;
        work.first_groups = launch.views.len() * launch.chunks;
        work.scratch_bytes = size_of_val(&scratch[..]);
        WORK.set(work);
        Ok(Emulated { floats, kept })
    }
}

impl Kernel for Emulator {
    fn launch(&self, launch: Launch) -> Result<Queued> {
        let (wanted, target) = (launch.kept, launch.target.clone());
        let lengths = (launch.records_len, wanted.map_or(0, |(_, length)| length));
        let Emulated { floats: records, kept } = self.run(launch, lengths, (0..0, 0))?;
        let kept = wanted
            .map(|(dtype, _)| crate::device::moved_into(as_tensor(kept, dtype)?, target.as_ref()));
        Ok(Queued { kept: kept.transpose()?, records: Box::new(|| Ok(records)) })
    }
}

impl FilterLauncher for Emulator {
    fn launch_filter(&self, filter: FilterLaunch) -> Result<Outputs> {
        let FilterLaunch { launch, floats_len, ids_len, handovers, tiles } = filter;
        let Emulated { floats, kept } =
            self.run(launch, (floats_len, ids_len), (handovers, tiles))?;
        Ok(Outputs {
            floats: (floats_len > 0).then(|| as_tensor(floats, DType::F32)).transpose()?,
            ids: (ids_len > 0).then(|| as_tensor(kept, DType::U32)).transpose()?,
        })
    }
}

/// Makes a tensor of an output, whose `dtype` is f32 or u32.
fn as_tensor(values: Vec<f32>, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::U32 => Tensor::from_iter(values.into_iter().map(f32::to_bits), &Device::Cpu),
        _ => Tensor::new(values, &Device::Cpu),
    }
}

/// Returns the address at which a CPU tensor's storage starts.
fn start_of(tensor: &Tensor) -> Result<u64> {
    let address = match &*tensor.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr().expose_provenance(),
        Storage::Cpu(CpuStorage::I64(values)) => values.as_ptr().expose_provenance(),
        _ => candle_core::bail!("the emulated kernel cannot read this dtype or device"),
    };
    Ok(address as u64)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::super::source;

    /// Whether the probe still passes with one barrier left out. The probe runs in a process of its
    /// own, because threads that are out of step can write anywhere.
    fn probe_passes_without(barrier: usize) -> bool {
        let mut probe = Command::new(std::env::current_exe().unwrap());
        probe.arg("the_emulated_kernel_passes_the_probe").env("SKIP_BARRIER", barrier.to_string());
        probe.output().unwrap().status.success()
    }

    /// Returns the name of the function of each barrier, in the order of the source.
    fn functions_of_barriers() -> Vec<String> {
        let source = source::read(source::METAL, source::Build::Filters).unwrap();
        let (mut function, mut functions) = ("", Vec::new());
        for line in source.lines() {
            if line.starts_with(char::is_alphabetic)
                && let Some((head, _)) = line.split_once('(')
            {
                function = head.rsplit([' ', '*']).next().unwrap();
            }
            functions.extend(line.matches("BARRIER();").map(|_| function.to_owned()));
        }
        functions
    }

    #[test]
    fn removing_a_barrier_fails_the_probe() {
        let functions = functions_of_barriers();
        assert!(probe_passes_without(functions.len()), "the last number is of no barrier");
        let numbered = functions.iter().enumerate();
        let unnoticed: Vec<&str> = numbered
            .filter(|&(barrier, _)| probe_passes_without(barrier))
            .map(|(_, function)| function.as_str())
            .collect();
        let beyond_the_probe = [
            // The emulator's ballot, which comes just before this barrier, makes a warp's lanes wait for each other.
            // A GPU's does not order their stores, and ThreadSanitizer does see the race.
            "advance",
            // These two guard only the guess at which a cut starts, and any guess gives the same cut.
            "start_guess",
            "end_guess",
            // Only a vocabulary that is far wider than the probe's reaches this function's first barrier.
            "draw_from_list",
        ];
        assert_eq!(unnoticed, beyond_the_probe);
    }
}
