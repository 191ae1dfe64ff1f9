//! The LM-head product: a few of a head's true logits, or whole rows of them.

use candle_core::{DType, Device, Result, Tensor};
use fearless_simd::{Level, dispatch};

use super::Head;
use crate::device::{as_matrix, empty, stack_rows};
use crate::simd::{self, Source};
use crate::{Error, threads};

/// How many weights a thread takes at a time when it computes chosen logits. With fewer, waking
/// another thread takes longer than the work.
const TASK_WEIGHTS: usize = 1 << 15;
/// How many weights a thread takes at a time when it computes whole rows.
const STREAMED_TASK_WEIGHTS: usize = 8 * TASK_WEIGHTS;
/// How many weights are converted to another dtype at a time for candle's product.
const CONVERTED_WEIGHTS: usize = 16 * TASK_WEIGHTS;
/// From this many rows, it pays to widen bf16 or f16 weights for candle's product. Fewer rows take
/// the [streamed product](Head::streamed_product).
const PACKED_FROM_ROWS: usize = 6;

/// Returns the `[rows, columns]` logits of hidden states, in the states' dtype. The logits are the
/// product of `hidden` with the first `columns` rows of `embedding`, plus `bias`.
///
/// # Errors
///
/// Fails if `hidden` is not `[width]`, `[rows, width]` or `[batch, time, width]`, if `embedding` is
/// not a matrix of that width with at least `columns` rows, or if `bias` is not a vector of at
/// least `columns` values. It also fails if the tensors differ in dtype or device.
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

/// Returns the first `columns` of `hidden · weightsᵀ + bias`. The product is taken in the dtype of
/// `hidden`, and the sum in the dtype of the bias.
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
        CONVERTED_WEIGHTS.div_ceil(weights.dim(1)?)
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
    /// Returns the chosen `rows` of the hidden states as a contiguous matrix. The states must have
    /// been [checked](Self::check).
    pub(crate) fn select(hidden: &Tensor, rows: &[usize]) -> Result<Tensor> {
        let hidden = as_matrix("hidden", hidden)?;
        if rows.iter().copied().eq(0..hidden.dim(0)?) {
            return hidden.contiguous();
        }
        stack_rows(&rows.iter().map(|&row| hidden.get(row)).collect::<Result<Vec<_>>>()?)
    }

    /// Computes the first `columns` logits of each of `rows`, which must not be empty. On the CPU
    /// the logits are f32, whatever the dtype of the weights.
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

    /// Computes the first `columns` logits of each state on the CPU, in parallel. Each token's
    /// weights are read and widened once, and then serve all the states.
    fn streamed_product(&self, states: &[Vec<f32>], columns: usize) -> Result<Tensor> {
        let level = simd::level::current();
        let piece_len = STREAMED_TASK_WEIGHTS.div_ceil(self.width());
        let mut logits = vec![0.0; states.len() * columns];

        // Each row of logits is cut into pieces, and a task gets the same piece of every row.
        let mut pieces_of_rows: Vec<_> =
            logits.chunks_mut(columns.max(1)).map(|row| row.chunks_mut(piece_len)).collect();
        let tasks = (0..columns).step_by(piece_len).map(|start| {
            let pieces: Vec<_> = pieces_of_rows.iter_mut().filter_map(Iterator::next).collect();
            (start, pieces)
        });
        self.with_weights(|weights| {
            threads::for_each(tasks, |(start, mut pieces)| {
                let mut buffer = Vec::new();
                for (at, id) in (start..columns).take(piece_len).enumerate() {
                    let (row, bias) = self.row(level, weights, id, &mut buffer);
                    for (piece, state) in pieces.iter_mut().zip(states) {
                        piece[at] = dot(level, row, state) + bias;
                    }
                }
                for piece in pieces {
                    self.finish(piece);
                }
            });
        });
        Tensor::from_vec(logits, (states.len(), columns), &Device::Cpu)
    }

    /// Computes the logits of the tokens `ids` for one hidden state. The head must be on the CPU.
    pub(crate) fn logits_of(&self, state: &[f32], ids: &[u32]) -> Vec<f32> {
        self.count_logits(ids.len());
        let level = simd::level::current();
        let piece_len = TASK_WEIGHTS.div_ceil(self.width());
        let mut logits = vec![0.0; ids.len()];
        self.with_weights(|weights| {
            let run = |(ids, logits): (&[u32], &mut [f32])| {
                let mut buffer = Vec::new();
                for (&id, logit) in ids.iter().zip(&mut *logits) {
                    let (row, bias) = self.row(level, weights, id as usize, &mut buffer);
                    *logit = dot(level, row, state) + bias;
                }
                self.finish(logits);
            };
            if ids.len() <= piece_len {
                run((ids, &mut logits));
            } else {
                threads::for_each(ids.chunks(piece_len).zip(logits.chunks_mut(piece_len)), run);
            }
        });
        logits
    }

    /// Returns a token's weights as f32, and its bias. Weights of a narrower dtype are widened into
    /// `buffer`.
    #[inline]
    fn row<'a>(
        &self,
        level: Level,
        weights: Source<'a>,
        id: usize,
        buffer: &'a mut Vec<f32>,
    ) -> (&'a [f32], f32) {
        let width = self.width();
        let bias = self.coarse.as_ref().map_or(0.0, |coarse| coarse.biases[id]);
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

/// Returns the dot product of a token's weights and a hidden state.
///
/// It keeps 32 partial sums and adds them in a fixed order, so that the result is the same at every
/// SIMD level.
#[inline]
fn dot(level: Level, weights: &[f32], state: &[f32]) -> f32 {
    #[inline(always)]
    fn kernel(weights: &[f32], state: &[f32]) -> f32 {
        const LANES: usize = 32;
        let (weights, last_weights) = weights.as_chunks::<LANES>();
        let (state, last_state) = state.as_chunks::<LANES>();
        let mut sums = [0.0; LANES];
        for (weights, state) in weights.iter().zip(state) {
            // This is the hot loop. `for_each` over a constant range unrolls into whole vectors.
            (0..LANES).for_each(|lane| sums[lane] += weights[lane] * state[lane]);
        }
        let folded: [f32; 8] = std::array::from_fn(|lane| {
            (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24])
        });
        let last_products =
            last_weights.iter().zip(last_state).map(|(weight, value)| weight * value);
        folded.into_iter().chain(last_products).sum()
    }
    dispatch!(level, _ => kernel(weights, state))
}
