//! The LM-head product: a few of a head's true logits, or whole rows of them.

use candle_core::{DType, Device, Result, Tensor};
use fearless_simd::{Level, dispatch};

use super::Head;
use crate::device::{as_matrix, empty, stack_rows};
use crate::simd::{self, Source};
use crate::{Error, threads};

/// The weights that a thread takes at a time. For fewer, waking another takes longer than the work.
const TASK_WEIGHTS: usize = 1 << 15;
/// From this many rows it pays to widen half weights for candle's product.
const PACKED_FROM_ROWS: usize = 6;

/// The `[rows, columns]` logits of hidden states, in their dtype: their product with the first `columns` rows of an
/// embedding, plus a bias.
///
/// # Errors
///
/// The shapes, dtypes or devices do not fit each other or `columns`.
pub fn project(
    hidden: &Tensor,
    embedding: &Tensor,
    bias: Option<&Tensor>,
    columns: usize,
) -> std::result::Result<Tensor, Error> {
    let hidden = as_matrix("hidden", hidden)?;
    let (rows, width) = hidden.dims2()?;
    if !matches!(*embedding.dims(), [tokens, found] if tokens >= columns && found == width) {
        let expected = format!("[at least {columns}, {width}]");
        return Err(Error::shape("embedding", embedding.dims(), expected));
    }
    if let Some(bias) = bias
        && !matches!(*bias.dims(), [tokens] if tokens >= columns)
    {
        return Err(Error::shape("bias", bias.dims(), format!("[at least {columns}]")));
    }
    for (name, tensor) in [("embedding", Some(embedding)), ("bias", bias)] {
        if let Some(tensor) = tensor
            && tensor.dtype() != hidden.dtype()
        {
            return Err(Error::DType { name, found: tensor.dtype(), expected: "that of hidden" });
        }
    }
    if rows == 0 || columns == 0 {
        return Ok(empty((rows, columns), hidden.dtype(), hidden.device())?);
    }
    Ok(multiply(&hidden.contiguous()?, embedding, bias, columns)?)
}

/// The first `columns` of `hidden · weightsᵀ + bias`. The product is taken in the dtype of `hidden`, and the sum in
/// that of the bias.
fn multiply(
    hidden: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    columns: usize,
) -> Result<Tensor> {
    // Weights of another dtype are converted a piece at a time, so that no whole copy of them is made.
    let piece_len = if weights.dtype() == hidden.dtype() {
        columns.max(1)
    } else {
        (16 * TASK_WEIGHTS).div_ceil(weights.dim(1)?)
    };
    let mut pieces = Vec::new();
    for start in (0..columns).step_by(piece_len) {
        let piece = weights.narrow(0, start, piece_len.min(columns - start))?;
        pieces.push(hidden.matmul(&piece.to_dtype(hidden.dtype())?.t()?)?);
    }
    let logits = Tensor::cat(&pieces, 1)?;
    match bias {
        Some(bias) => logits.to_dtype(bias.dtype())?.broadcast_add(&bias.narrow(0, 0, columns)?),
        None => Ok(logits),
    }
}

impl Head {
    /// Some rows of hidden states that have been checked, as a matrix.
    pub(crate) fn select(hidden: &Tensor, rows: &[usize]) -> Result<Tensor> {
        let hidden = as_matrix("hidden", hidden)?;
        if rows.iter().copied().eq(0..hidden.dim(0)?) {
            return hidden.contiguous();
        }
        stack_rows(&rows.iter().map(|&row| hidden.get(row)).collect::<Result<Vec<_>>>()?)
    }

