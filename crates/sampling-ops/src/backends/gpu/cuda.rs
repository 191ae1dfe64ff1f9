//! The kernel on CUDA: compiled by NVRTC, and queued on the stream of the logits' own device.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaSlice, DevicePtrMut, DeviceRepr, DriverError,
    LaunchConfig, PushKernelArg,
};
use candle_core::cuda::{CudaDType, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, DType, Result, Storage, Tensor};

use super::cuda_workspace::{Buffers, CudaPool, QueuedStep};
use super::launch::LANES;
use super::source::Build;
use super::{Failure, Kernel, Launch, Queued, nvrtc, source};
use crate::BLOCK;
use crate::device::cuda_address;

/// The kernel, loaded on one card.
pub(super) struct Cuda {
    /// The first launch's function, which summarises the blocks of each view.
    summarise: CudaFunction,
    /// The second launch's function, which runs the jobs.
    finish: CudaFunction,
    pool: Arc<CudaPool>,
}

impl Cuda {
    /// Compiles the steps' build and loads it on the card with this ordinal.
    pub(super) fn load(ordinal: usize) -> std::result::Result<Self, Failure> {
        let (context, module) = load_module(ordinal, Build::Steps)?;
        let summarise = module.load_function("summarise_rows")?;
        let finish = module.load_function("finish_rows")?;
        Ok(Self { summarise, finish, pool: Arc::new(CudaPool::new(context)) })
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
        let (step, kept) = match launch.kept {
            None => (self.queue(&launch, device, 0)?, None),
            Some((DType::U32, length)) => self.queue_keeping::<u32>(&launch, device, length)?,
            Some((_, length)) => self.queue_keeping::<f32>(&launch, device, length)?,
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

    /// Queues the upload, both launches and the download on the device's stream. `kept` is the
    /// address of the output that stays on the device, or 0 if there is none.
    #[allow(unsafe_code)]
    fn queue(&self, launch: &Launch, device: &CudaDevice, kept: u64) -> Result<QueuedStep> {
        let stream = device.cuda_stream();
        let launch_both = |Buffers { words, records, scratch }: Buffers| {
            let views = words + (launch.views.start * size_of::<u32>()) as u64;
            let mut first = stream.launch_builder(&self.summarise);
            first.arg(&words).arg(&scratch).arg(&views);
            let mut second = stream.launch_builder(&self.finish);
            second.arg(&words).arg(&scratch).arg(&records).arg(&kept);
            // SAFETY: the arguments are those that `platform/cuda_entry.h` declares, and a `Launch`
            // keeps its offsets inside them. Its tensors are freed in the stream's order, and so
            // after the kernels have run.
            unsafe {
                first.launch(first_grid(launch))?;
                second.launch(grid_of(launch.groups))?;
            }
            Ok(())
        };
        self.pool
            .queue(&stream, &launch.words, launch.records_len, launch.scratch_len, launch_both)
            .w()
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
