//! Making and copying tensors in ways that work on every device.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use crate::Error;

/// Makes a tensor with no elements. A GPU cannot allocate zero bytes, so the tensor is an empty
/// view of one element.
///
/// # Errors
///
/// Fails if `shape` has any elements, or if the device cannot allocate.
#[doc(hidden)]
pub fn empty(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::zeros(1, dtype, device)?.narrow(0, 0, 0)?.reshape(shape.into())
}

/// Makes a tensor of `values` on `device`. Unlike `Tensor::from_vec`, it accepts an empty vector on
/// a GPU.
///
/// # Errors
///
/// Fails if candle cannot make a tensor of this shape from `values` on `device`.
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

/// Counts the rows and the columns of a tensor whose shape is `[columns]`, `[rows, columns]` or
/// `[batch, time, columns]`. Any other shape gives an error that calls the tensor `name`.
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

/// Reshapes a `[columns]`, `[rows, columns]` or `[batch, time, columns]` tensor to
/// `[rows, columns]`. The result is a view, unless the tensor is not contiguous and has to be
/// reshaped.
///
/// # Errors
///
/// Fails if the tensor has any other number of dimensions, with a message that calls it `name`, or
/// if the device cannot copy it.
#[doc(hidden)]
pub fn as_matrix(name: &'static str, tensor: &Tensor) -> std::result::Result<Tensor, Error> {
    let (rows, columns) = rows_and_columns(name, tensor)?;
    Ok(match tensor.dims() {
        [_, _] => tensor.clone(),
        // `squeeze` gives a view whatever the strides are, where `reshape` might copy.
        [_, 1, _] => tensor.squeeze(1)?,
        [1, _, _] => tensor.squeeze(0)?,
        [0, _, _] | [_, 0, _] => empty((0, columns), tensor.dtype(), tensor.device())?,
        _ => tensor.reshape((rows, columns))?,
    })
}

/// Copies `[columns]` rows into a new matrix, which is f32 if their dtypes differ. `rows` must not
/// be empty.
pub(crate) fn stack_rows(rows: &[Tensor]) -> Result<Tensor> {
    join_rows(rows)?.reshape((rows.len(), rows[0].dims1()?))
}

/// Copies rows into a new tensor, end to end. The tensor is f32 if their dtypes differ. `rows` must
/// not be empty.
///
/// `Tensor::cat` would return a single row uncopied, and reading such a view back copies all of its
/// backing storage.
pub(crate) fn join_rows(rows: &[Tensor]) -> Result<Tensor> {
    let is_mixed = rows.iter().any(|row| row.dtype() != rows[0].dtype());
    let dtype = if is_mixed { DType::F32 } else { rows[0].dtype() };
    let length: usize = rows.iter().map(Tensor::elem_count).sum();
    let joined = Tensor::zeros(length, dtype, rows[0].device())?;
    let mut start = 0;
    for row in rows {
        copy_into(&joined, start, &row.to_dtype(dtype)?)?;
        start += row.elem_count();
    }
    Ok(joined)
}

/// Copies a row over the elements of `target` from `start` on.
///
/// candle's `copy_strided_src` would do so with no kernel, but on CUDA in 0.11.0 it copies to the end of the storage.
fn copy_into(target: &Tensor, start: usize, row: &Tensor) -> Result<()> {
    target.slice_set(&row.contiguous()?, 0, start)
}

/// Refuses a CUDA device whose stream is capturing a graph. Work on such a stream is only recorded,
/// so there would be no result to read back.
#[inline]
pub(crate) fn check_not_capturing(device: &Device) -> std::result::Result<(), Error> {
    if is_capturing(device)? { Err(Error::Capturing) } else { Ok(()) }
}

/// Whether `device` is a CUDA device whose stream is capturing a graph.
#[inline]
pub(crate) fn is_capturing(device: &Device) -> Result<bool> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => {
            use candle_core::cuda::WrapErr;
            use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
            let status = device.cuda_stream().capture_status().w()?;
            Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
        }
        _ => Ok(false),
    }
}

/// Returns the address at which a tensor's storage starts on its CUDA card.
///
/// When cudarc is managing the order between streams, this call also makes the tensor's stream wait
/// for the last write to the tensor, and marks all the work queued so far as reading it. So call it
/// again once work that reads the tensor has been queued.
#[cfg(feature = "cuda")]
pub(crate) fn cuda_address(tensor: &Tensor) -> Result<u64> {
    use candle_core::cuda::CudaStorageSlice::{BF16, F16, F32, I64, U8, U32};
    use candle_core::cuda::cudarc::driver::DevicePtr;
    let candle_core::Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else {
        candle_core::bail!("the CUDA kernel needs tensors on CUDA");
    };
    let stream = storage.device.cuda_stream();
    Ok(match &storage.slice {
        F32(values) => values.device_ptr(&stream).0,
        BF16(values) => values.device_ptr(&stream).0,
        F16(values) => values.device_ptr(&stream).0,
        U8(values) => values.device_ptr(&stream).0,
        U32(values) => values.device_ptr(&stream).0,
        I64(values) => values.device_ptr(&stream).0,
        _ => candle_core::bail!("the CUDA kernel cannot read {:?}", tensor.dtype()),
    })
}

/// Copies a vector into `target`, which must be as long, and returns that. Without a target, it returns
/// the vector itself.
pub(crate) fn moved_into(vector: Tensor, target: Option<&Tensor>) -> Result<Tensor> {
    let Some(target) = target.filter(|_| vector.elem_count() > 0) else { return Ok(vector) };
    target.slice_set(&vector, 0, 0)?;
    Ok(target.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_that_is_copied_into_a_tensor_leaves_the_rest_of_it_alone() {
        let device = crate::test_device();
        let source = Tensor::new(&[[1f32, 2.0], [3.0, 4.0], [5.0, 6.0]], &device).unwrap();
        let target = Tensor::zeros(6, DType::F32, &device).unwrap();
        // Both storages go on after the row, so a copy that ran to their ends would show.
        copy_into(&target, 1, &source.get(0).unwrap()).unwrap();
        assert_eq!(target.to_vec1::<f32>().unwrap(), [0.0, 1.0, 2.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn rows_of_any_stride_and_dtype_are_joined_in_order() {
        let source = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &crate::test_device()).unwrap();
        let strided = source.t().unwrap().get(1).unwrap();
        let half = source.get(1).unwrap().to_dtype(DType::F16).unwrap();
        let joined = join_rows(&[source.get(0).unwrap(), strided, half]).unwrap();
        assert_eq!(joined.to_vec1::<f32>().unwrap(), [1.0, 2.0, 2.0, 4.0, 3.0, 4.0]);
    }
}
