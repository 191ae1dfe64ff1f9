//! The memory of a step on Metal, which is kept for later steps so that none of them allocates.
//!
//! candle's own pool does not serve, because it frees all its idle buffers at every wait for the device. These
//! buffers belong to the card, and not to any candle `Device`. The host writes a step's words and reads its
//! records in place, so there is no copy to queue.
#![allow(unsafe_code)]

use std::sync::Mutex;

use candle_core::{Error, MetalDevice, Result};
use candle_metal_kernels::metal::Buffer;
use objc2_metal::MTLResourceOptions;

use super::{Launch, MOST_IDLE_BYTES, lock};

/// The least length of a buffer, in words. A shorter one would save nothing, and would be outgrown more often.
const SHORTEST: usize = 1 << 10;
/// The size of a word in bytes. Records and scratch are floats, which have the same size.
const WORD: usize = size_of::<u32>();
/// The bits that fill the records until the kernel has run. They are a NaN that no arithmetic
/// gives, so finding them afterwards shows that the kernel did not finish.
const UNWRITTEN: u32 = 0x7fd5_5aa5;

/// The workspaces of one card that no step is using. The longest idle come first.
#[derive(Default)]
pub(super) struct MetalPool(Mutex<Vec<MetalWorkspace>>);

/// The buffers of one step. If it is dropped before the step has run, the command buffer keeps them alive.
pub(super) struct MetalWorkspace {
    pub(super) words: Buffer,
    pub(super) scratch: Buffer,
    pub(super) records: Buffer,
    /// How many floats of `records` this step uses. The buffer can be longer.
    records_len: usize,
}

impl MetalPool {
    /// Returns a workspace that is large enough for `launch`, with the launch's words written into
    /// it. It reuses the buffers of the latest idle workspace, and replaces any that is too short.
    pub(super) fn take(&self, device: &MetalDevice, launch: &Launch) -> Result<MetalWorkspace> {
        let fitting = |idle: Option<&Buffer>, length: usize, mode: MTLResourceOptions| {
            if let Some(buffer) = idle
                && buffer.length() >= length * WORD
            {
                return Ok(buffer.clone());
            }
            let bytes = length.next_power_of_two().max(SHORTEST) * WORD;
            device.metal_device().new_buffer(bytes, mode).map_err(Error::wrap)
        };
        let idle = lock(&self.0).pop();
        let idle = idle.as_ref();
        let shared = MTLResourceOptions::StorageModeShared;
        let private = MTLResourceOptions::StorageModePrivate;
        let workspace = MetalWorkspace {
            words: fitting(idle.map(|it| &it.words), launch.words.len(), shared)?,
            scratch: fitting(idle.map(|it| &it.scratch), launch.scratch_len, private)?,
            records: fitting(idle.map(|it| &it.records), launch.records_len, shared)?,
            records_len: launch.records_len,
        };

        // SAFETY: both buffers are shared and long enough, and no work uses a workspace that was idle or is new.
        unsafe {
            contents(&workspace.words, launch.words.len()).copy_from_slice(&launch.words);
            contents(&workspace.records, launch.records_len).fill(UNWRITTEN);
        }
        Ok(workspace)
    }

    /// Waits for all that is queued on `device`, and returns the records of the step that used
    /// `workspace`. The workspace then becomes idle.
    pub(super) fn finish(
        &self,
        device: &MetalDevice,
        workspace: MetalWorkspace,
    ) -> Result<Vec<f32>> {
        device.flush_and_wait_current()?;
        // SAFETY: the buffer is shared and long enough, and the wait above has outlasted the step.
        let records = unsafe { contents(&workspace.records, workspace.records_len) };
        // candle reports only the failure of the last command buffer, and the step can be in an
        // earlier one. The kernel writes every word of the records, so an unwritten word shows such
        // a failure.
        if records.contains(&UNWRITTEN) {
            candle_core::bail!("Metal did not run the sampling kernel to its end");
        }
        let records = records.iter().copied().map(f32::from_bits).collect();

        let mut idle = lock(&self.0);
        idle.push(workspace);
        while idle.iter().map(MetalWorkspace::bytes).sum::<usize>() > MOST_IDLE_BYTES {
            idle.remove(0);
        }
        Ok(records)
    }
}

impl MetalWorkspace {
    fn bytes(&self) -> usize {
        self.words.length() + self.scratch.length() + self.records.length()
    }
}

/// Returns the first `length` words of a buffer, for the host to read or write in place.
///
/// # Safety
///
/// The buffer is shared and at least that long, and nothing else uses it while the slice is alive.
#[expect(clippy::mut_from_ref, reason = "a `Buffer` is a handle, and the caller has the only use")]
unsafe fn contents(buffer: &Buffer, length: usize) -> &mut [u32] {
    // SAFETY: the caller vouches for all but the alignment, and Metal starts a buffer at a wider boundary.
    unsafe { std::slice::from_raw_parts_mut(buffer.contents().cast(), length) }
}
