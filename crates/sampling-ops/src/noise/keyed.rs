//! The noise of vLLM's Gumbel watermark: a function of a key, the last tokens and a token.

use super::philox::philox;

const CONTEXT_TAG: u32 = 0x574D_4358;
const TOKEN_TAG: u32 = 0x574D_544B;

/// Each token's noise after one context. It has no `Debug`, as it would give the key away.
#[derive(Clone, Copy)]
pub struct KeyedNoise {
    counter: [u32; 3],
    key: [u32; 2],
}

impl KeyedNoise {
    /// `context` has the oldest token first.
    pub fn new(key: u64, context: &[u32]) -> Self {
        let (low, high) = (key as u32, (key >> 32) as u32);
        let mut state = [CONTEXT_TAG, context.len() as u32, 0, 0];
        for (tokens, offset) in context.chunks(4).zip((0..).step_by(4)) {
            let mixed = std::array::from_fn(|at| {
                state[at] ^ tokens.get(at).copied().unwrap_or(u32::MAX - at as u32)
            });
            state = philox(mixed, [low ^ offset, high]);
        }
        Self { counter: [state[0], state[1], state[2]], key: [low ^ state[3], high ^ TOKEN_TAG] }
    }

    /// Above 0 and below 1.
    pub fn uniform(&self, token: u32) -> f32 {
        let [first, second, third] = self.counter;
        let word = philox([token / 4, first, second, third], self.key)[token as usize % 4];
        (f64::from((word >> 8) + 1) / f64::from((1 << 24) + 1)) as f32
    }

    /// The token with the highest logit plus Gumbel noise, among at least one whose ids ascend.
    pub(crate) fn winner(&self, ids: &[u32], logits: &[f32]) -> u32 {
        /// No noise is above this, so most of a wide row needs none.
        const MOST_NOISE: f64 = 17.0;
        let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        // The likeliest token scores at least this.
        let mut best = (ids[0], -3.0);
        for (&id, &logit) in ids.iter().zip(logits) {
            let depth = f64::from(logit) - max;
            if depth + MOST_NOISE > best.1 {
                let score = depth - (-f64::from(self.uniform(id)).ln()).ln();
                best = if score > best.1 { (id, score) } else { best };
            }
        }
        best.0
    }
}

#[cfg(test)]
mod tests {
    use super::KeyedNoise;

    #[test]
    fn gives_the_values_of_vllm() {
        let noise = KeyedNoise::new(42, &[1, 2, 3, 4]);
        assert_eq!([0, 5].map(|token| noise.uniform(token)), [0.53610724, 0.18239342]);
        assert_eq!(KeyedNoise::new((1 << 63) + 7, &[1, 2, 3, 4, 5, 6]).uniform(49_151), 0.9467046);
    }
}
