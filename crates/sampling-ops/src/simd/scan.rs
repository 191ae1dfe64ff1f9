//! The one pass over the whole row, which finds each block's maximum and whether there is a NaN.
//!
//! Reducing a vector across its lanes is slow, so the scan avoids doing that for each block. It
//! first reduces a block to one vector, by lane-wise maxima. It then takes a *group* of as many
//! blocks as a vector has lanes, and folds their vectors in pairs until one vector is left. Lane
//! `i` of that vector is the maximum of block `i`.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};
use half::{bf16, f16};

use super::element::Element;
use crate::BLOCK;

/// The most blocks in a group, which is the number of 16-bit lanes in the widest vector.
const LARGEST_GROUP: usize = 32;

/// Sets `maxima` to the maximum of each block of `row`, and returns whether the row has a NaN. If
/// it has one, the maxima mean nothing.
#[inline]
pub(crate) fn f32_maxima(level: Level, row: &[f32], maxima: &mut Vec<f32>) -> bool {
    let scan = |maxima: &mut [f32]| dispatch!(level, simd => scan_f32(simd, row, maxima));
    with_whole_groups(row.len(), maxima, scan)
}

/// Returns the largest logit among the tokens whose bits are set in `words`, or −∞ if none is set.
/// `block` must be whole and have no NaN.
pub(crate) fn masked_max<E: Element>(level: Level, block: &[E], words: &[u32]) -> f32 {
    #[inline(always)]
    fn kernel<S: Simd, E: Element>(simd: S, block: &[E], words: &[u32]) -> f32 {
        let lanes = S::f32s::LEN;
        let removed = S::f32s::splat(simd, f32::NEG_INFINITY);
        let lane_bits = S::u32s::from_fn(simd, |lane| 1 << lane);
        // Two independent chains hide the instruction's latency.
        let mut highest = [removed; 2];
        for (logits, &word) in block[..BLOCK].chunks_exact(32).zip(&words[..BLOCK / 32]) {
            let word = S::u32s::splat(simd, word);
            for (index, chunk) in logits.chunks_exact(lanes).enumerate() {
                let is_unset = (word & (lane_bits << (index * lanes) as u32)).simd_eq(0);
                let logits = is_unset.select(removed, E::load(simd, chunk));
                highest[index % 2] = highest[index % 2].max(logits);
            }
        }
        highest[0].max(highest[1]).reduce_max()
    }
    dispatch!(level, simd => kernel(simd, block, words))
}

/// Sets `maxima` to the maximum of each block of `row`, which holds the bits of floats of type `H`.
/// Returns whether the row has a NaN. If it has one, the maxima mean nothing.
pub(crate) fn half_maxima<H: HalfFloat>(level: Level, row: &[u16], maxima: &mut Vec<f32>) -> bool {
    let scan = |maxima: &mut [f32]| dispatch!(level, simd => scan_half::<_, H>(simd, row, maxima));
    with_whole_groups(row.len(), maxima, scan)
}

/// Runs `scan` with `maxima` padded to whole groups, so that it can always store whole vectors, and
/// then trims `maxima` to the row's blocks. Returns what `scan` returns.
fn with_whole_groups(
    tokens: usize,
    maxima: &mut Vec<f32>,
    scan: impl FnOnce(&mut [f32]) -> bool,
) -> bool {
    let blocks = tokens.div_ceil(BLOCK);
    maxima.resize(blocks.next_multiple_of(LARGEST_GROUP), 0.0);
    let has_nan = scan(maxima);
    maxima.truncate(blocks);
    has_nan
}

