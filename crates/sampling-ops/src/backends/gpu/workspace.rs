//! The memory of a step on CUDA, which is kept for later steps so that none of them allocates.
//!
//! A workspace serves one step at a time, on any stream. Its event is recorded after the step's last
//! copy, and is waited for before the memory is read, used again or freed. cudarc's own buffers do not
//! serve: they are freed on the stream of whichever thread drops them, and record their events only once
//! their context has made a stream, which candle's default device never does.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::sys::CUdeviceptr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};

use super::lock;

type Result<T> = std::result::Result<T, DriverError>;

/// A card keeps at most this many idle workspaces, with this many bytes on it and on the host together.
const MOST_IDLE: usize = 16;
const MOST_IDLE_BYTES: usize = 256 << 20;
/// In words. A shorter buffer would save nothing, and would be outgrown more often.
const SHORTEST: usize = 1 << 14;
const WORD: usize = size_of::<u32>();

pub(super) struct Pool {
    context: Arc<CudaContext>,
    /// The longest idle come first.
    idle: Mutex<Vec<Workspace>>,
}

/// The addresses and the lengths in words of its three buffers. A length of 0 has no memory.
struct Workspace {
    /// Pinned, so that copies do not hold up the host.
    upload: (usize, usize),
    download: (usize, usize),
    on_card: (CUdeviceptr, usize),
    done: CudaEvent,
    /// Whether the card may still be using it.
    is_busy: bool,
}

/// A workspace with one step in it. Dropping it gives the workspace back.
pub(super) struct Step {
    /// It is here until then.
    workspace: Option<Workspace>,
    records_len: usize,
    pool: Arc<Pool>,
}

/// Where a step's buffers are on the card.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub(super) words: CUdeviceptr,
    pub(super) records: CUdeviceptr,
    pub(super) scratch: CUdeviceptr,
}

impl Pool {
    pub(super) fn new(context: Arc<CudaContext>) -> Self {
        Self { context, idle: Mutex::default() }
    }

    /// Queues the upload of `words`, then what `launch` queues, and then the download of the records.
    pub(super) fn queue(
        self: &Arc<Self>,
        stream: &CudaStream,
        words: &[u32],
        [records_len, scratch_len]: [usize; 2],
        launch: impl FnOnce(Buffers) -> Result<()>,
    ) -> Result<Step> {
        self.context.bind_to_thread()?;
        let mut step = Step { workspace: None, records_len, pool: self.clone() };
        let workspace = step.workspace.insert(self.take()?);
        workspace.settle()?;
        workspace.grow(words.len(), records_len, words.len() + records_len + scratch_len)?;
        let after = |length: usize| workspace.on_card.0 + (length * WORD) as u64;
        let buffers = Buffers {
            words: after(0),
            records: after(words.len()),
            scratch: after(words.len() + records_len),
        };

        // SAFETY: each buffer has just been grown to hold what is put there, and the card is done with it.
        // Neither is touched again until the event below has passed.
        let queued = unsafe {
            let upload = workspace.upload.0 as *mut u32;
            upload.copy_from_nonoverlapping(words.as_ptr(), words.len());
            let upload = std::slice::from_raw_parts(upload, words.len());
            let download =
                std::slice::from_raw_parts_mut(workspace.download.0 as *mut f32, records_len);
            result::memcpy_htod_async(buffers.words, upload, stream.cu_stream())
                .and_then(|()| launch(buffers))
                .and_then(|()| {
                    result::memcpy_dtoh_async(download, buffers.records, stream.cu_stream())
                })
        };
        // Whatever was queued before a failure must still be waited for.
        workspace.is_busy = true;
        workspace.done.record(stream).inspect_err(|_| _ = stream.synchronize())?;
        queued.map(|()| step)
    }

