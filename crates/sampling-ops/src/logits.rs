//! The forms in which a caller can hand over logits.

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use half::{bf16, f16};

use crate::device::{check_not_capturing, rows_and_columns, stack_rows};
#[cfg(feature = "cuda")]
use crate::foreign::{CudaLogits, CudaRows};
use crate::head::{ComputedRows, HeadRows};
use crate::simd::Source;
use crate::{Error, Head};

/// Borrowed rows of logits. Columns past the vocabulary are padding, and are never read.
///
/// | from | rows |
/// |---|---|
/// | `&Tensor` | `[vocab]`, `[rows, vocab]`, or `[batch, time, vocab]` read as `[batch × time, vocab]` |
/// | `&[Tensor]` | one tensor for each row, of any shape whose other dimensions are 1 |
/// | [`f32`](Self::f32), [`bf16`](Self::bf16), [`f16`](Self::f16) | plain memory, for a runner on another version of candle, or none |
/// | [`Head::logits`] | one for each hidden state, computed only as far as they are needed |
/// | `&CudaLogits`, with the `cuda` feature | plain memory on a CUDA card |
#[derive(Clone, Copy, Debug)]
pub struct Logits<'a> {
    form: Form<'a>,
    /// The number of rows. It is 0 until the logits have been [checked](Self::checked).
    rows: usize,
    /// The width of a row without its padding. It is 0 until the logits have been
    /// [checked](Self::checked).
    vocab_size: usize,
}

/// What the caller handed over.
#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Tensor(&'a Tensor),
    /// One tensor for each row.
    List(&'a [Tensor]),
    /// Plain memory, and the number of values from the start of one row to the start of the next.
    Slice(Source<'a>, usize),
    /// Hidden states, with the head that has yet to turn them into logits.
    Head(HeadRows<'a>),
    #[cfg(feature = "cuda")]
    Cuda(&'a CudaRows),
}

/// Where a kernel can read a row in place.
#[derive(Clone)]
pub(crate) struct Site {
    /// The tensor whose storage holds the row. It is `None` for CUDA memory that candle does not
    /// own.
    pub(crate) tensor: Option<Tensor>,
    /// The row's offset in the tensor's storage, in bytes. Without a tensor, it is a CUDA address.
    pub(crate) bytes: u64,
    pub(crate) dtype: DType,
}

impl Site {
    /// Returns the site of a row that starts at index `element` of a tensor's storage.
    pub(crate) fn inside(tensor: &Tensor, element: usize) -> Self {
        let dtype = tensor.dtype();
        let bytes = (element * dtype.size_in_bytes()) as u64;
        Self { tensor: Some(tensor.clone()), bytes, dtype }
    }
}

#[cfg(feature = "cuda")]
impl<'a> From<&'a CudaLogits> for Logits<'a> {
    fn from(logits: &'a CudaLogits) -> Self {
        Self::new(Form::Cuda(&logits.rows))
    }
}

impl<'a> From<&'a Tensor> for Logits<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::new(Form::Tensor(tensor))
    }
}

impl<'a> From<&'a [Tensor]> for Logits<'a> {
    fn from(rows: &'a [Tensor]) -> Self {
        Self::new(Form::List(rows))
    }
}

impl<'a> From<&'a Vec<Tensor>> for Logits<'a> {
    fn from(rows: &'a Vec<Tensor>) -> Self {
        Self::new(Form::List(rows))
    }
}

impl Head {
    /// Returns the logits of `[width]`, `[rows, width]` or `[batch, time, width]` hidden states.
    /// Nothing is computed until they are sampled from. A state with a NaN fails its own row.
    ///
    /// # Errors
    ///
    /// Fails if `hidden` has another shape, has another width or device than the head's weights, or
    /// has a dtype that is neither the weights' nor f32.
    pub fn logits<'a>(&'a self, hidden: &'a Tensor) -> Result<Logits<'a>, Error> {
        self.check(hidden)?;
        Ok(Logits::new(Form::Head(HeadRows { head: self, hidden, computed: None })))
    }
}

impl<'a> Logits<'a> {
    /// Borrows rows of f32 logits that start every `row_stride` values. The last row needs no
    /// padding.
    pub fn f32(values: &'a [f32], row_stride: usize) -> Self {
        Self::new(Form::Slice(Source::F32(values), row_stride))
    }

    /// Borrows rows of bf16 logits that start every `row_stride` values. The last row needs no
    /// padding.
    pub fn bf16(values: &'a [bf16], row_stride: usize) -> Self {
        Self::new(Form::Slice(Source::Bf16(values), row_stride))
    }

    /// Borrows rows of f16 logits that start every `row_stride` values. The last row needs no
    /// padding.
    pub fn f16(values: &'a [f16], row_stride: usize) -> Self {
        Self::new(Form::Slice(Source::F16(values), row_stride))
    }

    fn new(form: Form<'a>) -> Self {
        Self { form, rows: 0, vocab_size: 0 }
    }
}

