//! Dividing logits by a temperature.

use super::select::midpoint;

/// The map from a logit z to (z − shift) / temperature.
///
/// The map never reverses the order of two logits. So a block's maximum can be scaled without
/// opening the block, and a floor can be unscaled to be compared with the caller's own logits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    /// The shift is 0, unless dividing the row's maximum would overflow. Then it is that maximum.
    shift: f32,
    temperature: f32,
}

impl Scale {
    /// Makes the scale for a row whose largest logit is `row_max`.
    pub(crate) fn new(temperature: f32, row_max: f32) -> Self {
        // Saturating the largest logits would make them equal; shifting keeps their distances.
        let overflows = row_max.is_finite() && (row_max / temperature).is_infinite();
        let shift = if overflows { row_max } else { 0.0 };
        Self { shift, temperature }
    }

    /// Scales one logit. An infinite logit stays as it is, and every other comes out finite.
    #[inline(always)]
    pub(crate) fn apply(self, logit: f32) -> f32 {
        let scaled = (logit - self.shift) / self.temperature;
        // The bounds are the finite range, widened to an infinite logit. Each of these comparisons is
        // one vector instruction, whereas keeping an infinite logit by a test would be a masked store,
        // which is slow on AMD.
        let lowest = if logit < f32::MIN { logit } else { f32::MIN };
        let highest = if logit > f32::MAX { logit } else { f32::MAX };
        let raised = if scaled > lowest { scaled } else { lowest };
        if raised < highest { raised } else { highest }
    }

    /// Returns the temperature if the scale is a plain division, and `None` if it also shifts.
    pub(crate) fn divisor(self) -> Option<f32> {
        (self.shift == 0.0).then_some(self.temperature)
    }

    /// Returns the lowest logit that is at least `floor` once it is scaled, or +∞ if no finite
    /// logit is. `floor` must be above −∞.
    ///
    /// Inverting the formula can be off by a rounding, so the exact answer is found by bisection.
    /// The search starts two floats to either side of the inverse, and covers all floats only if
    /// the answer is not between those.
    #[inline]
    pub(crate) fn least_reaching(self, floor: f32) -> f32 {
        let reaches = |logit: f32| self.apply(logit) >= floor;
        let guess = floor * self.temperature + self.shift;
        let mut low = guess.next_down().next_down();
        let mut high = guess.next_up().next_up();
        if reaches(low) || !reaches(high) {
            low = f32::NEG_INFINITY;
            high = f32::INFINITY;
        }
        while low.next_up() < high {
            let middle = midpoint(low, high);
            if reaches(middle) {
                high = middle;
            } else {
                low = middle;
            }
        }
        high
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_floor_is_unscaled_exactly() {
        let floors = [f32::MIN, -1e30, -7.3, -1e-44, 0.0, 1e-40, 0.1, 88.125, 1e30, f32::MAX];
        for temperature in [1e-5, 0.7, 0.8, 1.0, 3.0, 1e30] {
            for scale in [0.0, 3e38, -3e38].map(|max| Scale::new(temperature, max)) {
                for floor in floors {
                    let least = scale.least_reaching(floor);
                    assert!(least == f32::INFINITY || scale.apply(least) >= floor);
                    assert!(scale.apply(least.next_down()) < floor, "{scale:?} {floor}");
                }
            }
        }
    }
}
