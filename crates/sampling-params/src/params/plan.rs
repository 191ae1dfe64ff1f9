//! A request's parameters, compiled once into what the back ends run.

pub use super::declared::{Filled, Rule};
use super::range;
use crate::{ParamsError, SamplingParams, Stage};

/// The fixed masks and the stages that are on for one request. Every token id in it is in the vocabulary.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Columns from here on are padding.
    pub vocab_size: usize,
    /// The only tokens that can be drawn, ascending and distinct.
    pub allowed: Option<Vec<u32>>,
    /// Biases by ascending id. A ban is a bias of −∞.
    pub bias: Vec<(u32, f32)>,
    /// What runs after the masks. Nothing follows [`Step::Greedy`].
    pub steps: Vec<Step>,
    /// The index in the order of each step but a beam's last.
    places: Vec<usize>,
    order: Vec<Stage>,
    /// What ends the row, if not a plain draw.
    pub selector: Option<Selector>,
}

/// A stage that is on, with its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Lowers the logits of tokens in the history.
    Penalties(Penalties),
    /// Lowers the logits of tokens that would extend a repeat.
    Dry(Dry),
    /// Raises the logits of the source's tokens by this factor.
    SourcePenalty(f32),
    /// Raises the stop tokens' logits as the output grows.
    LengthDecay,
    /// Divides the logits.
    Temperature(f32),
    /// Divides the logits by a temperature that follows their entropy.
    DynamicTemperature {
        /// The temperature with no entropy.
        min: f32,
        /// The temperature of a flat row.
        max: f32,
        /// The power of the relative entropy.
        exponent: f32,
    },
    /// Keeps the first rank.
    Greedy,
    /// Keeps this many ranks.
    TopK(usize),
    /// A truncation with one number.
    Cut {
        /// Which one.
        rule: Rule,
        /// The value of its parameter.
        value: f32,
        /// The fewest tokens to keep.
        min_keep: usize,
    },
    /// KoboldCpp's tail-free rule.
    SurvivorTailFree {
        /// The value of `tfs`.
        value: f32,
        /// The fewest tokens to keep.
        min_keep: usize,
    },
    /// Reshapes each logit's distance from the maximum.
    Smoothing {
        /// The strength.
        factor: f32,
        /// The mix of square and cube.
        curve: f32,
    },
    /// Sometimes removes the top choices.
    Xtc {
        /// How often.
        probability: f32,
        /// The least probability of a top choice.
        threshold: f32,
        /// The fewest tokens to keep.
        min_keep: usize,
    },
}

impl Step {
    /// Whether it counts towards the probability that the loop stopper sees.
    pub fn precedes_truncation(self) -> bool {
        self.is_penalty() || matches!(self, Self::Temperature(_) | Self::DynamicTemperature { .. })
    }

    /// Whether it changes only some tokens, by the history.
    pub fn is_penalty(self) -> bool {
        matches!(
            self,
            Self::Penalties(_) | Self::Dry(_) | Self::SourcePenalty(_) | Self::LengthDecay
        )
    }
}

/// The values of the DRY stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dry {
    /// The penalty at the allowed length.
    pub multiplier: f32,
    /// Its growth for each further token.
    pub base: f32,
    /// The shortest repeat that is penalised.
    pub allowed_length: usize,
    /// How many of the latest tokens are looked at.
    pub window: usize,
}

/// A way of choosing the token that learns from its choices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selector {
    /// Either version of mirostat.
    Mirostat {
        /// 1 or 2.
        version: u8,
        /// The target surprise.
        tau: f32,
        /// The learning rate.
        eta: f32,
        /// Whether the surprise is measured after the cut.
        renormalize: bool,
    },
    /// Adaptive-p.
    Adaptive {
        /// The probability that choices should have on average.
        target: f32,
        /// The weight that the past keeps at each step.
        decay: f32,
    },
}

/// The values of the penalties stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// The factor for tokens in the window.
    pub repetition: f32,
    /// Subtracted for each counted occurrence.
    pub frequency: f32,
    /// Subtracted once if any occurrence is counted.
    pub presence: f32,
    /// How many of the latest tokens are looked at.
    pub window: usize,
    /// Whether occurrences in the prompt are counted.
    pub counts_prompt: bool,
    /// With a slope the stage is two steps: one for the tokens that are in the newer half of the
    /// window, and one for those that are not.
    pub only_recent: Option<bool>,
}

