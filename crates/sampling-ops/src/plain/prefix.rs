//! The shortest prefix of ranks that reaches a weight, found without sorting.
//!
//! candle's sort and cumulative sum fail at vocabulary sizes on GPUs. So this module builds the
//! logit of the last kept token one bit at a time, from the sign down. For each bit it weighs the
//! tokens that reach a trial value, and that weight says whether the bit is set. It then builds
//! that token's id in the same way, to settle ties.
//!
//! The result is exact, and takes 33 + log₂(vocab) passes. Every row takes the same passes, so
//! nothing has to be read back from the device.

use candle_core::{DType, Result, Tensor};

use super::rows::{blocked_sum, column_indices, constant, survivors, times, where_or};

/// Returns a mask of the first `count` ranks, or of all survivors if there are fewer. `count` is a
/// column of values that are at least 1.
pub(crate) fn mask_first_ranks(logits: &Tensor, count: &Tensor) -> Result<Tensor> {
    let weights = survivors(logits)?.to_dtype(DType::F32)?;
    // With a weight of 1 for each survivor, a prefix weighs as much as it has ranks.
    let target = count.minimum(&blocked_sum(&weights)?)?;
    shortest_prefix(logits, &weights, &target)
}

/// Returns a mask of the fewest leading ranks whose `weights` add up to at least `target`.
///
/// `target` is a column. Each of its values must be above 0, and at most the [`blocked_sum`] of the
/// row's weights.
pub(super) fn shortest_prefix(
    logits: &Tensor,
    weights: &Tensor,
    target: &Tensor,
) -> Result<Tensor> {
    // On a device that flushes subnormal numbers to 0, multiplying by 1 flushes them now. The
    // comparisons and the products below then all see the same values.
    let logits = &times(logits, 1.0)?;
    let cut = last_logit(logits, weights, target)?;
    let is_above = logits.broadcast_gt(&cut)?;
    let reaches = logits.broadcast_ge(&cut)?;
    let with_ties = where_or(&reaches, weights, 0.0)?;
    let without_ties = where_or(&is_above, weights, 0.0)?;

    // The last kept id is the largest for which the tokens above the cut, together with the ties at
    // lower ids, still fall short of the target. It is built from its highest bit down.
    let ids = column_indices(logits)?;
    let mut last_id = target.zeros_like()?;
    for bit in (0..logits.dim(1)?.next_power_of_two().ilog2()).rev() {
        let trial = last_id.affine(1.0, (1u32 << bit).into())?;
        let trial_weights = ids.broadcast_lt(&trial)?.where_cond(&with_ties, &without_ties)?;
        let falls_short = blocked_sum(&trial_weights)?.lt(target)?;
        last_id = falls_short.where_cond(&trial, &last_id)?;
    }
    ids.broadcast_le(&last_id)?.where_cond(&reaches, &is_above)
}

/// Returns, as a column, the largest value such that the logits at or above it weigh at least
/// `target`. That value is the logit of the last kept token.
fn last_logit(logits: &Tensor, weights: &Tensor, target: &Tensor) -> Result<Tensor> {
    let weight_from_zero = blocked_sum(&where_or(&logits.ge(0f32)?, weights, 0.0)?)?;
    let is_positive = weight_from_zero.ge(target)?;
    let sign = where_or(&is_positive, &constant(1.0, target)?, -1.0)?;

    // A positive cut is the largest m for which the logits ≥ m are heavy enough. A negative cut is
    // −m, for the largest m for which the logits > −m are not. Negating the rows with a negative
    // cut lets one comparison with m serve both: a positive row weighs the tokens beyond m, and a
    // negative row weighs those within it.
    let mirrored = logits.broadcast_mul(&sign)?;
    let if_beyond = where_or(&is_positive, weights, 0.0)?;
    let if_within = (weights - &if_beyond)?;
    let magnitude = largest_f32(target, |trial| {
        let trial_weights = mirrored.broadcast_ge(trial)?.where_cond(&if_beyond, &if_within)?;
        let is_enough = blocked_sum(&trial_weights)?.ge(target)?;
        is_enough.eq(&is_positive)
    })?;
    magnitude * sign
}

