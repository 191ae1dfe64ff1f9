//! Reading a row of weights from GGUF's blocks.
//!
//! candle can decode every type, but only with the instructions that every x86-64 has. The three types that GGUF files
//! usually give their heads are decoded here with the machine's own vectors, to the same values.

use candle_core::quantized::GgmlDType;
use candle_core::quantized::k_quants::{self, GgmlType};
use half::{bf16, f16};

use crate::simd::element::Element;

/// The number of weights that a decoder gives at a time.
pub(super) const GROUP: usize = 32;

/// Whether [`for_each_group`] decodes this type.
pub(super) fn has_own_decoder(dtype: GgmlDType) -> bool {
    matches!(dtype, GgmlDType::Q8_0 | GgmlDType::Q6K | GgmlDType::Q4K)
}

/// Decodes the blocks in `bytes`, and gives `visit` each group of their weights in turn. The type must have
/// [a decoder here](has_own_decoder).
#[inline(always)]
pub(super) fn for_each_group(dtype: GgmlDType, bytes: &[u8], visit: impl FnMut(&[f32; GROUP])) {
    match dtype {
        GgmlDType::Q8_0 => decode_q8_0(bytes, visit),
        GgmlDType::Q6K => decode_q6_k(bytes, visit),
        GgmlDType::Q4K => decode_q4_k(bytes, visit),
        _ => unreachable!("the type has been checked"),
    }
}

/// Reads the f16 at the start of `bytes`.
#[inline(always)]
fn half_at(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).value()
}

/// A block is a scale in f16, and 32 signed bytes that it multiplies.
#[inline(always)]
fn decode_q8_0(bytes: &[u8], mut visit: impl FnMut(&[f32; GROUP])) {
    for block in bytes.as_chunks::<34>().0 {
        let scale = half_at(block);
        let mut weights = [0.0; GROUP];
        for lane in 0..GROUP {
            weights[lane] = f32::from(block[2 + lane] as i8) * scale;
        }
        visit(&weights);
    }
}

/// A block has 256 codes of 6 bits: 128 bytes of their low 4 bits, and 64 of their high 2. Then come a signed byte for
/// each 16 codes, and an f16 for the whole block. A weight is its code less 32, times both of those.
///
/// Each half of the block has four groups. Groups 0 and 1 have the low nibbles of that half's 64 bytes, groups 2 and 3
/// the high ones, and group g has bits 2g and 2g + 1 of its 32 further bytes.
#[inline(always)]
fn decode_q6_k(bytes: &[u8], mut visit: impl FnMut(&[f32; GROUP])) {
    for block in bytes.as_chunks::<210>().0 {
        let block_scale = half_at(&block[208..]);
        let mut scales = [0.0; 16];
        for at in 0..16 {
            scales[at] = block_scale * f32::from(block[192 + at] as i8);
        }
        for half in 0..2 {
            let mut codes = [[0i8; GROUP]; 4];
            for lane in 0..GROUP {
                let first = block[64 * half + lane];
                let second = block[64 * half + GROUP + lane];
                let high = block[128 + GROUP * half + lane];
                codes[0][lane] = ((first & 15) | (high << 4 & 48)) as i8 - 32;
                codes[1][lane] = ((second & 15) | (high << 2 & 48)) as i8 - 32;
                codes[2][lane] = ((first >> 4) | (high & 48)) as i8 - 32;
                codes[3][lane] = ((second >> 4) | (high >> 2 & 48)) as i8 - 32;
            }
            for (codes, scales) in codes.iter().zip(scales[8 * half..].as_chunks::<2>().0) {
                let mut weights = [0.0; GROUP];
                for lane in 0..GROUP {
                    weights[lane] = scales[lane / 16] * f32::from(codes[lane]);
                }
                visit(&weights);
            }
        }
    }
}

/// A block has two f16s, 12 bytes that hold a scale and a minimum of 6 bits for each of its 8 groups, and 256 codes of
/// 4 bits. A weight is its code times the first f16 and its group's scale, less the second f16 times its group's minimum.
///
/// Each 32 bytes of codes have one group in their low nibbles, and the next in their high ones.
#[inline(always)]
fn decode_q4_k(bytes: &[u8], mut visit: impl FnMut(&[f32; GROUP])) {
    for block in bytes.as_chunks::<144>().0 {
        let scale_unit = half_at(block);
        let minimum_unit = half_at(&block[2..]);
        // The first four groups have the low 6 bits of a byte each. The last four have a nibble of the last 4 bytes,
        // under the 2 bits that the first four leave over.
        let packed = &block[4..16];
        let mut scales = [0.0; 8];
        let mut minima = [0.0; 8];
        for at in 0..4 {
            scales[at] = scale_unit * f32::from(packed[at] & 63);
            minima[at] = minimum_unit * f32::from(packed[4 + at] & 63);
            scales[4 + at] = scale_unit * f32::from((packed[8 + at] & 15) | (packed[at] >> 2 & 48));
            minima[4 + at] =
                minimum_unit * f32::from((packed[8 + at] >> 4) | (packed[4 + at] >> 2 & 48));
        }
        for (pair, codes) in block[16..].as_chunks::<GROUP>().0.iter().enumerate() {
            for (group, shift) in [(2 * pair, 0), (2 * pair + 1, 4)] {
                let mut weights = [0.0; GROUP];
                for lane in 0..GROUP {
                    weights[lane] =
                        scales[group] * f32::from(codes[lane] >> shift & 15) - minima[group];
                }
                visit(&weights);
            }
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
