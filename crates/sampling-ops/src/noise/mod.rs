//! Randomness as a pure function of (seed, stream, position, purpose, attempt).

mod green;
mod keyed;
mod philox;
mod tournament;

use sampling_params::{ParamsError, require};

pub use green::GreenSet;
pub use keyed::KeyedNoise;
use philox::philox;
pub use tournament::Tournament;

/// The attempt shares a 32-bit counter word with the 8-bit purpose.
const MAX_ATTEMPT: u32 = (1 << 24) - 1;

/// The noise for one purpose at one position of one sequence.
///
/// It has no state: each method is a pure function of its index, and its values never change
/// between releases. Purposes from [`FIRST_FREE_PURPOSE`](Self::FIRST_FREE_PURPOSE) up are yours,
/// and are independent of everything that the sampler draws.
///
/// ```
/// # use sampling_ops::Generator;
/// let noise = Generator::new(7, 0, 12, Generator::FIRST_FREE_PURPOSE);
/// assert_eq!(noise.uniform(3), noise.uniform(3));
/// assert_ne!(noise.child_seed(0), noise.child_seed(1));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generator {
    key: DrawKey,
    purpose: u8,
}

impl Generator {
    /// The sampler keeps the purposes below this for itself.
    pub const FIRST_FREE_PURPOSE: u8 = 16;

    /// The generator of the first attempt. `position` is the length of the prompt and output.
    pub fn new(seed: u64, stream: u32, position: u32, purpose: u8) -> Self {
        DrawKey { stream, ..DrawKey::new(seed, position) }.generator(purpose)
    }

    /// Independent noise for drawing again at the same position.
    ///
    /// # Errors
    ///
    /// `attempt` is 2²⁴ or more.
    pub fn with_attempt(mut self, attempt: u32) -> Result<Self, ParamsError> {
        self.key.set_attempt(attempt)?;
        Ok(self)
    }

    /// 32 random bits.
    pub fn word(&self, index: u32) -> u32 {
        self.four_words(index / 4)[index as usize % 4]
    }

    /// Word `index` as a uniform number strictly between 0 and 1, even once rounded to f32.
    pub fn uniform(&self, index: u32) -> f64 {
        uniform(self.word(index))
    }

    /// Word `index` as an exponential number with mean 1.
    pub fn exponential(&self, index: u32) -> f64 {
        exponential(self.word(index))
    }

    /// A seed for another request: words `2 * index` (the low half) and `2 * index + 1`.
    pub fn child_seed(&self, index: u32) -> u64 {
        let words = self.four_words(index / 2);
        let low = index as usize % 2 * 2;
        u64::from(words[low]) | u64::from(words[low + 1]) << 32
    }

    /// Words `4 * group` to `4 * group + 3`.
    #[inline(always)]
    pub(crate) fn four_words(&self, group: u32) -> [u32; 4] {
        let DrawKey { seed, stream, position, attempt, .. } = self.key;
        let counter = [group, u32::from(self.purpose) | attempt << 8, position, stream];
        philox(counter, [seed as u32, (seed >> 32) as u32])
    }
}

/// Everything that decides one draw's noise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrawKey {
    /// The request's seed.
    pub seed: u64,
    /// Which of the request's samples this is.
    pub stream: u32,
    position: u32,
    attempt: u32,
    /// The purpose of the race between blocks. That between tokens has the next.
    race_purpose: u8,
}

impl DrawKey {
    /// The first attempt of stream 0.
    pub fn new(seed: u64, position: u32) -> Self {
        Self { seed, stream: 0, position, attempt: 0, race_purpose: 0 }
    }

    /// How many draws at this position were discarded.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Chooses the attempt.
    ///
    /// # Errors
    ///
    /// It does not fit the counter.
    pub fn set_attempt(&mut self, attempt: u32) -> Result<(), ParamsError> {
        require!(attempt <= MAX_ATTEMPT, "attempt", attempt, "at most {MAX_ATTEMPT}");
        self.attempt = attempt;
        Ok(())
    }

    /// Moves to the first attempt after `position` tokens.
    pub fn move_to(&mut self, position: usize) {
        self.position = position as u32;
        self.attempt = 0;
    }

    /// The noise for `purpose`.
    pub fn generator(self, purpose: u8) -> Generator {
        Generator { key: self, purpose }
    }

    /// The noise of the race between blocks, indexed by block.
    pub(crate) fn block_noise(self) -> Generator {
        self.generator(self.race_purpose)
    }

    /// The noise of the race inside the winning block, indexed by place in the block.
    pub(crate) fn token_noise(self) -> Generator {
        self.generator(self.race_purpose + 1)
    }

    /// What a GPU kernel needs to make the races' noise: Philox's key, and its counter's last three words.
    pub fn race_words(self) -> [u32; 5] {
        let purpose = u32::from(self.race_purpose) | self.attempt << 8;
        [self.seed as u32, (self.seed >> 32) as u32, purpose, self.position, self.stream]
    }

    /// The u of rejection sampling.
    pub fn acceptance_uniform(self) -> f64 {
        self.generator(3).uniform(0)
    }

    /// The key of rejection sampling's own draws, whose noise a drafter has not seen.
    #[must_use]
    pub fn for_residual(self) -> Self {
        Self { race_purpose: 4, ..self }
    }

    /// Whether XTC runs for this draw.
    pub(crate) fn xtc_fires(self, probability: f32) -> bool {
        self.generator(2).uniform(0) < f64::from(probability)
    }
}

#[inline(always)]
pub(crate) fn uniform(word: u32) -> f64 {
    const WORDS: f64 = (1u64 << 32) as f64;
    const LARGEST_F32_BELOW_ONE: f64 = 1.0f32.next_down() as f64;
    ((f64::from(word) + 0.5) / WORDS).min(LARGEST_F32_BELOW_ONE)
}

pub(crate) fn exponential(word: u32) -> f64 {
    -(-uniform(word)).ln_1p()
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    #[test]
    fn each_input_has_its_place_in_the_counter_and_key() {
        // The published answer for the digits of π.
        let noise = Generator::new(0x299f31d0_a4093822, 0x03707344, 0x13198a2e, 0xd3);
        let noise = noise.with_attempt(0x85a308).unwrap();
        let words = [0, 1, 2, 3].map(|lane| noise.word(0x243f6a88 * 4 + lane));
        assert_eq!(words, [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]);
    }

    #[test]
    fn child_seeds_are_pairs_of_words() {
        let noise = Generator::new(0, 0, 0, 0);
        assert_eq!(noise.child_seed(0), 0xe169c58d_6627e8d5);
        assert_eq!(noise.child_seed(1), 0x9b00dbd8_bc57ac4c);
        assert_eq!(noise.child_seed(2) as u32, noise.word(4));
    }

    #[test]
    fn the_extreme_words_give_finite_positive_noise() {
        assert_relative_eq!(exponential(0), 2f64.powi(-33), epsilon = 0.0, max_relative = 1e-9);
        assert_relative_eq!(exponential(u32::MAX), 24.0 * 2f64.ln(), max_relative = 1e-12);
    }

    #[test]
    fn an_attempt_past_the_counter_is_refused() {
        let noise = Generator::new(0, 0, 0, 0);
        assert!(noise.with_attempt(MAX_ATTEMPT).is_ok());
        assert_eq!(
            noise.with_attempt(1 << 24).unwrap_err().to_string(),
            "attempt is 16777216, but must be at most 16777215"
        );
    }
}
