//! The kernel on CUDA: compiled by NVRTC, and queued on the stream of the logits' own device.

use std::cell::Cell;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaSlice, DevicePtrMut, DeviceRepr, DriverError,
    LaunchConfig, PushKernelArg,
};
use candle_core::cuda::{CudaDType, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, DType, InplaceOp1, Layout, Result, Storage, Tensor,
};

use super::cuda_workspace::{Buffers, CudaPool, QueuedStep};
use super::launch::LANES;
use super::source::Build;
use super::{Failure, Kernel, Launch, Queued, nvrtc, source};
use crate::BLOCK;
use crate::device::cuda_address;

/// Words that travel as a kernel's argument, which takes no upload. `platform/cuda_entry.h` has the same struct.
#[repr(C)]
pub(super) struct Parcel {
    count: u32,
    words: [u32; Self::MOST_WORDS],
}

// SAFETY: a `Parcel` is plain words with no padding, laid out as the kernel expects.
#[allow(unsafe_code)]
unsafe impl DeviceRepr for Parcel {}

impl Parcel {
    pub(super) const MOST_WORDS: usize = 1000;

    /// Packs at most [`MOST_WORDS`](Self::MOST_WORDS) words.
    pub(super) fn new(words: &[u32]) -> Self {
        let mut parcel = Self { count: words.len() as u32, words: [0; Self::MOST_WORDS] };
        parcel.words[..words.len()].copy_from_slice(words);
        parcel
    }
}

/// The kernel, loaded on one card.
pub(super) struct Cuda {
    /// The first launch's function, which summarises the blocks of each view.
    summarise: CudaFunction,
    /// The first launch's function for words that fit a parcel.
    summarise_parcel: CudaFunction,
    /// The second launch's function, which runs the jobs.
    finish: CudaFunction,
    pool: Arc<CudaPool>,
}

impl Cuda {
    /// Compiles the steps' build and loads it on the card with this ordinal.
    pub(super) fn load(ordinal: usize) -> std::result::Result<Self, Failure> {
        let (context, module) = load_module(ordinal, Build::Steps)?;
        let summarise = module.load_function("summarise_rows")?;
        let summarise_parcel = module.load_function("summarise_parcel")?;
        let finish = module.load_function("finish_rows")?;
        Ok(Self { summarise, summarise_parcel, finish, pool: Arc::new(CudaPool::new(context)) })
    }
}

/// Compiles one build of the kernel, and loads it on the card with this ordinal.
///
/// candle's devices all use their card's primary context. This function takes a handle of its own
/// on that context, so the module serves every one of those devices and keeps none alive.
pub(super) fn load_module(
    ordinal: usize,
    build: Build,
) -> std::result::Result<(Arc<CudaContext>, Arc<CudaModule>), Failure> {
    let context = CudaContext::new(ordinal)?;
    let source = source::read(source::CUDA, build).map_err(Failure::Lasting)?;
    let code = nvrtc::compile(&context, &source).map_err(Failure::Lasting)?;
    let module = context.load_module(code)?;
    Ok((context, module))
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUDA_ERROR_OUT_OF_MEMORY => Self::Passing(error.to_string()),
            _ => Self::Lasting(error.to_string()),
        }
    }
}

impl Kernel for Cuda {
    fn reads_anywhere(&self) -> bool {
        true
    }

    fn launch(&self, mut launch: Launch) -> Result<Queued> {
        launch.locate(cuda_address)?;
        let device = launch.device.as_cuda_device()?;
        let (step, kept) = match (launch.kept, &launch.target) {
            (None, _) => (self.queue(&launch, device, 0)?, None),
            (_, Some(target)) => (self.queue_into(&launch, target)?, Some(target.clone())),
            (Some((DType::U32, length)), None) => {
                self.queue_keeping::<u32>(&launch, device, length)?
            }
            (Some((_, length)), None) => self.queue_keeping::<f32>(&launch, device, length)?,
        };
        mark_reads(&launch)?;
        let mut pending = PendingOutput { step, kept: kept.clone() };
        Ok(Queued { kept, records: Box::new(move || pending.wait()) })
    }
}

impl Cuda {
    /// Queues a step that leaves `length` values on the device, and returns it with their tensor.
    #[allow(unsafe_code)]
    fn queue_keeping<Word: CudaDType + DeviceRepr>(
        &self,
        launch: &Launch,
        device: &CudaDevice,
        length: usize,
    ) -> Result<(QueuedStep, Option<Tensor>)> {
        // SAFETY: the memory starts uninitialised, but the kernel writes every token, and every row
        // that the host goes on to use.
        let mut kept = unsafe { device.alloc::<Word>(length) }?;
        let stream = device.cuda_stream();
        let (address, marks_write) = kept.device_ptr_mut(&stream);
        let step = self.queue(launch, device, address)?;
        // cudarc notes the write when this guard is dropped, so the guard must outlive the queueing.
        drop(marks_write);
        Ok((step, Some(into_tensor(kept, device))))
    }

