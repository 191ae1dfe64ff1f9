//! Lowering each stage and selector to its primitive. The [`plain`](crate::plain) forms
//! define what the stages do, and the primitives here must give the same rows.

use std::f64::consts::LN_2;

use sampling_params::plan::{Rule, Step};

use super::job::{Choice, Job};
use super::op::{Cut, Edits, Op, Threshold, Weight};

impl<'a> Job<'a> {
    /// Returns the primitive of one of the job's steps, or `None` if the step has nothing to do in
    /// this draw.
    #[inline]
    pub(crate) fn op_of(&self, step: &'a Step) -> Option<Op<'a>> {
        Some(match *step {
            Step::Penalties(_) if self.counts.is_empty() => return None,
            Step::Dry(_) if self.repeats.is_empty() => return None,
            Step::Penalties(ref penalties) => Op::Edit(Edits::Counts(self.counts, penalties)),
            Step::Dry(ref dry) => Op::Edit(Edits::Repeats(self.repeats, dry)),
            Step::SourcePenalty(_) if self.sets.source.is_empty() => return None,
            Step::LengthDecay if self.sets.stops.is_empty() || self.growth == 1.0 => return None,
            // The source penalty is a repetition penalty by the inverse factor.
            Step::SourcePenalty(factor) => {
                Op::Edit(Edits::Scaled(&self.sets.source, [inverse(factor); 2]))
            }
            // The decay takes a logit z to z + |z| · (growth − 1). That is z · growth for a positive
            // z, and z · (2 − growth) for any other.
            Step::LengthDecay => {
                Op::Edit(Edits::Scaled(&self.sets.stops, [inverse(self.growth), 2.0 - self.growth]))
            }
            Step::SurvivorTailFree { value, min_keep } => {
                Op::Keep(Cut::SurvivorCurvature(value), min_keep)
            }
            Step::Temperature(temperature) => Op::Divide(temperature),
            Step::DynamicTemperature { min, max, exponent } => {
                Op::DivideByEntropy { min, max, exponent }
            }
            Step::Greedy => Op::Keep(Cut::Count, 1),
            Step::TopK(k) => Op::Keep(Cut::Count, k),
            Step::Cut { rule, value, min_keep } => Op::Keep(cut_of(rule, value), min_keep),
            Step::Smoothing { factor, curve } => Op::Cubic { factor, curve },
            Step::Xtc { probability, .. } if !self.key.xtc_fires(probability) => return None,
            Step::Xtc { threshold, min_keep, .. } => {
                Op::RemoveLeaders { probability: threshold, min_keep, spared: &self.sets.spared }
            }
        })
    }

    /// Returns the cut or the reshaping of the job's selector, if it has a selector.
    pub(crate) fn selector_op(&self) -> Option<Op<'a>> {
        self.choice.op()
    }
}

impl Choice {
    /// Returns the selector's cut or reshaping, or `None` for a plain draw.
    pub(crate) fn op(self) -> Option<Op<'static>> {
        match self {
            Choice::Plain => None,
            Choice::Mirostat { version: 1, mu, .. } => Some(Op::Keep(Cut::Zipf(mu), 1)),
            // Mirostat 2 keeps the tokens with p ≥ 2^−μ. That power can underflow, so its logarithm is
            // given as the offset.
            Choice::Mirostat { mu, .. } => {
                Some(Op::Keep(threshold([probability(1.0); 2], -f64::from(mu) * LN_2), 1))
            }
            Choice::Adaptive(target) => Some(Op::Peak(target)),
        }
    }
}

/// Returns 1 / `factor`, clamped to the normal numbers, because some devices flush a subnormal
/// number to zero.
fn inverse(factor: f32) -> f32 {
    factor.recip().clamp(f32::MIN_POSITIVE, f32::MAX)
}

/// Returns the cut of a truncation stage whose parameter is `value`.
pub(crate) fn cut_of(rule: Rule, value: f32) -> Cut {
    let scale = f64::from(value);
    match rule {
        Rule::TopP => Cut::Mass(value),
        Rule::TypicalP => Cut::Typical(value),
        Rule::TopNSigma => Cut::Deviations(value),
        Rule::TopH => Cut::Entropy(value),
        Rule::Tfs => Cut::Curvature(value),
        // A token's weight is p / p_max, and the mass is 1 / p_max. So min-p's rule, p ≥ value · p_max,
        // is weight ≥ value, and top-a's rule, p ≥ value · p_max², is weight ≥ value / mass.
        Rule::MinP => threshold([Weight { scale, mass_power: 0, mean_power: 0 }; 2], 0.0),
        Rule::TopA => threshold([Weight { scale, mass_power: -1, mean_power: 0 }; 2], 0.0),
        Rule::EpsilonCutoff => threshold([probability(scale); 2], 0.0),
        Rule::EtaCutoff => {
            // The rule is p ≥ min(value, √value · exp(−entropy)). A token whose probability is
            // exp(−entropy) weighs the exponential of the mean depth.
            let by_entropy = Weight { scale: scale.sqrt(), mass_power: 0, mean_power: 1 };
            threshold([probability(scale), by_entropy], 0.0)
        }
    }
}

fn threshold(weights: [Weight; 2], offset: f64) -> Cut {
    Cut::Threshold(Threshold { weights, offset })
}

/// Returns the weight of a token whose probability is `scale`.
fn probability(scale: f64) -> Weight {
    Weight { scale, mass_power: 1, mean_power: 0 }
}
