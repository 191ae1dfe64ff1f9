//! Logits on a CUDA card that belong to another library, such as another version of candle.
#![allow(unsafe_code)]

use std::ffi::c_void;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{CUevent_wait_flags, CUstream, CUstreamCaptureStatus};
use candle_core::cuda::cudarc::driver::{CudaEvent, result};
use candle_core::{DType, Device, Tensor};
use sampling_params::require;

use crate::Error;
use crate::device::{check_not_capturing, cuda_address};

/// Rows of logits at a CUDA address. A reference to it goes wherever [`Logits`](crate::Logits) goes,
/// and the kernel reads the rows in place.
///
/// The sampler works on the stream of a candle `Device` of its own. That stream waits for all that is
/// queued on yours when this is made, and yours waits for the sampler's when this is dropped. The host
/// waits for neither.
#[derive(Debug)]
pub struct CudaLogits {
    pub(crate) rows: CudaRows,
    /// Being a pointer, it also keeps this value on its thread.
    stream: CUstream,
    event: CudaEvent,
}

/// Memory that a [`CudaLogits`] vouches for.
#[derive(Debug)]
pub(crate) struct CudaRows {
    pub(crate) device: Device,
    address: u64,
    pub(crate) dtype: DType,
    pub(crate) shape: (usize, usize),
    row_stride: usize,
}

impl CudaLogits {
    /// `shape` is (rows, columns). A row's logits lie side by side, and each row starts `row_stride`
    /// logits after the one before it. `stream` is the `CUstream` on which they are written, and `device`
    /// is this crate's candle device for the same card, which you make once.
    ///
    /// # Errors
    ///
    /// `device` is not a CUDA device, `dtype` is not f32, bf16 or f16, `address` is 0 or not a multiple of
    /// a logit's size, the rows would not fit in memory, either stream is capturing a graph, or CUDA fails.
    ///
    /// # Safety
    ///
    /// - `stream` is valid, and it and the rows belong to the primary context of `device`'s card.
    /// - Every row is allocated, and is written only by work that is already queued on `stream`.
    /// - Until this value is dropped, both stay valid, and the rows are neither freed nor written.
    ///   After that, they are freed or written only in the order of `stream`.
    /// - It is sampled on the thread that made it, as candle's device has a stream for each thread.
    pub unsafe fn new(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: (usize, usize),
        row_stride: usize,
        stream: *mut c_void,
    ) -> Result<Self, Error> {
        Error::check_logits_dtype(dtype)?;
        let size = dtype.size_in_bytes();
        let (is_aligned, shown) =
            (address != 0 && address.is_multiple_of(size as u64), format_args!("{address:#x}"));
        require!(is_aligned, "the logits' address", shown, "a multiple of {size} above 0");
        let logits = shape.0.checked_mul(row_stride).and_then(|logits| logits.checked_add(shape.1));
        let end = logits.and_then(|logits| address.checked_add(logits.checked_mul(size)? as u64));
        require!(
            end.is_some(),
            "row_stride",
            row_stride,
            "small enough for {} row(s) to have addresses",
            shape.0
        );

        let (own, stream): (_, CUstream) = (device.as_cuda_device()?.cuda_stream(), stream.cast());
        // This also makes the card's context current, for the calls below.
        check_not_capturing(device)?;
        // SAFETY: the caller vouches for the stream.
        if unsafe { result::stream::is_capturing(stream) }.w()?
            != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
        {
            return Err(Error::Capturing);
        }
        let event = own.context().new_event(None).w()?;
        // SAFETY: the event is of the stream's context.
        unsafe { result::event::record(event.cu_event(), stream) }.w()?;
        own.wait(&event).w()?;
        Ok(Self {
            rows: CudaRows { device: device.clone(), address, dtype, shape, row_stride },
            stream,
            event,
        })
    }
}

impl Drop for CudaLogits {
    fn drop(&mut self) {
        let Device::Cuda(device) = &self.rows.device else { return };
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // If this fails, so has the card, and it reads no more.
        let _ = self.event.record(&device.cuda_stream()).and_then(|()| {
            // SAFETY: the stream is valid until now.
            unsafe { result::stream::wait_event(self.stream, self.event.cu_event(), flags) }
        });
    }
}

impl CudaRows {
    pub(crate) fn address_of(&self, row: usize) -> u64 {
        assert!(row < self.shape.0, "the number of rows has been checked");
        self.address + (row * self.row_stride * self.dtype.size_in_bytes()) as u64
    }

    /// The first `columns` logits of some rows, as a matrix.
    pub(crate) fn copy(&self, rows: &[usize], columns: usize) -> candle_core::Result<Tensor> {
        let columns = columns.min(self.shape.1);
        let matrix = Tensor::zeros((rows.len(), columns), self.dtype, &self.device)?;
        let (start, bytes) = (cuda_address(&matrix)?, columns * self.dtype.size_in_bytes());
        let stream = self.device.as_cuda_device()?.cuda_stream();
        for (place, &row) in rows.iter().enumerate() {
            let to = start + (place * bytes) as u64;
            // SAFETY: the row is inside what the caller vouched for, and its copy inside the new matrix.
            unsafe {
                result::memcpy_dtod_async(to, self.address_of(row), bytes, stream.cu_stream())
            }
            .w()?;
        }
        Ok(matrix)
    }
}
