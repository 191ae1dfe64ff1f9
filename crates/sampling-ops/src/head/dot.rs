//! The integer products of a state with a tile of the 8-bit weights.
//!
//! A tile holds, for each pair of columns, that pair of each of its rows. So it is read from start to end, and
//! each row's sum stays in a lane of its own.

use fearless_simd::Level;

pub(super) const TILE_ROWS: usize = 32;

/// One pair of columns of a tile.
pub(super) type Pairs = [i8; 2 * TILE_ROWS];

/// Each row's product with `state`. The caller keeps it within an i32.
#[inline]
pub(super) fn tile_products(level: Level, tile: &[Pairs], state: &[[i16; 2]]) -> [i32; TILE_ROWS] {
    #[cfg(target_arch = "x86_64")]
    match (level.as_avx512(), level.as_avx2()) {
        (Some(token), _) => return x86::with_vnni(token, tile, state),
        (_, Some(token)) => return x86::with_avx2(token, tile, state),
        _ => {}
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(token) = level.as_neon() {
        return arm::with_neon(token, tile, state);
    }
    let (_, mut sums) = (level, [0; TILE_ROWS]);
    for (pairs, state) in tile.iter().zip(state) {
        for (sum, pair) in sums.iter_mut().zip(pairs.as_chunks::<2>().0) {
            *sum +=
                i32::from(pair[0]) * i32::from(state[0]) + i32::from(pair[1]) * i32::from(state[1]);
        }
    }
    sums
}

/// Two coordinates as one lane.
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

    /// The bytes to ask for in advance, as the hardware's own prefetching stops at each page.
    const AHEAD: usize = 4096;

    kernel!(
        #[inline]
        pub(super) fn with_avx2(
            token: Avx2,
            tile: &[Pairs],
            state: &[[i16; 2]],
        ) -> [i32; TILE_ROWS] {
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
            // A pair's two products stay apart until the end.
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
