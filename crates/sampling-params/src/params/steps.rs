//! Which values turn each stage and selector on.

use super::plan::{Dry, Filled, Penalties, Rule, Selector, Step};
use super::range::GREEDY_BELOW;
use crate::{KeyedGumbel, SamplingParams, Stage};

impl SamplingParams {
    /// The step for `stage`, unless it is off.
    pub(crate) fn step(&self, stage: Stage) -> Option<Step> {
        let values @ Filled { min_keep, .. } = self.filled();
        match stage {
            Stage::Penalties => {
                let Filled { repetition_penalty: repetition, penalty_last_n: window, .. } = values;
                let (frequency, presence) = (values.frequency_penalty, values.presence_penalty);
                let counts_prompt = self.penalize_prompt == Some(true);
                let penalties = Penalties {
                    repetition,
                    frequency,
                    presence,
                    window,
                    counts_prompt,
                    only_recent: None,
                };
                let is_on = (repetition, frequency, presence) != (1.0, 0.0, 0.0) && window > 0;
                is_on.then_some(Step::Penalties(penalties))
            }
            Stage::Dry => {
                let Filled {
                    dry_multiplier: multiplier, dry_base: base, dry_last_n: window, ..
                } = values;
                let dry =
                    Dry { multiplier, base, allowed_length: values.dry_allowed_length, window };
                (multiplier > 0.0 && window > 0).then_some(Step::Dry(dry))
            }
            Stage::Temperature => self.dynamic_temperature().or_else(|| self.fixed_temperature()),
            Stage::TopK => (values.top_k > 0).then_some(Step::TopK(values.top_k)),
            Stage::Smoothing => {
                let Filled { smoothing_factor: factor, smoothing_curve: curve, .. } = values;
                (factor > 0.0).then_some(Step::Smoothing { factor, curve })
            }
            Stage::Xtc => {
                let Filled { xtc_probability: probability, xtc_threshold: threshold, .. } = values;
                let is_on = probability > 0.0 && threshold <= 0.5;
                is_on.then_some(Step::Xtc { probability, threshold, min_keep })
            }
            _ => {
                // Top-h alone is off at both ends of its range.
                let (rule, value) = self.cut(stage).filter(|&cut| cut != (Rule::TopH, 1.0))?;
                if rule == Rule::Tfs && self.tfs_over_survivors == Some(true) {
                    return Some(Step::SurvivorTailFree { value, min_keep });
                }
                Some(Step::Cut { rule, value, min_keep })
            }
        }
    }

    pub(crate) fn selector(&self) -> Option<Selector> {
        let Filled { mirostat: version, mirostat_tau: tau, mirostat_eta: eta, .. } = self.filled();
        let (renormalize, decay) =
            (self.mirostat_renormalize == Some(true), self.filled().adaptive_decay);
        let mirostat =
            (version > 0).then_some(Selector::Mirostat { version, tau, eta, renormalize });
        mirostat.or(self.adaptive_target.map(|target| Selector::Adaptive { target, decay }))
    }

    /// The width of the beam search, if there is one.
    #[doc(hidden)]
    pub fn beams(&self) -> Option<usize> {
        self.beam_width.filter(|&width| width > 1)
    }

    /// The keyed draw, unless it is switched off.
    #[doc(hidden)]
    pub fn keyed_gumbel(&self) -> Option<&KeyedGumbel> {
        self.watermark_config.as_ref().filter(|_| self.watermarking != Some(false))
    }

    /// Whether samples carry logprobs.
    #[doc(hidden)]
    pub fn wants_logprobs(&self) -> bool {
        self.logprobs.is_some()
            || self.logprob_token_ids.as_ref().is_some_and(|ids| !ids.is_empty())
    }

    /// Returns whether samples carry logprobs, and in one of the processed modes.
    pub(super) fn wants_processed_logprobs(&self) -> bool {
        self.wants_logprobs() && self.logprobs_mode.is_some_and(|mode| !mode.is_raw())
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

    pub(crate) fn dynamic_temperature(&self) -> Option<Step> {
        let Filled { dynatemp_min: min, dynatemp_max: max, dynatemp_exponent: exponent, .. } =
            self.filled();
        (max > 0.0).then_some(Step::DynamicTemperature { min, max, exponent })
    }

    pub(crate) fn fixed_temperature(&self) -> Option<Step> {
        match self.filled().temperature {
            1.0 => None,
            ..GREEDY_BELOW => Some(Step::Greedy),
            temperature => Some(Step::Temperature(temperature)),
        }
    }
}
