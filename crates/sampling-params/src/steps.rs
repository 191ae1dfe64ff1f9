//! Which values turn each stage and selector on, and their defaults.

use crate::plan::{Dry, Penalties, Rule, Selector, Step};
use crate::{SamplingParams, Stage, range};

impl SamplingParams {
    /// The step for `stage`, unless it is off.
    pub(crate) fn step(&self, stage: Stage) -> Option<Step> {
        let min_keep = self.min_keep.unwrap_or(1);
        let cut = |rule: Rule, value: Option<f32>, off: &[f32]| {
            let value = value.filter(|value| !off.contains(value))?;
            Some(Step::Cut { rule, value, min_keep })
        };
        match stage {
            Stage::Penalties => self.penalties().map(Step::Penalties),
            Stage::Dry => self.dry().map(Step::Dry),
            Stage::Temperature => self.dynamic_temperature().or_else(|| self.fixed_temperature()),
            Stage::TopNSigma => cut(Rule::TopNSigma, self.top_n_sigma, &[0.0]),
            Stage::TopH => cut(Rule::TopH, self.top_h, &[0.0, 1.0]),
            Stage::TopK => self.top_k.filter(|&k| k > 0).map(Step::TopK),
            Stage::TopP => cut(Rule::TopP, self.top_p, &[1.0]),
            Stage::TopA => cut(Rule::TopA, self.top_a, &[0.0]),
            Stage::MinP => cut(Rule::MinP, self.min_p, &[0.0]),
            Stage::Tfs => cut(Rule::Tfs, self.tfs, &[1.0]),
            Stage::EtaCutoff => cut(Rule::EtaCutoff, self.eta_cutoff, &[0.0]),
            Stage::EpsilonCutoff => cut(Rule::EpsilonCutoff, self.epsilon_cutoff, &[0.0]),
            Stage::TypicalP => cut(Rule::TypicalP, self.typical_p, &[1.0]),
            Stage::Smoothing => Some(Step::Smoothing {
                factor: positive(self.smoothing_factor)?,
                curve: self.smoothing_curve.unwrap_or(1.0),
            }),
            Stage::Xtc => Some(Step::Xtc {
                probability: positive(self.xtc_probability)?,
                threshold: Some(self.xtc_threshold.unwrap_or(0.1)).filter(|&least| least <= 0.5)?,
                min_keep,
            }),
        }
    }

    /// Unsets whatever turns `stage` on.
    pub(crate) fn turn_off(&mut self, stage: Stage) {
        match stage {
            Stage::Penalties => {
                (self.repetition_penalty, self.frequency_penalty) = (None, None);
                self.presence_penalty = None;
            }
            Stage::Dry => self.dry_multiplier = None,
            Stage::Temperature => (self.temperature, self.dynatemp_max) = (None, None),
            Stage::TopNSigma => self.top_n_sigma = None,
            Stage::TopH => self.top_h = None,
            Stage::TopK => self.top_k = None,
            Stage::TopP => self.top_p = None,
            Stage::TopA => self.top_a = None,
            Stage::MinP => self.min_p = None,
            Stage::Tfs => self.tfs = None,
            Stage::EtaCutoff => self.eta_cutoff = None,
            Stage::EpsilonCutoff => self.epsilon_cutoff = None,
            Stage::TypicalP => self.typical_p = None,
            Stage::Smoothing => self.smoothing_factor = None,
            Stage::Xtc => self.xtc_probability = None,
        }
    }

    pub(crate) fn selector(&self) -> Option<Selector> {
        let mirostat =
            self.mirostat.filter(|&version| version > 0).map(|version| Selector::Mirostat {
                version,
                tau: self.mirostat_tau.unwrap_or(5.0),
                eta: self.mirostat_eta.unwrap_or(0.1),
                renormalize: self.mirostat_renormalize.unwrap_or(false),
            });
        let decay = self.adaptive_decay.unwrap_or(0.9);
        mirostat.or(self.adaptive_target.map(|target| Selector::Adaptive { target, decay }))
    }

    /// The width of the beam search, if there is one.
    #[doc(hidden)]
    pub fn beams(&self) -> Option<usize> {
        self.beam_width.filter(|&width| width > 1)
    }

    /// Whether samples carry logprobs.
    #[doc(hidden)]
    pub fn wants_logprobs(&self) -> bool {
        self.logprobs.is_some()
            || self.logprob_token_ids.as_ref().is_some_and(|ids| !ids.is_empty())
    }

    /// Leaves only the masks and penalties before a greedy choice. Returns the keys that lose effect.
    #[doc(hidden)]
    pub fn make_greedy(&mut self, is_stated: impl Fn(Stage) -> bool) -> Vec<String> {
        let mut unused = Vec::new();
        for &stage in Stage::DEFAULT_ORDER.iter().filter(|stage| !stage.is_penalty()) {
            match self.step(stage) {
                None => continue,
                Some(Step::Greedy) => {}
                Some(Step::DynamicTemperature { .. }) => {
                    unused.push("dynamic temperature".to_owned())
                }
                Some(_) => unused.extend(is_stated(stage).then(|| stage.to_string())),
            }
            self.turn_off(stage);
        }
        unused.extend(self.mirostat.take_if(|version| *version > 0).map(|_| "mirostat".to_owned()));
        unused.extend(self.adaptive_target.take().map(|_| "adaptive_target".to_owned()));
        self.temperature = Some(0.0);
        unused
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

    fn dry(&self) -> Option<Dry> {
        let dry = Dry {
            multiplier: positive(self.dry_multiplier)?,
            base: self.dry_base.unwrap_or(1.75),
            allowed_length: self.dry_allowed_length.unwrap_or(2),
            window: self.dry_last_n.unwrap_or(usize::MAX),
        };
        (dry.window > 0).then_some(dry)
    }

    pub(crate) fn dynamic_temperature(&self) -> Option<Step> {
        Some(Step::DynamicTemperature {
            min: self.dynatemp_min.unwrap_or(0.0),
            max: positive(self.dynatemp_max)?,
            exponent: self.dynatemp_exponent.unwrap_or(1.0),
        })
    }

    pub(crate) fn fixed_temperature(&self) -> Option<Step> {
        match self.temperature? {
            1.0 => None,
            temperature if temperature < range::GREEDY_BELOW => Some(Step::Greedy),
            temperature => Some(Step::Temperature(temperature)),
        }
    }
}

fn positive(value: Option<f32>) -> Option<f32> {
    value.filter(|&value| value > 0.0)
}
