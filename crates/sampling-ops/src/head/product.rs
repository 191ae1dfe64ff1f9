//! The LM-head product: a few of a head's true logits, or whole rows of them.

use std::sync::Arc;

use candle_core::quantized::{QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};

use super::Head;
use super::states::States;
use super::weights::{WeightRows, Weights};
use crate::device::{as_matrix, empty, stack_rows};
use crate::{Error, simd, threads};

/// How many weights a thread takes at a time when it computes chosen logits. With fewer, waking
/// another thread takes longer than the work.
const TASK_WEIGHTS: usize = 1 << 15;
/// How many weights a thread takes at a time when it computes whole rows.
const STREAMED_TASK_WEIGHTS: usize = 8 * TASK_WEIGHTS;
/// From this many rows, candle's product of f32 weights is faster than the [streamed one](Head::streamed_product).
const PACKED_FROM_ROWS: usize = 17;
/// How many states share one reading of a token's weights in the streamed product.
const STATES_AT_ONCE: usize = 4;
/// How many weights ahead the CPU is asked to fetch.
const FETCHED_AHEAD: usize = 3072;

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

/// Returns the first `columns` of `hidden · weightsᵀ + bias`. The states and the weights have one dtype.
fn multiply(
    hidden: &Tensor,
    weights: &Tensor,
    bias: Option<&Tensor>,
    columns: usize,
) -> Result<Tensor> {
    add_bias(hidden.matmul(&weights.narrow(0, 0, columns)?.t()?)?, bias)
}

/// Adds the first values of `bias` to each row of `logits`, in the dtype of the bias.
fn add_bias(logits: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let columns = logits.dim(1)?;
    match bias {
        Some(bias) => logits.to_dtype(bias.dtype())?.broadcast_add(&bias.narrow(0, 0, columns)?),
        None => Ok(logits),
    }
}

/// Returns the product of `[rows, width]` hidden states in f32 with quantised weights, by candle's own kernel.
pub(super) fn quantized_on_gpu(weights: &Arc<QTensor>, hidden: &Tensor) -> Result<Tensor> {
    QMatMul::QTensor(weights.clone()).forward(hidden)
}

/// Returns a value for each of `ids`, which `fill` writes for a piece of them at a time. `cost` is how many weights one
/// token's value is worth, by which the pieces are shared between threads if that pays.
pub(super) fn for_each_piece(
    ids: &[u32],
    cost: usize,
    fill: impl Fn(&[u32], &mut [f32]) + Sync,
) -> Vec<f32> {
    let piece_len = TASK_WEIGHTS.div_ceil(cost.max(1));
    let mut values = vec![0.0; ids.len()];
    if ids.len() <= piece_len {
        fill(ids, &mut values);
    } else {
        threads::for_each(
            ids.chunks(piece_len).zip(values.chunks_mut(piece_len)),
            |(ids, values)| fill(ids, values),
        );
    }
    values
}

/// Writes the products of each of `states` to its own piece of `pieces`, for the tokens from `start` on. Weights that
/// `are_cold` are fetched ahead.
fn fill_pieces<const N: usize>(
    weights: WeightRows<'_>,
    start: usize,
    states: &States<N>,
    pieces: &mut [&mut [f32]],
    are_cold: bool,
) {
    let level = simd::level::current();
    let (len, ahead) = (pieces[0].len(), FETCHED_AHEAD.div_ceil(weights.width));
    let mut buffer = Vec::new();
    for at in 0..len {
        if are_cold && at + ahead < len {
            weights.prefetch(start + at + ahead);
        }
        for (piece, product) in
            pieces.iter_mut().zip(weights.products(level, start + at, states, &mut buffer))
        {
            piece[at] = product;
        }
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
        let is_cpu = self.on_cpu.is_some();
        let hidden =
            hidden.to_dtype(if is_cpu { DType::F32 } else { self.weights.dtype_of_states() })?;
        let products = match &self.weights {
            Weights::Floats(weights)
                if !is_cpu || (weights.dtype() == DType::F32 && rows.len() >= PACKED_FROM_ROWS) =>
            {
                multiply(&hidden, weights, None, columns)?
            }
            Weights::Quantized(weights) if !is_cpu => {
                quantized_on_gpu(weights, &hidden)?.narrow(1, 0, columns)?
            }
            _ if rows.len() == 1 => return self.streamed_product::<1>(&hidden.to_vec2()?, columns),
            _ => return self.streamed_product::<STATES_AT_ONCE>(&hidden.to_vec2()?, columns),
        };
        let mut logits = add_bias(products, self.bias.as_ref())?;
        if self.scale != 1.0 {
            logits = (logits.to_dtype(DType::F32)? * f64::from(self.scale))?;
        }
        match self.soft_cap.map(f64::from) {
            Some(cap) => (logits.to_dtype(DType::F32)? / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    /// Computes the first `columns` logits of each state on the CPU, in parallel and `N` states at a time. A piece of the
    /// weights is read from memory once, and then serves all the states from the cache.
    fn streamed_product<const N: usize>(
        &self,
        states: &[Vec<f32>],
        columns: usize,
    ) -> Result<Tensor> {
        let groups: Vec<States<N>> = states.chunks(N).map(States::new).collect();
        let piece_len = STREAMED_TASK_WEIGHTS.div_ceil(self.width());
        let mut logits = vec![0.0; states.len() * columns];

        // Each row of logits is cut into pieces, and a task gets the same piece of every row.
        let mut pieces_of_rows: Vec<_> =
            logits.chunks_mut(columns.max(1)).map(|row| row.chunks_mut(piece_len)).collect();
        let tasks = (0..columns).step_by(piece_len).map(|start| {
            let pieces: Vec<_> = pieces_of_rows.iter_mut().filter_map(Iterator::next).collect();
            (start, pieces)
        });
        self.weights.with_rows(|weights| {
            threads::for_each(tasks, |(start, mut pieces)| {
                for (index, (states, pieces)) in groups.iter().zip(pieces.chunks_mut(N)).enumerate()
                {
                    fill_pieces(weights, start, states, pieces, index == 0);
                }
                for piece in pieces {
                    self.finish(start.., piece);
                }
            });
        });
        Tensor::from_vec(logits, (states.len(), columns), &Device::Cpu)
    }

    /// Computes the logits of the tokens `ids` for one hidden state. The head must be on the CPU.
    pub(super) fn logits_of(&self, state: &[f32], ids: &[u32]) -> Vec<f32> {
        self.count_logits(ids.len());
        let level = simd::level::current();
        let ahead = FETCHED_AHEAD.div_ceil(self.width());
        let state = States::new(&[state]);
        self.weights.with_rows(|weights| {
            for_each_piece(ids, self.width(), |ids, logits| {
                let mut buffer = Vec::new();
                for &id in ids {
                    weights.prefetch_start(id as usize);
                }
                for &id in ids.iter().take(ahead) {
                    weights.prefetch(id as usize);
                }
                for (at, (&id, logit)) in ids.iter().zip(&mut *logits).enumerate() {
                    if let Some(&later) = ids.get(at + ahead) {
                        weights.prefetch(later as usize);
                    }
                    [*logit] = weights.products(level, id as usize, &state, &mut buffer);
                }
                self.finish(ids.iter().map(|&id| id as usize), logits);
            })
        })
    }
}
