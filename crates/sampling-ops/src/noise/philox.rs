//! The Philox4x32-10 generator, from Salmon, Moraes, Dror and Shaw, ["Parallel random numbers: as
//! easy as 1, 2, 3"](https://doi.org/10.1145/2063384.2063405) (SC 2011).
//!
//! The generator is written out here so that it inlines into the SIMD kernels, which run many
//! counters at once.

/// The paper's multipliers for counter words 0 and 2.
const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
/// The paper's increments of the two key words, which are added after each round.
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
const ROUNDS: usize = 10;

/// Returns the four random words for `counter` under `key`.
///
/// Each round multiplies two of the four words by constants, to 64 bits. The low halves of the
/// products become two of the new words. The high halves, mixed with the other two words and the
/// key, become the other two.
#[inline(always)]
pub(crate) fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..ROUNDS {
        let left = MULTIPLIERS[0] * u64::from(counter[0]);
        let right = MULTIPLIERS[1] * u64::from(counter[2]);
        counter = [
            (right >> 32) as u32 ^ counter[1] ^ key[0],
            right as u32,
            (left >> 32) as u32 ^ counter[3] ^ key[1],
            left as u32,
        ];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    counter
}

#[cfg(test)]
mod tests {
    use super::philox;

    /// The expected words are the `philox4x32 10` lines of Random123's `kat_vectors`.
    #[test]
    fn gives_the_published_known_answers() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(
            philox([u32::MAX; 4], [u32::MAX; 2]),
            [0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd]
        );
        assert_eq!(
            philox([0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344], [0xa4093822, 0x299f31d0]),
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
        );
    }
}
