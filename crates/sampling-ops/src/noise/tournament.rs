//! The keyed bits of SynthID, from Dathathri et al., ["Scalable watermarking for identifying large
//! language model outputs"](https://doi.org/10.1038/s41586-024-08025-4) (2024), as transformers
//! makes them on a CPU.
//!
//! A token's *context* is the output's tokens just before it. The context, the token and one key are hashed to a
//! place in a table of random bits. Each key is one round of a tournament, which the tokens with a bit of 1 win.

use rand_mt::Mt;
use sampling_params::SynthId;

/// The multiplier of the linear congruential generator that serves as the hash.
const HASH_MULTIPLIER: i64 = 6_364_136_223_846_793_005;

/// A request's SynthID settings, with their table. It has no `Debug`, because it holds the keys.
pub struct Tournament {
    config: SynthId,
    /// Entry `j` of the table is bit `j % 32` of word `j / 32`.
    table: Vec<u32>,
}

fn hashed(hash: i64, value: i64) -> i64 {
    hash.wrapping_add(value).wrapping_mul(HASH_MULTIPLIER).wrapping_add(1)
}

impl Tournament {
    /// Fills the table. `config` has been validated.
    pub fn new(config: &SynthId) -> Self {
        let mut generator = Mt::new(config.sampling_table_seed as u32);
        let mut table = vec![0; config.sampling_table_size.div_ceil(32)];
        for word in &mut table {
            for bit in 0..32 {
                *word |= (generator.next_u32() & 1) << bit;
            }
        }
        Self { config: config.clone(), table }
    }

    /// The keys, one for each round.
    pub fn keys(&self) -> &[i64] {
        &self.config.keys
    }

    /// The hash of the context of the token that follows `output`. Id 0 stands for the tokens before the first.
    pub fn context_hash(&self, output: &[u32]) -> i64 {
        let mut hash = 1;
        for distance in (1..self.config.ngram_len).rev() {
            hash = hashed(hash, token_before(output, output.len(), distance).into());
        }
        hash
    }

    /// Whether the token that follows `output` is marked.
    ///
    /// A context that came shortly before is left alone, because the same bits would favour the same tokens again.
    pub fn marks_after(&self, output: &[u32]) -> bool {
        let width = self.config.ngram_len - 1;
        let now = output.len();
        let first_marked = if self.config.skip_first_ngram_calls { width } else { 0 };
        if now < first_marked {
            return false;
        }
        let has_same_context = |earlier: usize| {
            (1..=width).all(|distance| {
                token_before(output, earlier, distance) == token_before(output, now, distance)
            })
        };
        let oldest = first_marked.max(now.saturating_sub(self.config.context_history_size));
        !(oldest..now).any(has_same_context)
    }

    /// The hash of a token in the context with this hash.
    #[inline]
    pub fn token_hash(context_hash: i64, token: u32) -> i64 {
        hashed(context_hash, token.into())
    }

    /// The bit, 0 or 1, that the token with this [hash](Self::token_hash) has in the round of `key`.
    #[inline]
    pub fn bit(&self, token_hash: i64, key: i64) -> u32 {
        let hash = hashed(token_hash, key);
        let size = self.config.sampling_table_size;
        // The default size is a power of two, for which a mask replaces the slow division.
        let place = if size.is_power_of_two() {
            hash as usize & (size - 1)
        } else {
            hash.rem_euclid(size as i64) as usize
        };
        self.table[place / 32] >> (place % 32) & 1
    }

    /// The number of bits in the table, and its words. Entry `j` is bit `j % 32` of word `j / 32`.
    pub(crate) fn table(&self) -> (usize, &[u32]) {
        (self.config.sampling_table_size, &self.table)
    }

    /// Appends words that are equal for tournaments with equal bits in the context with this hash.
    pub(crate) fn write_words(&self, context_hash: i64, words: &mut Vec<u32>) {
        words.push(self.config.sampling_table_size as u32);
        words.push(self.config.sampling_table_seed as u32);
        for &value in self.keys().iter().chain([&context_hash]) {
            words.extend([value as u32, (value >> 32) as u32]);
        }
    }
}

/// The token `distance` places before `place` in `output`, or 0 if that is before its start.
fn token_before(output: &[u32], place: usize, distance: usize) -> u32 {
    place.checked_sub(distance).map_or(0, |at| output[at])
}
