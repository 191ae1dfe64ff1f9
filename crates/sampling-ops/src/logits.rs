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
/// | `&CudaLogits`, with the `cuda` feature | the same, for memory on a CUDA card |
#[derive(Clone, Copy, Debug)]
pub struct Logits<'a> {
    form: Form<'a>,
    /// Both are 0 until the logits have been [checked](Self::checked).
    rows: usize,
    vocab_size: usize,
}

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    Tensor(&'a Tensor),
    List(&'a [Tensor]),
    Slice(Source<'a>, usize),
    Head(HeadRows<'a>),
    #[cfg(feature = "cuda")]
    Cuda(&'a CudaRows),
}

/// Where a kernel can read a row in place.
#[derive(Clone)]
pub(crate) struct Site {
    /// The tensor whose storage holds it. Without one, `bytes` is a CUDA address.
    pub(crate) tensor: Option<Tensor>,
    pub(crate) bytes: u64,
    pub(crate) dtype: DType,
}

impl Site {
    /// The place of this element of a tensor's storage.
    pub(crate) fn inside(tensor: &Tensor, element: usize) -> Self {
        let (bytes, dtype) = ((element * tensor.dtype().size_in_bytes()) as u64, tensor.dtype());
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
    /// The logits of `[width]`, `[rows, width]` or `[batch, time, width]` hidden states. Nothing is
    /// computed until they are sampled from. A state with a NaN fails its own row.
    ///
    /// # Errors
    ///
    /// The states have another width or device than the weights, or are neither of their dtype nor f32.
    pub fn logits<'a>(&'a self, hidden: &'a Tensor) -> Result<Logits<'a>, Error> {
        self.check(hidden)?;
        Ok(Logits::new(Form::Head(HeadRows { head: self, hidden, computed: None })))
    }
}

impl<'a> Logits<'a> {
    /// Rows that start every `row_stride` values. The last needs no padding.
    pub fn f32(values: &'a [f32], row_stride: usize) -> Self {
        Self::new(Form::Slice(Source::F32(values), row_stride))
    }

    /// As [`f32`](Self::f32).
    pub fn bf16(values: &'a [bf16], row_stride: usize) -> Self {
        Self::new(Form::Slice(Source::Bf16(values), row_stride))
    }

    /// As [`f32`](Self::f32).
    pub fn f16(values: &'a [f16], row_stride: usize) -> Self {
        Self::new(Form::Slice(Source::F16(values), row_stride))
    }

    fn new(form: Form<'a>) -> Self {
        Self { form, rows: 0, vocab_size: 0 }
    }
}

#[doc(hidden)]
impl<'a> Logits<'a> {
    /// Checks the shape, the dtype and the device. From here on, a row ends with the vocabulary.
    pub fn checked(self, vocab_size: usize) -> Result<Self, Error> {
        let check = |name: &'static str, tensor: &Tensor| {
            let (rows, columns) = rows_and_columns(name, tensor)?;
            Error::check_logits_dtype(tensor.dtype())?;
            if columns < vocab_size {
                Err(Error::TooFewColumns { columns, vocab_size })
            } else {
                Ok(rows)
            }
        };
        let rows = match self.form {
            Form::Tensor(tensor) => check("logits", tensor)?,
            Form::List(rows) => {
                const NAME: &str = "a listed row of logits";
                for row in rows {
                    if check(NAME, row)? != 1 {
                        return Err(Error::shape(NAME, row.dims(), "one row".to_owned()));
                    }
                    if !row.device().same_device(self.device()) {
                        let (lhs, rhs) = (self.device().location(), row.device().location());
                        Err(candle_core::Error::DeviceMismatchBinaryOp { lhs, rhs, op: "sample" })?;
                    }
                }
                rows.len()
            }
            Form::Head(HeadRows { head, hidden, .. }) => match head.columns() {
                columns if columns < vocab_size => {
                    return Err(Error::TooFewColumns { columns, vocab_size });
                }
                _ => rows_and_columns("hidden", hidden)?.0,
            },
            Form::Slice(values, stride) => {
                let last = values.len().checked_rem(stride).filter(|&rest| rest > 0);
                let columns = last.unwrap_or(stride);
                if columns < vocab_size.max(1) {
                    return Err(Error::TooFewColumns { columns, vocab_size });
                }
                values.len().div_ceil(stride)
            }
            #[cfg(feature = "cuda")]
            Form::Cuda(&CudaRows { shape: (rows, columns), .. }) => match columns < vocab_size {
                true => return Err(Error::TooFewColumns { columns, vocab_size }),
                false => rows,
            },
        };
        check_not_capturing(self.device())?;
        Ok(Self { rows, vocab_size, ..self })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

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

    /// The same logits. If they are a head's, each row that is computed is kept in `computed`, and is not computed again.
    #[inline]
    #[must_use]
    pub fn kept_in(mut self, computed: &'a ComputedRows) -> Self {
        if let Form::Head(rows) = &mut self.form {
            rows.computed = Some(computed);
        }
        self
    }

    pub fn device(&self) -> &'a Device {
        match self.form {
            Form::Tensor(tensor) | Form::List([tensor, ..]) => tensor.device(),
            Form::Head(rows) => rows.hidden.device(),
            #[cfg(feature = "cuda")]
            Form::Cuda(rows) => &rows.device,
            _ => &Device::Cpu,
        }
    }

    /// An f32 copy of at least one row, as a matrix on `device`.
    pub fn gather(&self, rows: &[usize], device: &Device) -> candle_core::Result<Tensor> {
        self.copy(rows)?.to_device(device)?.to_dtype(DType::F32)
    }

    /// A copy of at least one row, as a matrix on their device. It keeps a dtype that they share.
    pub(crate) fn copy(&self, rows: &[usize]) -> candle_core::Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Form::Cuda(foreign) = self.form {
            return foreign.copy(rows, self.vocab_size);
        }
        if let Form::Head(head_rows) = self.form {
            return head_rows.whole(rows, self.vocab_size);
        }
        let view = |&row: &usize| {
            let Some((tensor, indices)) = self.locate(row) else {
                let values =
                    |row: Source<'_>| (0..row.len() as u32).map(|id| row.get(id)).collect();
                return Tensor::new(self.with_row::<Vec<f32>>(row, values), &Device::Cpu);
            };
            let pick = |view: Tensor, &index: &usize| view.narrow(0, index, 1)?.squeeze(0);
            let view = indices[..tensor.rank() - 1].iter().try_fold(tensor.clone(), pick)?;
            view.narrow(0, 0, self.vocab_size)
        };
        stack_rows(&rows.iter().map(view).collect::<Result<Vec<_>, _>>()?)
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

    /// Whether a GPU kernel can read every row in place. Only CUDA's `reads_anywhere`; the others read one tensor.
    pub(crate) fn can_stay(&self, reads_anywhere: bool) -> bool {
        match self.form {
            Form::Slice(..) => false,
            Form::Tensor(_) => self.is_dense(),
            _ => reads_anywhere && self.is_dense(),
        }
    }

    /// Where a row is, of logits that [can stay](Self::can_stay).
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

    /// Where a row starts in its storage.
    #[inline]
    fn offset(&self, row: usize) -> usize {
        let Some((tensor, [outer, inner])) = self.locate(row) else { return 0 };
        let strides = tensor.stride();
        tensor.layout().start_offset() + outer * strides[0] + inner * strides.get(1).unwrap_or(&0)
    }

    /// Lends a row of logits that are [dense](Self::is_dense) and on the CPU.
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

    /// The tensor that holds a row, and the row's indices in the dimensions before the last.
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
