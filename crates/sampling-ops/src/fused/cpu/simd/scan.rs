//! The one pass over the whole row: each block's maximum, and whether there may be a NaN.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use half::{bf16, f16};

use crate::batch::BLOCK;

/// Returns false only if the row has no NaN. With one, the maxima mean nothing.
pub(in super::super) fn f32_maxima(level: Level, row: &[f32], maxima: &mut Vec<f32>) -> bool {
    dispatch!(level, simd => scan_f32(simd, row, maxima))
}

/// As [`f32_maxima`], for the bits of a 16-bit float.
pub(in super::super) fn half_maxima<H: HalfFloat>(
    level: Level,
    row: &[u16],
    maxima: &mut Vec<f32>,
) -> bool {
    dispatch!(level, simd => scan_half::<_, H>(simd, row, maxima))
}

#[inline(always)]
fn for_each_block<T: Copy>(
    row: &[T],
    padding: T,
    maxima: &mut Vec<f32>,
    mut block_max: impl FnMut(&[T; BLOCK]) -> f32,
) {
    maxima.resize(row.len().div_ceil(BLOCK), 0.0);
    let (blocks, rest) = row.as_chunks::<BLOCK>();
    for (max, block) in maxima.iter_mut().zip(blocks) {
        *max = block_max(block);
    }
    if !rest.is_empty() {
        let mut last = [padding; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        maxima[blocks.len()] = block_max(&last);
    }
}

/// A running sum catches NaN for one addition per vector, which runs beside the comparisons.
/// It also turns NaN when +∞ meets −∞, hence "may".
#[inline(always)]
fn scan_f32<S: Simd>(simd: S, row: &[f32], maxima: &mut Vec<f32>) -> bool {
    // Independent chains hide the instructions' latency.
    const CHAINS: usize = 4;
    let lanes = S::f32s::LEN;
    let mut sums = [S::f32s::splat(simd, 0.0); CHAINS];
    for_each_block(
        row,
        f32::NEG_INFINITY,
        maxima,
        #[inline(always)]
        |block| {
            let mut highest = [S::f32s::splat(simd, f32::NEG_INFINITY); CHAINS];
            for group in block.chunks_exact(lanes * CHAINS) {
                for chain in 0..CHAINS {
                    let logits = S::f32s::from_slice(simd, &group[chain * lanes..][..lanes]);
                    highest[chain] = highest[chain].max(logits);
                    sums[chain] += logits;
                }
            }
            highest[0].max(highest[1]).max(highest[2].max(highest[3])).reduce_max()
        },
    );
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).is_nan().any_true()
}

pub(in super::super) trait HalfFloat {
    const INFINITY_BITS: u16;

    fn value(bits: u16) -> f32;
}

impl HalfFloat for bf16 {
    const INFINITY_BITS: u16 = Self::INFINITY.to_bits();

    #[inline(always)]
    fn value(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }
}

impl HalfFloat for f16 {
    const INFINITY_BITS: u16 = Self::INFINITY.to_bits();

    #[inline(always)]
    fn value(bits: u16) -> f32 {
        Self::from_bits(bits).to_f32_const()
    }
}

/// Compares the floats as integers, with no conversion. As signed integers, floats without the
/// sign bit are in order and above the rest, and those with it are in reverse order. A NaN lies
/// past the infinity of its sign.
#[inline(always)]
fn scan_half<S: Simd, H: HalfFloat>(simd: S, row: &[u16], maxima: &mut Vec<f32>) -> bool {
    const SIGN: u16 = 1 << 15;
    let mut most_negative = S::u16s::splat(simd, 0);
    let mut most_positive = 0;
    for_each_block(
        row,
        SIGN | H::INFINITY_BITS,
        maxima,
        #[inline(always)]
        |block| {
            let mut highest = S::i16s::splat(simd, i16::MIN);
            let mut lowest = S::i16s::splat(simd, i16::MAX);
            for chunk in block.chunks_exact(S::u16s::LEN) {
                let bits = S::u16s::from_slice(simd, chunk);
                most_negative = most_negative.max(bits);
                highest = highest.max(bits.cast_signed());
                lowest = lowest.min(bits.cast_signed());
            }
            let highest = highest.reduce_max();
            most_positive = Ord::max(most_positive, highest);
            H::value(if highest >= 0 { highest } else { lowest.reduce_min() }.cast_unsigned())
        },
    );
    most_positive.cast_unsigned() > H::INFINITY_BITS
        || most_negative.reduce_max() > SIGN | H::INFINITY_BITS
}

#[cfg(test)]
mod tests {
    use super::super::levels;
    use super::*;
    use crate::Generator;
    use crate::fused::cpu::Source;

    /// Runs `check` on `row` in each dtype at each SIMD level.
    fn for_each_form(row: &[f32], check: impl Fn(Level, Source<'_>)) {
        let as_bf16: Vec<_> = row.iter().map(|&z| bf16::from_f32(z)).collect();
        let as_f16: Vec<_> = row.iter().map(|&z| f16::from_f32(z)).collect();
        for level in levels() {
            for source in [Source::F32(row), Source::Bf16(&as_bf16), Source::F16(&as_f16)] {
                check(level, source);
            }
        }
    }

    #[test]
    fn maxima_match_a_plain_loop() {
        let noise = Generator::new(1, 0, 0, 16);
        for length in (1..40).chain([255, 256, 257, 511, 513, 1000]) {
            for centre in [-30.0, 0.0, 30.0] {
                let logit = |id| match noise.word(id) % 7 {
                    0 => f32::NEG_INFINITY,
                    _ => centre + 20.0 * (noise.uniform(id) as f32 - 0.5),
                };
                let row: Vec<f32> = (length..2 * length).map(logit).collect();
                for_each_form(&row, |level, source| {
                    let values: Vec<f32> = (0..length).map(|id| source.get(id)).collect();
                    let plain_max =
                        |block: &[f32]| block.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                    let mut maxima = vec![7.0; 3];
                    assert_eq!(source.block_maxima(level, &mut maxima), Ok(()));
                    assert_eq!(maxima, values.chunks(BLOCK).map(plain_max).collect::<Vec<_>>());
                });
            }
        }
    }

    #[test]
    fn a_nan_of_either_sign_is_found_anywhere() {
        for at in 0..300 {
            for (nan, others) in
                [(f32::NAN, -1.0), (-f32::NAN, 1.0), (-f32::NAN, f32::NEG_INFINITY)]
            {
                let mut row = [others; 300];
                row[at] = nan;
                for_each_form(&row, |level, source| {
                    assert_eq!(source.block_maxima(level, &mut Vec::new()), Err(at as u32));
                });
            }
        }
    }

    #[test]
    fn opposite_infinities_are_not_a_nan() {
        for_each_form(&[f32::INFINITY, f32::NEG_INFINITY, 0.0], |level, source| {
            let mut maxima = Vec::new();
            assert_eq!(source.block_maxima(level, &mut maxima), Ok(()));
            assert_eq!(maxima, [f32::INFINITY]);
        });
    }
}