/// Returns a vector whose lane `i` is the largest lane of `reduce` of block `i` of `group`.
///
/// `vectors` is working space. If the group is short, the lanes past its last block hold leftovers.
#[inline(always)]
fn fold_group<S: Simd, T: Copy, V: SimdBase<S>>(
    group: &[T],
    vectors: &mut [V; LARGEST_GROUP],
    mut reduce: impl FnMut(&[T; BLOCK]) -> V,
) -> V {
    let (blocks, rest) = group.as_chunks::<BLOCK>();
    // In a whole group, each pair of blocks is folded at once, so half as many vectors are stored.
    if blocks.len() == V::LEN {
        for pair in 0..V::LEN / 2 {
            vectors[pair] = fold_pair(reduce(&blocks[2 * pair]), reduce(&blocks[2 * pair + 1]));
        }
        return fold(&mut vectors[..V::LEN / 2]);
    }
    for (vector, block) in vectors.iter_mut().zip(blocks) {
        *vector = reduce(block);
    }
    // A short last block is padded with one of its own values, which cannot change its maximum.
    if let Some(&padding) = rest.first() {
        let mut last = [padding; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        vectors[blocks.len()] = reduce(&last);
    }
    fold(&mut vectors[..V::LEN])
}

/// Folds `vectors`, whose length is a power of two, in pairs until one is left.
#[inline(always)]
fn fold<S: Simd, V: SimdBase<S>>(vectors: &mut [V]) -> V {
    for halving in 1..=vectors.len().ilog2() {
        for pair in 0..vectors.len() >> halving {
            vectors[pair] = fold_pair(vectors[2 * pair], vectors[2 * pair + 1]);
        }
    }
    vectors[0]
}

/// Returns the larger of each two neighbouring lanes. The results for `first` fill the lower half
/// of the vector, and those for `second` the upper half.
#[inline(always)]
fn fold_pair<S: Simd, V: SimdBase<S>>(first: V, second: V) -> V {
    let (even, odd) = first.deinterleave(second);
    even.max(odd)
}

/// Writes the maximum of each block of an f32 row, and returns whether the row has a NaN.
///
/// A vector maximum may drop a NaN, so the scan also keeps a sum, which any NaN turns into NaN. A
/// sum of products costs only one instruction for two vectors, so it is tried first. But a −∞ in
/// the row can turn that sum into NaN too. After the first such alarm, the rest of the row uses a
/// plain sum, which gives a false alarm only where +∞ meets −∞. Each group that raises an alarm
/// under the plain sum is checked one logit at a time.
#[inline(always)]
fn scan_f32<S: Simd>(simd: S, row: &[f32], maxima: &mut [f32]) -> bool {
    let done = scan_until_nan::<S, true>(simd, row, maxima);
    let rest = &row[done..];
    let maxima = &mut maxima[done / BLOCK..];
    let mut done = 0;
    while done < rest.len() {
        done += scan_until_nan::<S, false>(simd, &rest[done..], &mut maxima[done / BLOCK..]);
        let suspects = &rest[done..rest.len().min(done + S::f32s::LEN * BLOCK)];
        if suspects.iter().any(|logit| logit.is_nan()) {
            return true;
        }
        done += suspects.len();
    }
    false
}

/// Writes block maxima, up to and including those of the first group whose sum is NaN.
///
/// Returns the number of logits before that group, or the row's length if there is no such group.
/// `PRODUCTS` chooses the sum of products over the plain sum.
#[inline(always)]
fn scan_until_nan<S: Simd, const PRODUCTS: bool>(
    simd: S,
    row: &[f32],
    maxima: &mut [f32],
) -> usize {
    // Independent chains hide the instructions' latency.
    const CHAINS: usize = 4;
    let lanes = S::f32s::LEN;
    // Each block has this many logits before its first aligned vector.
    let misalignment = row.as_ptr().align_offset(size_of::<S::f32s>()) % lanes;
    let mut vectors = [S::f32s::splat(simd, 0.0); LARGEST_GROUP];
    let groups = row.chunks(lanes * BLOCK).zip(maxima.chunks_exact_mut(lanes));
    for (index, (group, maxima)) in groups.enumerate() {
        let mut sums = [S::f32s::splat(simd, 1.0); CHAINS];
        let folded = fold_group(
            group,
            &mut vectors,
            #[inline(always)]
            |block| {
                // A load across two cache lines costs double, so only the block's first and last
                // vectors are unaligned. Those two overlap the aligned ones, which does not change
                // a maximum.
                let aligned = &block[misalignment..][..BLOCK - lanes];
                let vector = |index: usize| match index {
                    0 => &block[..lanes],
                    _ => &aligned[(index - 1) * lanes..][..lanes],
                };
                let mut highest = [S::f32s::splat(simd, 0.0); CHAINS];
                for step in 0..BLOCK / (2 * lanes) {
                    let first = S::f32s::from_slice(simd, vector(2 * step));
                    let second = S::f32s::from_slice(simd, vector(2 * step + 1));
                    let chain = step % CHAINS;
                    let higher = first.max(second);
                    highest[chain] =
                        if step < CHAINS { higher } else { highest[chain].max(higher) };
                    sums[chain] = if PRODUCTS {
                        first.mul_add(second, sums[chain])
                    } else {
                        first + second + sums[chain]
                    };
                }
                let last = S::f32s::from_slice(simd, &block[BLOCK - lanes..]);
                sums[0] += last;
                highest[0].max(last).max(highest[1]).max(highest[2].max(highest[3]))
            },
        );
        folded.store_slice(maxima);
        if ((sums[0] + sums[1]) + (sums[2] + sums[3])).is_nan().any_true() {
            return index * lanes * BLOCK;
        }
    }
    row.len()
}

/// A 16-bit float type, whose rows are scanned as integers.
pub(crate) trait HalfFloat: Element {
    /// The bits of +∞. Every larger magnitude is a NaN.
    const INFINITY_BITS: u16;

    fn with_bits(bits: u16) -> Self;
}

impl HalfFloat for bf16 {
    const INFINITY_BITS: u16 = Self::INFINITY.to_bits();

    #[inline(always)]
    fn with_bits(bits: u16) -> Self {
        Self::from_bits(bits)
    }
}

impl HalfFloat for f16 {
    const INFINITY_BITS: u16 = Self::INFINITY.to_bits();

    #[inline(always)]
    fn with_bits(bits: u16) -> Self {
        Self::from_bits(bits)
    }
}

/// Writes the maximum of each block of a 16-bit row, and returns whether the row has a NaN.
///
/// The floats are compared as integers, so only the maxima are ever converted. Read as signed
/// integers, the floats without a sign bit are in order, and above all the others. The floats with
/// a sign bit are in reverse order. So the largest float is the highest integer if that is not
/// negative, and otherwise it is the lowest integer.
///
/// The bits of a NaN lie past those of the infinity of its sign. So the row's highest signed
/// integer shows a positive NaN, and its highest unsigned integer shows a negative one.
#[inline(always)]
fn scan_half<S: Simd, H: HalfFloat>(simd: S, row: &[u16], maxima: &mut [f32]) -> bool {
    const SIGN: u16 = 1 << 15;
    let lanes = S::i16s::LEN;
    let mut most_negative = S::u16s::splat(simd, 0);
    let mut most_positive = S::i16s::splat(simd, 0);
    let mut vectors = [most_positive; LARGEST_GROUP];
    for (group, maxima) in row.chunks(lanes * BLOCK).zip(maxima.chunks_exact_mut(lanes)) {
        let folded = fold_group(
            group,
            &mut vectors,
            #[inline(always)]
            |block| {
                let mut highest = S::i16s::splat(simd, i16::MIN);
                let mut lowest = S::i16s::splat(simd, i16::MAX);
                for chunk in block.chunks_exact(lanes) {
                    let bits = S::u16s::from_slice(simd, chunk);
                    most_negative = most_negative.max(bits);
                    highest = highest.max(bits.cast_signed());
                    lowest = lowest.min(bits.cast_signed());
                }
                // Flipping the magnitude's bits puts the negative floats in order, so that the fold
                // can take plain maxima.
                highest.simd_ge(0).select(highest, lowest ^ i16::MAX)
            },
        );
        most_positive = most_positive.max(folded);
        // Flipping the negative maxima back gives the floats' own bits.
        let bits = folded.simd_ge(0).select(folded, folded ^ i16::MAX).cast_unsigned();
        for (max, &bits) in maxima.iter_mut().zip(bits.as_slice()) {
            *max = H::with_bits(bits).value();
        }
    }
    most_positive.reduce_max().cast_unsigned() > H::INFINITY_BITS
        || most_negative.reduce_max() > SIGN | H::INFINITY_BITS
}

#[cfg(test)]
mod tests {
    use super::super::levels;
    use super::*;
    use crate::Generator;
    use crate::simd::source::Source;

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
        for length in (1..40).chain([255, 256, 257, 511, 513, 1000, 4096, 4097, 8192, 17_000]) {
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
    fn a_nan_is_found_in_any_group_of_blocks() {
        for at in (0..17_000).step_by(499) {
            let mut row: Vec<f32> =
                [f32::NEG_INFINITY, 0.0, 3.0].into_iter().cycle().take(17_000).collect();
            row[at] = f32::NAN;
            for_each_form(&row, |level, source| {
                assert_eq!(source.block_maxima(level, &mut Vec::new()), Err(at as u32));
            });
        }
    }

    #[test]
    fn every_alignment_sees_every_position() {
        for (level, start) in levels().into_iter().flat_map(|l| (0..16).map(move |s| (l, s))) {
            let mut memory = [-1.0; 16 + BLOCK];
            for at in start..start + BLOCK {
                let mut maxima = Vec::new();
                memory[at] = 2.0;
                assert!(!f32_maxima(level, &memory[start..][..BLOCK], &mut maxima));
                assert_eq!(maxima, [2.0]);
                memory[at] = f32::NAN;
                assert!(f32_maxima(level, &memory[start..][..BLOCK], &mut maxima));
                memory[at] = -1.0;
            }
        }
    }

    #[test]
    fn opposite_infinities_are_not_a_nan() {
        let mut row = vec![f32::NEG_INFINITY; 40 * BLOCK + 3];
        row.iter_mut().step_by(BLOCK).for_each(|logit| *logit = f32::INFINITY);
        for_each_form(&row, |level, source| {
            let mut maxima = Vec::new();
            assert_eq!(source.block_maxima(level, &mut maxima), Ok(()));
            assert_eq!(maxima, [f32::INFINITY; 41]);
        });
    }
}
