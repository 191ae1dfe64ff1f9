//! The primitives of which a job's program is made.
//!
//! Each primitive acts on three pieces of state: the row, the job's token, and a
//! [normaliser](super::Normalizer). A primitive that *answers* fills in a part of the job's
//! [`Drawn`](super::Drawn).
//!
//! A *survivor* is a token whose logit is above −∞. *Ranks* order the survivors by logit, from the
//! largest, with ties going to the lower id. A token's *depth* is its logit less the row's maximum,
//! and its *weight* is the exponential of its depth. A row's *mass* is the sum of its weights.
//!
//! A step resolves its infinities before any stage, but a [filter](super::filter) does not. So each
//! primitive that changes a row also accepts +∞, whose depth is 0.

use sampling_params::plan::{Dry, Penalties};

use super::effect::{Effect, Phase, Primitive};
use super::job::{CustomStage, Listing, TokenCount, Trial};
use crate::noise::DrawKey;
use crate::plain::{adaptive_p::WIDTH, smoothing::DEEPEST};
use crate::simd::saturate;

/// One primitive of a program.
#[derive(Clone, Copy)]
pub(crate) enum Op<'a> {
    /// Sets the row to the model's own logits. The token and the normaliser stay as they are.
    Restart,
    /// Turns NaN into 0, and an infinity into the nearest finite number. It precedes the masks.
    Repair,
    /// Runs the primitive of a setting that is no stage.
    Effect(&'a Effect),
    /// Makes this token's logit 0, and removes every other token. With `None`, no token survives.
    Force(Option<u32>),
    /// Keeps the tokens that are both among these ids and in this bitmask. `None` allows every
    /// token. A mask precedes any edit.
    Mask(Option<&'a [u32]>, Option<&'a [u32]>),
    /// Changes the logits of a few tokens.
    Edit(Edits<'a>),
    /// Gives the whole row to its +∞ tokens, if it has any. With `needs_token`, a row that has no
    /// survivor fails the job.
    ResolveInfinities { needs_token: bool },
    /// Divides by a temperature.
    Divide(f32),
    /// Divides by the temperature min + (max − min) · (entropy / ln survivors)^exponent. If that is
    /// near 0, it keeps only the first rank instead.
    DivideByEntropy { min: f32, max: f32, exponent: f32 },
    /// Maps each survivor by [`cubic`].
    Cubic { factor: f32, curve: f32 },
    /// Maps each survivor's probability to a logit by [`peak`], with this target.
    Peak(f32),
    /// Brings back the logits from before [`Peak`](Self::Peak). No op may change the row between
    /// the two.
    UndoPeak,
    /// Maps each survivor by the normaliser.
    Normalize,
    /// Keeps the tokens that the cut keeps, and at least this many tokens.
    Keep(Cut, usize),
    /// Runs XTC. Of the tokens with at least `probability`, it keeps only the last-ranked. It
    /// removes nothing if fewer than `min_keep` tokens would remain, or if a `spared` token would
    /// go.
    RemoveLeaders { spared: &'a [u32], probability: f32, min_keep: usize },
    /// Hands the survivors to a closure of the caller's.
    Custom(&'a CustomStage<'a>),
    /// Sets the normaliser from the row.
    Measure(Precision),
    /// Draws the token with this noise.
    Draw(DrawKey),
    /// Runs a [trial](Trial) that weighs the row against a draft, with this noise. Any but
    /// [`Trial::Excess`] sets the token, and that one answers with the excess.
    Try(DrawKey, Trial<'a>),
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
    /// Answers with the survivors' ids. With `only_token`, it lists the job's token alone.
    ListSurvivors { only_token: bool },
    /// Answers with the row, beside the token. With `only_token`, the job's token is the row's one survivor.
    KeepRow { only_token: bool },
    /// Answers with the row.
    WriteRow,
}

impl Op<'_> {
    /// Returns the kind by which a back end accepts or declines this op.
    pub(crate) fn primitive(self) -> Primitive {
        match self {
            Self::Effect(effect) => effect.primitive(),
            Self::Repair => Primitive::Repair,
            Self::Normalize => Primitive::Normalize,
            Self::Custom(_) => Primitive::Custom,
            Self::ReportEntropy => Primitive::ReportEntropy,
            Self::ListSurvivors { .. } => Primitive::ListSurvivors,
            Self::KeepRow { .. } => Primitive::KeepRow,
            _ => Primitive::Common,
        }
    }

    /// Whether the op can run on a row that holds a NaN. Any other op fails such a row.
    pub(crate) fn accepts_nan(self) -> bool {
        match self {
            Self::Restart | Self::Repair => true,
            Self::Effect(effect) => effect.phase() == Phase::Start,
            _ => false,
        }
    }
}

/// The rule by which [`Op::Keep`] decides how many tokens survive.
#[derive(Clone, Copy)]
pub(crate) enum Cut {
    /// Keeps no token of its own accord, so that only the count of [`Op::Keep`] decides. This is
    /// top-k.
    Count,
    /// Keeps the first ranks until they have this share of the mass. This is top-p.
    Mass(f32),
    /// Keeps the tokens whose depths are nearest to the mean depth, until they have this share of
    /// the mass. This is typical-p.
    Typical(f32),
    /// Keeps the tokens whose depth reaches a threshold. Min-p, top-a, the epsilon and eta cutoffs
    /// and mirostat 2 all have this form.
    Threshold(Threshold),
    /// Keeps the tokens within this many standard deviations of the maximum. This is top-nσ.
    Deviations(f32),
    /// Keeps the first ranks up to this share of the entropy of the leading ranks. This is top-h.
    Entropy(f32),
    /// Keeps the first ranks up to this share of the second differences of all the sorted weights.
    /// This is tail-free sampling.
    Curvature(f32),
    /// Keeps one rank fewer than [`Curvature`](Self::Curvature) would if it took the second
    /// differences of the survivors' weights alone. This is KoboldCpp's form of tail-free sampling.
    SurvivorCurvature(f32),
    /// Keeps as many ranks as give this surprise, by a Zipf curve that is fitted to the leading
    /// ranks. This is mirostat 1.
    Zipf(f32),
}

/// The least depth that a cut keeps. It is the logarithm of the lower of two weights, plus an
/// offset.
#[derive(Clone, Copy)]
pub(crate) struct Threshold {
    /// Only the eta cutoff has two weights that differ. Every other rule repeats its one weight.
    pub(crate) weights: [Weight; 2],
    /// The amount that is added after the logarithm has been taken, in nats.
    pub(crate) offset: f64,
}

/// A weight that depends on the row: scale · mass^mass_power · exp(mean depth)^mean_power. The mean
/// depth is the sum of each token's probability times its depth.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    pub(crate) scale: f64,
    pub(crate) mass_power: i32,
    pub(crate) mean_power: i32,
}

impl Weight {
    /// Works out the weight for a row with this mass and mean depth.
    fn value(self, mass: f64, mean_depth: f64) -> f64 {
        let Self { mut scale, mass_power, mean_power } = self;
        // Only one of these two loops runs, depending on the sign of the power.
        for _ in 0..mass_power {
            scale *= mass;
        }
        for _ in mass_power..0 {
            scale /= mass;
        }
        if mean_power == 0 { scale } else { scale * (f64::from(mean_power) * mean_depth).exp() }
    }
}

impl Threshold {
    pub(crate) fn needs_mass(self) -> bool {
        self.weights.iter().any(|weight| weight.mass_power != 0)
    }

    pub(crate) fn needs_mean_depth(self) -> bool {
        self.weights.iter().any(|weight| weight.mean_power != 0)
    }

    /// Returns the least depth that is kept in a row with this mass and mean depth. The caller can
    /// pass any value for a statistic that the threshold does not need.
    pub(crate) fn depth(self, mass: f64, mean_depth: f64) -> f64 {
        let [first, second] = self.weights.map(|weight| weight.value(mass, mean_depth));
        depth_of(first.min(second)) + self.offset
    }
}

/// Returns the depth of a token with this weight.
pub(crate) fn depth_of(weight: f64) -> f64 {
    // The weight is rounded to f32, as the parameter was, so that ten equal tokens all reach a
    // probability of 0.1.
    f64::from(weight as f32).ln()
}

/// Returns the weight that the first ranks must reach to have `share` of `mass`.
pub(crate) fn target_weight(share: f32, mass: f64) -> f64 {
    // The product is rounded to f32, as `share` was, so that 0.8 of ten equal tokens is exactly
    // eight tokens.
    f64::from((f64::from(share) * mass) as f32).min(mass)
}

/// How well a normaliser must know the mass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Precision {
    /// The mass is not needed, and the normaliser leaves logits as they are.
    None,
    /// The mass is good enough for a logprob, on which no draw depends.
    Quick,
    /// The mass is as exact as the back end can make it, because a selector learns from it.
    Exact,
}

