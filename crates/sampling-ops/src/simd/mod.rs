//! The vector loops of the CPU kernel.
//!
//! Each loop is written once and compiled for every SIMD level. `dispatch!` picks a level at run
//! time, so a default build is fast. Every function that `dispatch!` calls must be
//! `inline(always)`, or else it is compiled without that level's instructions.
//!
//! The loops that one draw calls from several places are `inline(never)`. After a forward pass, each
//! copy of a loop has to be fetched from memory, which takes longer than calling it.
//!
//! This file has the small loops that go over a slice once. Each larger algorithm has a module.

pub(crate) mod compact;
pub(crate) mod element;
pub(crate) mod exp;
pub(crate) mod level;
pub(crate) mod nonzero;
mod scale;
mod scan;
pub(crate) mod search;
pub(crate) mod select;
mod source;
pub(crate) mod spread;
pub(crate) mod tail;

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::noise::uniform;
use crate::{BLOCK, Generator};
pub(crate) use scale::Scale;
pub(crate) use source::Source;

/// The logits of one block, with −∞ past the end of the row.
pub(crate) type Block = [f32; BLOCK];

/// Clamps a logit to the finite range, so that an overflow neither removes a token nor forces it.
#[inline(always)]
pub(crate) fn saturate(logit: f32) -> f32 {
    logit.clamp(f32::MIN, f32::MAX)
}

/// Returns the largest of `logits`, or −∞ if the slice is empty. No logit may be NaN.
#[inline(never)]
pub(crate) fn max(level: Level, logits: &[f32]) -> f32 {
    #[inline(always)]
    fn kernel<S: Simd>(simd: S, logits: &[f32]) -> f32 {
        // Independent chains hide the instruction's latency.
        const CHAINS: usize = 4;
        let groups = logits.chunks_exact(CHAINS * S::f32s::LEN);
        let chunks = groups.remainder().chunks_exact(S::f32s::LEN);
        let rest = chunks.remainder().iter();
        let rest = rest.fold(f32::NEG_INFINITY, |max, &z| if z > max { z } else { max });
        let mut highest = [S::f32s::splat(simd, rest); CHAINS];
        for chunk in chunks {
            highest[0] = highest[0].max(S::f32s::from_slice(simd, chunk));
        }
        for group in groups {
            for (chain, chunk) in highest.iter_mut().zip(group.chunks_exact(S::f32s::LEN)) {
                *chain = chain.max(S::f32s::from_slice(simd, chunk));
            }
        }
        highest[0].max(highest[1]).max(highest[2].max(highest[3])).reduce_max()
    }
    dispatch!(level, simd => kernel(simd, logits))
}

/// Sets to −∞ each token of `block` whose bit in `words` is not set.
///
/// Token `i` of the block has bit `i % 32` of word `i / 32`. Tokens past the end of `words` stay.
pub(crate) fn apply_bitmask(level: Level, block: &mut Block, words: &[u32]) {
    #[inline(always)]
    fn kernel<S: Simd>(simd: S, block: &mut Block, words: &[u32]) {
        let lanes = S::f32s::LEN;
        let lane_bits = S::u32s::from_fn(simd, |lane| 1 << lane);
        let removed = S::f32s::splat(simd, f32::NEG_INFINITY);
        for (logits, &word) in block.as_chunks_mut::<32>().0.iter_mut().zip(words) {
            let word = S::u32s::splat(simd, word);
            for (index, chunk) in logits.chunks_exact_mut(lanes).enumerate() {
                let is_unset = (word & (lane_bits << (index * lanes) as u32)).simd_eq(0);
                // Selecting between the logit and −∞ would compile to a masked store, which is slow
                // on AMD. Taking the minimum with −∞ or +∞ gives the same values with a plain
                // store.
                let ceiling = is_unset.select(removed, -removed);
                S::f32s::from_slice(simd, chunk).min(ceiling).store_slice(chunk);
            }
        }
    }
    dispatch!(level, simd => kernel(simd, block, words));
}

/// Applies `scale` to each logit in place. The compiler vectorises the plain loop.
#[inline(never)]
pub(crate) fn scale(level: Level, logits: &mut [f32], scale: Scale) {
    dispatch!(level, _ => for logit in logits {
        *logit = scale.apply(*logit);
    });
}

/// Replaces each logit, even one of −∞, with `change` of it. The compiler vectorises the plain loop
/// if `change` has no branch.
#[inline]
pub(crate) fn map(level: Level, logits: &mut [f32], change: impl Fn(f32) -> f32) {
    dispatch!(level, _ => for logit in logits {
        *logit = change(*logit);
    });
}

/// Writes −∞ to all of `output`, with the widest stores that the level has.
#[inline]
pub(crate) fn fill_removed(level: Level, output: &mut [MaybeUninit<f32>]) {
    dispatch!(level, _ => for logit in output {
        logit.write(f32::NEG_INFINITY);
    });
}

/// Sets each logit below `floor` to −∞.
///
/// The loop takes a minimum and does not store conditionally, so that it is vectorised without a
/// masked store.
pub(crate) fn remove_below(level: Level, logits: &mut [f32], floor: f32) {
    dispatch!(level, _ => for logit in logits {
        *logit = logit.min(if *logit < floor { f32::NEG_INFINITY } else { f32::INFINITY });
    });
}

