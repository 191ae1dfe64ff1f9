//! The valid values that numbers can have.

#![allow(clippy::missing_errors_doc, reason = "each check's summary says what it refuses")]

use std::fmt::Debug;

use crate::{ParamsError, require};

/// The largest vocabulary. Up to here f32 counts tokens exactly, which back ends without f64 need.
pub const MAX_VOCAB_SIZE: usize = 1 << 24;

/// Temperatures below this are greedy.
pub const GREEDY_BELOW: f32 = 1e-5;

/// The most text breakers for DRY. Each costs a search of the vocabulary.
pub const MAX_TEXT_BREAKERS: usize = 256;

/// An inclusive range, which NaN is outside of.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    low: f32,
    high: f32,
    is_whole: bool,
    pub(crate) description: &'static str,
}

/// Temperatures.
pub const NON_NEGATIVE: Range = Range::new(0.0, f32::MAX, "finite and at least 0");
/// Factors.
pub const POSITIVE: Range = Range::new(f32::from_bits(1), f32::MAX, "finite and above 0");
/// Subtracted penalties.
pub const FINITE: Range = Range::new(f32::MIN, f32::MAX, "finite");
/// Probabilities.
pub const UNIT: Range = Range::new(0.0, 1.0, "from 0 to 1");
/// The smoothing curve.
pub const CURVE: Range = Range::new(1.0, 10.0, "from 1 to 10");
/// Adaptive-p's decay.
pub const DECAY: Range = Range::new(0.0, 0.99, "from 0 to 0.99");
/// Biases.
pub const BIAS: Range = Range::new(f32::NEG_INFINITY, f32::MAX, "finite, or -inf to ban the token");
/// Counts.
pub const COUNT: Range = Range::whole(0.0, f32::MAX, "a whole number, at least 0");
/// Counts of what there must be.
pub const POSITIVE_COUNT: Range = Range::whole(1.0, f32::MAX, "a whole number, at least 1");
/// Top-k, for which documents can have -1.
pub const COUNT_OR_OFF: Range =
    Range::whole(0.0, f32::MAX, "a whole number, at least -1 (0 and -1 are off)");
/// Mirostat's versions.
pub const MIROSTAT_VERSION: Range = Range::whole(0.0, 2.0, "0 (off), 1 or 2");

impl Range {
    const fn new(low: f32, high: f32, description: &'static str) -> Self {
        Self { low, high, is_whole: false, description }
    }

    const fn whole(low: f32, high: f32, description: &'static str) -> Self {
        Self { low, high, is_whole: true, description }
    }

    /// Whether `value` is in range.
    pub fn contains(self, value: f32) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// Refuses a `value` of `field` that is out of range.
    pub fn check(self, field: &str, value: f32) -> Result<(), ParamsError> {
        self.check_as(field, value, value)
    }

    /// As [`check`](Self::check), for a number of another type, which the error shows.
    pub fn check_as(self, field: &str, value: f32, shown: impl Debug) -> Result<(), ParamsError> {
        require!(self.contains(value), field, format!("{shown:?}"), "{}", self.description);
        Ok(())
    }

    /// Makes the error for what is no whole number name this range, as -1 is both kinds of fault.
    pub(super) fn explain(self, mut error: ParamsError) -> ParamsError {
        if let (true, ParamsError::Invalid { expected, .. }) = (self.is_whole, &mut error) {
            self.description.clone_into(expected);
        }
        error
    }
}

/// Refuses a count of zero.
pub fn check_positive_count(field: &str, count: usize) -> Result<(), ParamsError> {
    POSITIVE_COUNT.check_as(field, count as f32, count)
}

/// Refuses +inf and NaN as the bias of token `id`.
pub fn check_bias(id: u32, bias: f32) -> Result<(), ParamsError> {
    // The name is built only for the error: bias maps can be large.
    if BIAS.contains(bias) { Ok(()) } else { BIAS.check(&format!("logit_bias[{id}]"), bias) }
}

/// Refuses an `id` in `field` that is past the vocabulary.
pub fn check_token(field: &'static str, id: u32, vocab_size: usize) -> Result<(), ParamsError> {
    let is_token = (id as usize) < vocab_size;
    if is_token { Ok(()) } else { Err(ParamsError::TokenOutOfRange { field, id, vocab_size }) }
}

/// Refuses an empty or oversized vocabulary.
pub fn check_vocab_size(size: usize) -> Result<(), ParamsError> {
    let fits = (1..=MAX_VOCAB_SIZE).contains(&size);
    require!(fits, "vocab_size", size, "from 1 to {MAX_VOCAB_SIZE}");
    Ok(())
}