impl Plan {
    /// Validates `params` against a vocabulary and compiles them.
    ///
    /// # Errors
    ///
    /// A value is out of range, or a token is past the vocabulary.
    pub fn compile(params: &SamplingParams, vocab_size: usize) -> Result<Self, ParamsError> {
        range::check_vocab_size(vocab_size)?;
        params.validate()?;
        params.validate_ids(vocab_size)?;

        let mut bias = params.logit_bias.clone().unwrap_or_default();
        bias.extend(params.always_banned().map(|id| (id, f32::NEG_INFINITY)));
        let allowed = params.allowed_token_ids.clone().map(|mut ids| {
            ids.sort_unstable();
            ids.dedup();
            ids
        });
        let order = params.full_order();
        let (places, steps): (Vec<usize>, Vec<Step>) =
            params.placed_steps(&order).into_iter().unzip();
        // A beam reads the row as it reaches a greedy choice.
        let steps = steps.into_iter().chain(params.beams().map(|_| Step::Greedy));
        Ok(Self {
            vocab_size,
            allowed,
            bias: bias.into_iter().collect(),
            steps: steps.collect(),
            places,
            order,
            selector: params.selector(),
        })
    }

    /// A stage's index in the order, whether or not it is on; past the end if it is left out.
    pub fn index_of(&self, stage: Stage) -> usize {
        self.order.iter().take_while(|&&other| other != stage).count()
    }

    /// How many of the steps come before that index of the order.
    pub fn steps_before(&self, index: usize) -> usize {
        self.places.iter().filter(|&&place| place < index).count()
    }

    /// How many penalties the steps start with.
    pub fn leading_penalties(&self) -> usize {
        self.steps.iter().take_while(|step| step.is_penalty()).count()
    }

    /// The penalties, if they run.
    #[inline]
    pub fn penalties(&self) -> Option<&Penalties> {
        self.steps.iter().find_map(|step| match step {
            Step::Penalties(penalties) => Some(penalties),
            _ => None,
        })
    }

    /// The fixed temperature, or 1 if none runs.
    pub fn temperature(&self) -> f32 {
        let fixed =
            |step: &Step| if let Step::Temperature(value) = *step { Some(value) } else { None };
        self.steps.iter().find_map(fixed).unwrap_or(1.0)
    }

    /// DRY, if it runs.
    #[inline]
    pub fn dry(&self) -> Option<&Dry> {
        self.steps.iter().find_map(|step| match step {
            Step::Dry(dry) => Some(dry),
            _ => None,
        })
    }
}

impl SamplingParams {
    /// Each step that runs, after its stage's index in the order. One with no stage has its neighbour's.
    fn placed_steps(&self, order: &[Stage]) -> Vec<(usize, Step)> {
        let Filled { encoder_repetition_penalty: factor, penalty_slope: slope, .. } = self.filled();
        let mut steps = Vec::from_iter((factor != 1.0).then_some((0, Step::SourcePenalty(factor))));
        for stage in self.stages() {
            let place = order.iter().take_while(|&&other| other != stage).count();
            match self.step(stage) {
                Some(Step::Penalties(whole)) if slope < 1.0 && whole.repetition != 1.0 => {
                    let older = 1.0 + (whole.repetition - 1.0) * slope;
                    for (is_recent, repetition) in [(true, whole.repetition), (false, older)] {
                        let half = Penalties { repetition, only_recent: Some(is_recent), ..whole };
                        steps.push((place, Step::Penalties(half)));
                    }
                }
                step => steps.extend(step.map(|step| (place, step))),
            }
        }
        if self.exponential_decay_length_penalty.is_some() {
            let at = steps.iter().take_while(|(_, step)| step.is_penalty()).count();
            steps.insert(at, (steps[..at].last().map_or(0, |last| last.0), Step::LengthDecay));
        }
        steps
    }

    /// The tokens that nothing can bring back, not even forcing them.
    #[doc(hidden)]
    pub fn always_banned(&self) -> impl Iterator<Item = u32> {
        let stop_tokens = self.stop_token_ids.iter().filter(|_| self.ban_eos == Some(true));
        self.banned_token_ids.iter().chain(stop_tokens).flatten().copied()
    }
}
