//! A head's own weights, in floats or in GGUF's blocks, and the true products that come from them.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::blocks::{self, LANES, blocks_in};
use super::states::States;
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
            Values::Blocks { dtype, .. } if blocks::has_own_decoder(dtype) => 1.3,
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
                dispatch!(level, simd => copy_blocks(simd, dtype, bytes, output));
            }
            Values::Blocks { dtype, bytes, .. } => blocks::decode_with_candle(dtype, bytes, output),
        }
    }

    /// Returns the product of each of `states` with the weights of token `id`. `buffer` is only for its use.
    ///
    /// A state's sum is added up in the same order however many states there are.
    #[inline]
    pub(super) fn products<const N: usize>(
        self,
        level: Level,
        id: usize,
        states: &States<N>,
        buffer: &mut Vec<f32>,
    ) -> [f32; N] {
        match self.row(id) {
            Values::Floats(Source::F32(row)) => {
                dispatch!(level, simd => states.times_floats(simd, row))
            }
            Values::Floats(Source::Bf16(row)) => {
                dispatch!(level, simd => states.times_floats(simd, row))
            }
            Values::Floats(Source::F16(row)) => {
                dispatch!(level, simd => states.times_floats(simd, row))
            }
            Values::Blocks { dtype, bytes, .. } if blocks::has_own_decoder(dtype) => {
                dispatch!(level, simd => states.times_blocks(simd, dtype, bytes))
            }
            Values::Blocks { dtype, bytes, .. } => {
                buffer.resize(self.width, 0.0);
                blocks::decode_with_candle(dtype, bytes, buffer);
                dispatch!(level, simd => states.times_floats(simd, buffer))
            }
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

    /// Starts to fetch only the [start](simd::prefetch_start) of the weights of token `id`.
    #[inline]
    pub(super) fn prefetch_start(self, id: usize) {
        match self.row(id) {
            Values::Floats(Source::F32(values)) => simd::prefetch_start(values),
            Values::Floats(Source::Bf16(values)) => simd::prefetch_start(values),
            Values::Floats(Source::F16(values)) => simd::prefetch_start(values),
            Values::Blocks { bytes, .. } => simd::prefetch_start(bytes),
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
fn copy_blocks<S: Simd>(simd: S, dtype: GgmlDType, bytes: &[u8], output: &mut [f32]) {
    let mut places = output.as_chunks_mut::<LANES>().0.iter_mut();
    blocks::for_each_vector(
        simd,
        dtype,
        bytes,
        #[inline(always)]
        |weights| {
            if let Some(place) = places.next() {
                weights.store_array(place);
            }
        },
    );
}
