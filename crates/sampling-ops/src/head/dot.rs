//! The integer products of a hidden state with a tile of the 8-bit weights.
//!
//! A *tile* is [`TILE_ROWS`] rows of the weights. It is stored by pairs of columns: first columns 0
//! and 1 of every row, then columns 2 and 3 of every row, and so on. So a product reads the tile
//! from start to end. Each row's sum also stays in a lane of its own, and x86 has an instruction
//! that multiplies a pair of 16-bit integers and adds both products into such a lane.

use fearless_simd::Level;

/// The number of rows of the weights, and so of tokens, in one tile.
pub(super) const TILE_ROWS: usize = 32;

/// One pair of columns of a tile. Row `r` has entries `2 * r` and `2 * r + 1`.
pub(super) type Pairs = [i8; 2 * TILE_ROWS];

/// Returns the dot product of each row of `tile` with `state`, which is also stored in pairs.
///
/// The caller must scale `state` so that no sum overflows an i32. The sums are then exact, so every
/// SIMD level gives the same result.
#[inline]
pub(super) fn tile_products(level: Level, tile: &[Pairs], state: &[[i16; 2]]) -> [i32; TILE_ROWS] {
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
    for (pairs, state) in tile.iter().zip(state) {
        for (sum, pair) in sums.iter_mut().zip(pairs.as_chunks::<2>().0) {
            *sum +=
                i32::from(pair[0]) * i32::from(state[0]) + i32::from(pair[1]) * i32::from(state[1]);
        }
    }
    sums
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
    use fearless_simd::{i8x16, i8x32, i32x8, i32x16, kernel};

    use super::{Pairs, TILE_ROWS, joined};

    /// How many bytes ahead the loops prefetch. They have to, because the hardware's own
    /// prefetching stops at the end of each page.
    const AHEAD: usize = 4096;

    kernel!(
        #[inline]
        pub(super) fn with_avx2(
            token: Avx2,
            tile: &[Pairs],
            state: &[[i16; 2]],
        ) -> [i32; TILE_ROWS] {
            // Each of the four vectors holds the sums of eight rows.
            let mut lanes = [_mm256_setzero_si256(); 4];
            for (pairs, &state) in tile.iter().zip(state) {
                _mm_prefetch::<_MM_HINT_T0>(pairs.as_ptr().cast::<i8>().wrapping_add(AHEAD));
                let state = _mm256_set1_epi32(joined(state));
                for (sums, weights) in lanes.iter_mut().zip(pairs.as_chunks::<16>().0) {
                    let weights = _mm256_cvtepi8_epi16(i8x16::from_slice(token, weights).into());
                    *sums = _mm256_add_epi32(*sums, _mm256_madd_epi16(weights, state));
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
            tile: &[Pairs],
            state: &[[i16; 2]],
        ) -> [i32; TILE_ROWS] {
            // Each of the two vectors holds the sums of sixteen rows.
            let mut lanes = [_mm512_setzero_si512(); 2];
            for (pairs, &state) in tile.iter().zip(state) {
                _mm_prefetch::<_MM_HINT_T0>(pairs.as_ptr().cast::<i8>().wrapping_add(AHEAD));
                let state = _mm512_set1_epi32(joined(state));
                for (sums, weights) in lanes.iter_mut().zip(pairs.as_chunks::<32>().0) {
                    let weights = _mm512_cvtepi8_epi16(i8x32::from_slice(token, weights).into());
                    *sums = _mm512_dpwssd_epi32(*sums, weights, state);
                }
            }
            let mut sums = [0; TILE_ROWS];
            for (lanes, sums) in lanes.into_iter().zip(sums.chunks_exact_mut(16)) {
                i32x16::simd_from(token, lanes).store_slice(sums);
            }
            sums
        }
    );
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{i8x16, i32x4, kernel};

    use super::{Pairs, TILE_ROWS, joined};

    kernel!(
        #[inline]
        pub(super) fn with_neon(
            token: Neon,
            tile: &[Pairs],
            state: &[[i16; 2]],
        ) -> [i32; TILE_ROWS] {
            // Each row has two lanes, one for each column of a pair. They are added at the end.
            let mut lanes = [[vdupq_n_s32(0); 4]; 4];
            for (pairs, &state) in tile.iter().zip(state) {
                let state = vreinterpretq_s16_s32(vdupq_n_s32(joined(state)));
                for (sums, weights) in lanes.iter_mut().zip(pairs.as_chunks::<16>().0) {
                    let weights: int8x16_t = i8x16::from_slice(token, weights).into();
                    let halves = [vmovl_s8(vget_low_s8(weights)), vmovl_high_s8(weights)];
                    for (sums, half) in sums.as_chunks_mut::<2>().0.iter_mut().zip(halves) {
                        sums[0] = vmlal_s16(sums[0], vget_low_s16(half), vget_low_s16(state));
                        sums[1] = vmlal_high_s16(sums[1], half, state);
                    }
                }
            }
            let mut sums = [0; TILE_ROWS];
            for (lanes, sums) in lanes.as_flattened().chunks_exact(2).zip(sums.chunks_exact_mut(4))
            {
                i32x4::simd_from(token, vpaddq_s32(lanes[0], lanes[1])).store_slice(sums);
            }
            sums
        }
    );
}
