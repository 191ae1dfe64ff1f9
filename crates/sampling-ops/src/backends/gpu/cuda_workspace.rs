//! The memory of a step on CUDA, which is kept for later steps so that none of them allocates.
//!
//! A workspace serves one step at a time, on any stream. Its event is recorded after the step's last
//! launch or copy, and is waited for before the memory is read, used again or freed. cudarc's own buffers do not
//! serve: they are freed on the stream of whichever thread drops them, and record their events only once
//! their context has made a stream, which candle's default device never does.
//!
//! A free waits for all the work on the card, such as the next forward pass. So a workspace never grows:
//! a larger step gets a new one, and the smaller stays for smaller steps.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::sys::{self, CU_MEMHOSTALLOC_DEVICEMAP, CUdeviceptr};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use super::{Launch, MOST_IDLE_BYTES, lock};

type Result<T> = std::result::Result<T, DriverError>;

/// The least length of a buffer, in words. A shorter one would save nothing, and would be outgrown more often.
const SHORTEST: usize = 1 << 14;
/// The size of a word in bytes. Records and scratch are floats, which have the same size.
const WORD: usize = size_of::<u32>();

/// The most records, in floats, that the kernel writes straight to the host's memory. Each of its stores then
/// crosses the bus by itself, so longer records are quicker as one copy.
const MOST_MAPPED_RECORDS: usize = 2048;

/// The workspaces of one card.
pub(super) struct CudaPool {
    context: Arc<CudaContext>,
    /// The workspaces that no step holds. The longest idle come first.
    idle: Mutex<Vec<CudaWorkspace>>,
}

/// The memory for one step: a pinned buffer on the host, and a buffer on the card.
struct CudaWorkspace {
    /// The address of pinned memory, through which copies do not hold up the host. A step puts its words
    /// there, and its records after them. It is 0 if the allocation failed.
    on_host: usize,
    /// The address by which the card reaches that pinned memory.
    mapped: CUdeviceptr,
    /// The address of a step's words, records and scratch. It is 0 if the allocation failed.
    on_card: CUdeviceptr,
    lengths: Lengths,
    /// The event that is recorded at the end of the latest step.
    done: CudaEvent,
    /// Whether the card may still be using the memory.
    is_busy: bool,
}

/// The sizes of a workspace's two buffers, in words.
#[derive(Clone, Copy)]
struct Lengths {
    on_host: usize,
    on_card: usize,
}

/// A workspace with one queued step in it. Dropping it returns the workspace to the pool.
pub(super) struct QueuedStep {
    /// `Some` until `Drop` returns the workspace to the pool.
    workspace: Option<CudaWorkspace>,
    /// The number of words, after which the records start.
    words_len: usize,
    records_len: usize,
    pool: Arc<CudaPool>,
}

/// The addresses by which the card reaches a step's buffers.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub(super) words: CUdeviceptr,
    pub(super) records: CUdeviceptr,
    pub(super) scratch: CUdeviceptr,
}

impl CudaPool {
    pub(super) fn new(context: Arc<CudaContext>) -> Self {
        Self { context, idle: Mutex::default() }
    }

    /// Queues the upload of the launch's words if it `needs_upload`, then what `launch_both` queues, and then the
    /// download of the records if they are long.
    pub(super) fn queue(
        self: &Arc<Self>,
        stream: &CudaStream,
        launch: &Launch,
        needs_upload: bool,
        launch_both: impl FnOnce(Buffers) -> Result<()>,
    ) -> Result<QueuedStep> {
        let &Launch { ref words, records_len, scratch_len, .. } = launch;
        self.context.bind_to_thread()?;
        let on_host = words.len() + records_len;
        let workspace = self.take(Lengths { on_host, on_card: on_host + scratch_len })?;
        let mut step =
            QueuedStep { workspace: None, words_len: words.len(), records_len, pool: self.clone() };
        let workspace = step.workspace.insert(workspace);
        let needs_download = records_len > MOST_MAPPED_RECORDS;
        let start_of_records = if needs_download { workspace.on_card } else { workspace.mapped };
        let buffers = Buffers {
            words: workspace.on_card,
            records: start_of_records + (words.len() * WORD) as u64,
            scratch: workspace.on_card + (on_host * WORD) as u64,
        };

        let pinned = workspace.on_host as *mut u32;
        // SAFETY: the workspace is long enough for all that is put there, and the card is done with it.
        // It is not touched again until the event below has passed.
        let queue_all = || unsafe {
            if needs_upload {
                let upload = std::slice::from_raw_parts_mut(pinned, words.len());
                upload.copy_from_slice(words);
                result::memcpy_htod_async(buffers.words, upload, stream.cu_stream())?;
            }
            launch_both(buffers)?;
            if needs_download {
                let download = std::slice::from_raw_parts_mut(pinned.add(words.len()), records_len);
                result::memcpy_dtoh_async(download, buffers.records, stream.cu_stream())?;
            }
            Ok(())
        };
        let queued: Result<()> = queue_all();
        // Whatever was queued before a failure must still be waited for.
        workspace.is_busy = true;
        if let Err(error) = workspace.done.record(stream) {
            // With no event to wait for later, the only safe course is to wait for the stream now.
            let _ = stream.synchronize();
            return Err(error);
        }
        queued?;
        Ok(step)
    }

