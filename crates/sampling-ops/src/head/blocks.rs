//! Reading a row of weights from GGUF's blocks.
//!
//! candle can decode every type, but only with the instructions that every x86-64 has. The three types that GGUF files
//! usually give their heads are decoded here with the machine's own vectors, to the same values.

use candle_core::quantized::GgmlDType;
use candle_core::quantized::k_quants::{self, GgmlType};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x32};
use half::{bf16, f16};

use crate::simd::element::Element;

/// The number of weights that a decoder gives at a time.
pub(super) const LANES: usize = 16;

/// Whether [`for_each_vector`] decodes this type.
pub(super) fn has_own_decoder(dtype: GgmlDType) -> bool {
    matches!(dtype, GgmlDType::Q8_0 | GgmlDType::Q6K | GgmlDType::Q4K)
}

/// Decodes the blocks in `bytes`, and gives `visit` each vector of their weights in turn. The type must have
/// [a decoder here](has_own_decoder).
#[inline(always)]
pub(super) fn for_each_vector<S: Simd>(
    simd: S,
    dtype: GgmlDType,
    bytes: &[u8],
    visit: impl FnMut(f32x16<S>),
) {
    match dtype {
        GgmlDType::Q8_0 => decode_q8_0(simd, bytes, visit),
        GgmlDType::Q6K => decode_q6_k(simd, bytes, visit),
        GgmlDType::Q4K => decode_q4_k(simd, bytes, visit),
        _ => unreachable!("the type has been checked"),
    }
}

/// Widens sixteen floats.
#[inline(always)]
pub(super) fn widened<S: Simd, E: Element>(simd: S, values: &[E; LANES]) -> f32x16<S> {
    let mut widened = [0.0; LANES];
    for start in (0..LANES).step_by(S::f32s::LEN) {
        let part = start..start + S::f32s::LEN;
        E::load(simd, &values[part.clone()]).store_slice(&mut widened[part]);
    }
    f32x16::load_array(simd, widened)
}

/// Reads the f16 at the start of `bytes` into every lane. One instruction widens a vector, where one number takes ten.
#[inline(always)]
fn half_at<S: Simd>(simd: S, bytes: &[u8]) -> f32x16<S> {
    widened(simd, &[f16::from_le_bytes([bytes[0], bytes[1]]); LANES])
}

/// Reads the first sixteen of `bytes` as signed numbers.
#[inline(always)]
fn signed<S: Simd>(simd: S, bytes: &[u8]) -> f32x16<S> {
    let bytes = &bytes[..LANES];
    let numbers = i32x16::from_fn(
        simd,
        #[inline(always)]
        |lane| i32::from(bytes[lane] as i8),
    );
    numbers.to_float()
}

/// A block is a scale in f16, and 32 signed bytes that it multiplies.
#[inline(always)]
fn decode_q8_0<S: Simd>(simd: S, bytes: &[u8], mut visit: impl FnMut(f32x16<S>)) {
    for block in bytes.as_chunks::<34>().0 {
        let scale = half_at(simd, block);
        visit(signed(simd, &block[2..]) * scale);
        visit(signed(simd, &block[2 + LANES..]) * scale);
    }
}

/// A block has 256 codes of 6 bits: 128 bytes of their low 4 bits, and 64 of their high 2. Then come a signed byte for
/// each 16 codes, and an f16 for the whole block. A weight is its code less 32, times both of those.
///
/// Each half of the block has four groups of 32 codes. Groups 0 and 1 have the low nibbles of that half's 64 bytes, groups
/// 2 and 3 the high ones, and group g has bits 2g and 2g + 1 of its 32 further bytes.
#[inline(always)]
fn decode_q6_k<S: Simd>(simd: S, bytes: &[u8], mut visit: impl FnMut(f32x16<S>)) {
    for block in bytes.as_chunks::<210>().0 {
        let scales = (signed(simd, &block[192..]) * half_at(simd, &block[208..])).to_array();
        let mut codes = [0; 256];
        for (half, codes) in codes.as_chunks_mut::<128>().0.iter_mut().enumerate() {
            let first = u8x32::from_slice(simd, &block[64 * half..][..32]);
            let second = u8x32::from_slice(simd, &block[64 * half + 32..][..32]);
            let high = u8x32::from_slice(simd, &block[128 + 32 * half..][..32]);
            (((first & 15) | (high << 4 & 48)) - 32).store_slice(&mut codes[..32]);
            (((second & 15) | (high << 2 & 48)) - 32).store_slice(&mut codes[32..64]);
            (((first >> 4) | (high & 48)) - 32).store_slice(&mut codes[64..96]);
            (((second >> 4) | (high >> 2 & 48)) - 32).store_slice(&mut codes[96..]);
        }
        for (codes, scale) in codes.as_chunks::<LANES>().0.iter().zip(scales) {
            visit(signed(simd, codes) * scale);
        }
    }
}