/// Writes `change` of each survivor's logit to `output`, and −∞ for the other tokens.
pub(crate) fn map_survivors(
    level: Level,
    logits: &[f32],
    output: &mut [f32],
    change: impl Fn(f32) -> f32,
) {
    combine(level, logits, output, move |logit, _| {
        let changed = change(logit);
        if logit == f32::NEG_INFINITY { logit } else { changed }
    });
}

/// Replaces each `output[i]` with `change(logits[i], output[i])`.
pub(crate) fn combine(
    level: Level,
    logits: &[f32],
    output: &mut [f32],
    change: impl Fn(f32, f32) -> f32,
) {
    // The slices are arguments and not captures, so the compiler knows that they do not overlap and
    // can vectorise the loop.
    #[inline(always)]
    fn kernel(logits: &[f32], output: &mut [f32], change: impl Fn(f32, f32) -> f32) {
        for (output, &logit) in output.iter_mut().zip(logits) {
            *output = change(logit, *output);
        }
    }
    dispatch!(level, _ => kernel(logits, output, change));
}

/// Returns the sum of `values` in f64.
///
/// The sum is kept in eight parts at every SIMD level, so the result does not depend on the
/// machine.
#[inline(never)]
pub(crate) fn sum(level: Level, values: &[f32]) -> f64 {
    let (groups, rest) = values.as_chunks::<8>();
    let mut sums = [0.0; 8];
    dispatch!(level, _ => for group in groups {
        // This `for_each` over a fixed eight values is the part that is vectorised.
        sums.iter_mut().zip(group).for_each(|(sum, &value)| *sum += f64::from(value));
    });
    sums.into_iter().chain(rest.iter().copied().map(f64::from)).sum()
}

/// Sets `ceilings` to an upper bound on each entrant's score in an exponential race.
///
/// `ceilings[i]` is at least `weights[i] * factor / u`, where u is `words[i]` as a uniform number.
/// A true score divides by −ln(1 − u), which is at least u, so the bound needs no logarithm.
#[inline]
pub(crate) fn score_ceilings(
    level: Level,
    weights: &[f32],
    factor: f32,
    words: &[u32],
    ceilings: &mut Vec<f32>,
) {
    #[inline(always)]
    fn kernel(weights: &[f32], factor: f32, words: &[u32], ceilings: &mut [f32]) {
        for ((ceiling, &weight), &word) in ceilings.iter_mut().zip(weights).zip(words) {
            *ceiling = weight * factor / uniform(word) as f32;
        }
    }
    // The margin covers the rounding here, and that of the score which a ceiling is compared with.
    let factor = factor * (1.0 + 8.0 * f32::EPSILON);
    ceilings.resize(weights.len(), 0.0);
    dispatch!(level, _ => kernel(weights, factor, words, ceilings));
}

/// Starts to fetch `values` into the cache. Only x86 has an intrinsic for that, so elsewhere it does nothing.
#[inline(always)]
#[allow(unsafe_code, unused_variables)]
pub(crate) fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of_val(values) + 63).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, which is only a hint and cannot fault at any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(values.as_ptr().cast::<i8>().wrapping_add(offset)) };
    }
}

/// Starts to fetch the first cache line of `values`.
///
/// Most of the wait for a row that is picked out of a large matrix is the lookup of its page. The
/// CPU overlaps those lookups only if it is asked for little else in between.
#[inline(always)]
pub(crate) fn prefetch_start<T>(values: &[T]) {
    // A prefetch covers the line at a slice's address, even if the slice is empty.
    prefetch(&values[..0]);
}

/// Sets `words` to the first `count` words of `noise`. The generator makes four words at a time, so
/// `count` is rounded up to a multiple of four.
#[inline]
pub(crate) fn fill_words(level: Level, noise: Generator, count: usize, words: &mut Vec<u32>) {
    words.resize(count.next_multiple_of(4), 0);
    let groups = words.as_chunks_mut::<4>().0;
    dispatch!(level, _ => for (index, group) in groups.iter_mut().enumerate() {
        *group = noise.four_words(index as u32);
    });
}

/// Returns every level that this machine can run, including the scalar one.
#[cfg(test)]
pub(crate) fn levels() -> Vec<Level> {
    [vec![Level::fallback()], level::simd_levels()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_sees_every_position() {
        for level in levels() {
            assert_eq!(max(level, &[]), f32::NEG_INFINITY);
            for at in 0..137 {
                let mut logits = [-2.0; 137];
                logits[at] = -1.0;
                assert_eq!(max(level, &logits), -1.0);
            }
        }
    }

    #[test]
    fn each_bit_masks_its_own_token() {
        let words = [0x8000_0001, 0, u32::MAX, 0x1234_5678, 0xdead_beef];
        for level in levels() {
            let mut block = [1.0; BLOCK];
            apply_bitmask(level, &mut block, &words);
            let is_kept =
                |id: usize| words.get(id / 32).is_none_or(|word| word >> (id % 32) & 1 == 1);
            assert!((0..BLOCK).all(|id| (block[id] == 1.0) == is_kept(id)));
        }
    }

    #[test]
    fn bulk_words_are_the_generators_words() {
        let noise = Generator::new(5, 1, 2, 0);
        for level in levels() {
            let mut words = Vec::new();
            fill_words(level, noise, 977, &mut words);
            assert!((0..977).all(|index| words[index as usize] == noise.word(index)));
        }
    }
}
