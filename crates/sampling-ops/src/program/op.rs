//! The primitives. Each acts on one row, one token and one [normaliser](super::Normalizer).
//!
//! A token's *depth* is its logit less the row's maximum, and its *weight* is the exponential of
//! that. A row's *mass* is the sum of its weights.

use candle_core::Tensor;
use sampling_params::plan::{Dry, Penalties};

use super::effect::{Effect, Phase, Primitive};
use super::job::{CustomStage, Listing, TokenCount};
use crate::filters::{adaptive_p::WIDTH, smoothing::DEEPEST};
use crate::noise::DrawKey;
use crate::simd::saturate;

/// One primitive of a program.
#[derive(Clone, Copy)]
pub(crate) enum Op<'a> {
    /// Goes to the model's own logits.
    Restart,
    /// Turns NaN into 0, and an infinity into the nearest finite number. It precedes the masks.
    Repair,
    /// Runs the primitive of a setting that is no stage.
    Effect(&'a Effect),
    /// Makes this token's logit 0, and removes every other.
    Force(Option<u32>),
    /// Keeps the tokens that are both among these ids and in this bitmask. It precedes any edit.
    Mask(Option<&'a [u32]>, Option<&'a [u32]>),
    /// Changes the logits of a few tokens.
    Edit(Edits<'a>),
    /// Gives the whole row to its +∞ tokens, if it has any. It can fail a row that has no survivor.
    ResolveInfinities { needs_token: bool },
    /// Divides by a temperature. A row is divided once at most between two restarts.
    Divide(f32),
    /// Divides by min + (max − min) · (entropy / ln survivors)^exponent, which is greedy near 0.
    DivideByEntropy { min: f32, max: f32, exponent: f32 },
    /// Maps each survivor by [`cubic`].
    Cubic { factor: f32, curve: f32 },
    /// Maps each survivor by [`peak`].
    Peak(f32),
    /// Brings back the logits from before the peak. Nothing has changed the row since.
    UndoPeak,
    /// Maps each survivor by the normaliser.
    Normalize,
    /// Keeps what the cut does, and at least this many ranks.
    Keep(Cut, usize),
    /// Of the tokens with this probability, keeps only the last, unless too few would remain or one
    /// that is spared would go.
    RemoveLeaders { spared: &'a [u32], probability: f32, min_keep: usize },
    /// Hands the survivors to a closure of the caller's.
    Custom(&'a CustomStage<'a>),
    /// Sets the normaliser from the row.
    Measure(Precision),
    /// Draws the token with this noise.
    Draw(DrawKey),
    /// Sets the token by a [rejection](super::Trial::Rejection) of this drafted token, with these probabilities.
    Reject(DrawKey, u32, Option<&'a Tensor>),
    /// Makes the first rank the token.
    TakeFirst,
    /// Makes this id the token, whether or not it survives.
    Take(u32),
    /// Answers with the token's [standing](super::Standing).
    Stand,
    /// Answers with the token's normalised logit.
    Report(Slot),
    /// Answers with a listing of normalised logits.
    List(Listing<'a>),
    /// Answers with the row's entropy.
    ReportEntropy,
    /// Answers with the survivors, or else with the token alone.
    ListSurvivors { only_token: bool },
    /// Answers with the row.
    WriteRow,
}

impl Op<'_> {
    /// The kind by which a back end accepts or declines it.
    pub(crate) fn primitive(self) -> Primitive {
        match self {
            Self::Effect(effect) => effect.primitive(),
            Self::Repair => Primitive::Repair,
            Self::Normalize => Primitive::Normalize,
            Self::Custom(_) => Primitive::Custom,
            Self::ReportEntropy => Primitive::ReportEntropy,
            Self::ListSurvivors { .. } => Primitive::ListSurvivors,
            _ => Primitive::Common,
        }
    }

    /// Whether it can run on a row that holds a NaN. Any other primitive fails such a row.
    pub(crate) fn accepts_nan(self) -> bool {
        match self {
            Self::Restart | Self::Repair => true,
            Self::Effect(effect) => effect.phase() == Phase::Start,
            _ => false,
        }
    }
}

/// Where a prefix of tokens ends.
#[derive(Clone, Copy)]
pub(crate) enum Cut {
    /// At once, so that only the count of [`Op::Keep`] decides.
    Count,
    /// Once the first ranks have this share of the mass.
    Mass(f32),
    /// Once the tokens whose depths are nearest to the mean have this share of it.
    Typical(f32),
    Threshold(Threshold),
    /// This many standard deviations below the maximum.
    Deviations(f32),
    /// At this share of the entropy of the leading ranks.
    Entropy(f32),
    /// At this share of the second differences of all the sorted weights.
    Curvature(f32),
    /// The same for the survivors' weights alone, and one rank earlier.
    SurvivorCurvature(f32),
    /// Where a Zipf curve through the leading ranks gives this surprise.
    Zipf(f32),
}

/// The least depth that is kept: the logarithm of the lower of two weights, plus an offset.
#[derive(Clone, Copy)]
pub(crate) struct Threshold {
    pub(crate) weights: [Weight; 2],
    pub(crate) offset: f64,
}

/// scale · mass^mass_power · exp(mean depth)^mean_power.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    pub(crate) scale: f64,
    pub(crate) mass_power: i32,
    pub(crate) mean_power: i32,
}

impl Threshold {
    pub(crate) fn needs_mass(self) -> bool {
        self.weights.iter().any(|weight| weight.mass_power != 0)
    }

    pub(crate) fn needs_mean_depth(self) -> bool {
        self.weights.iter().any(|weight| weight.mean_power != 0)
    }

    /// A statistic that it does not need can be anything.
    pub(crate) fn depth(self, mass: f64, mean_depth: f64) -> f64 {
        let [first, second] = self.weights.map(|Weight { mut scale, mass_power, mean_power }| {
            (0..mass_power).for_each(|_| scale *= mass);
            (mass_power..0).for_each(|_| scale /= mass);
            if mean_power == 0 { scale } else { scale * (f64::from(mean_power) * mean_depth).exp() }
        });
        depth_of(first.min(second)) + self.offset
    }
}

/// The depth of a token with this weight.
pub(crate) fn depth_of(weight: f64) -> f64 {
    // Rounded as the parameter was, so that ten equal tokens all reach a probability of 0.1.
    f64::from(weight as f32).ln()
}

/// The weight that a prefix needs for `share` of `mass`.
pub(crate) fn target_weight(share: f32, mass: f64) -> f64 {
    // Rounded as `share` was, so that 0.8 of ten equal tokens is eight and not a hair more.
    f64::from((f64::from(share) * mass) as f32).min(mass)
}

/// How well a normaliser must know the mass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Precision {
    /// Not at all: it leaves logits as they are.
    None,
    /// Well enough for a logprob, on which no draw depends.
    Quick,
    Exact,
}

/// A number of a [`Drawn`](super::Drawn), by its place in a [record](super::record).
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Learnt = 2,
    Raw,
    Untruncated,
}