/// A block has two f16s, 12 bytes that hold a scale and a minimum of 6 bits for each of its 8 groups, and 256 codes of
/// 4 bits. A weight is its code times the first f16 and its group's scale, less the second f16 times its group's minimum.
///
/// Each 32 bytes of codes have one group in their low nibbles, and the next in their high ones.
#[inline(always)]
fn decode_q4_k<S: Simd>(simd: S, bytes: &[u8], mut visit: impl FnMut(f32x16<S>)) {
    for block in bytes.as_chunks::<144>().0 {
        // The first four groups have the low 6 bits of a byte each. The last four have a nibble of the last 4 bytes,
        // under the 2 bits that the first four leave over.
        let word = |at: usize| {
            u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
        };
        let (scales, minima, nibbles) = (word(4), word(8), word(12));
        let factors = [
            scales & 0x3f3f_3f3f,
            (nibbles & 0x0f0f_0f0f) | (scales >> 2 & 0x3030_3030),
            minima & 0x3f3f_3f3f,
            (nibbles >> 4 & 0x0f0f_0f0f) | (minima >> 2 & 0x3030_3030),
        ];
        let factors = signed(simd, factors.map(u32::to_le_bytes).as_flattened());
        let scales = (factors * half_at(simd, block)).to_array();
        let minima = (factors * half_at(simd, &block[2..])).to_array();

        let mut codes = [0; 256];
        for (packed, codes) in
            block[16..].as_chunks::<32>().0.iter().zip(codes.as_chunks_mut::<64>().0)
        {
            let packed = u8x32::from_slice(simd, packed);
            (packed & 15).store_slice(&mut codes[..32]);
            (packed >> 4).store_slice(&mut codes[32..]);
        }
        for (group, codes) in codes.as_chunks::<32>().0.iter().enumerate() {
            visit(signed(simd, codes) * scales[group] - minima[8 + group]);
            visit(signed(simd, &codes[LANES..]) * scales[group] - minima[8 + group]);
        }
    }
}

/// Decodes the blocks in `bytes` into `weights` with candle's own code. `bytes` must be whole blocks of a `QTensor` of
/// this type.
pub(super) fn decode_with_candle(dtype: GgmlDType, bytes: &[u8], weights: &mut [f32]) {
    fn decode<T: GgmlType>(bytes: &[u8], weights: &mut [f32]) {
        T::to_float(blocks_in(bytes), weights);
    }
    match dtype {
        GgmlDType::F32 => decode::<f32>(bytes, weights),
        GgmlDType::F16 => decode::<f16>(bytes, weights),
        GgmlDType::BF16 => decode::<bf16>(bytes, weights),
        GgmlDType::Q4_0 => decode::<k_quants::BlockQ4_0>(bytes, weights),
        GgmlDType::Q4_1 => decode::<k_quants::BlockQ4_1>(bytes, weights),
        GgmlDType::Q5_0 => decode::<k_quants::BlockQ5_0>(bytes, weights),
        GgmlDType::Q5_1 => decode::<k_quants::BlockQ5_1>(bytes, weights),
        GgmlDType::Q8_0 => decode::<k_quants::BlockQ8_0>(bytes, weights),
        GgmlDType::Q8_1 => decode::<k_quants::BlockQ8_1>(bytes, weights),
        GgmlDType::Q2K => decode::<k_quants::BlockQ2K>(bytes, weights),
        GgmlDType::Q3K => decode::<k_quants::BlockQ3K>(bytes, weights),
        GgmlDType::Q4K => decode::<k_quants::BlockQ4K>(bytes, weights),
        GgmlDType::Q5K => decode::<k_quants::BlockQ5K>(bytes, weights),
        GgmlDType::Q6K => decode::<k_quants::BlockQ6K>(bytes, weights),
        GgmlDType::Q8K => decode::<k_quants::BlockQ8K>(bytes, weights),
    }
}

/// Gives the bytes of a `QTensor` on the CPU their own type back. candle lends them only as bytes.
#[allow(unsafe_code)]
pub(super) fn blocks_in<T: GgmlType>(bytes: &[u8]) -> &[T] {
    // SAFETY: each of candle's types of block is only integers and floats, so any bytes are a valid one. No other
    // type is passed here.
    let (before, blocks, after) = unsafe { bytes.align_to::<T>() };
    assert!(
        before.is_empty() && after.is_empty(),
        "a QTensor on the CPU is a vector of its blocks"
    );
    blocks
}
