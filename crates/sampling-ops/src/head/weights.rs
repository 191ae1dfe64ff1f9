//! A head's own weights, in floats or in GGUF's blocks, and the true products that come from them.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use fearless_simd::{Level, dispatch};

use super::blocks::{self, GROUP, blocks_in};
use crate::simd::{self, Source};

/// The `[columns, width]` matrix of a head, which it shares with its model.
#[derive(Clone)]
pub(super) enum Weights {
    /// A contiguous tensor in f32, bf16 or f16.
    Floats(Tensor),
    Quantized(Arc<QTensor>),
}

/// The weights of a head on the CPU, with a row for each token.
#[derive(Clone, Copy)]
pub(super) struct WeightRows<'a> {
    values: Values<'a>,
    pub(super) width: usize,
}

#[derive(Clone, Copy)]
enum Values<'a> {
    Floats(Source<'a>),
    Blocks { dtype: GgmlDType, bytes: &'a [u8], bytes_per_row: usize },
}

impl Weights {
    pub(super) fn dims(&self) -> &[usize] {
        match self {
            Self::Floats(tensor) => tensor.dims(),
            Self::Quantized(tensor) => tensor.shape().dims(),
        }
    }

    pub(super) fn device(&self) -> Device {
        match self {
            Self::Floats(tensor) => tensor.device().clone(),
            Self::Quantized(tensor) => tensor.device(),
        }
    }

    /// The dtype that hidden states can have besides f32.
    pub(super) fn dtype_of_states(&self) -> DType {
        match self {
            Self::Floats(tensor) => tensor.dtype(),
            Self::Quantized(_) => DType::F32,
        }
    }

    /// Lends the weights to `read`. They must be on the CPU.
    pub(super) fn with_rows<T>(&self, read: impl FnOnce(WeightRows<'_>) -> T) -> T {
        const ON_CPU: &str = "the dtype and the device have been checked";
        let width = self.dims()[1];
        match self {
            Self::Floats(tensor) => {
                let (storage, layout) = tensor.storage_and_layout();
                let values = match &*storage {
                    Storage::Cpu(CpuStorage::F32(values)) => Source::F32(values),
                    Storage::Cpu(CpuStorage::BF16(values)) => Source::Bf16(values),
                    Storage::Cpu(CpuStorage::F16(values)) => Source::F16(values),
                    _ => unreachable!("{ON_CPU}"),
                };
                let start = layout.start_offset();
                read(WeightRows {
                    values: Values::Floats(values.slice(start..start + tensor.elem_count())),
                    width,
                })
            }
            Self::Quantized(tensor) => {
                let Ok(Cow::Borrowed(bytes)) = tensor.data() else { unreachable!("{ON_CPU}") };
                let values = match tensor.dtype() {
                    GgmlDType::F32 => Values::Floats(Source::F32(blocks_in(bytes))),
                    GgmlDType::BF16 => Values::Floats(Source::Bf16(blocks_in(bytes))),
                    GgmlDType::F16 => Values::Floats(Source::F16(blocks_in(bytes))),
                    dtype => Values::Blocks {
                        dtype,
                        bytes,
                        bytes_per_row: width / dtype.block_size() * dtype.type_size(),
                    },
                };
                read(WeightRows { values, width })
            }
        }
    }
}

impl<'a> WeightRows<'a> {
    /// What it costs to multiply one weight, counted as the bytes that could be read from memory in that time.
    pub(super) fn cost_of_weight(self) -> f32 {
        match self.values {
            Values::Floats(Source::F32(_)) => 4.0,
            Values::Floats(_) => 2.0,
            Values::Blocks { dtype, .. } if blocks::has_own_decoder(dtype) => 1.1,
            // Decoding takes far longer than reading.
            Values::Blocks { .. } => 6.0,
        }
    }

    /// Writes the weights of token `id` to `output`, which must be as long as a row.
    #[inline]
    pub(super) fn copy_row(self, level: Level, id: usize, output: &mut [f32]) {
        match self.row(id) {
            Values::Floats(values) => values.copy_to(level, output),
            Values::Blocks { dtype, bytes, .. } if blocks::has_own_decoder(dtype) => {
                dispatch!(level, _ => copy_blocks(dtype, bytes, output));
            }
            Values::Blocks { dtype, bytes, .. } => blocks::decode_with_candle(dtype, bytes, output),
        }
    }

    /// Returns the weights of token `id` in f32: in place if they have that form, and otherwise in `buffer`.
    #[inline]
    pub(super) fn floats<'b>(self, level: Level, id: usize, buffer: &'b mut Vec<f32>) -> &'b [f32]
    where
        'a: 'b,
    {
        if let Values::Floats(Source::F32(row)) = self.row(id) {
            return row;
        }
        buffer.resize(self.width, 0.0);
        self.copy_row(level, id, buffer);
        buffer
    }

    /// Returns the [`dot`] product of `state` with the weights of token `id`. `buffer` is only for its use.
    #[inline]
    pub(super) fn product(
        self,
        level: Level,
        id: usize,
        state: &[f32],
        buffer: &mut Vec<f32>,
    ) -> f32 {
        match self.row(id) {
            Values::Blocks { dtype, bytes, .. } if blocks::has_own_decoder(dtype) => {
                dispatch!(level, _ => dot_of_blocks(dtype, bytes, state))
            }
            _ => dot(level, self.floats(level, id, buffer), state),
        }
    }

    /// Starts to fetch the weights of token `id` from memory.
    #[inline]
    pub(super) fn prefetch(self, id: usize) {
        match self.row(id) {
            Values::Floats(Source::F32(values)) => simd::prefetch(values),
            Values::Floats(Source::Bf16(values)) => simd::prefetch(values),
            Values::Floats(Source::F16(values)) => simd::prefetch(values),
            Values::Blocks { bytes, .. } => simd::prefetch(bytes),
        }
    }

    #[inline(always)]
    fn row(self, id: usize) -> Values<'a> {
        match self.values {
            Values::Floats(values) => {
                Values::Floats(values.slice(id * self.width..(id + 1) * self.width))
            }
            Values::Blocks { dtype, bytes, bytes_per_row } => Values::Blocks {
                dtype,
                bytes: &bytes[id * bytes_per_row..][..bytes_per_row],
                bytes_per_row,
            },
        }
    }
}

