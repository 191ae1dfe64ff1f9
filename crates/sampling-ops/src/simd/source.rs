//! The caller's logits, read in place in their own dtype.

use std::ops::Range;

use fearless_simd::Level;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::element::{self, Element};
use super::search::{self, Hits};
use super::tail::TailWeights;
use super::{Block, scan};
use crate::BLOCK;

/// Evaluates `$body` with `$values` bound to the slice inside `$source`, whatever its dtype.
macro_rules! with_values {
    ($source:expr, $values:ident => $body:expr) => {
        match $source {
            Source::F32($values) => $body,
            Source::Bf16($values) => $body,
            Source::F16($values) => $body,
        }
    };
}

/// A borrowed row of logits, or part of one. Its methods choose the loop for its dtype.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

impl<'a> Source<'a> {
    /// Returns the logits of block number `block`. The row's last block may be short.
    #[inline]
    pub(crate) fn block(self, block: usize) -> Self {
        self.slice(block * BLOCK..self.len().min((block + 1) * BLOCK))
    }

    /// Borrows the first block without copying it. Returns `None` if the block is short or not f32.
    pub(crate) fn in_place(self) -> Option<&'a Block> {
        match self {
            Self::F32(values) => values.first_chunk(),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::Bf16(values) => Self::Bf16(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
        }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        with_values!(self, values => values.len())
    }

    /// Returns the logit of token `id` as f32.
    #[inline]
    pub(crate) fn get(self, id: u32) -> f32 {
        with_values!(self, values => values[id as usize].value())
    }

    /// Appends the logit of each token of `ids` to `output`.
    #[inline]
    pub(crate) fn gather(self, level: Level, ids: &[u32], output: &mut Vec<f32>) {
        with_values!(self, values => Element::gather(level, values, ids, output));
    }

    /// Widens the logits to f32 into `output`, which must have the same length.
    #[inline]
    pub(crate) fn copy_to(self, level: Level, output: &mut [f32]) {
        with_values!(self, values => element::widen(level, values, output));
    }

    /// Marks the logits that are at least `floor`. `self` must be one block, which may be short,
    /// and `floor` must be above −∞.
    #[inline]
    pub(crate) fn reaching(self, level: Level, floor: f32) -> Hits {
        with_values!(self, values => search::reaching(level, values, floor))
    }

    /// Returns the largest logit among the tokens whose bits are set in `words`. `self` must be one
    /// whole block.
    #[inline]
    pub(crate) fn masked_max(self, level: Level, words: &[u32]) -> f32 {
        with_values!(self, values => scan::masked_max(level, values, words))
    }

    /// Returns the rough sum of the weights of `self`, which must be one whole block.
    #[inline]
    pub(crate) fn tail_mass(self, level: Level, weights: &TailWeights) -> f64 {
        with_values!(self, values => weights.mass(level, values))
    }

    /// Sets `maxima` to the maximum of each block.
    ///
    /// # Errors
    ///
    /// If the row has a NaN, returns the id of the first one. `maxima` then means nothing.
    #[inline]
    pub(crate) fn block_maxima(self, level: Level, maxima: &mut Vec<f32>) -> Result<(), u32> {
        let has_nan = match self {
            Self::F32(values) => scan::f32_maxima(level, values, maxima),
            Self::Bf16(values) => {
                scan::half_maxima::<bf16>(level, values.reinterpret_cast(), maxima)
            }
            Self::F16(values) => scan::half_maxima::<f16>(level, values.reinterpret_cast(), maxima),
        };
        if !has_nan {
            return Ok(());
        }
        // The scan only says that there is a NaN, so a second, slow pass finds it.
        match (0..self.len() as u32).find(|&id| self.get(id).is_nan()) {
            Some(id) => Err(id),
            None => Ok(()),
        }
    }
}