/// An amount to add for each of some tokens, by ascending id. Amounts are worked out as they are read.
#[derive(Clone, Copy)]
pub(crate) enum Edits<'a> {
    /// Here −∞ is a ban. In the others it is only a very large penalty.
    Biases(&'a [(u32, f32)]),
    Counts(&'a [TokenCount], &'a Penalties),
    Repeats(&'a [(u32, u32)], &'a Dry),
    /// Only these [factors](Self::factors).
    Scaled(&'a [u32], [f32; 2]),
}

impl Edits<'_> {
    /// Visits each token with its amount.
    #[inline(always)]
    pub(crate) fn for_each(self, mut visit: impl FnMut(u32, f32)) {
        match self {
            Self::Biases(biases) => biases.iter().for_each(|&(id, bias)| visit(id, bias)),
            Self::Scaled(ids, _) => ids.iter().for_each(|&id| visit(id, 0.0)),
            Self::Counts(counts, penalties @ &Penalties { frequency, presence, .. }) => {
                let amount = |count: u32| {
                    if count == 0 { 0.0 } else { -(frequency * count as f32 + presence) }
                };
                counts
                    .iter()
                    .filter(|count| count.is_penalised_by(penalties))
                    .for_each(|count| visit(count.id, amount(count.counted)));
            }
            Self::Repeats(repeats, dry) => {
                let growth =
                    |length: u32| dry.base.powf((length as usize - dry.allowed_length) as f32);
                let amount = |length: u32| -saturate(dry.multiplier * saturate(growth(length)));
                repeats.iter().for_each(|&(id, length)| visit(id, amount(length)));
            }
        }
    }

    pub(crate) fn len(self) -> usize {
        match self {
            Self::Biases(biases) => biases.len(),
            Self::Counts(counts, _) => counts.len(),
            Self::Repeats(repeats, _) => repeats.len(),
            Self::Scaled(ids, _) => ids.len(),
        }
    }

    /// What divides a positive logit, and what multiplies any other, before its amount is added.
    pub(crate) fn factors(self) -> [f32; 2] {
        match self {
            Self::Counts(_, penalties) => [penalties.repetition; 2],
            Self::Scaled(_, factors) => factors,
            _ => [1.0; 2],
        }
    }

    pub(crate) fn can_ban(self) -> bool {
        matches!(self, Self::Biases(_))
    }

    /// From a logit and its amount to the edited logit.
    pub(crate) fn change(self) -> impl Fn(f32, f32) -> f32 {
        let ([divisor, factor], can_ban) = (self.factors(), self.can_ban());
        move |logit, amount| {
            let scaled = saturate(if logit > 0.0 { logit / divisor } else { logit * factor });
            let edited = if logit.is_finite() { saturate(scaled + amount) } else { logit };
            if can_ban && amount == f32::NEG_INFINITY { amount } else { edited }
        }
    }
}

/// The maximum, less `factor` times a mix of the depth's square and cube.
#[inline(always)]
pub(crate) fn cubic(logit: f32, max: f32, factor: f32, curve: f32) -> f32 {
    let depth = (logit - max).max(DEEPEST);
    let shape = depth * depth * (depth * ((curve - 1.0) * 0.5) + (curve - 3.0) * 0.5);
    saturate(shape * factor + max)
}

/// A logit that is highest for a token whose probability is `target`.
#[inline(always)]
pub(crate) fn peak(probability: f32, target: f32) -> f32 {
    let distance = (probability - target).abs() / WIDTH;
    5.0 - 10.0 * distance * distance / (1.0 + distance)
}
