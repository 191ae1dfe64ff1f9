//! What the stages do to one logit. Each keeps a finite logit finite, unless it bans the token.

use sampling_params::plan::Penalties;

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
    if counted == 0 {
        return repeated;
    }
    saturate(repeated - (penalties.frequency * counted as f32 + penalties.presence))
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
