//! A request's parameters, compiled once into what the back ends run.

pub use super::declared::{Filled, Rule};
use super::range;
use crate::{ParamsError, SamplingParams, Stage};

/// The fixed masks and the stages that are on for one request. Every token id in a plan is in the
/// vocabulary.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The number of real tokens. Any columns of the logits from this index on are padding.
    pub vocab_size: usize,
    /// The only tokens that can be drawn, ascending and distinct. `None` allows every token.
    pub allowed: Option<Vec<u32>>,
    /// Pairs of a token id and its bias, by ascending id. A ban is a bias of −∞.
    pub bias: Vec<(u32, f32)>,
    /// The steps that run after the masks, in order. Nothing follows [`Step::Greedy`].
    pub steps: Vec<Step>,
    /// For each step, the index of its stage in `order`. The greedy step that ends a beam search's
    /// plan has no entry.
    places: Vec<usize>,
    /// The stages that have a place in the request's order, whether or not they are on.
    order: Vec<Stage>,
    /// The selector that chooses the token after the steps. `None` means a plain draw.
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
        /// The temperature of a row with no entropy.
        min: f32,
        /// The temperature of a flat row.
        max: f32,
        /// The power to which the relative entropy is raised.
        exponent: f32,
    },
    /// Keeps only the likeliest token.
    Greedy,
    /// Keeps this many of the likeliest tokens.
    TopK(usize),
    /// Truncates the row by a rule that has one number.
    Cut {
        /// The rule that decides which tokens stay.
        rule: Rule,
        /// The value of the rule's parameter.
        value: f32,
        /// The fewest tokens to keep.
        min_keep: usize,
    },
    /// Truncates the row by KoboldCpp's tail-free rule, which looks only at the tokens that are
    /// left.
    SurvivorTailFree {
        /// The value of `tfs`.
        value: f32,
        /// The fewest tokens to keep.
        min_keep: usize,
    },
    /// Reshapes each logit's distance from the maximum.
    Smoothing {
        /// The strength of the smoothing, from `smoothing_factor`.
        factor: f32,
        /// The mix of the distance's square and cube, from `smoothing_curve`.
        curve: f32,
    },
    /// Sometimes removes the top choices.
    Xtc {
        /// The share of the steps at which the top choices are removed.
        probability: f32,
        /// The least probability of a top choice.
        threshold: f32,
        /// The fewest tokens to keep.
        min_keep: usize,
    },
}

impl Step {
    /// Returns whether the step is a penalty or a temperature. Only those steps count towards the
    /// probability that is compared with `early_stop_threshold`.
    pub fn precedes_truncation(self) -> bool {
        self.is_penalty() || matches!(self, Self::Temperature(_) | Self::DynamicTemperature { .. })
    }

    /// Returns whether the step is a penalty, which changes the logits of only some tokens, by the
    /// history or the source.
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
    /// The penalty for extending a repeat of `allowed_length` tokens.
    pub multiplier: f32,
    /// The factor by which the penalty grows for each further token of the repeat.
    pub base: f32,
    /// The length of the shortest repeat whose extension is penalised.
    pub allowed_length: usize,
    /// The number of the latest tokens that DRY looks at.
    pub window: usize,
}

/// A way of choosing the token that learns from its choices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selector {
    /// Mirostat holds the surprise of the chosen tokens near a target.
    Mirostat {
        /// The version of mirostat, which is 1 or 2.
        version: u8,
        /// The target surprise, in bits.
        tau: f32,
        /// The learning rate.
        eta: f32,
        /// Whether the surprise is measured after the cut.
        renormalize: bool,
    },
    /// Adaptive-p favours the tokens whose probability is near a target.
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
    /// The repetition penalty, a factor for the logits of the tokens in the window.
    pub repetition: f32,
    /// The amount that is subtracted from a token's logit for each counted occurrence.
    pub frequency: f32,
    /// The amount that is subtracted once from the logit of a token with any counted occurrence.
    pub presence: f32,
    /// The number of the latest tokens that the penalties look at.
    pub window: usize,
    /// Whether the frequency and presence penalties count occurrences in the prompt.
    pub counts_prompt: bool,
    /// Limits the step to some of the window's tokens, as `penalty_slope` splits the stage into two
    /// steps. `Some(true)` covers the tokens that occur in the newer half of the window, and
    /// `Some(false)` those that do not. `None` covers them all.
    pub only_recent: Option<bool>,
}

impl Penalties {
    /// Splits the stage into a step for the tokens in the newer half of the window, and a step for
    /// the other tokens, whose repetition penalty is `slope` times as far from 1.
    fn sloped_halves(self, slope: f32) -> [Self; 2] {
        let weakened = 1.0 + (self.repetition - 1.0) * slope;
        [
            Self { only_recent: Some(true), ..self },
            Self { only_recent: Some(false), repetition: weakened, ..self },
        ]
    }
}