#[inline(always)]
fn copy_blocks(dtype: GgmlDType, bytes: &[u8], output: &mut [f32]) {
    let mut groups = output.as_chunks_mut::<GROUP>().0.iter_mut();
    blocks::for_each_group(
        dtype,
        bytes,
        #[inline(always)]
        |weights| {
            if let Some(group) = groups.next() {
                *group = *weights;
            }
        },
    );
}

/// Returns the [`dot`] product of `state` with the weights in some blocks, without writing those out.
#[inline(always)]
fn dot_of_blocks(dtype: GgmlDType, bytes: &[u8], state: &[f32]) -> f32 {
    let mut groups = state.as_chunks::<GROUP>().0.iter();
    let mut sums = PartialSums::default();
    blocks::for_each_group(
        dtype,
        bytes,
        #[inline(always)]
        |weights| {
            if let Some(state) = groups.next() {
                sums.add(weights, state);
            }
        },
    );
    sums.total()
}

/// Returns the dot product of a token's weights and a hidden state. The result is the same at every SIMD level.
#[inline]
pub(super) fn dot(level: Level, weights: &[f32], state: &[f32]) -> f32 {
    #[inline(always)]
    fn kernel(weights: &[f32], state: &[f32]) -> f32 {
        let (weights, last_weights) = weights.as_chunks::<GROUP>();
        let (state, last_state) = state.as_chunks::<GROUP>();
        let mut sums = PartialSums::default();
        for (weights, state) in weights.iter().zip(state) {
            sums.add(weights, state);
        }
        last_weights
            .iter()
            .zip(last_state)
            .fold(sums.total(), |sum, (weight, value)| sum + weight * value)
    }
    dispatch!(level, _ => kernel(weights, state))
}

/// A dot product, as a sum for each place in a group. They are added up in a fixed order.
#[derive(Default)]
struct PartialSums([f32; GROUP]);

impl PartialSums {
    #[inline(always)]
    fn add(&mut self, weights: &[f32; GROUP], state: &[f32; GROUP]) {
        // This is the hot loop. `for_each` over a constant range unrolls into whole vectors.
        (0..GROUP).for_each(|lane| self.0[lane] += weights[lane] * state[lane]);
    }

    #[inline(always)]
    fn total(self) -> f32 {
        let sums = self.0;
        let folded: [f32; 8] = std::array::from_fn(|lane| {
            (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24])
        });
        folded.into_iter().sum()
    }
}
