//! Guidance and repair, which change a row as a whole before the masks see it.

use sampling_engine::SamplingParams;

use super::{NEAR_TIE, Origin, ROUNDING, Token, saturated};
use crate::Request;

/// Every token of the vocabulary, by id, with the model's own logit.
pub fn raw(logits: &[f32]) -> Vec<Token> {
    let token = |(id, &raw): (u32, &f32)| Token {
        id,
        z: raw.into(),
        error: 0.0,
        is_far_down: false,
        origin: Origin { raw, ..Origin::default() },
    };
    (0..).zip(logits).map(token).collect()
}

/// Every token of the vocabulary, by id, after guidance and repair. A logit can be NaN or infinite.
pub fn apply(logits: &[f32], request: &Request) -> Vec<Token> {
    let mut tokens = raw(logits);
    if let Some(scale) = request.guidance_scale() {
        let unconditional = request.unconditional.as_ref().expect("guidance needs a second row");
        guide(&mut tokens, logits, &crate::values(unconditional), scale.into());
    }
    repair(&mut tokens, &request.params);
    tokens
}

/// Applies `remove_invalid_values`, if it is set.
pub fn repair(tokens: &mut [Token], params: &SamplingParams) {
    if params.remove_invalid_values != Some(true) {
        return;
    }
    for token in tokens.iter_mut().filter(|token| !token.z.is_finite()) {
        token.z = if token.z.is_nan() { 0.0 } else { saturated(token.z) };
        token.error = 0.0;
        token.origin = Origin { raw: token.z as f32, ..Origin::default() };
    }
}

/// Sets z = u + scale · (c − u), from the log-softmax c of one row and u of the other.
fn guide(tokens: &mut [Token], conditional: &[f32], unconditional: &[f32], scale: f64) {
    // A NaN spoils its row's normaliser, and with it every guided logit.
    if conditional.iter().chain(unconditional).any(|logit| logit.is_nan()) {
        for token in tokens {
            token.z = f64::NAN;
        }
        return;
    }
    let log_error = |log: f64| NEAR_TIE + ROUNDING * log.abs();
    let logs = log_softmax(conditional).into_iter().zip(log_softmax(unconditional));
    for (token, (c, u)) in tokens.iter_mut().zip(logs) {
        token.origin.unconditional = u;
        if c == f64::NEG_INFINITY || u == f64::NEG_INFINITY {
            token.z = c;
            token.error = log_error(c);
        } else {
            let shift = scale * (c - u);
            let inherited = scale.abs() * log_error(c) + (1.0 - scale).abs() * log_error(u);
            token.z = saturated(u + shift);
            token.error = inherited + ROUNDING * (u.abs() + shift.abs());
        }
    }
}

/// Logits of +∞ share all the probability, and a row with no survivor stays at −∞.
fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    if max == f64::NEG_INFINITY {
        return vec![f64::NEG_INFINITY; logits.len()];
    }
    let depth = |&logit: &f32| if f64::from(logit) == max { 0.0 } else { f64::from(logit) - max };
    let log_total = logits.iter().map(depth).map(f64::exp).sum::<f64>().ln();
    logits.iter().map(|logit| depth(logit) - log_total).collect()
}