    /// The latest one that is not busy is the likeliest to be large enough.
    fn take(&self) -> Result<Workspace> {
        let mut idle = lock(&self.idle);
        let free = idle.iter().rposition(|it| !it.is_busy || it.done.is_complete());
        if let Some(place) = free.or((idle.len() == MOST_IDLE).then_some(0)) {
            return Ok(idle.remove(place));
        }
        let (upload, download, on_card) = Default::default();
        Ok(Workspace {
            upload,
            download,
            on_card,
            done: self.context.new_event(None)?,
            is_busy: false,
        })
    }

    fn give_back(&self, workspace: Workspace) {
        let (mut idle, mut evicted) = (lock(&self.idle), Vec::new());
        idle.push(workspace);
        while idle.len() > MOST_IDLE
            || idle.iter().map(Workspace::bytes).sum::<usize>() > MOST_IDLE_BYTES
        {
            evicted.push(idle.remove(0));
        }
        // Freeing can wait for the card, so the lock goes first.
        drop((idle, evicted));
    }
}

impl Workspace {
    fn bytes(&self) -> usize {
        (self.upload.1 + self.download.1 + self.on_card.1) * WORD
    }

    fn settle(&mut self) -> Result<()> {
        if self.is_busy {
            self.done.synchronize()?;
        }
        self.is_busy = false;
        Ok(())
    }

    /// Makes each buffer at least this long. It is settled, and its context is current.
    fn grow(&mut self, upload: usize, download: usize, on_card: usize) -> Result<()> {
        let longer = |length: usize| length.next_power_of_two().max(SHORTEST);
        for (buffer, length) in [(&mut self.upload, upload), (&mut self.download, download)] {
            if buffer.1 < length {
                free_pinned(buffer);
                // SAFETY: it is zeroed before any slice is made of it.
                let start = unsafe { result::malloc_host(longer(length) * WORD, 0) }?.cast::<u32>();
                // SAFETY: that is what was allocated.
                unsafe { start.write_bytes(0, longer(length)) };
                *buffer = (start as usize, longer(length));
            }
        }
        if self.on_card.1 < on_card {
            free_on_card(&mut self.on_card);
            // SAFETY: the kernels write all that they read of it, apart from the upload.
            self.on_card =
                (unsafe { result::malloc_sync(longer(on_card) * WORD) }?, longer(on_card));
        }
        Ok(())
    }
}

// If a free fails, so has the card.

fn free_pinned(buffer: &mut (usize, usize)) {
    if let (start, 1..) = std::mem::take(buffer) {
        // SAFETY: it came from `malloc_host`, and the card is done with it.
        let _ = unsafe { result::free_host(start as *mut _) };
    }
}

fn free_on_card(buffer: &mut (CUdeviceptr, usize)) {
    if let (start, 1..) = std::mem::take(buffer) {
        // SAFETY: it came from `malloc_sync`, and the card is done with it.
        let _ = unsafe { result::free_sync(start) };
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if self.done.context().bind_to_thread().and_then(|()| self.settle()).is_ok() {
            free_pinned(&mut self.upload);
            free_pinned(&mut self.download);
            free_on_card(&mut self.on_card);
        }
    }
}

impl Step {
    /// The records. It waits for nothing that was queued after them.
    pub(super) fn wait(&mut self) -> Result<Vec<f32>> {
        let Some(workspace) = &mut self.workspace else {
            unreachable!("a step keeps its workspace")
        };
        workspace.settle()?;
        // SAFETY: the download has landed, and was this long.
        Ok(unsafe {
            std::slice::from_raw_parts(workspace.download.0 as *const f32, self.records_len)
        }
        .to_vec())
    }

    /// Makes `stream` wait for the step, unless the host already has.
    pub(super) fn precede(&self, stream: &CudaStream) -> Result<()> {
        self.workspace.iter().filter(|it| it.is_busy).try_for_each(|it| stream.wait(&it.done))
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.workspace.take().into_iter().for_each(|workspace| self.pool.give_back(workspace));
    }
}
