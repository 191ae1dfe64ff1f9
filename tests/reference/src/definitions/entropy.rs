//! The entropy that `return_entropy` reports.

use sampling_engine::{LogprobsMode, SamplingParams, Stage};

use super::{NEAR_TIE, Row, amendments, is_greedy, masks};
use crate::Request;

/// An entropy in nats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entropy {
    pub value: f64,
    pub error: f64,
    /// Whether rounding could have given its distribution other survivors.
    pub is_near_tie: bool,
}

/// The entropy of the distribution that `logprobs_mode` names, if the request asks for it.
pub fn reported(logits: &[f32], processed: &Row, params: &SamplingParams) -> Option<Entropy> {
    if params.return_entropy != Some(true) {
        return None;
    }
    Some(match params.logprobs_mode.unwrap_or(LogprobsMode::RawLogprobs) {
        LogprobsMode::RawLogits => raw(logits, params).bounded_entropy(),
        LogprobsMode::RawLogprobs => rescaled(raw(logits, params), params).bounded_entropy(),
        _ => processed.bounded_entropy(),
    })
}

/// The model's own row, which only repair has changed.
fn raw(logits: &[f32], params: &SamplingParams) -> Row {
    let mut tokens = amendments::raw(logits);
    amendments::repair(&mut tokens, params);
    tokens.retain(|token| token.z > f64::NEG_INFINITY);
    masks::settle_infinities(&mut tokens);
    Row::new(tokens, logits.len())
}

/// Applies `temp_scaled_logprobs` and then `top_p_normalized_logprobs`.
fn rescaled(mut row: Row, params: &SamplingParams) -> Row {
    if row.tokens.is_empty() {
        return row;
    }
    let has_fixed_temperature = !is_greedy(params)
        && params.dynatemp_max.unwrap_or(0.0) == 0.0
        && params.order.as_ref().is_none_or(|order| order.contains(&Stage::Temperature));
    let mut rescaling = Request::default();
    if params.temp_scaled_logprobs == Some(true) && has_fixed_temperature {
        rescaling.params.temperature = params.temperature;
    }
    if params.top_p_normalized_logprobs == Some(true) {
        rescaling.params.top_p = params.top_p;
    }
    for stage in [Stage::Temperature, Stage::TopP] {
        row.apply(stage, &rescaling);
        row.rank();
    }
    row
}

impl Row {
    /// An error of δ in a token's logit moves H by p · |ln p + H| · δ.
    fn bounded_entropy(&self) -> Entropy {
        // A token can be forced from a row with no survivor, whose entropy is not defined.
        if self.tokens.is_empty() {
            return Entropy { value: 0.0, error: f64::INFINITY, is_near_tie: false };
        }
        let value = self.entropy();
        let mut error = NEAR_TIE * (1.0 + value);
        for (token, log) in self.tokens.iter().zip(self.log_probabilities()) {
            let blur = self.depth_error(token);
            error += log.exp() * ((log + value).abs() + blur) * blur;
        }
        Entropy { value, error, is_near_tie: self.near_tie }
    }
}