#[doc(hidden)]
impl<'a> Logits<'a> {
    /// Checks the shape, the dtype and the device. In the logits that it returns, a row ends with
    /// the vocabulary.
    ///
    /// # Errors
    ///
    /// Fails if a tensor has the wrong shape or dtype, if a row is narrower than `vocab_size`, if
    /// listed rows are on different devices, or if the logits' CUDA stream is capturing a graph.
    pub fn checked(self, vocab_size: usize) -> Result<Self, Error> {
        let rows = match self.form {
            Form::Tensor(tensor) => check_tensor("logits", tensor, vocab_size)?,
            Form::List(rows) => check_list(rows, vocab_size)?,
            Form::Head(HeadRows { head, hidden, .. }) => {
                check_width(head.columns(), vocab_size)?;
                let (rows, _) = rows_and_columns("hidden", hidden)?;
                rows
            }
            Form::Slice(values, stride) => check_slice(values.len(), stride, vocab_size)?,
            #[cfg(feature = "cuda")]
            Form::Cuda(&CudaRows { shape: (rows, columns), .. }) => {
                if columns < vocab_size {
                    return Err(Error::TooFewColumns { columns, vocab_size });
                }
                rows
            }
        };
        check_not_capturing(self.device())?;
        Ok(Self { rows, vocab_size, ..self })
    }

    /// Returns the number of rows, which is 0 until the logits have been [checked](Self::checked).
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Returns the vocabulary size that the logits were [checked](Self::checked) against, or 0
    /// before that.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of a row, with its padding.
    pub fn columns(&self) -> usize {
        match self.form {
            Form::Tensor(tensor) | Form::List([tensor, ..]) => {
                tensor.dims().last().copied().unwrap_or(0)
            }
            Form::List([]) => self.vocab_size,
            Form::Slice(_, stride) => stride,
            Form::Head(rows) => rows.head.columns(),
            #[cfg(feature = "cuda")]
            Form::Cuda(rows) => rows.shape.1,
        }
    }

    /// Whether the logits are a head's, and so have yet to be computed.
    pub fn is_of_head(&self) -> bool {
        self.as_head().is_some()
    }

    #[inline]
    pub(crate) fn as_head(&self) -> Option<HeadRows<'a>> {
        if let Form::Head(rows) = self.form { Some(rows) } else { None }
    }

    /// Has a head's logits keep each row that they compute in `computed`, so that no row is
    /// computed twice. Logits of any other form are returned as they are.
    #[inline]
    #[must_use]
    pub fn kept_in(mut self, computed: &'a ComputedRows) -> Self {
        if let Form::Head(rows) = &mut self.form {
            rows.computed = Some(computed);
        }
        self
    }

    /// Returns the device that holds the logits. Plain memory and an empty list are on the CPU.
    pub fn device(&self) -> &'a Device {
        match self.form {
            Form::Tensor(tensor) | Form::List([tensor, ..]) => tensor.device(),
            Form::Head(rows) => rows.hidden.device(),
            #[cfg(feature = "cuda")]
            Form::Cuda(rows) => &rows.device,
            _ => &Device::Cpu,
        }
    }

    /// Copies `rows`, which must not be empty, into an f32 matrix on `device`.
    ///
    /// # Errors
    ///
    /// Fails if a device cannot compute or copy the rows.
    pub fn gather(&self, rows: &[usize], device: &Device) -> candle_core::Result<Tensor> {
        self.copy(rows)?.to_device(device)?.to_dtype(DType::F32)
    }

    /// Copies `rows`, which must not be empty, into a matrix on their own device. If the rows share
    /// a dtype, the copy of a tensor's rows keeps it.
    pub(crate) fn copy(&self, rows: &[usize]) -> candle_core::Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(foreign) = self.form {
            return foreign.copy(rows, self.vocab_size);
        }
        if let Form::Head(head_rows) = self.form {
            return head_rows.whole(rows, self.vocab_size);
        }
        let vectors: Vec<Tensor> =
            rows.iter().map(|&row| self.row_as_tensor(row)).collect::<Result<_, _>>()?;
        stack_rows(&vectors)
    }

    /// Returns one row as a `[vocab]` tensor. A row of a tensor gives a view, and a row of plain
    /// memory gives an f32 copy.
    fn row_as_tensor(&self, row: usize) -> candle_core::Result<Tensor> {
        let Some((tensor, indices)) = self.locate(row) else {
            let widen = |row: Source<'_>| (0..row.len() as u32).map(|id| row.get(id)).collect();
            return Tensor::new(self.with_row::<Vec<f32>>(row, widen), &Device::Cpu);
        };
        let mut view = tensor.clone();
        for &index in &indices[..tensor.rank() - 1] {
            view = view.narrow(0, index, 1)?.squeeze(0)?;
        }
        view.narrow(0, 0, self.vocab_size)
    }

    /// Whether each row's logits lie side by side, so that a kernel can read them in place.
    pub(crate) fn is_dense(&self) -> bool {
        let is_dense = |tensor: &Tensor| tensor.stride().last() == Some(&1);
        match self.form {
            Form::Tensor(tensor) => is_dense(tensor),
            Form::List(rows) => rows.iter().all(is_dense),
            Form::Head(..) => false,
            _ => true,
        }
    }

    /// Whether a GPU kernel can read every row in place. `reads_anywhere` says whether the kernel
    /// takes each row by its address, as only CUDA's does. Any other kernel needs all the rows in
    /// one tensor.
    pub(crate) fn can_stay(&self, reads_anywhere: bool) -> bool {
        match self.form {
            Form::Slice(..) => false,
            Form::Tensor(_) => self.is_dense(),
            _ => reads_anywhere && self.is_dense(),
        }
    }

    /// Returns where a kernel can read a row. The logits must be ones that [can
    /// stay](Self::can_stay).
    pub(crate) fn site(&self, row: usize) -> Site {
        match (self.form, self.locate(row)) {
            (_, Some((tensor, _))) => Site::inside(tensor, self.offset(row)),
            #[cfg(feature = "cuda")]
            (Form::Cuda(rows), _) => {
                Site { tensor: None, bytes: rows.address_of(row), dtype: rows.dtype }
            }
            _ => unreachable!("plain memory is copied first"),
        }
    }

    /// Returns the index at which a row starts in its tensor's storage, or 0 if the row is in no
    /// tensor.
    #[inline]
    fn offset(&self, row: usize) -> usize {
        let Some((tensor, [outer, inner])) = self.locate(row) else { return 0 };
        let strides = tensor.stride();
        tensor.layout().start_offset() + outer * strides[0] + inner * strides.get(1).unwrap_or(&0)
    }

    /// Lends a row to `read`, without its padding. The logits must be [dense](Self::is_dense) and
    /// on the CPU.
    #[inline]
    pub(crate) fn with_row<T>(&self, row: usize, read: impl FnOnce(Source<'_>) -> T) -> T {
        let storage = self.locate(row).map(|(tensor, _)| tensor.storage_and_layout().0);
        let (values, start) = match (self.form, storage.as_deref(), self.offset(row)) {
            (Form::Slice(values, stride), ..) => (values, row * stride),
            (_, Some(Storage::Cpu(CpuStorage::F32(values))), at) => (Source::F32(values), at),
            (_, Some(Storage::Cpu(CpuStorage::BF16(values))), at) => (Source::Bf16(values), at),
            (_, Some(Storage::Cpu(CpuStorage::F16(values))), at) => (Source::F16(values), at),
            _ => unreachable!("the dtype and the device have been checked"),
        };
        read(values.slice(start..start + self.vocab_size))
    }

    /// Returns the tensor that holds a row, and the row's indices in the dimensions before the
    /// last. An index for which the tensor has no dimension is 0. It returns `None` if the row is
    /// in no tensor.
    fn locate(&self, row: usize) -> Option<(&'a Tensor, [usize; 2])> {
        match self.form {
            Form::Tensor(tensor) => Some(match *tensor.dims() {
                [_, time, _] => (tensor, [row / time, row % time]),
                _ => (tensor, [row, 0]),
            }),
            Form::List(rows) => Some((&rows[row], [0, 0])),
            _ => None,
        }
    }
}