    /// Takes an idle workspace that is large enough and that the card is done with, or else
    /// allocates one. It never frees a workspace, because a free would wait for the card.
    fn take(&self, needed: Lengths) -> Result<CudaWorkspace> {
        let serves = |workspace: &CudaWorkspace| {
            workspace.lengths.on_host >= needed.on_host
                && workspace.lengths.on_card >= needed.on_card
                && (!workspace.is_busy || workspace.done.is_complete())
        };
        let mut idle = lock(&self.idle);
        if let Some(place) = idle.iter().rposition(serves) {
            return Ok(idle.remove(place));
        }
        drop(idle);
        CudaWorkspace::new(&self.context, needed)
    }

    /// Makes a workspace idle. While the idle workspaces exceed `MOST_IDLE_BYTES`, the one that has
    /// been idle longest is freed.
    fn give_back(&self, workspace: CudaWorkspace) {
        let mut idle = lock(&self.idle);
        idle.push(workspace);
        let mut evicted = Vec::new();
        while idle.iter().map(CudaWorkspace::bytes).sum::<usize>() > MOST_IDLE_BYTES {
            evicted.push(idle.remove(0));
        }
        // Freeing waits for the card, so the lock is released first.
        drop(idle);
        drop(evicted);
    }
}

impl CudaWorkspace {
    /// Allocates a workspace of at least the `needed` lengths. `context` must be current on this
    /// thread.
    fn new(context: &Arc<CudaContext>, needed: Lengths) -> Result<Self> {
        let with_room = |length: usize| length.next_power_of_two().max(SHORTEST);
        let lengths =
            Lengths { on_host: with_room(needed.on_host), on_card: with_room(needed.on_card) };
        // If the second allocation fails, dropping the workspace frees the first.
        let done = context.new_event(None)?;
        let mut workspace =
            Self { on_host: 0, mapped: 0, on_card: 0, lengths, done, is_busy: false };
        // SAFETY: the card's buffer starts uninitialised, but every word that is read of it is
        // first written by the upload or by a kernel.
        workspace.on_card = unsafe { result::malloc_sync(lengths.on_card * WORD) }?;
        // SAFETY: the pinned buffer is zeroed, over the length that was allocated, before any slice
        // is made of it. It is allocated with the flag that asking for its address on the card needs.
        unsafe {
            let pinned = result::malloc_host(lengths.on_host * WORD, CU_MEMHOSTALLOC_DEVICEMAP)?
                .cast::<u32>();
            pinned.write_bytes(0, lengths.on_host);
            workspace.on_host = pinned as usize;
            sys::cuMemHostGetDevicePointer_v2(&mut workspace.mapped, pinned.cast(), 0).result()?;
        }
        Ok(workspace)
    }

    fn bytes(&self) -> usize {
        (self.lengths.on_host + self.lengths.on_card) * WORD
    }

    /// Waits until the card is done with the memory.
    fn settle(&mut self) -> Result<()> {
        if self.is_busy {
            self.done.synchronize()?;
        }
        self.is_busy = false;
        Ok(())
    }
}

impl Drop for CudaWorkspace {
    /// Waits for the card, and frees both buffers. Errors are ignored: if a call fails, the card
    /// has failed, and its memory is lost anyway.
    fn drop(&mut self) {
        if self.done.context().bind_to_thread().and_then(|()| self.settle()).is_err() {
            return;
        }
        if self.on_host != 0 {
            // SAFETY: the address came from `malloc_host`, and the card is done with the memory.
            let _ = unsafe { result::free_host(self.on_host as *mut _) };
        }
        if self.on_card != 0 {
            // SAFETY: the address came from `malloc_sync`, and the card is done with the memory.
            let _ = unsafe { result::free_sync(self.on_card) };
        }
    }
}

impl QueuedStep {
    /// Waits for the step, and returns its records. It does not wait for work that was queued after
    /// the step.
    pub(super) fn wait(&mut self) -> Result<Vec<f32>> {
        let Some(workspace) = &mut self.workspace else {
            unreachable!("a step keeps its workspace")
        };
        workspace.settle()?;
        // SAFETY: the records have landed, at this place and with this length.
        let records = unsafe {
            let start = (workspace.on_host as *const f32).add(self.words_len);
            std::slice::from_raw_parts(start, self.records_len)
        };
        Ok(records.to_vec())
    }

    /// Makes `stream` wait for the step, unless the host already has.
    pub(super) fn precede(&self, stream: &CudaStream) -> Result<()> {
        if let Some(workspace) = &self.workspace
            && workspace.is_busy
        {
            stream.wait(&workspace.done)?;
        }
        Ok(())
    }
}

impl Drop for QueuedStep {
    fn drop(&mut self) {
        if let Some(workspace) = self.workspace.take() {
            self.pool.give_back(workspace);
        }
    }
}
