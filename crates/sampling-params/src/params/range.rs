//! The ranges of valid values for numbers, and the checks against them.

use std::fmt::Debug;

use crate::{ParamsError, require};

/// The size of the largest vocabulary. An f32 counts exactly up to here, which the back ends that
/// have no f64 rely on.
pub const MAX_VOCAB_SIZE: usize = 1 << 24;

/// A temperature below this means greedy decoding.
pub const GREEDY_BELOW: f32 = 1e-5;

/// XTC needs two tokens that reach its threshold, which cannot happen above this one.
pub const HIGHEST_XTC_THRESHOLD: f32 = 0.5;

/// The most texts in `dry_sequence_breakers`. Each one costs a search of the vocabulary.
pub const MAX_TEXT_BREAKERS: usize = 256;

/// An inclusive range of valid values. NaN is outside every range.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    low: f32,
    high: f32,
    /// Whether the range belongs to a whole number. The parameter's type enforces that, so this
    /// flag only affects the wording of errors.
    is_whole: bool,
    /// The words that follow "must be" in an error.
    pub(crate) description: &'static str,
}

/// The range of temperatures, and of other numbers that cannot be negative.
pub const NON_NEGATIVE: Range = Range::new(0.0, f32::MAX, "finite and at least 0");
/// The range of factors. Its lower end is the smallest f32 above 0.
pub const POSITIVE: Range = Range::new(f32::from_bits(1), f32::MAX, "finite and above 0");
/// The range of numbers that can have either sign, such as the penalties that are subtracted.
pub const FINITE: Range = Range::new(f32::MIN, f32::MAX, "finite");
/// The range of probabilities and fractions.
pub const UNIT: Range = Range::new(0.0, 1.0, "from 0 to 1");
/// The range of `smoothing_curve`.
pub const CURVE: Range = Range::new(1.0, 10.0, "from 1 to 10");
/// The range of `adaptive_decay`.
pub const DECAY: Range = Range::new(0.0, 0.99, "from 0 to 0.99");
/// The range of logit biases, in which −∞ is a ban.
pub const BIAS: Range = Range::new(f32::NEG_INFINITY, f32::MAX, "finite, or -inf to ban the token");
/// The range of counts that can be 0.
pub const COUNT: Range = Range::whole(0.0, f32::MAX, "a whole number, at least 0");
/// The range of counts that must be at least 1.
pub const POSITIVE_COUNT: Range = Range::whole(1.0, f32::MAX, "a whole number, at least 1");
/// The range of `top_k`. A document can also give -1, which is read as 0.
pub const COUNT_OR_OFF: Range =
    Range::whole(0.0, f32::MAX, "a whole number, at least -1 (0 and -1 are off)");
/// The range of `mirostat`.
pub const MIROSTAT_VERSION: Range = Range::whole(0.0, 2.0, "0 (off), 1 or 2");

impl Range {
    const fn new(low: f32, high: f32, description: &'static str) -> Self {
        Self { low, high, is_whole: false, description }
    }

    const fn whole(low: f32, high: f32, description: &'static str) -> Self {
        Self { low, high, is_whole: true, description }
    }

    /// Returns whether `value` is in range.
    pub fn contains(self, value: f32) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// Checks the `value` of `field`.
    ///
    /// # Errors
    ///
    /// Returns [`ParamsError::Invalid`] if `value` is out of range or NaN.
    pub fn check(self, field: &str, value: f32) -> Result<(), ParamsError> {
        self.check_as(field, value, value)
    }

    /// Checks a number of another type. `value` is the number as an f32, and `shown` is the number
    /// as the error should show it.
    ///
    /// # Errors
    ///
    /// Returns [`ParamsError::Invalid`] if `value` is out of range or NaN.
    pub fn check_as(self, field: &str, value: f32, shown: impl Debug) -> Result<(), ParamsError> {
        require!(self.contains(value), field, format!("{shown:?}"), "{}", self.description);
        Ok(())
    }

    /// Makes an error from reading a whole number describe this range. A count of -1 already fails
    /// to be read as a `usize`, and the user should still learn the parameter's own range.
    pub(super) fn explain(self, mut error: ParamsError) -> ParamsError {
        if self.is_whole
            && let ParamsError::Invalid { expected, .. } = &mut error
        {
            self.description.clone_into(expected);
        }
        error
    }
}

/// Checks a count that must be at least 1.
///
/// # Errors
///
/// Returns [`ParamsError::Invalid`] if `count` is 0.
pub fn check_positive_count(field: &str, count: usize) -> Result<(), ParamsError> {
    POSITIVE_COUNT.check_as(field, count as f32, count)
}

/// Checks the bias of token `id`.
///
/// # Errors
///
/// Returns [`ParamsError::Invalid`] if `bias` is +∞ or NaN.
pub fn check_bias(id: u32, bias: f32) -> Result<(), ParamsError> {
    // The field's name is built only for the error, because a map of biases can be large.
    if BIAS.contains(bias) {
        return Ok(());
    }
    BIAS.check(&format!("logit_bias[{id}]"), bias)
}

/// Checks a token id that the parameter `field` holds.
///
/// # Errors
///
/// Returns [`ParamsError::TokenOutOfRange`] if `id` is not below `vocab_size`.
pub fn check_token(field: &'static str, id: u32, vocab_size: usize) -> Result<(), ParamsError> {
    if id as usize >= vocab_size {
        return Err(ParamsError::TokenOutOfRange { field, id, vocab_size });
    }
    Ok(())
}

/// Checks the size of a vocabulary.
///
/// # Errors
///
/// Returns [`ParamsError::Invalid`] if `size` is 0 or above [`MAX_VOCAB_SIZE`].
pub fn check_vocab_size(size: usize) -> Result<(), ParamsError> {
    let fits = (1..=MAX_VOCAB_SIZE).contains(&size);
    require!(fits, "vocab_size", size, "from 1 to {MAX_VOCAB_SIZE}");
    Ok(())
}