    /// Queues a step that writes its tokens into the caller's tensor.
    fn queue_into(&self, launch: &Launch, target: &Tensor) -> Result<QueuedStep> {
        let op = QueueInto { kernel: self, launch, step: Cell::new(None) };
        target.inplace_op1(&op)?;
        op.step.into_inner().ok_or_else(|| candle_core::Error::msg("the step was not queued"))
    }

    /// Queues both launches on the device's stream, with any copies that a large step needs. `kept` is the
    /// address of the output that stays on the device, or 0 if there is none.
    #[allow(unsafe_code)]
    fn queue(&self, launch: &Launch, device: &CudaDevice, kept: u64) -> Result<QueuedStep> {
        let stream = device.cuda_stream();
        let fits_parcel = launch.words.len() <= Parcel::MOST_WORDS;
        let launch_both = |Buffers { words, records, scratch }: Buffers| {
            // SAFETY: the arguments are those that `platform/cuda_entry.h` declares, and a `Launch`
            // keeps its offsets inside them. Its tensors are freed in the stream's order, and so
            // after the kernels have run.
            unsafe {
                let mut grid = first_grid(launch);
                if fits_parcel {
                    let (parcel, views) = (Parcel::new(&launch.words), launch.views.start as u32);
                    grid.grid_dim.1 += 1;
                    let mut first = stream.launch_builder(&self.summarise_parcel);
                    first.arg(&parcel).arg(&words).arg(&scratch).arg(&views).launch(grid)?;
                } else {
                    let views = words + (launch.views.start * size_of::<u32>()) as u64;
                    let mut first = stream.launch_builder(&self.summarise);
                    first.arg(&words).arg(&scratch).arg(&views).launch(grid)?;
                }
                let mut second = stream.launch_builder(&self.finish);
                second.arg(&words).arg(&scratch).arg(&records).arg(&kept);
                second.launch(grid_of(launch.groups))?;
            }
            Ok(())
        };
        self.pool.queue(&stream, launch, !fits_parcel, launch_both).w()
    }
}

/// Queues a step as an op on the tensor for its tokens. Only such an op is lent that tensor's memory for
/// writing, and cudarc needs that in order to note the write.
struct QueueInto<'a> {
    kernel: &'a Cuda,
    launch: &'a Launch,
    /// Where the op leaves the step.
    step: Cell<Option<QueuedStep>>,
}

impl InplaceOp1 for QueueInto<'_> {
    fn name(&self) -> &'static str {
        "sampling"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        candle_core::bail!("the CUDA kernel needs tensors on CUDA")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        let device = self.launch.device.as_cuda_device()?;
        let stream = device.cuda_stream();
        let (start, _marks_write) = storage.as_cuda_slice_mut::<u32>()?.device_ptr_mut(&stream);
        let address = start + (layout.start_offset() * size_of::<u32>()) as u64;
        self.step.set(Some(self.kernel.queue(self.launch, device, address)?));
        Ok(())
    }
}

/// A queued step, and the tensor that it writes. Holding the tensor here keeps it from being freed
/// before the step has run.
struct PendingOutput {
    step: QueuedStep,
    kept: Option<Tensor>,
}

impl PendingOutput {
    fn wait(&mut self) -> Result<Vec<f32>> {
        self.step.wait().w()
    }
}

impl Drop for PendingOutput {
    fn drop(&mut self) {
        // The tensor is freed on this thread's stream, which need not be the one that writes it. So
        // this thread's stream must first wait for the step.
        if let Some(kept) = &self.kept
            && let Ok(device) = kept.device().as_cuda_device()
        {
            let _ = self.step.precede(&device.cuda_stream());
        }
    }
}

/// Tells cudarc that the work just queued reads the launch's tensors, if it is managing the order
/// between streams. Taking a tensor's address again does that.
pub(super) fn mark_reads(launch: &Launch) -> Result<()> {
    let stream = launch.device.as_cuda_device()?.cuda_stream();
    if stream.context().is_managing_stream_synchronization() {
        for tensor in &launch.tensors {
            cuda_address(tensor)?;
        }
    }
    Ok(())
}

/// Makes a vector of memory that a kernel has been queued to fill.
pub(super) fn into_tensor<T: CudaDType>(values: CudaSlice<T>, device: &CudaDevice) -> Tensor {
    let length = values.len();
    let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(values, device.clone()));
    Tensor::from_storage(storage, length, BackpropOp::none(), false)
}

/// Returns the grid of the first launch, which has a warp for each chunk of each view.
pub(super) fn first_grid(launch: &Launch) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (launch.views.len() as u32, launch.chunks as u32, 1),
        block_dim: (LANES as u32, 1, 1),
        shared_mem_bytes: 0,
    }
}

/// Returns a one-dimensional grid of `groups` groups, each with a thread for every token of a block.
pub fn grid_of(groups: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (groups as u32, 1, 1),
        block_dim: (BLOCK as u32, 1, 1),
        shared_mem_bytes: 0,
    }
}