    /// The first `columns` logits of at least one row. On the CPU they are f32, whatever the weights are.
    pub(super) fn product(
        &self,
        hidden: &Tensor,
        rows: &[usize],
        columns: usize,
    ) -> Result<Tensor> {
        self.count_logits(rows.len() * columns);
        let hidden = Self::select(hidden, rows)?;
        let is_cpu = self.weights.device().is_cpu();
        let dtype = if is_cpu { DType::F32 } else { self.weights.dtype() };
        let hidden = hidden.to_dtype(dtype)?;
        if is_cpu && !self.is_f32() && rows.len() < PACKED_FROM_ROWS {
            return self.streamed_product(&hidden.to_vec2()?, columns);
        }
        let mut logits = multiply(&hidden, &self.weights, self.bias.as_ref(), columns)?;
        if self.scale != 1.0 {
            logits = (logits.to_dtype(DType::F32)? * f64::from(self.scale))?;
        }
        match self.soft_cap.map(f64::from) {
            Some(cap) => (logits.to_dtype(DType::F32)? / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    /// Reads each row of the weights once, for all the states.
    fn streamed_product(&self, states: &[Vec<f32>], columns: usize) -> Result<Tensor> {
        let (level, piece) = (simd::level::current(), (8 * TASK_WEIGHTS).div_ceil(self.width()));
        let mut logits = vec![0.0; states.len() * columns];
        let mut rows =
            Vec::from_iter(logits.chunks_mut(columns.max(1)).map(|row| row.chunks_mut(piece)));
        let tasks = (0..columns)
            .step_by(piece)
            .map(|start| (start, Vec::from_iter(rows.iter_mut().filter_map(Iterator::next))));
        self.with_weights(|weights| {
            threads::for_each(tasks, |(start, mut pieces)| {
                let mut buffer = Vec::new();
                for (at, id) in (start..columns).take(piece).enumerate() {
                    let (row, bias) = self.row(level, weights, id, &mut buffer);
                    pieces
                        .iter_mut()
                        .zip(states)
                        .for_each(|(logits, state)| logits[at] = dot(level, row, state) + bias);
                }
                pieces.into_iter().for_each(|logits| self.finish(logits));
            });
        });
        Tensor::from_vec(logits, (states.len(), columns), &Device::Cpu)
    }

    /// The logits of these tokens, on the CPU.
    pub(crate) fn logits_of(&self, state: &[f32], ids: &[u32]) -> Vec<f32> {
        self.count_logits(ids.len());
        let (level, piece, mut logits) =
            (simd::level::current(), TASK_WEIGHTS.div_ceil(self.width()), vec![0.0; ids.len()]);
        self.with_weights(|weights| {
            let run = |(ids, logits): (&[u32], &mut [f32])| {
                let mut buffer = Vec::new();
                for (&id, logit) in ids.iter().zip(&mut *logits) {
                    let (row, bias) = self.row(level, weights, id as usize, &mut buffer);
                    *logit = dot(level, row, state) + bias;
                }
                self.finish(logits);
            };
            match ids.len() <= piece {
                true => run((ids, &mut logits)),
                false => threads::for_each(ids.chunks(piece).zip(logits.chunks_mut(piece)), run),
            }
        });
        logits
    }

    /// A token's weights as f32, and its bias.
    #[inline]
    fn row<'a>(
        &self,
        level: Level,
        weights: Source<'a>,
        id: usize,
        buffer: &'a mut Vec<f32>,
    ) -> (&'a [f32], f32) {
        let (width, bias) =
            (self.width(), self.coarse.as_ref().map_or(0.0, |coarse| coarse.biases[id]));
        match weights.slice(id * width..(id + 1) * width) {
            Source::F32(row) => (row, bias),
            narrow => {
                buffer.resize(width, 0.0);
                narrow.copy_to(level, buffer);
                (buffer, bias)
            }
        }
    }
}

/// The same at every SIMD level.
#[inline]
fn dot(level: Level, weights: &[f32], state: &[f32]) -> f32 {
    #[inline(always)]
    fn kernel(weights: &[f32], state: &[f32]) -> f32 {
        const LANES: usize = 32;
        let ((weights, last_weights), (state, last_state)) =
            (weights.as_chunks::<LANES>(), state.as_chunks::<LANES>());
        let mut sums = [0.0; LANES];
        for (weights, state) in weights.iter().zip(state) {
            (0..LANES).for_each(|lane| sums[lane] += weights[lane] * state[lane]);
        }
        let folded: [f32; 8] = std::array::from_fn(|lane| {
            (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24])
        });
        folded
            .into_iter()
            .chain(last_weights.iter().zip(last_state).map(|(weight, value)| weight * value))
            .sum()
    }
    dispatch!(level, _ => kernel(weights, state))
}
