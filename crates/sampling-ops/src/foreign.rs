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

/// Rows of logits at a CUDA address. A `&CudaLogits` is accepted wherever [`Logits`](crate::Logits)
/// is, and the kernel reads the rows in place.
///
/// The sampler works on the stream of a candle `Device` of its own. When a `CudaLogits` is made,
/// the sampler's stream waits for all that is queued on your stream. When it is dropped, your
/// stream waits for the sampler's. The host waits for neither.
#[derive(Debug)]
pub struct CudaLogits {
    pub(crate) rows: CudaRows,
    /// The caller's stream. It is a raw pointer, which also keeps `CudaLogits` from being sent to
    /// another thread.
    stream: CUstream,
    /// The event by which each of the two streams waits for the other.
    event: CudaEvent,
}

/// The memory of a [`CudaLogits`]. The caller of [`CudaLogits::new`] has promised that it is valid.
#[derive(Debug)]
pub(crate) struct CudaRows {
    pub(crate) device: Device,
    /// The CUDA address of the first row.
    address: u64,
    pub(crate) dtype: DType,
    /// The number of rows, and the number of columns.
    pub(crate) shape: (usize, usize),
    /// The distance from the start of one row to the start of the next, in logits.
    row_stride: usize,
}

impl CudaLogits {
    /// Wraps the rows of logits that start at `address`, without copying them.
    ///
    /// `shape` is (rows, columns). A row's logits lie side by side, and each row starts
    /// `row_stride` logits after the one before it. `stream` is the `CUstream` on which the rows are
    /// written. `device` is this crate's candle device for the same card, which you make once.
    ///
    /// # Errors
    ///
    /// - `device` is not a CUDA device.
    /// - `dtype` is not f32, bf16 or f16.
    /// - `address` is 0, or is not a multiple of a logit's size.
    /// - The rows would end past the last address.
    /// - `stream` or the stream of `device` is capturing a graph.
    /// - A call to CUDA fails.
    ///
    /// # Safety
    ///
    /// - `stream` is valid, and it and the rows belong to the primary context of `device`'s card.
    /// - Every row is allocated, and is written only by work that is already queued on `stream`.
    /// - Until this value is dropped, both stay valid, and the rows are neither freed nor written.
    ///   After that, they are freed or written only in the order of `stream`.
    /// - This value is sampled on the thread that made it, as candle's device has a stream for each thread.
    pub unsafe fn new(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: (usize, usize),
        row_stride: usize,
        stream: *mut c_void,
    ) -> Result<Self, Error> {
        Error::check_logits_dtype(dtype)?;
        check_addresses(address, dtype, shape, row_stride)?;

        let own_stream = device.as_cuda_device()?.cuda_stream();
        let stream: CUstream = stream.cast();
        // This check also makes the card's context current, which the calls below need.
        check_not_capturing(device)?;
        // SAFETY: the caller promises that the stream is valid.
        let status = unsafe { result::stream::is_capturing(stream) }.w()?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::Capturing);
        }
        let event = own_stream.context().new_event(None).w()?;
        // SAFETY: the caller promises that the stream is valid and belongs to the card's primary
        // context, in which the event was just made.
        unsafe { result::event::record(event.cu_event(), stream) }.w()?;
        own_stream.wait(&event).w()?;
        Ok(Self {
            rows: CudaRows { device: device.clone(), address, dtype, shape, row_stride },
            stream,
            event,
        })
    }
}

/// Checks that `address` is aligned and not null, and that no row's address overflows.
fn check_addresses(
    address: u64,
    dtype: DType,
    (rows, columns): (usize, usize),
    row_stride: usize,
) -> Result<(), Error> {
    let size = dtype.size_in_bytes();
    let is_aligned = address != 0 && address.is_multiple_of(size as u64);
    let shown = format_args!("{address:#x}");
    require!(is_aligned, "the logits' address", shown, "a multiple of {size} above 0");

    let logits = rows.checked_mul(row_stride).and_then(|logits| logits.checked_add(columns));
    let bytes = logits.and_then(|logits| logits.checked_mul(size));
    let end = bytes.and_then(|bytes| address.checked_add(bytes as u64));
    require!(
        end.is_some(),
        "row_stride",
        row_stride,
        "small enough for {rows} row(s) to have addresses"
    );
    Ok(())
}

impl Drop for CudaLogits {
    /// Makes the caller's stream wait until the sampler has finished reading the rows.
    fn drop(&mut self) {
        let Device::Cuda(device) = &self.rows.device else { return };
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // Errors are ignored: if either call fails, the card has failed, and it reads no more.
        if self.event.record(&device.cuda_stream()).is_ok() {
            // SAFETY: the caller of `new` promised that the stream is valid until this drop.
            let _ =
                unsafe { result::stream::wait_event(self.stream, self.event.cu_event(), flags) };
        }
    }
}

impl CudaRows {
    /// Returns the CUDA address of a row's first logit. It panics if there is no such row.
    pub(crate) fn address_of(&self, row: usize) -> u64 {
        assert!(row < self.shape.0, "the number of rows has been checked");
        self.address + (row * self.row_stride * self.dtype.size_in_bytes()) as u64
    }

    /// Copies the first `columns` logits of each of `rows` into a new matrix on the same card.
    pub(crate) fn copy(&self, rows: &[usize], columns: usize) -> candle_core::Result<Tensor> {
        let columns = columns.min(self.shape.1);
        let matrix = Tensor::zeros((rows.len(), columns), self.dtype, &self.device)?;
        let start = cuda_address(&matrix)?;
        let bytes = columns * self.dtype.size_in_bytes();
        let stream = self.device.as_cuda_device()?.cuda_stream();
        for (place, &row) in rows.iter().enumerate() {
            let to = start + (place * bytes) as u64;
            // SAFETY: the row is inside the memory that the caller of `CudaLogits::new` promised to
            // keep valid, and its copy is inside the new matrix.
            unsafe {
                result::memcpy_dtod_async(to, self.address_of(row), bytes, stream.cu_stream())
            }
            .w()?;
        }
        Ok(matrix)
    }
}
