//! The integer products of a hidden state with the 4-bit planes of the weights.
//!
//! A *tile* is [`TILE_ROWS`] rows of the high plane. It is stored by *octets* of columns: first columns 0 to 7 of every
//! row, then columns 8 to 15, and so on. So a product reads the tile from start to end, and each row's sum stays in a
//! 32-bit lane of its own. A shift and a mask turn such a lane into two codes of 16 bits, and x86 has an instruction
//! that multiplies such a pair and adds both products into the lane.
//!
//! The low plane is read for a few rows only, so it is stored row by row.

use fearless_simd::Level;

/// The number of rows of the weights, and so of tokens, in one tile.
pub(super) const TILE_ROWS: usize = 32;
/// The number of columns that share a row's 32 bits in a tile.
pub(super) const OCTET: usize = 8;
/// The number of columns that share 32 bytes of the low plane. Byte i has column i in its low nibble, and column 32 + i
/// in its high one.
pub(super) const LOW_GROUP: usize = 64;

/// One octet of columns of a tile, with a word for each row. Byte i of a word has column i in its low nibble, and column
/// 4 + i in its high one.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Octets(pub(super) [u32; TILE_ROWS]);

/// One octet of a state's codes, as four pairs. Pair n is for nibble n of each half of a word.
pub(super) type StatePairs = [[i16; 2]; 4];

/// Packs the high nibbles of eight codes into a word of a tile.
#[inline(always)]
pub(super) fn high_word(codes: [u8; OCTET]) -> u32 {
    let codes = u64::from_le_bytes(codes);
    (codes >> 4 & 0x0f0f_0f0f | codes >> 32 & 0xf0f0_f0f0) as u32
}

/// Puts eight of a state's codes in the order in which a word of a tile has their columns.
pub(super) fn state_pairs(codes: [i16; OCTET]) -> StatePairs {
    [0, 4, 1, 5].map(|column| [codes[column], codes[column + 2]])
}

/// Packs the low nibbles of a group of codes.
#[inline(always)]
pub(super) fn low_bytes(codes: &[u8; LOW_GROUP]) -> [u8; LOW_GROUP / 2] {
    let mut bytes = [0; LOW_GROUP / 2];
    for at in 0..LOW_GROUP / 2 {
        bytes[at] = codes[at] & 15 | codes[LOW_GROUP / 2 + at] << 4;
    }
    bytes
}

/// Returns the dot product of one row of the low plane with a state's codes.
#[inline(always)]
pub(super) fn low_product(row: &[u8], state: &[i16]) -> i32 {
    const HALF: usize = LOW_GROUP / 2;
    let mut sums = [0; HALF / 2];
    for (bytes, state) in row.as_chunks::<HALF>().0.iter().zip(state.as_chunks::<LOW_GROUP>().0) {
        // The products are summed in pairs, which the compiler makes one instruction of.
        for (lane, sum) in sums.iter_mut().enumerate() {
            let low = |at: usize| i32::from(bytes[at] & 15) * i32::from(state[at]);
            let high = |at: usize| i32::from(bytes[at] >> 4) * i32::from(state[HALF + at]);
            *sum += (low(2 * lane) + low(2 * lane + 1)) + (high(2 * lane) + high(2 * lane + 1));
        }
    }
    sums.iter().sum()
}