impl Plan {
    /// Validates `params` against a vocabulary and compiles them.
    ///
    /// # Errors
    ///
    /// Fails if `vocab_size` is 0 or too large, a value is out of range, two settings exclude each
    /// other, `order` lists a stage twice, or a token id is past the vocabulary.
    pub fn compile(params: &SamplingParams, vocab_size: usize) -> Result<Self, ParamsError> {
        range::check_vocab_size(vocab_size)?;
        params.validate()?;
        params.validate_ids(vocab_size)?;

        let mut bias = params.logit_bias.clone().unwrap_or_default();
        for id in params.always_banned() {
            bias.insert(id, f32::NEG_INFINITY);
        }
        let mut allowed = params.allowed_token_ids.clone();
        if let Some(ids) = &mut allowed {
            ids.sort_unstable();
            ids.dedup();
        }
        let order = params.full_order();
        let placed = params.placed_steps(&order);
        let places = placed.iter().map(|placed| placed.place).collect();
        let mut steps: Vec<Step> = placed.iter().map(|placed| placed.step).collect();
        if params.beams().is_some() {
            // A beam search reads the row in the state in which it reaches a greedy choice.
            steps.push(Step::Greedy);
        }
        Ok(Self {
            vocab_size,
            allowed,
            bias: bias.into_iter().collect(),
            steps,
            places,
            order,
            selector: params.selector(),
        })
    }

    /// Returns a stage's index in the order, whether or not the stage is on. A stage that is left
    /// out gets the index past the end.
    pub fn index_of(&self, stage: Stage) -> usize {
        stage.place_in(&self.order)
    }

    /// Returns how many steps belong to the stages before `index` in the order.
    pub fn steps_before(&self, index: usize) -> usize {
        self.places.iter().filter(|&&place| place < index).count()
    }

    /// Returns the values of the penalties stage, if it runs. Of a stage that a slope has split, it
    /// returns the step for the newer half of the window.
    #[inline]
    pub fn penalties(&self) -> Option<&Penalties> {
        self.steps.iter().find_map(|step| match step {
            Step::Penalties(penalties) => Some(penalties),
            _ => None,
        })
    }

    /// Returns the fixed temperature, or 1 if none runs.
    pub fn temperature(&self) -> f32 {
        for step in &self.steps {
            if let Step::Temperature(temperature) = *step {
                return temperature;
            }
        }
        1.0
    }

    /// Returns the values of the DRY stage, if it runs.
    #[inline]
    pub fn dry(&self) -> Option<&Dry> {
        self.steps.iter().find_map(|step| match step {
            Step::Dry(dry) => Some(dry),
            _ => None,
        })
    }
}

/// A step, with the index of its stage in the request's order.
struct PlacedStep {
    place: usize,
    step: Step,
}

impl SamplingParams {
    /// Lists the steps that run, each with its place in `order`.
    ///
    /// Two steps belong to no stage. The source penalty runs first and has place 0. The length
    /// decay runs after the penalties that the steps start with, and shares the place of the last
    /// of them.
    fn placed_steps(&self, order: &[Stage]) -> Vec<PlacedStep> {
        let Filled { encoder_repetition_penalty: factor, penalty_slope: slope, .. } = self.filled();
        let mut steps = Vec::new();
        if factor != 1.0 {
            steps.push(PlacedStep { place: 0, step: Step::SourcePenalty(factor) });
        }
        for stage in self.stages() {
            let place = stage.place_in(order);
            match self.step(stage) {
                Some(Step::Penalties(whole)) if slope < 1.0 && whole.repetition != 1.0 => {
                    for half in whole.sloped_halves(slope) {
                        steps.push(PlacedStep { place, step: Step::Penalties(half) });
                    }
                }
                Some(step) => steps.push(PlacedStep { place, step }),
                None => {}
            }
        }
        if self.exponential_decay_length_penalty.is_some() {
            let penalties = steps.iter().take_while(|placed| placed.step.is_penalty()).count();
            let place = steps[..penalties].last().map_or(0, |last| last.place);
            steps.insert(penalties, PlacedStep { place, step: Step::LengthDecay });
        }
        steps
    }

    /// Returns the tokens that nothing can bring back, not even forcing them: `banned_token_ids`,
    /// and with `ban_eos` the stop tokens.
    #[doc(hidden)]
    pub fn always_banned(&self) -> impl Iterator<Item = u32> {
        let stop_tokens = self.stop_token_ids.iter().filter(|_| self.ban_eos == Some(true));
        self.banned_token_ids.iter().chain(stop_tokens).flatten().copied()
    }
}