/// One of the logprobs of a [`Drawn`](super::Drawn). Its value is its place in a
/// [record](super::record).
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    /// The logprob that a selector learns from.
    Learnt = 2,
    /// The logprob in the model's own distribution.
    Raw,
    /// The logprob before any truncation.
    Untruncated,
}

/// Changes to the logits of some tokens, by ascending id. Each such logit is scaled by the
/// [factors](Self::factors), and then the token's own amount is added. The amounts are worked out
/// as they are read, so that no list of them is allocated.
#[derive(Clone, Copy)]
pub(crate) enum Edits<'a> {
    /// Each token with its bias. A bias of −∞ bans its token, whereas in the other variants an
    /// amount of −∞ is only a very large penalty.
    Biases(&'a [(u32, f32)]),
    /// The repetition, frequency and presence penalties, on the tokens of the penalty window.
    Counts(&'a [TokenCount], &'a Penalties),
    /// DRY's penalty, on each token with the length of its repeat.
    Repeats(&'a [(u32, u32)], &'a Dry),
    /// Tokens that are scaled by these [factors](Self::factors), with no amount added.
    Scaled(&'a [u32], [f32; 2]),
}

impl Edits<'_> {
    /// Visits each token with its amount.
    #[inline(always)]
    pub(crate) fn for_each(self, mut visit: impl FnMut(u32, f32)) {
        match self {
            Self::Biases(biases) => {
                for &(id, bias) in biases {
                    visit(id, bias);
                }
            }
            Self::Scaled(ids, _) => {
                for &id in ids {
                    visit(id, 0.0);
                }
            }
            Self::Counts(counts, penalties) => {
                let Penalties { frequency, presence, .. } = *penalties;
                let amount = |count: u32| {
                    if count == 0 { 0.0 } else { -(frequency * count as f32 + presence) }
                };
                for count in counts {
                    if count.is_penalised_by(penalties) {
                        visit(count.id, amount(count.counted));
                    }
                }
            }
            Self::Repeats(repeats, dry) => {
                for &(id, length) in repeats {
                    let growth = dry.base.powf((length as usize - dry.allowed_length) as f32);
                    visit(id, -saturate(dry.multiplier * saturate(growth)));
                }
            }
        }
    }

    /// Returns the most tokens that [`for_each`](Self::for_each) visits. A penalty with a slope
    /// visits only some of its counts.
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Biases(biases) => biases.len(),
            Self::Counts(counts, _) => counts.len(),
            Self::Repeats(repeats, _) => repeats.len(),
            Self::Scaled(ids, _) => ids.len(),
        }
    }

    /// Returns `[divisor, factor]`. Before its amount is added, a positive logit is divided by the
    /// divisor, and any other is multiplied by the factor.
    pub(crate) fn factors(self) -> [f32; 2] {
        match self {
            Self::Counts(_, penalties) => [penalties.repetition; 2],
            Self::Scaled(_, factors) => factors,
            _ => [1.0; 2],
        }
    }

    /// Whether an amount of −∞ removes its token.
    pub(crate) fn can_ban(self) -> bool {
        matches!(self, Self::Biases(_))
    }

    /// Returns the function that takes a logit and its amount to the edited logit. Only a ban
    /// changes an infinite logit, or makes a finite one infinite.
    pub(crate) fn change(self) -> impl Fn(f32, f32) -> f32 {
        let [divisor, factor] = self.factors();
        let can_ban = self.can_ban();
        move |logit, amount| {
            let scaled = saturate(if logit > 0.0 { logit / divisor } else { logit * factor });
            let edited = if logit.is_finite() { saturate(scaled + amount) } else { logit };
            if can_ban && amount == f32::NEG_INFINITY { amount } else { edited }
        }
    }
}

/// Returns a logit after smoothing, which is the row's maximum less `factor` times a mix of the
/// square and the cube of the token's depth. A `curve` of 1 gives the square alone. +∞ stays.
#[inline(always)]
pub(crate) fn cubic(logit: f32, max: f32, factor: f32, curve: f32) -> f32 {
    let depth = (logit - max).max(DEEPEST);
    let shape = depth * depth * (depth * ((curve - 1.0) * 0.5) + (curve - 3.0) * 0.5);
    let smoothed = saturate(shape * factor + saturate(max));
    if logit == f32::INFINITY { logit } else { smoothed }
}

/// Returns adaptive-p's logit for a token with this probability. The logit is highest at `target`,
/// and falls off quadratically near it and linearly far from it.
#[inline(always)]
pub(crate) fn peak(probability: f32, target: f32) -> f32 {
    let distance = (probability - target).abs() / WIDTH;
    5.0 - 10.0 * distance * distance / (1.0 + distance)
}
