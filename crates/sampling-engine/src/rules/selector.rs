//! What mirostat and adaptive-p have learnt from a sequence's draws.

use std::f32::consts::LOG2_E;

use sampling_ops::backend::Choice;
use sampling_params::plan::Selector;

use super::needs::{Need, Setting, Switch};

pub(super) const SETTING: Setting = Setting {
    name: "mirostat or adaptive-p",
    needs: &[Need::LastToken, Need::EachStep],
    switch: Switch::When(|request| request.plan.selector.is_some()),
};

/// A selector that finds another's memory, after the settings have changed, starts afresh.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Memory {
    #[default]
    Blank,
    Mirostat {
        mu: f32,
    },
    /// `sum / weight` is a moving average of the drawn tokens' probabilities.
    Adaptive {
        sum: f32,
        weight: f32,
    },
}

impl Memory {
    fn mu(self, tau: f32) -> f32 {
        match self {
            Self::Mirostat { mu } => mu,
            _ => (2.0 * tau).min(f32::MAX),
        }
    }

    fn average(self, target: f32, decay: f32) -> (f32, f32) {
        match self {
            Self::Adaptive { sum, weight } => (sum, weight),
            _ => {
                let weight = (1.0 - decay).recip();
                (target * weight, weight)
            }
        }
    }

    pub(crate) fn choice(self, selector: Option<Selector>) -> Choice {
        match selector {
            None => Choice::Plain,
            Some(Selector::Mirostat { version, tau, renormalize, .. }) => {
                Choice::Mirostat { version, mu: self.mu(tau), renormalize }
            }
            Some(Selector::Adaptive { target, decay }) => {
                let (sum, weight) = self.average(target, decay);
                Choice::Adaptive((2.0 * target - sum / weight).clamp(0.0, 1.0))
            }
        }
    }

    pub(crate) fn after(self, selector: Option<Selector>, log_probability: f32) -> Self {
        match selector {
            None => Self::Blank,
            Some(Selector::Mirostat { tau, eta, .. }) => {
                // A finite surprise keeps a learning rate of 0 from making NaN.
                let surprise = (-log_probability * LOG2_E).min(f32::MAX);
                Self::Mirostat {
                    mu: (self.mu(tau) - eta * (surprise - tau)).clamp(f32::MIN, f32::MAX),
                }
            }
            Some(Selector::Adaptive { target, decay }) => {
                let (sum, weight) = self.average(target, decay);
                Self::Adaptive {
                    sum: log_probability.exp() + decay * sum,
                    weight: 1.0 + decay * weight,
                }
            }
        }
    }
}
