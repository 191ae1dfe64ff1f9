//! Making and copying tensors in ways that work on every device, and launch no kernel.

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, InplaceOp2, Layout, MetalStorage, Result, Shape,
    Tensor, WithDType,
};

use crate::Error;

/// A tensor with no elements. A GPU cannot allocate zero bytes, so it is a view of one element.
#[doc(hidden)]
pub fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::zeros(1, dtype, device)?.narrow(0, 0, 0)?.reshape(shape.into())
}

/// As `Tensor::from_vec`, but `values` may be empty.
#[doc(hidden)]
pub fn upload<T: WithDType>(
    values: Vec<T>,
    shape: impl Into<Shape>,
    device: &Device,
) -> Result<Tensor> {
    if values.is_empty() {
        return empty(shape, T::DTYPE, device);
    }
    Tensor::from_vec(values, shape.into(), device)
}

/// How many rows `[columns]`, `[rows, columns]` or `[batch, time, columns]` has, and their columns.
#[inline]
pub(crate) fn rows_and_columns(
    name: &'static str,
    tensor: &Tensor,
) -> std::result::Result<(usize, usize), Error> {
    const EXPECTED: &str = "[columns], [rows, columns] or [batch, time, columns]";
    match *tensor.dims() {
        [columns] => Ok((1, columns)),
        [rows, columns] => Ok((rows, columns)),
        [batch, time, columns] => Ok((batch * time, columns)),
        _ => Err(Error::shape(name, tensor.dims(), EXPECTED.to_owned())),
    }
}

/// Any of those shapes as `[rows, columns]`, which as a rule is a view.
#[doc(hidden)]
pub fn as_matrix(name: &'static str, tensor: &Tensor) -> std::result::Result<Tensor, Error> {
    Ok(match (rows_and_columns(name, tensor)?, tensor.dims()) {
        (_, [_, _]) => tensor.clone(),
        (_, [_, 1, _]) => tensor.squeeze(1)?,
        (_, [1, _, _]) => tensor.squeeze(0)?,
        ((0, columns), _) => empty((0, columns), tensor.dtype(), tensor.device())?,
        (shape, _) => tensor.reshape(shape)?,
    })
}

/// Copies at least one `[columns]` row into a new matrix, which is f32 if their dtypes differ.
pub(crate) fn stack_rows(rows: &[Tensor]) -> Result<Tensor> {
    join_rows(rows)?.reshape((rows.len(), rows[0].dims1()?))
}

/// Copies at least one row into a new tensor, end to end. It is f32 if their dtypes differ.
///
/// `Tensor::cat` would launch a kernel for each row, and would return a single row uncopied.
/// Reading such a view back copies all of its backing storage.
pub(crate) fn join_rows(rows: &[Tensor]) -> Result<Tensor> {
    let is_mixed = rows.iter().any(|row| row.dtype() != rows[0].dtype());
    let dtype = if is_mixed { DType::F32 } else { rows[0].dtype() };
    let length: usize = rows.iter().map(Tensor::elem_count).sum();
    let (joined, mut start) = (Tensor::zeros(length, dtype, rows[0].device())?, 0);
    for row in rows {
        joined.narrow(0, start, row.dims1()?)?.inplace_op2(&row.to_dtype(dtype)?, &Overwrite)?;
        start += row.elem_count();
    }
    Ok(joined)
}

/// Refuses a device whose work is being recorded, and not run.
#[inline]
pub(crate) fn check_not_capturing(device: &Device) -> std::result::Result<(), Error> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => {
            use candle_core::cuda::WrapErr;
            use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
            match device.cuda_stream().capture_status().w()? {
                CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
                _ => Err(Error::Capturing),
            }
        }
        _ => Ok(()),
    }
}

/// Where a tensor's storage starts on its CUDA card.
///
/// Where cudarc orders streams, this makes the tensor's own wait for its last write, and marks all that is
/// queued so far as reading it. So call it again once work that reads it has been queued.
#[cfg(feature = "cuda")]
pub(crate) fn cuda_address(tensor: &Tensor) -> Result<u64> {
    use candle_core::cuda::CudaStorageSlice::{BF16, F16, F32};
    use candle_core::cuda::cudarc::driver::DevicePtr;
    let candle_core::Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else {
        candle_core::bail!("the CUDA kernel needs tensors on CUDA");
    };
    let stream = storage.device.cuda_stream();
    Ok(match &storage.slice {
        F32(values) => values.device_ptr(&stream).0,
        BF16(values) => values.device_ptr(&stream).0,
        F16(values) => values.device_ptr(&stream).0,
        _ => candle_core::bail!("the fused sampler reads only f32, bf16 and f16"),
    })
}

/// Copies a tensor over a contiguous one of the same size.
struct Overwrite;

/// One device's method of [`Overwrite`].
macro_rules! overwrite {
    ($method:ident, $storage:ty) => {
        fn $method(
            &self,
            to: &mut $storage,
            at: &Layout,
            from: &$storage,
            view: &Layout,
        ) -> Result<()> {
            from.copy_strided_src(to, at.start_offset(), view)
        }
    };
}

impl InplaceOp2 for Overwrite {
    fn name(&self) -> &'static str {
        "overwrite"
    }

    overwrite!(cpu_fwd, CpuStorage);
    overwrite!(cuda_fwd, CudaStorage);
    overwrite!(metal_fwd, MetalStorage);
}
