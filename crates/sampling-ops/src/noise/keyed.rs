//! The noise of vLLM's Gumbel watermark: a function of a key, the last tokens and a token.

use super::philox::philox;

/// `CONTEXT_TAG` and `TOKEN_TAG` keep the hash of a context apart from the noise of a token.
const CONTEXT_TAG: u32 = 0x574D_4358;
const TOKEN_TAG: u32 = 0x574D_544B;

/// Each token's noise after one context. It has no `Debug`, as it would give the key away.
#[derive(Clone, Copy)]
pub struct KeyedNoise {
    counter: [u32; 3],
    key: [u32; 2],
}

impl KeyedNoise {
    /// The noise after `context`, which has its oldest token first. Philox absorbs the context four tokens at a time.
    pub fn new(key: u64, context: &[u32]) -> Self {
        let low = key as u32;
        let high = (key >> 32) as u32;
        let mut state = [CONTEXT_TAG, context.len() as u32, 0, 0];
        for (tokens, offset) in context.chunks(4).zip((0..).step_by(4)) {
            let mixed = std::array::from_fn(|at| {
                state[at] ^ tokens.get(at).copied().unwrap_or(u32::MAX - at as u32)
            });
            state = philox(mixed, [low ^ offset, high]);
        }
        Self { counter: [state[0], state[1], state[2]], key: [low ^ state[3], high ^ TOKEN_TAG] }
    }

    /// The uniform number of a token, which is above 0 and below 1.
    pub fn uniform(&self, token: u32) -> f32 {
        let [first, second, third] = self.counter;
        let word = philox([token / 4, first, second, third], self.key)[token as usize % 4];
        (f64::from((word >> 8) + 1) / f64::from((1 << 24) + 1)) as f32
    }

    /// The Gumbel noise of a token, which is added to its logit.
    fn gumbel(&self, token: u32) -> f64 {
        -(-f64::from(self.uniform(token)).ln()).ln()
    }

    /// The Gumbel noise of each token of a vocabulary.
    pub(crate) fn row(&self, vocab_size: usize) -> impl Iterator<Item = f32> {
        (0..vocab_size as u32).map(|token| self.gumbel(token) as f32)
    }

    /// The token with the highest logit plus Gumbel noise, among at least one whose ids ascend.
    pub(crate) fn winner(&self, ids: &[u32], logits: &[f32]) -> u32 {
        // The uniform numbers have 24 bits, so all the noise is between these two.
        const LEAST_NOISE: f64 = -3.0;
        const MOST_NOISE: f64 = 17.0;

        let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        let mut leader = ids[0];
        let mut best_score = LEAST_NOISE;
        for (&id, &logit) in ids.iter().zip(logits) {
            let depth = f64::from(logit) - max;
            // Most tokens of a wide row are too deep for any noise to help them, so theirs is never made.
            if depth + MOST_NOISE > best_score {
                let score = depth + self.gumbel(id);
                if score > best_score {
                    leader = id;
                    best_score = score;
                }
            }
        }
        leader
    }

    /// The last three words of Philox's counter, and then its key. They are equal for equal noise.
    pub(crate) fn words(&self) -> impl Iterator<Item = u32> {
        self.counter.into_iter().chain(self.key)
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
