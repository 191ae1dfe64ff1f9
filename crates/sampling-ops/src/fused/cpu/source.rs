//! The caller's logits, read in place in their own dtype.

use std::ops::Range;

use fearless_simd::Level;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::simd::{self, Block, scan};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Source<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

impl<'a> Source<'a> {
    /// The block that starts at `start`, if it is whole and needs no conversion.
    pub(super) fn block_in_place(self, start: usize) -> Option<&'a Block> {
        match self {
            Self::F32(values) => values[start..].first_chunk(),
            _ => None,
        }
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::Bf16(values) => Self::Bf16(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
        }
    }

    pub(crate) fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
        }
    }

    pub(crate) fn get(self, id: u32) -> f32 {
        match self {
            Self::F32(values) => values[id as usize],
            Self::Bf16(values) => values[id as usize].to_f32(),
            Self::F16(values) => values[id as usize].to_f32(),
        }
    }

    /// Fills `output`, which has the same length.
    pub(super) fn copy_to(self, level: Level, output: &mut [f32]) {
        match self {
            Self::F32(values) => output.copy_from_slice(values),
            Self::Bf16(values) => simd::widen_bf16(level, values.reinterpret_cast(), output),
            Self::F16(values) => values.convert_to_f32_slice(output),
        }
    }

    /// Sets `maxima` to the maximum of each block, or fails with the first token that is NaN.
    pub(super) fn block_maxima(self, level: Level, maxima: &mut Vec<f32>) -> Result<(), u32> {
        let may_hold_nan = match self {
            Self::F32(values) => scan::f32_maxima(level, values, maxima),
            Self::Bf16(values) => {
                scan::half_maxima::<bf16>(level, values.reinterpret_cast(), maxima)
            }
            Self::F16(values) => scan::half_maxima::<f16>(level, values.reinterpret_cast(), maxima),
        };
        if !may_hold_nan {
            return Ok(());
        }
        (0..self.len() as u32).find(|&id| self.get(id).is_nan()).map_or(Ok(()), Err)
    }
}
