//! Finding the values that lie in a range.
//!
//! A branch for each vector would often be mispredicted. So each comparison sets one bit of a
//! 64-bit word, and only the set bits are visited afterwards.

use std::iter;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::element::Element;
use crate::BLOCK;

/// The number of values whose comparisons fit in one word of bits.
pub(crate) const WORD: usize = u64::BITS as usize;

/// One bit for each token of a block. Token `i` has bit `i % WORD` of word `i / WORD`.
pub(crate) type Hits = [u64; BLOCK / WORD];

/// Marks the values of `block` that are at least `floor`.
///
/// A short block is padded with −∞, so `floor` must be above −∞ for the padding to stay unmarked.
#[inline]
pub(crate) fn reaching<E: Element>(level: Level, block: &[E], floor: f32) -> Hits {
    #[inline(always)]
    fn kernel<S: Simd, E: Element>(simd: S, block: &[E; BLOCK], floor: f32) -> Hits {
        let mut hits = Hits::default();
        for (word, values) in hits.iter_mut().zip(block.as_chunks().0) {
            *word = word_of(
                simd,
                values,
                #[inline(always)]
                |logits| logits.simd_ge(floor),
            );
        }
        hits
    }
    let whole = |block: &[E; BLOCK]| dispatch!(level, simd => kernel(simd, block, floor));
    if let Some(block) = block.first_chunk() {
        return whole(block);
    }
    let mut padded = [E::REMOVED; BLOCK];
    padded[..block.len()].copy_from_slice(block);
    whole(&padded)
}

/// Appends the id of each token of `block` that is marked in `hits`, in ascending order.
#[inline(always)]
pub(crate) fn append_ids(block: usize, hits: Hits, ids: &mut Vec<u32>) {
    for (word, first) in hits.into_iter().zip(((block * BLOCK) as u32..).step_by(WORD)) {
        if word == u64::MAX {
            ids.extend(first..first + WORD as u32);
        } else {
            for bit in set_bits(word) {
                ids.push(first + bit as u32);
            }
        }
    }
}

/// Returns the indices of the values from `floor` to `ceiling`, both included, in ascending order.
///
/// The result is a `flat_map`, so `for_each` runs it as two plain nested loops, and `for` does not.
#[inline]
pub(crate) fn within(
    level: Level,
    values: &[f32],
    floor: f32,
    ceiling: f32,
) -> impl Iterator<Item = usize> {
    values.chunks(WORD).enumerate().flat_map(move |(index, values)| {
        set_bits(word_within(level, values, floor, ceiling)).map(move |bit| index * WORD + bit)
    })
}

/// Returns the index of match number `n`, counted from 0, among the `values` that equal `wanted`.
/// If there are too few matches, returns the last index.
pub(crate) fn nth(level: Level, values: &[f32], wanted: f32, mut n: usize) -> usize {
    for (index, values) in values.chunks(WORD).enumerate() {
        let word = word_within(level, values, wanted, wanted);
        match n.checked_sub(word.count_ones() as usize) {
            Some(left) => n = left,
            None => return index * WORD + set_bits(word).nth(n).unwrap_or(0),
        }
    }
    values.len() - 1
}

/// Marks the values from `floor` to `ceiling`, both included, among at most [`WORD`] values.
#[inline(never)]
fn word_within(level: Level, values: &[f32], floor: f32, ceiling: f32) -> u64 {
    #[inline(always)]
    fn kernel<S: Simd>(simd: S, values: &[f32; WORD], floor: f32, ceiling: f32) -> u64 {
        word_of(
            simd,
            values,
            #[inline(always)]
            |logits| logits.simd_ge(floor) & logits.simd_le(ceiling),
        )
    }
    let whole =
        |values: &[f32; WORD]| dispatch!(level, simd => kernel(simd, values, floor, ceiling));
    if let Some(values) = values.first_chunk() {
        return whole(values);
    }
    // The padding is NaN because NaN is in no range.
    let mut padded = [f32::NAN; WORD];
    padded[..values.len()].copy_from_slice(values);
    whole(&padded)
}

/// Returns the positions of the set bits of `word`, from the lowest.
#[inline(always)]
pub(crate) fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

/// Runs `test` on each vector of `values`, and packs the results into one bit for each value.
#[inline(always)]
fn word_of<S: Simd, E: Element>(
    simd: S,
    values: &[E; WORD],
    test: impl Fn(S::f32s) -> S::mask32s,
) -> u64 {
    let mut word = 0;
    for (index, chunk) in values.chunks_exact(S::f32s::LEN).enumerate() {
        word |= test(E::load(simd, chunk)).to_bitmask() << (index * S::f32s::LEN);
    }
    word
}

#[cfg(test)]
mod tests {
    use super::super::levels;
    use super::*;

    #[test]
    fn both_searches_match_a_plain_filter() {
        let values: Vec<f32> = (0..BLOCK).map(|index| (index % 9) as f32).collect();
        for (level, length) in levels().into_iter().flat_map(|l| (0..=BLOCK).map(move |n| (l, n))) {
            let values = &values[..length];
            let expected = |range: std::ops::RangeInclusive<usize>| -> Vec<usize> {
                (0..length).filter(|index| range.contains(&(index % 9))).collect()
            };
            assert_eq!(within(level, values, 3.0, 5.0).collect::<Vec<_>>(), expected(3..=5));

            let hits = reaching(level, values, 7.0);
            let found = (0..BLOCK).filter(|index| hits[index / WORD] >> (index % WORD) & 1 == 1);
            assert_eq!(found.collect::<Vec<_>>(), expected(7..=8));
        }
    }
}