/// Returns, for each row, the largest f32 for which `holds` is true. `holds` must be true from 0 up
/// to some value and false above it. `column` gives only the shape and the device.
///
/// The search finds the exponent's 8 bits and then the mantissa's 23, each from the highest. candle
/// has no bit operations, so it builds each trial from products and sums, all of which are exact.
fn largest_f32(column: &Tensor, holds: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let mut power = constant(f32::MIN_POSITIVE, column)?.contiguous()?;
    let is_normal = holds(&power)?;
    for exponent in [128, 64, 32, 16, 8, 4, 2, 1] {
        // The factor is applied in two halves, because 2¹²⁸ is not an f32.
        let halfway = times(&power, 2f32.powi(exponent / 2))?;
        let trial = times(&halfway, 2f32.powi(exponent - exponent / 2))?;
        power = holds(&trial)?.where_cond(&trial, &power)?;
    }

    // The mantissa is kept apart from the power, because the last bits of a small number are
    // subnormal by themselves, and Metal flushes those to 0. Its leading bit is 1 for a normal
    // number and 0 for a subnormal one.
    let mut mantissa = is_normal.to_dtype(DType::F32)?;
    for bit in 1..f32::MANTISSA_DIGITS as i32 {
        let trial = mantissa.affine(1.0, 0.5f32.powi(bit).into())?;
        mantissa = holds(&(&trial * &power)?)?.where_cond(&trial, &mantissa)?;
    }
    mantissa * power
}

#[cfg(test)]
mod tests {
    use super::super::worked::tensor;
    use super::*;

    /// Checks every count of first ranks, on a row of zero and both signs of six ascending
    /// magnitudes.
    fn assert_cuts_are_exact(magnitudes: [f32; 6]) {
        let mut ascending: Vec<f32> = magnitudes.iter().rev().map(|m| -m).collect();
        ascending.push(0.0);
        ascending.extend(magnitudes);
        let logits = tensor(&[<[f32; 13]>::try_from(ascending).unwrap()]);
        for count in 1..=13 {
            let mask = mask_first_ranks(&logits, &tensor(&[[count as f32]])).unwrap();
            let expected: Vec<u8> = (0..13).map(|id| u8::from(id >= 13 - count)).collect();
            assert_eq!(mask.to_vec2::<u8>().unwrap(), [expected]);
        }
    }

    const LEAST: f32 = f32::MIN_POSITIVE;
    const NORMAL: [f32; 6] = [LEAST, LEAST.next_up(), 1e-35, 1e-35f32.next_up(), 1.0, f32::MAX];

    #[test]
    fn the_cut_is_exact_across_the_whole_range_of_f32() {
        assert_cuts_are_exact(NORMAL);
    }

    #[test]
    #[cfg_attr(feature = "metal", ignore = "Metal has no subnormal numbers")]
    fn the_cut_is_exact_among_subnormal_numbers() {
        let tiniest = f32::from_bits(1);
        assert_cuts_are_exact([tiniest, LEAST.next_down(), LEAST, 1.0, 1f32.next_up(), f32::MAX]);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_cut_is_exact_on_a_device_that_flushes_subnormals() {
        crate::testing::flushing_subnormals(|| {
            assert_cuts_are_exact(NORMAL);
            // The subnormal logits all count as 0, and the number of kept tokens must still be
            // right.
            let logits = tensor(&[[1e-40, -1e-40, 1e-39, 0.0, 1.0]]);
            let mask =
                mask_first_ranks(&logits, &tensor(&[[3.0]])).unwrap().to_vec2::<u8>().unwrap();
            assert_eq!(mask[0].iter().sum::<u8>(), 3);
        });
    }
}
