//! The valid values of each parameter, shared by requests and by the tensor filters.

use crate::ParamsError;

/// The largest vocabulary. Up to here f32 counts tokens exactly, which back ends without f64 need.
pub const MAX_VOCAB_SIZE: usize = 1 << 24;

/// Temperatures below this are greedy.
pub const GREEDY_BELOW: f32 = 1e-5;

pub(crate) const POSITIVE_COUNT: &str = "a whole number, at least 1";

/// The most text breakers for DRY. Each costs a search of the vocabulary.
pub const MAX_TEXT_BREAKERS: usize = 256;

pub(crate) const MIROSTAT_VERSION: &str = "0 (off), 1 or 2";

/// An inclusive range, which NaN is outside of.
#[derive(Clone, Copy, Debug)]
pub struct Range {
    low: f32,
    high: f32,
    description: &'static str,
}

/// Temperatures.
pub const NON_NEGATIVE: Range = Range::new(0.0, f32::MAX, "finite and at least 0");
/// Factors.
pub const POSITIVE: Range = Range::new(f32::from_bits(1), f32::MAX, "finite and above 0");
/// Subtracted penalties.
pub const FINITE: Range = Range::new(f32::MIN, f32::MAX, "finite");
/// Probabilities.
pub const UNIT: Range = Range::new(0.0, 1.0, "from 0 to 1");
/// Bases of exponential growth.
pub const AT_LEAST_ONE: Range = Range::new(1.0, f32::MAX, "finite and at least 1");
/// The smoothing curve.
pub const CURVE: Range = Range::new(1.0, 10.0, "from 1 to 10");
/// Adaptive-p's decay.
pub const DECAY: Range = Range::new(0.0, 0.99, "from 0 to 0.99");
/// Biases.
pub const BIAS: Range = Range::new(f32::NEG_INFINITY, f32::MAX, "finite, or -inf to ban the token");

impl Range {
    const fn new(low: f32, high: f32, description: &'static str) -> Self {
        Self { low, high, description }
    }

    /// Whether `value` is in range.
    pub fn contains(self, value: f32) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// Refuses a `value` of `field` that is out of range.
    pub fn check(self, field: &str, value: f32) -> Result<(), ParamsError> {
        if self.contains(value) {
            return Ok(());
        }
        Err(ParamsError::invalid(field, format!("{value:?}"), self.description))
    }
}

/// Refuses a count of zero.
pub fn check_positive_count(field: &str, count: usize) -> Result<(), ParamsError> {
    match count {
        0 => Err(ParamsError::invalid(field, count, POSITIVE_COUNT)),
        _ => Ok(()),
    }
}

/// Refuses a dynamic temperature that is on, and whose ends are the wrong way round.
pub fn check_dynatemp(min: f32, max: f32) -> Result<(), ParamsError> {
    if max == 0.0 || min <= max {
        return Ok(());
    }
    let expected = format!("at least dynatemp_min, {min:?}, or 0 for off");
    Err(ParamsError::invalid("dynatemp_max", format!("{max:?}"), expected))
}

/// Refuses +inf and NaN as the bias of token `id`.
pub fn check_bias(id: u32, bias: f32) -> Result<(), ParamsError> {
    // The name is built only for the error: bias maps can be large.
    if BIAS.contains(bias) {
        return Ok(());
    }
    BIAS.check(&format!("logit_bias[{id}]"), bias)
}

/// Refuses an `id` in `field` that is past the vocabulary.
pub fn check_token(field: &'static str, id: u32, vocab_size: usize) -> Result<(), ParamsError> {
    if (id as usize) < vocab_size {
        return Ok(());
    }
    Err(ParamsError::TokenOutOfRange { field, id, vocab_size })
}

/// Refuses an empty or oversized vocabulary.
pub fn check_vocab_size(vocab_size: usize) -> Result<(), ParamsError> {
    if (1..=MAX_VOCAB_SIZE).contains(&vocab_size) {
        return Ok(());
    }
    Err(ParamsError::invalid("vocab_size", vocab_size, format!("from 1 to {MAX_VOCAB_SIZE}")))
}
