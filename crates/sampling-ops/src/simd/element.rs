//! The dtypes that a row of logits can have.
//!
//! Each value is widened to f32 as it is loaded, so a 16-bit row is never copied.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use half::{bf16, f16};

/// A float type that the vector loops can read as f32.
pub(crate) trait Element: Copy {
    /// The logit of a removed token, −∞.
    const REMOVED: Self;

    /// Widens one value exactly. Implementations have no branches, so that loops over this method
    /// are vectorised.
    fn value(self) -> f32;

    /// Loads and widens one vector. `values` must have exactly as many elements as it has lanes.
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::f32s {
        load_by_lane(simd, values)
    }

    /// Appends `row[id]` to `output` for each of `ids`.
    fn gather(_level: Level, row: &[Self], ids: &[u32], output: &mut Vec<f32>) {
        output.extend(ids.iter().map(|&id| row[id as usize].value()));
    }
}

/// Loads a vector by widening each lane with [`Element::value`], which the compiler vectorises.
#[inline(always)]
fn load_by_lane<S: Simd, E: Element>(simd: S, values: &[E]) -> S::f32s {
    let values = &values[..S::f32s::LEN];
    S::f32s::from_fn(
        simd,
        #[inline(always)]
        |lane| values[lane].value(),
    )
}

impl Element for f32 {
    const REMOVED: Self = Self::NEG_INFINITY;

    #[inline(always)]
    fn value(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::f32s {
        S::f32s::from_slice(simd, values)
    }
}

impl Element for bf16 {
    const REMOVED: Self = Self::NEG_INFINITY;

    #[inline(always)]
    fn value(self) -> f32 {
        // A bf16 is the upper half of an f32.
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

impl Element for f16 {
    const REMOVED: Self = Self::NEG_INFINITY;

    /// Widens an f16 by moving its exponent and mantissa to their places in an f32.
    ///
    /// A normal number then only needs its exponent's bias changed from 15 to 127. An infinity or a
    /// NaN gets that change twice, which takes its exponent from 31 to 255. A subnormal number is
    /// given the exponent of the least normal f16, and subtracting that number takes away the
    /// implicit leading 1. Both forms are computed and one is selected, so there is no branch.
    #[inline(always)]
    fn value(self) -> f32 {
        /// Adding this to the bits of an f32 adds 1 to its exponent.
        const EXPONENT_STEP: u32 = 1 << 23;
        const REBIAS: u32 = (127 - 15) * EXPONENT_STEP;
        /// The least normal f16, 2⁻¹⁴.
        const LEAST_NORMAL: f32 = 1.0 / 16_384.0;
        let bits = u32::from(self.to_bits());
        let moved = (bits & 0x7fff) << 13;
        let subnormal = f32::from_bits(moved + LEAST_NORMAL.to_bits()) - LEAST_NORMAL;
        let rebias = if moved >= 31 * EXPONENT_STEP { 2 * REBIAS } else { REBIAS };
        let magnitude = if moved < EXPONENT_STEP { subnormal.to_bits() } else { moved + rebias };
        f32::from_bits(magnitude | (bits & 0x8000) << 16)
    }

    /// Uses the CPU's own conversion instruction at the levels that have one.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::f32s {
        let bits = half::slice::HalfFloatSliceExt::reinterpret_cast(values);
        match simd.level() {
            Level::Avx512(token) => {
                S::f32s::from_slice(simd, f16c::sixteen(token, bits).as_slice())
            }
            Level::Avx2(token) => S::f32s::from_slice(simd, f16c::eight(token, bits).as_slice()),
            _ => load_by_lane(simd, values),
        }
    }

    /// Picks the values out in batches and widens each batch with vector instructions, because
    /// widening one f16 at a time is slow.
    fn gather(level: Level, row: &[Self], ids: &[u32], output: &mut Vec<f32>) {
        const BATCH: usize = 64;
        let mut picked = [Self::ZERO; BATCH];
        let mut widened = [0.0; BATCH];
        for ids in ids.chunks(BATCH) {
            for (value, &id) in picked.iter_mut().zip(ids) {
                *value = row[id as usize];
            }
            widen(level, &picked, &mut widened);
            output.extend_from_slice(&widened[..ids.len()]);
        }
    }
}

/// The x86 instructions that widen eight or sixteen f16 values at once.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_mm256_cvtph_ps, _mm512_cvtph_ps};

    use fearless_simd::prelude::*;
    use fearless_simd::{Avx2, Avx512, f32x8, f32x16, kernel, u16x8, u16x16};

    kernel!(
        #[inline(always)]
        pub(crate) fn eight(token: Avx2, bits: &[u16]) -> f32x8<Avx2> {
            _mm256_cvtph_ps(u16x8::from_slice(token, bits).into()).simd_into(token)
        }
    );

    kernel!(
        #[inline(always)]
        pub(crate) fn sixteen(token: Avx512, bits: &[u16]) -> f32x16<Avx512> {
            _mm512_cvtph_ps(u16x16::from_slice(token, bits).into()).simd_into(token)
        }
    );
}

/// Widens `values` to f32 into `output`, which must have the same length.
#[inline]
pub(crate) fn widen<E: Element>(level: Level, values: &[E], output: &mut [f32]) {
    #[inline(always)]
    fn kernel<S: Simd, E: Element>(simd: S, values: &[E], output: &mut [f32]) {
        let mut values = values.chunks_exact(S::f32s::LEN);
        let mut output = output.chunks_exact_mut(S::f32s::LEN);
        for (output, values) in (&mut output).zip(&mut values) {
            E::load(simd, values).store_slice(output);
        }
        for (output, value) in output.into_remainder().iter_mut().zip(values.remainder()) {
            *output = value.value();
        }
    }
    dispatch!(level, simd => kernel(simd, values, output));
}

#[cfg(test)]
mod tests {
    use super::super::levels;
    use super::*;

    fn assert_all_widen<E: Element>(from_bits: fn(u16) -> E, expected: fn(E) -> f32) {
        let values: Vec<E> = (0..=u16::MAX).chain(1..8).map(from_bits).collect();
        let comparable = |value: f32| (!value.is_nan()).then_some(value.to_bits());
        for level in levels() {
            let mut widened = vec![7.0; values.len()];
            widen(level, &values, &mut widened);
            for (&value, widened) in values.iter().zip(widened) {
                assert_eq!(comparable(widened), comparable(expected(value)));
                assert_eq!(comparable(value.value()), comparable(expected(value)));
            }
        }
    }

    #[test]
    fn every_16_bit_value_widens_exactly() {
        assert_all_widen(f16::from_bits, f16::to_f32);
        assert_all_widen(bf16::from_bits, bf16::to_f32);
    }
}
