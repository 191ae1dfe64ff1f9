//! Randomness as a pure function of (seed, stream, position, purpose, attempt).
//!
//! The seed is the key of the counter-based generator Philox, and the other four numbers go into
//! its counter. No state passes from one draw to the next, so a token does not depend on the batch
//! that it is drawn in. Each use of noise has a number of its own, called its *purpose*, which
//! makes the uses independent of each other.

mod green;
mod keyed;
mod philox;
mod tournament;

use sampling_params::{ParamsError, require};

pub use green::GreenSet;
pub use keyed::KeyedNoise;
use philox::philox;
pub use tournament::Tournament;

/// The purpose takes this many low bits of one 32-bit word of the counter, and the attempt takes
/// the rest.
const PURPOSE_BITS: u32 = u8::BITS;
/// The largest attempt that fits beside the purpose.
const MAX_ATTEMPT: u32 = u32::MAX >> PURPOSE_BITS;

/// The purpose of a draw's race between blocks. Its race between tokens has purpose 1.
const DRAW_PURPOSE: u8 = 0;
/// The purpose of the number that decides whether XTC runs.
const XTC_PURPOSE: u8 = 2;
/// The purpose of the number that decides whether rejection sampling accepts a drafted token.
const ACCEPTANCE_PURPOSE: u8 = 3;
/// The purpose of the race between blocks in rejection sampling's own draws. Their race between
/// tokens has purpose 5.
const RESIDUAL_PURPOSE: u8 = 4;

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

    /// Returns the generator of the first attempt. `stream` says which of a request's samples this
    /// is, and `position` is the length of the prompt and the output together.
    pub fn new(seed: u64, stream: u32, position: u32, purpose: u8) -> Self {
        DrawKey { stream, ..DrawKey::new(seed, position) }.generator(purpose)
    }

    /// Returns independent noise for drawing again at the same position.
    ///
    /// # Errors
    ///
    /// Fails if `attempt` is 2²⁴ or more.
    pub fn with_attempt(mut self, attempt: u32) -> Result<Self, ParamsError> {
        self.key.set_attempt(attempt)?;
        Ok(self)
    }

    /// Returns word number `index` of the noise, which is 32 random bits.
    pub fn word(&self, index: u32) -> u32 {
        self.four_words(index / 4)[index as usize % 4]
    }

    /// Returns word `index` as a uniform number that is strictly between 0 and 1, even once it is
    /// rounded to f32.
    pub fn uniform(&self, index: u32) -> f64 {
        uniform(self.word(index))
    }

    /// Returns word `index` as an exponentially distributed number with mean 1.
    pub fn exponential(&self, index: u32) -> f64 {
        exponential(self.word(index))
    }

    /// Returns a seed for another request. Its low half is word `2 * index`, and its high half is
    /// word `2 * index + 1`.
    pub fn child_seed(&self, index: u32) -> u64 {
        let words = self.four_words(index / 2);
        let low = index as usize % 2 * 2;
        u64::from(words[low]) | u64::from(words[low + 1]) << 32
    }

    /// Returns words `4 * group` to `4 * group + 3`, which one run of Philox makes together.
    #[inline(always)]
    pub(crate) fn four_words(&self, group: u32) -> [u32; 4] {
        let DrawKey { seed, stream, position, attempt, .. } = self.key;
        let counter = [group, u32::from(self.purpose) | attempt << PURPOSE_BITS, position, stream];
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
    /// The length of the prompt and the output so far.
    position: u32,
    /// How many draws at this position were discarded. It is at most [`MAX_ATTEMPT`].
    attempt: u32,
    /// The purpose of the race between blocks. The race between tokens has the next purpose.
    race_purpose: u8,
}

impl DrawKey {
    /// Returns the key of the first attempt of stream 0.
    pub fn new(seed: u64, position: u32) -> Self {
        Self { seed, stream: 0, position, attempt: 0, race_purpose: DRAW_PURPOSE }
    }

    /// How many draws at this position were discarded.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Sets how many draws at this position were discarded.
    ///
    /// # Errors
    ///
    /// Fails if `attempt` is 2²⁴ or more.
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

    /// Returns what a GPU kernel needs to make the races' noise: the two words of Philox's key, and
    /// the last three words of its counter.
    pub fn race_words(self) -> [u32; 5] {
        let purpose_and_attempt = u32::from(self.race_purpose) | self.attempt << PURPOSE_BITS;
        [
            self.seed as u32,
            (self.seed >> 32) as u32,
            purpose_and_attempt,
            self.position,
            self.stream,
        ]
    }

    /// Returns the uniform number u with which rejection sampling accepts a drafted token if u · q
    /// < p.
    pub fn acceptance_uniform(self) -> f64 {
        self.generator(ACCEPTANCE_PURPOSE).uniform(0)
    }

    /// Returns the key of rejection sampling's own draws. Their noise must be independent of the
    /// noise that a drafter may have drawn with.
    #[must_use]
    pub fn for_residual(self) -> Self {
        Self { race_purpose: RESIDUAL_PURPOSE, ..self }
    }

    /// Whether XTC runs for this draw, given that it runs with this probability.
    pub(crate) fn xtc_fires(self, probability: f32) -> bool {
        self.generator(XTC_PURPOSE).uniform(0) < f64::from(probability)
    }
}

/// Turns a word into the middle of one of 2³² equal parts of the range from 0 to 1. The result is
/// capped, so that it stays below 1 when it is rounded to f32.
#[inline(always)]
pub(crate) fn uniform(word: u32) -> f64 {
    const WORDS: f64 = (1u64 << 32) as f64;
    const LARGEST_F32_BELOW_ONE: f64 = 1.0f32.next_down() as f64;
    ((f64::from(word) + 0.5) / WORDS).min(LARGEST_F32_BELOW_ONE)
}

/// Turns a word into −ln(1 − u), where u is its [`uniform`] number. The result is finite and above
/// 0.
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
