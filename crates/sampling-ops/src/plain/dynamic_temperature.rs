//! Dynamic temperature, by kalomaze, from KoboldCpp.

use candle_core::Tensor;

use super::rows::{count, exp_of_depths, filter_rows, log_from_zero, survivors, where_or};
use super::softmax::Softmax;
use super::temperature::divide_or_choose;
use super::{PerRow, kind};
use crate::Error;

/// Applies a [`temperature`](super::temperature()) that rises with the row's entropy H.
///
/// The temperature is `min` + (`max` − `min`) · (H / ln survivors)^`exponent`. A row with one
/// survivor, or whose `max` is 0, is left as it is.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `min`, `max` or `exponent` is on another device, or has neither one
/// value nor one for each row.
pub fn dynamic_temperature(
    logits: &Tensor,
    min: &PerRow<kind::DynatempMin>,
    max: &PerRow<kind::DynatempMax>,
    exponent: &PerRow<kind::DynatempExponent>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let min = min.column(logits)?;
        let max = max.column(logits)?;
        let exponent = exponent.column(logits)?;

        let softmax = Softmax::of(logits)?;
        let survivor_count = count(&survivors(logits)?)?;
        let entropy = (softmax.total.log()? - softmax.mean_depth()?)?;
        // The entropy is at most ln survivors, which it reaches on a flat row.
        let flatness = (entropy / survivor_count.log()?)?.clamp(0f32, 1f32)?;
        // The power is taken through a logarithm, because candle compiles its Metal kernels with fast
        // maths, which defines no power of 0. An exponent of 0 gives 1 even for a flatness of 0.
        let power = exp_of_depths(&(log_from_zero(&flatness)? * &exponent)?)?;
        let share = where_or(&exponent.gt(0f32)?, &power, 1.0)?;

        let temperature = (((&max - &min)? * share)? + min)?;
        let is_on = max.gt(0f32)?.minimum(&survivor_count.gt(1f32)?)?;
        Ok(divide_or_choose(logits, &where_or(&is_on, &temperature, 1.0)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_temperature_rises_with_the_entropy() {
        let logits =
            tensor(&[[4.0, 4.0, GONE, GONE], [4.0, 4.0, -96.0, -96.0], [4.0, GONE, GONE, GONE]]);
        let divided =
            dynamic_temperature(&logits, &per_row(&[1.0]), &per_row(&[5.0]), &per_row(&[2.0]));
        // The middle row has half of the largest entropy, so T = 1 + 4 · 0.5².
        assert_close(
            divided,
            &[&[0.8, 0.8, GONE, GONE], &[2.0, 2.0, -48.0, -48.0], &[4.0, GONE, GONE, GONE]],
        );
    }
}
