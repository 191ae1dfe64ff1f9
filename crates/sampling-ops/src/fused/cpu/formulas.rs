//! What the stages do to one logit. Each keeps a finite logit finite, unless it bans the token.

use sampling_params::plan::{Dry, Penalties};

use super::simd::select::midpoint;
use crate::filters::{adaptive_p::WIDTH, smoothing::DEEPEST};

#[inline(always)]
fn saturate(logit: f32) -> f32 {
    logit.clamp(f32::MIN, f32::MAX)
}

pub(super) fn add_bias(logit: f32, bias: f32) -> f32 {
    if bias == f32::NEG_INFINITY {
        bias
    } else if logit.is_finite() {
        saturate(logit + bias)
    } else {
        logit
    }
}

/// Penalises a token in the window, `counted` of whose occurrences count for frequency.
#[inline]
pub(super) fn penalize(logit: f32, counted: u32, penalties: &Penalties) -> f32 {
    if logit == f32::NEG_INFINITY {
        return logit;
    }
    let repeated = saturate(if logit > 0.0 {
        logit / penalties.repetition
    } else {
        logit * penalties.repetition
    });
    saturate(repeated - count_penalty(counted, penalties))
}

#[inline]
pub(in crate::fused) fn count_penalty(counted: u32, penalties: &Penalties) -> f32 {
    if counted == 0 { 0.0 } else { penalties.frequency * counted as f32 + penalties.presence }
}

/// Penalises a token that would extend a repeat of `length` tokens, at least the allowed length.
pub(super) fn penalize_repeat(logit: f32, length: u32, dry: &Dry) -> f32 {
    if logit == f32::NEG_INFINITY { logit } else { saturate(logit - repeat_penalty(length, dry)) }
}

pub(in crate::fused) fn repeat_penalty(length: u32, dry: &Dry) -> f32 {
    let growth = saturate(dry.base.powf((length as usize - dry.allowed_length) as f32));
    saturate(dry.multiplier * growth)
}

#[inline(always)]
pub(super) fn smooth(logit: f32, max: f32, factor: f32, curve: f32) -> f32 {
    let depth = (logit - max).max(DEEPEST);
    let shape = depth * depth * (depth * ((curve - 1.0) * 0.5) + (curve - 3.0) * 0.5);
    saturate(shape * factor + max)
}

/// Adaptive-p's logit for a token with this probability.
#[inline(always)]
pub(super) fn peak_at(probability: f32, target: f32) -> f32 {
    let distance = (probability - target).abs() / WIDTH;
    5.0 - 10.0 * distance * distance / (1.0 + distance)
}

/// Division by a temperature. It never reverses two logits, so it can be applied to maxima.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale {
    shift: f32,
    temperature: f32,
}

impl Scale {
    pub(super) fn new(temperature: f32, row_max: f32) -> Self {
        // Saturating the largest logits would make them equal; shifting keeps their distances.
        let shift = if (row_max / temperature).is_finite() { 0.0 } else { row_max };
        Self { shift, temperature }
    }

    #[inline(always)]
    pub(super) fn apply(self, logit: f32) -> f32 {
        let scaled = saturate((logit - self.shift) / self.temperature);
        if logit == f32::NEG_INFINITY { logit } else { scaled }
    }

    /// The temperature, if dividing by it is all that this does.
    pub(super) fn divisor(self) -> Option<f32> {
        (self.shift == 0.0).then_some(self.temperature)
    }

    /// The lowest logit that reaches `floor` once it is scaled; +∞ if no finite one does.
    /// `floor` is above −∞.
    pub(super) fn least_reaching(self, floor: f32) -> f32 {
        let reaches = |logit: f32| self.apply(logit) >= floor;
        let guess = floor * self.temperature + self.shift;
        let (mut low, mut high) = (guess.next_down().next_down(), guess.next_up().next_up());
        if reaches(low) || !reaches(high) {
            (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
        }
        while low.next_up() < high {
            let middle = midpoint(low, high);
            *(if reaches(middle) { &mut high } else { &mut low }) = middle;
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
