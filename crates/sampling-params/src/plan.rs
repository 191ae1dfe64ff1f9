//! A request's parameters, compiled once into what the back ends run.

use crate::{ParamsError, SamplingParams, Stage, Warning, range};

/// The masks and stages that are on for one request. Every token id in it is in the vocabulary.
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
}

/// A stage that is on, with its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Lowers the logits of tokens in the history.
    Penalties(Penalties),
    /// Divides the logits.
    Temperature(f32),
    /// Keeps the first rank.
    Greedy,
    /// Keeps this many ranks.
    TopK(usize),
    /// Keeps the shortest prefix of ranks with enough probability.
    TopP {
        /// The probability to reach.
        mass: f32,
        /// The fewest ranks to keep.
        min_keep: usize,
    },
    /// Keeps tokens that are likely enough beside the first rank.
    MinP {
        /// The least ratio to the highest probability.
        ratio: f32,
        /// The fewest ranks to keep.
        min_keep: usize,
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
}

impl Plan {
    /// Validates `params` against a vocabulary and compiles them.
    pub fn compile(params: &SamplingParams, vocab_size: usize) -> Result<Self, ParamsError> {
        range::check_vocab_size(vocab_size)?;
        params.validate()?;
        params.validate_ids(vocab_size)?;

        let mut bias = params.logit_bias.clone().unwrap_or_default();
        bias.extend(params.banned_token_ids.iter().flatten().map(|&id| (id, f32::NEG_INFINITY)));
        let allowed = params.allowed_token_ids.clone().map(|mut ids| {
            ids.sort_unstable();
            ids.dedup();
            ids
        });
        let steps = params.stages().into_iter().filter_map(|stage| params.step(stage));
        Ok(Self { vocab_size, allowed, bias: bias.into_iter().collect(), steps: steps.collect() })
    }

    /// The penalties, if they run.
    pub fn penalties(&self) -> Option<&Penalties> {
        self.steps.iter().find_map(|step| match step {
            Step::Penalties(penalties) => Some(penalties),
            _ => None,
        })
    }
}

impl SamplingParams {
    /// Whether the temperature is so low that only the likeliest token can be drawn.
    pub fn is_greedy(&self) -> bool {
        self.step(Stage::Temperature) == Some(Step::Greedy)
    }

    /// The stages that will run, in order. Greedy decoding shows as a final [`Stage::Temperature`].
    pub fn stages(&self) -> Vec<Stage> {
        let is_greedy = self.is_greedy();
        let mut stages = self.listed_stages().to_vec();
        stages.retain(|&stage| self.step(stage).is_some());
        let temperature_at = stages.iter().position(|&stage| stage == Stage::Temperature);
        match temperature_at {
            Some(at) if self.temperature_last == Some(true) => stages[at..].rotate_left(1),
            // One token is left, which no later stage can remove.
            Some(at) if is_greedy => stages.truncate(at + 1),
            None if is_greedy => stages.push(Stage::Temperature),
            _ => {}
        }
        stages
    }

    /// A warning for each stage that is turned on but left out of `order`.
    ///
    /// Parsing includes these in [`Parsed::warnings`](crate::Parsed::warnings).
    pub fn warnings(&self) -> Vec<Warning> {
        let needs_listing = |stage: &Stage| !matches!(self.step(*stage), None | Some(Step::Greedy));
        let all_stages = Stage::DEFAULT_ORDER.iter().copied();
        all_stages
            .filter(|stage| needs_listing(stage) && !self.listed_stages().contains(stage))
            .map(Warning::LeftOutOfOrder)
            .collect()
    }

    fn listed_stages(&self) -> &[Stage] {
        self.order.as_deref().unwrap_or(Stage::DEFAULT_ORDER)
    }

    /// The step for `stage`, unless it is off.
    pub(crate) fn step(&self, stage: Stage) -> Option<Step> {
        let min_keep = self.min_keep.unwrap_or(1);
        match stage {
            Stage::Penalties => self.penalties().map(Step::Penalties),
            Stage::Temperature => match self.temperature? {
                1.0 => None,
                temperature if temperature < range::GREEDY_BELOW => Some(Step::Greedy),
                temperature => Some(Step::Temperature(temperature)),
            },
            Stage::TopK => self.top_k.filter(|&k| k > 0).map(Step::TopK),
            Stage::TopP => {
                self.top_p.filter(|&mass| mass < 1.0).map(|mass| Step::TopP { mass, min_keep })
            }
            Stage::MinP => {
                self.min_p.filter(|&ratio| ratio > 0.0).map(|ratio| Step::MinP { ratio, min_keep })
            }
            Stage::Dry
            | Stage::TopNSigma
            | Stage::TopH
            | Stage::TopA
            | Stage::Tfs
            | Stage::EtaCutoff
            | Stage::EpsilonCutoff
            | Stage::TypicalP
            | Stage::Smoothing
            | Stage::Xtc => None,
        }
    }

    fn penalties(&self) -> Option<Penalties> {
        let penalties = Penalties {
            repetition: self.repetition_penalty.unwrap_or(1.0),
            frequency: self.frequency_penalty.unwrap_or(0.0),
            presence: self.presence_penalty.unwrap_or(0.0),
            window: self.penalty_last_n.unwrap_or(usize::MAX),
            counts_prompt: self.penalize_prompt.unwrap_or(false),
        };
        let is_on =
            penalties.repetition != 1.0 || penalties.frequency != 0.0 || penalties.presence != 0.0;
        (is_on && penalties.window > 0).then_some(penalties)
    }
}
