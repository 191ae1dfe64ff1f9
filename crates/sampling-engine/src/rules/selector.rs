//! What mirostat and adaptive-p have learnt from a sequence's draws.
//!
//! Both selectors steer by feedback. [Mirostat](https://arxiv.org/abs/2007.14966) cuts off the tokens that are too
//! surprising, and moves that limit after each draw so that the surprise stays near a target. Adaptive-p favours the
//! tokens near some probability, and moves that probability so that the drawn tokens average out at a target.

use std::f32::consts::LOG2_E;

use sampling_ops::backend::Choice;
use sampling_params::plan::Selector;

use super::needs::{Need, Setting, Switch};

pub(super) const SETTING: Setting = Setting {
    name: "mirostat or adaptive-p",
    needs: &[Need::LastToken, Need::EachStep],
    switch: Switch::When(|request| request.plan.selector.is_some()),
};

/// The state that a selector carries from one draw to the next.
///
/// A sequence's settings can change, so a selector may find the memory of another. It then starts afresh.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Memory {
    /// Nothing has been learnt.
    #[default]
    Blank,
    /// Mirostat's `mu` is its current limit on a token's surprise, in bits.
    Mirostat { mu: f32 },
    /// Adaptive-p's `sum / weight` is a moving average of the drawn tokens' probabilities.
    Adaptive { sum: f32, weight: f32 },
}

impl Memory {
    /// Returns mirostat's limit on the surprise, which starts at twice the target `tau`.
    fn mu(self, tau: f32) -> f32 {
        match self {
            Self::Mirostat { mu } => mu,
            _ => (2.0 * tau).min(f32::MAX),
        }
    }

    /// Returns the sum and the weight of adaptive-p's moving average. They start as if an endless run of earlier tokens
    /// had each had the probability `target`.
    fn sum_and_weight(self, target: f32, decay: f32) -> (f32, f32) {
        match self {
            Self::Adaptive { sum, weight } => (sum, weight),
            _ => {
                let weight = (1.0 - decay).recip();
                (target * weight, weight)
            }
        }
    }

    /// Returns what a back end must do for `selector` at the next draw.
    pub(crate) fn choice(self, selector: Option<Selector>) -> Choice {
        match selector {
            None => Choice::Plain,
            Some(Selector::Mirostat { version, tau, renormalize, .. }) => {
                Choice::Mirostat { version, mu: self.mu(tau), renormalize }
            }
            Some(Selector::Adaptive { target, decay }) => {
                let (sum, weight) = self.sum_and_weight(target, decay);
                let average = sum / weight;
                // The draw aims as far to one side of the target as the average is to the other.
                Choice::Adaptive((2.0 * target - average).clamp(0.0, 1.0))
            }
        }
    }

    /// Returns the memory after `selector` has drawn a token. `log_probability` is the natural logarithm of that
    /// token's probability.
    pub(crate) fn after(self, selector: Option<Selector>, log_probability: f32) -> Self {
        match selector {
            None => Self::Blank,
            Some(Selector::Mirostat { tau, eta, .. }) => {
                // The surprise is kept finite, because infinity times a learning rate of 0 is NaN.
                let surprise = (-log_probability * LOG2_E).min(f32::MAX);
                let mu = self.mu(tau) - eta * (surprise - tau);
                Self::Mirostat { mu: mu.clamp(f32::MIN, f32::MAX) }
            }
            Some(Selector::Adaptive { target, decay }) => {
                let (sum, weight) = self.sum_and_weight(target, decay);
                Self::Adaptive {
                    sum: log_probability.exp() + decay * sum,
                    weight: 1.0 + decay * weight,
                }
            }
        }
    }
}
