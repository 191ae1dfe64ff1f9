//! What the stages do to one logit. Each keeps a finite logit finite, unless it bans the token.

use sampling_params::plan::{Dry, Penalties};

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
}