/// Returns the dot product of each row of `tile` with `state`.
///
/// The caller must scale `state` so that 16 times a sum fits an i32. The sums are then exact, so every SIMD level gives
/// the same result.
#[inline]
pub(super) fn tile_products(
    level: Level,
    tile: &[Octets],
    state: &[StatePairs],
) -> [i32; TILE_ROWS] {
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = level.as_avx512() {
        return x86::with_vnni(token, tile, state);
    } else if let Some(token) = level.as_avx2() {
        return x86::with_avx2(token, tile, state);
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(token) = level.as_neon() {
        return arm::with_neon(token, tile, state);
    }
    // Other architectures have only the plain loop, which needs no level.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = level;

    let mut sums = [0; TILE_ROWS];
    for (Octets(words), pairs) in tile.iter().zip(state) {
        for (nibble, [first, second]) in pairs.iter().enumerate() {
            for (sum, word) in sums.iter_mut().zip(words) {
                let codes = (word >> (4 * nibble)) as i32;
                *sum += (codes & 15) * i32::from(*first) + (codes >> 16 & 15) * i32::from(*second);
            }
        }
    }
    sums
}

/// Returns the [`tile_products`] of four states. With VNNI, they share the unpacking of the tile.
#[inline]
pub(super) fn tile_products_of_four(
    level: Level,
    tile: &[Octets],
    states: [&[StatePairs]; 4],
) -> [[i32; TILE_ROWS]; 4] {
    #[cfg(target_arch = "x86_64")]
    if let Some(token) = level.as_avx512() {
        return x86::four_with_vnni(token, tile, states);
    }
    states.map(|state| tile_products(level, tile, state))
}

/// Packs a pair of the state's coordinates into one 32-bit lane, so that it can be broadcast.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn joined([low, high]: [i16; 2]) -> i32 {
    i32::from(low as u16) | i32::from(high) << 16
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{i32x8, i32x16, kernel, u32x8, u32x16};

    use super::{Octets, StatePairs, TILE_ROWS, joined};

    /// How many bytes ahead the loops prefetch. They have to, because the hardware's own
    /// prefetching stops at the end of each page.
    const AHEAD: usize = 4096;

    kernel!(
        #[inline]
        pub(super) fn with_avx2(
            token: Avx2,
            tile: &[Octets],
            state: &[StatePairs],
        ) -> [i32; TILE_ROWS] {
            let nibble = _mm256_set1_epi16(15);
            // Each of the four vectors holds the sums of eight rows.
            let mut lanes = [_mm256_setzero_si256(); 4];
            for (Octets(words), pairs) in tile.iter().zip(state) {
                _mm_prefetch::<_MM_HINT_T0>(words.as_ptr().cast::<i8>().wrapping_add(AHEAD));
                _mm_prefetch::<_MM_HINT_T0>(words.as_ptr().cast::<i8>().wrapping_add(AHEAD + 64));
                let state = [
                    _mm256_set1_epi32(joined(pairs[0])),
                    _mm256_set1_epi32(joined(pairs[1])),
                    _mm256_set1_epi32(joined(pairs[2])),
                    _mm256_set1_epi32(joined(pairs[3])),
                ];
                for (sums, words) in lanes.iter_mut().zip(words.as_chunks::<8>().0) {
                    let words: __m256i = u32x8::from_slice(token, words).into();
                    let codes = [
                        _mm256_and_si256(words, nibble),
                        _mm256_and_si256(_mm256_srli_epi16::<4>(words), nibble),
                        _mm256_and_si256(_mm256_srli_epi16::<8>(words), nibble),
                        _mm256_srli_epi16::<12>(words),
                    ];
                    for (codes, state) in codes.into_iter().zip(state) {
                        *sums = _mm256_add_epi32(*sums, _mm256_madd_epi16(codes, state));
                    }
                }
            }
            let mut sums = [0; TILE_ROWS];
            for (lanes, sums) in lanes.into_iter().zip(sums.chunks_exact_mut(8)) {
                i32x8::simd_from(token, lanes).store_slice(sums);
            }
            sums
        }
    );

    kernel!(
        #[inline]
        pub(super) fn with_vnni(
            token: Avx512,
            tile: &[Octets],
            state: &[StatePairs],
        ) -> [i32; TILE_ROWS] {
            let nibble = _mm512_set1_epi16(15);
            let second_nibble = _mm512_set1_epi16(15 << 4);
            // Each sixteen rows have a vector of sums for each nibble, so that no product waits for another. The second
            // nibble is not shifted down, so its sums are 16 times too large until the end.
            let mut lanes = [[_mm512_setzero_si512(); 4]; 2];
            for (Octets(words), pairs) in tile.iter().zip(state) {
                for (sums, words) in lanes.iter_mut().zip(words.as_chunks::<16>().0) {
                    _mm_prefetch::<_MM_HINT_T0>(words.as_ptr().cast::<i8>().wrapping_add(AHEAD));
                    let words: __m512i = u32x16::from_slice(token, words).into();
                    let codes = [
                        _mm512_and_si512(words, nibble),
                        _mm512_and_si512(words, second_nibble),
                        _mm512_and_si512(_mm512_srli_epi16::<8>(words), nibble),
                        _mm512_srli_epi16::<12>(words),
                    ];
                    for at in 0..4 {
                        sums[at] = _mm512_dpwssd_epi32(
                            sums[at],
                            codes[at],
                            _mm512_set1_epi32(joined(pairs[at])),
                        );
                    }
                }
            }
            let mut sums = [0; TILE_ROWS];
            for ([first, second, third, fourth], sums) in
                lanes.into_iter().zip(sums.chunks_exact_mut(16))
            {
                let low = _mm512_add_epi32(first, _mm512_srai_epi32::<4>(second));
                i32x16::simd_from(token, _mm512_add_epi32(low, _mm512_add_epi32(third, fourth)))
                    .store_slice(sums);
            }
            sums
        }
    );

    kernel!(
        #[inline]
        pub(super) fn four_with_vnni(
            token: Avx512,
            tile: &[Octets],
            states: [&[StatePairs]; 4],
        ) -> [[i32; TILE_ROWS]; 4] {
            let nibble = _mm512_set1_epi16(15);
            let states = states.map(|state| &state[..tile.len()]);
            // For each state, each sixteen rows have two vectors of sums, which take the nibbles in turn.
            // The saturating instruction is used although no sum comes near its limit. In this loop the compiler would
            // split the wrapping one into a product and a sum, which is slower.
            let mut lanes = [[[_mm512_setzero_si512(); 2]; 2]; 4];
            for (octet, Octets(words)) in tile.iter().enumerate() {
                for (half, words) in words.as_chunks::<16>().0.iter().enumerate() {
                    _mm_prefetch::<_MM_HINT_T0>(words.as_ptr().cast::<i8>().wrapping_add(AHEAD));
                    let words: __m512i = u32x16::from_slice(token, words).into();
                    let codes = [
                        _mm512_and_si512(words, nibble),
                        _mm512_and_si512(_mm512_srli_epi16::<4>(words), nibble),
                        _mm512_and_si512(_mm512_srli_epi16::<8>(words), nibble),
                        _mm512_srli_epi16::<12>(words),
                    ];
                    for (lanes, state) in lanes.iter_mut().zip(states) {
                        for at in 0..4 {
                            let pair = _mm512_set1_epi32(joined(state[octet][at]));
                            lanes[half][at % 2] =
                                _mm512_dpwssds_epi32(lanes[half][at % 2], codes[at], pair);
                        }
                    }
                }
            }
            let mut sums = [[0; TILE_ROWS]; 4];
            for (&[even, odd], sums) in
                lanes.as_flattened().iter().zip(sums.as_flattened_mut().chunks_exact_mut(16))
            {
                i32x16::simd_from(token, _mm512_add_epi32(even, odd)).store_slice(sums);
            }
            sums
        }
    );
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{i32x4, kernel, u32x4};

    use super::{Octets, StatePairs, TILE_ROWS, joined};

    kernel!(
        #[inline]
        pub(super) fn with_neon(
            token: Neon,
            tile: &[Octets],
            state: &[StatePairs],
        ) -> [i32; TILE_ROWS] {
            let nibble = vdupq_n_u16(15);
            // Each row has two lanes, one for each column of a pair. They are added at the end.
            let mut lanes = [[vdupq_n_s32(0); 2]; TILE_ROWS / 4];
            for (Octets(words), pairs) in tile.iter().zip(state) {
                let state = [
                    vreinterpretq_s16_s32(vdupq_n_s32(joined(pairs[0]))),
                    vreinterpretq_s16_s32(vdupq_n_s32(joined(pairs[1]))),
                    vreinterpretq_s16_s32(vdupq_n_s32(joined(pairs[2]))),
                    vreinterpretq_s16_s32(vdupq_n_s32(joined(pairs[3]))),
                ];
                for (sums, words) in lanes.iter_mut().zip(words.as_chunks::<4>().0) {
                    let words = vreinterpretq_u16_u32(u32x4::from_slice(token, words).into());
                    let codes = [
                        vandq_u16(words, nibble),
                        vandq_u16(vshrq_n_u16::<4>(words), nibble),
                        vandq_u16(vshrq_n_u16::<8>(words), nibble),
                        vshrq_n_u16::<12>(words),
                    ];
                    for (codes, state) in codes.into_iter().zip(state) {
                        let codes = vreinterpretq_s16_u16(codes);
                        sums[0] = vmlal_s16(sums[0], vget_low_s16(codes), vget_low_s16(state));
                        sums[1] = vmlal_high_s16(sums[1], codes, state);
                    }
                }
            }
            let mut sums = [0; TILE_ROWS];
            for ([low, high], sums) in lanes.into_iter().zip(sums.chunks_exact_mut(4)) {
                i32x4::simd_from(token, vpaddq_s32(low, high)).store_slice(sums);
            }
            sums
        }
    );
}