/// Refuses rows that are narrower than the vocabulary.
fn check_width(columns: usize, vocab_size: usize) -> Result<(), Error> {
    if columns < vocab_size {
        return Err(Error::TooFewColumns { columns, vocab_size });
    }
    Ok(())
}

/// Checks the shape and the dtype of a tensor of logits, and returns its number of rows. Errors call
/// the tensor `name`.
fn check_tensor(name: &'static str, tensor: &Tensor, vocab_size: usize) -> Result<usize, Error> {
    let (rows, columns) = rows_and_columns(name, tensor)?;
    Error::check_logits_dtype(tensor.dtype())?;
    check_width(columns, vocab_size)?;
    Ok(rows)
}

/// Checks that each tensor is one row of logits on the first one's device, and returns the number
/// of rows.
fn check_list(rows: &[Tensor], vocab_size: usize) -> Result<usize, Error> {
    const NAME: &str = "a listed row of logits";
    for row in rows {
        if check_tensor(NAME, row, vocab_size)? != 1 {
            return Err(Error::shape(NAME, row.dims(), "one row".to_owned()));
        }
        let device = rows[0].device();
        if !row.device().same_device(device) {
            let lhs = device.location();
            let rhs = row.device().location();
            return Err(
                candle_core::Error::DeviceMismatchBinaryOp { lhs, rhs, op: "sample" }.into()
            );
        }
    }
    Ok(rows.len())
}

/// Checks `len` values of plain memory whose rows start every `stride` values, and returns the
/// number of rows.
fn check_slice(len: usize, stride: usize, vocab_size: usize) -> Result<usize, Error> {
    // The last row needs no padding, so it can be the narrowest.
    let short_last_row = len.checked_rem(stride).filter(|&rest| rest > 0);
    let columns = short_last_row.unwrap_or(stride);
    // A stride of 0 is refused whatever the vocabulary is, because it would divide by 0 below.
    if columns < vocab_size.max(1) {
        return Err(Error::TooFewColumns { columns, vocab_size });
    }
    Ok(len.div_ceil(stride))
}
