//! Finding the logits in a range. Each comparison sets a bit, and only set bits are visited,
//! since a branch for each vector would often be mispredicted.

use std::iter;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::element::Element;
use crate::batch::BLOCK;

pub(in super::super) const WORD: usize = u64::BITS as usize;

/// A bit for each token of a block.
pub(in super::super) type Hits = [u64; BLOCK / WORD];

/// Which values of a block, which may be short, are at least `floor`.
pub(in super::super) fn reaching<E: Element>(level: Level, block: &[E], floor: f32) -> Hits {
    #[inline(always)]
    fn kernel<S: Simd, E: Element>(simd: S, block: &[E], floor: f32) -> Hits {
        let mut hits = Hits::default();
        for (word, values) in hits.iter_mut().zip(block.chunks(WORD)) {
            *word = word_of::<S, E, false>(simd, values, floor, f32::INFINITY);
        }
        hits
    }
    dispatch!(level, simd => kernel(simd, block, floor))
}

/// The indices of the values from `floor` to `ceiling`, both included, in order.
#[inline]
pub(in super::super) fn within(
    level: Level,
    values: &[f32],
    floor: f32,
    ceiling: f32,
) -> impl Iterator<Item = usize> {
    values.chunks(WORD).enumerate().flat_map(move |(index, values)| {
        let word = dispatch!(level, simd => word_of::<_, _, true>(simd, values, floor, ceiling));
        set_bits(word).map(move |bit| index * WORD + bit)
    })
}

#[inline(always)]
pub(in super::super) fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

#[inline(always)]
fn word_of<S: Simd, E: Element, const HAS_CEILING: bool>(
    simd: S,
    values: &[E],
    floor: f32,
    ceiling: f32,
) -> u64 {
    #[inline(always)]
    fn of_vectors<S: Simd, E: Element, const HAS_CEILING: bool>(
        simd: S,
        values: &[E],
        (floor, ceiling): (f32, f32),
    ) -> u64 {
        let mut word = 0;
        for (index, chunk) in values.chunks_exact(S::f32s::LEN).enumerate() {
            let vector = E::load(simd, chunk);
            let reaches = vector.simd_ge(floor);
            let hits = if HAS_CEILING { reaches & vector.simd_le(ceiling) } else { reaches };
            word |= hits.to_bitmask() << (index * S::f32s::LEN);
        }
        word
    }
    // With its length known, the loop is unrolled.
    if let Some(whole) = values.first_chunk::<WORD>() {
        return of_vectors::<S, E, HAS_CEILING>(simd, whole, (floor, ceiling));
    }
    let mut word = of_vectors::<S, E, HAS_CEILING>(simd, values, (floor, ceiling));
    for index in values.len() / S::f32s::LEN * S::f32s::LEN..values.len() {
        let value = values[index].value();
        word |= u64::from((value >= floor) & (value <= ceiling)) << index;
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
