//! The two random generators that the watermarks are defined by.

/// The 32-bit outputs of the standard MT19937, started from the low 32 bits of `seed`.
pub fn mersenne_twister(seed: u64) -> impl Iterator<Item = u32> {
    const DEGREE: usize = 624;
    const MIDDLE: usize = 397;
    let mut state = vec![seed as u32];
    for index in 1..DEGREE {
        let last = state[index - 1];
        state.push((last ^ last >> 30).wrapping_mul(1_812_433_253).wrapping_add(index as u32));
    }
    (0..DEGREE).cycle().map(move |index| {
        let joined = state[index] & 0x8000_0000 | state[(index + 1) % DEGREE] & 0x7FFF_FFFF;
        let twist = if joined % 2 == 1 { 0x9908_B0DF } else { 0 };
        state[index] = state[(index + MIDDLE) % DEGREE] ^ joined >> 1 ^ twist;

        let mut word = state[index];
        word ^= word >> 11;
        word ^= word << 7 & 0x9D2C_5680;
        word ^= word << 15 & 0xEFC6_0000;
        word ^ word >> 18
    })
}

/// The four words of Philox4x32-10.
pub fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let first = u64::from(counter[0]) * 0xD251_1F53;
        let second = u64::from(counter[2]) * 0xCD9E_8D57;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}
