//! What mirostat and adaptive-p have learnt from a sequence's draws.

use std::f32::consts::LOG2_E;

use sampling_ops::backend::Choice;
use sampling_params::plan::Selector;

#[derive(Clone, Copy, Debug)]
pub(crate) enum SelectorState {
    Plain,
    Mirostat {
        version: u8,
        tau: f32,
        eta: f32,
        renormalize: bool,
        mu: f32,
    },
    /// `sum / weight` is a moving average of the drawn tokens' probabilities.
    Adaptive {
        target: f32,
        decay: f32,
        sum: f32,
        weight: f32,
    },
}

impl SelectorState {
    pub(crate) fn new(selector: Option<Selector>) -> Self {
        match selector {
            None => Self::Plain,
            Some(Selector::Mirostat { version, tau, eta, renormalize }) => {
                Self::Mirostat { version, tau, eta, renormalize, mu: (2.0 * tau).min(f32::MAX) }
            }
            Some(Selector::Adaptive { target, decay }) => {
                let weight = (1.0 - decay).recip();
                Self::Adaptive { target, decay, sum: target * weight, weight }
            }
        }
    }

    pub(crate) fn choice(self) -> Choice {
        match self {
            Self::Plain => Choice::Plain,
            Self::Mirostat { version, renormalize, mu, .. } => {
                Choice::Mirostat { version, mu, renormalize }
            }
            Self::Adaptive { target, sum, weight, .. } => {
                Choice::Adaptive((2.0 * target - sum / weight).clamp(0.0, 1.0))
            }
        }
    }

    pub(crate) fn learn(&mut self, log_probability: f32) {
        match self {
            Self::Plain => {}
            Self::Mirostat { tau, eta, mu, .. } => {
                let surprise = -log_probability * LOG2_E;
                *mu = (*mu - *eta * (surprise - *tau)).clamp(f32::MIN, f32::MAX);
            }
            Self::Adaptive { decay, sum, weight, .. } => {
                *sum = log_probability.exp() + *decay * *sum;
                *weight = 1.0 + *decay * *weight;
            }
        }
    }
}
