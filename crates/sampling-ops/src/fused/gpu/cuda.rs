//! The kernel on CUDA: compiled by NVRTC, and queued on candle's own stream.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{
    CudaContext, LaunchConfig, PinnedHostSlice, PushKernelArg,
};
use candle_core::cuda::cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, Error, Layout, Result, Shape, Storage, Tensor,
};

use super::source::{CUDA_OPTIONS, CUDA_SOURCE};
use super::{Kernel, Launch, ReadBack};
use crate::batch::BLOCK;

/// candle caches modules by name alone, and another version of this crate may be in the program.
const MODULE: &str = concat!("sampling-ops-", env!("CARGO_PKG_VERSION"));
/// Outputs up to this length come in powers of two, so that their host buffers can be used again.
const LONGEST_POOLED: usize = 1 << 20;

/// Pinned memory takes long to allocate, and freeing it waits for the device.
type Pool = Arc<Mutex<Vec<PinnedHostSlice<f32>>>>;

pub(super) struct Cuda {
    ptx: String,
    pool: Pool,
}

impl Cuda {
    pub(super) fn compile() -> Result<Self> {
        // With no architecture named, the driver compiles the PTX for whichever card it has.
        let options = CompileOptions {
            options: CUDA_OPTIONS.map(String::from).into(),
            ..CompileOptions::default()
        };
        let ptx = compile_ptx_with_opts(CUDA_SOURCE, options).map_err(Error::wrap)?;
        Ok(Self { ptx: ptx.to_src(), pool: Pool::default() })
    }

    #[allow(unsafe_code)]
    fn borrow_pinned(&self, context: &Arc<CudaContext>, len: usize) -> Result<Borrowed> {
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        let buffer = match pool.iter().position(|buffer| buffer.len() == len) {
            Some(place) => pool.swap_remove(place),
            // SAFETY: it is read only after a copy has filled all of it.
            None => unsafe { context.alloc_pinned_with_flags(len, 0) }.w()?,
        };
        Ok(Borrowed { buffer: Some(buffer), pool: self.pool.clone() })
    }
}

/// It can go back with a copy still in flight: the next copy into it waits on its event.
struct Borrowed {
    buffer: Option<PinnedHostSlice<f32>>,
    pool: Pool,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let buffer = self.buffer.take().filter(|buffer| buffer.len() <= LONGEST_POOLED);
        self.pool.lock().unwrap_or_else(PoisonError::into_inner).extend(buffer);
    }
}

impl Kernel for Cuda {
    fn launch(&self, launch: &Launch) -> Result<Tensor> {
        launch.logits.apply_op1_no_bwd(&CudaOp(self, launch))
    }

    fn read_back(&self, output: &Tensor) -> Result<ReadBack> {
        let Storage::Cuda(storage) = &*output.storage_and_layout().0 else {
            candle_core::bail!("the kernel's output is not on CUDA");
        };
        let (values, stream) = (storage.as_cuda_slice::<f32>()?, storage.device().cuda_stream());
        // The copy is as long as its destination, so the lengths must be equal.
        let mut pinned = self.borrow_pinned(stream.context(), values.len())?;
        pinned.buffer.iter_mut().try_for_each(|buffer| stream.memcpy_dtoh(values, buffer)).w()?;
        Ok(Box::new(move || {
            let pinned = pinned;
            Ok(pinned
                .buffer
                .as_ref()
                .map(PinnedHostSlice::as_slice)
                .transpose()
                .w()?
                .unwrap_or_default()
                .to_vec())
        }))
    }
}

struct CudaOp<'a>(&'a Cuda, &'a Launch);

impl CustomOp1 for CudaOp<'_> {
    fn name(&self) -> &'static str {
        "fused-sampling"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        candle_core::bail!("the CUDA kernel needs logits on CUDA")
    }

    #[allow(unsafe_code)]
    fn cuda_fwd(&self, logits: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let (Self(cuda, launch), device) = (self, logits.device());
        let function = device.get_or_load_custom_func("sample_rows", MODULE, &cuda.ptx)?;
        let words = device.clone_htod(&launch.words)?;
        let len = match launch.output_len {
            len @ ..=LONGEST_POOLED => len.next_power_of_two(),
            len => len,
        };
        // SAFETY: the kernel writes what it reads of the scratch and all of the output that is used,
        // and any bits are a valid f32.
        let (mut scratch, mut output) =
            unsafe { (device.alloc::<f32>(launch.scratch_len)?, device.alloc::<f32>(len)?) };

        let mut call = function.builder();
        match &logits.slice {
            CudaStorageSlice::F32(values) => call.arg(values),
            CudaStorageSlice::BF16(values) => call.arg(values),
            CudaStorageSlice::F16(values) => call.arg(values),
            _ => candle_core::bail!("the fused sampler reads only f32, bf16 and f16"),
        };
        call.arg(&words).arg(&mut scratch).arg(&mut output);
        let config = LaunchConfig {
            grid_dim: (launch.groups as u32, 1, 1),
            block_dim: (BLOCK as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the arguments are those of `sample_rows`, a `Launch` keeps its offsets inside them,
        // and buffers are freed in the stream's order, so after the kernel.
        unsafe { call.launch(config) }.w()?;
        Ok((CudaStorage::wrap_cuda_slice(output, device.clone()), len.into()))
    }
}
