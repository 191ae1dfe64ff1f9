//! The rules for which values turn each stage and selector on.
//!
//! A *stage* is a place in a request's order. Its *step* is what runs there, with the request's values filled in.

use super::plan::{Dry, Filled, Penalties, Rule, Selector, Step};
use super::range::{GREEDY_BELOW, HIGHEST_XTC_THRESHOLD};
use crate::document::value::Value;
use crate::{KeyedGumbel, SamplingParams, Stage};

impl Rule {
    /// Returns whether the truncation leaves every row as it is at `value`.
    pub fn is_off(self, value: f32) -> bool {
        // Top-h is the only rule that is off at both ends of its range.
        self.is_default(value) || (self == Self::TopH && value == 1.0)
    }
}

impl SamplingParams {
    /// Returns the step that `stage` runs, or `None` if the stage is off.
    pub(crate) fn step(&self, stage: Stage) -> Option<Step> {
        match stage {
            Stage::Penalties => self.penalties_step(),
            Stage::Dry => self.dry_step(),
            Stage::Temperature => self.dynamic_temperature().or_else(|| self.fixed_temperature()),
            Stage::TopK => self.top_k.filter(|&k| k > 0).map(Step::TopK),
            Stage::Smoothing => self.smoothing_step(),
            Stage::Xtc => self.xtc_step(),
            _ => self.cut_step(stage),
        }
    }

    fn penalties_step(&self) -> Option<Step> {
        let values = self.filled();
        let is_neutral = values.repetition_penalty == 1.0
            && values.frequency_penalty == 0.0
            && values.presence_penalty == 0.0;
        if is_neutral || values.penalty_last_n == 0 {
            return None;
        }
        Some(Step::Penalties(Penalties {
            repetition: values.repetition_penalty,
            frequency: values.frequency_penalty,
            presence: values.presence_penalty,
            window: values.penalty_last_n,
            counts_prompt: self.penalize_prompt == Some(true),
            // The plan splits this step in two later, if the request has a `penalty_slope`.
            only_recent: None,
        }))
    }

    fn dry_step(&self) -> Option<Step> {
        let values = self.filled();
        let dry = Dry {
            multiplier: values.dry_multiplier,
            base: values.dry_base,
            allowed_length: values.dry_allowed_length,
            window: values.dry_last_n,
        };
        let is_on = dry.multiplier > 0.0 && dry.window > 0;
        is_on.then_some(Step::Dry(dry))
    }

    fn smoothing_step(&self) -> Option<Step> {
        let Filled { smoothing_factor: factor, smoothing_curve: curve, .. } = self.filled();
        (factor > 0.0).then_some(Step::Smoothing { factor, curve })
    }

    fn xtc_step(&self) -> Option<Step> {
        let Filled { xtc_probability: probability, xtc_threshold: threshold, min_keep, .. } =
            self.filled();
        let is_on = probability > 0.0 && threshold <= HIGHEST_XTC_THRESHOLD;
        is_on.then_some(Step::Xtc { probability, threshold, min_keep })
    }

    /// Returns the step of a stage that truncates by one number, or `None` if the stage is off.
    fn cut_step(&self, stage: Stage) -> Option<Step> {
        let (rule, value) = self.cut(stage)?;
        if rule.is_off(value) {
            return None;
        }
        let min_keep = self.filled().min_keep;
        if rule == Rule::Tfs && self.tfs_over_survivors == Some(true) {
            return Some(Step::SurvivorTailFree { value, min_keep });
        }
        Some(Step::Cut { rule, value, min_keep })
    }

    /// Returns mirostat or adaptive-p, if one is on. Valid parameters never have both.
    pub(crate) fn selector(&self) -> Option<Selector> {
        let values = self.filled();
        if values.mirostat > 0 {
            return Some(Selector::Mirostat {
                version: values.mirostat,
                tau: values.mirostat_tau,
                eta: values.mirostat_eta,
                renormalize: self.mirostat_renormalize == Some(true),
            });
        }
        let target = self.adaptive_target?;
        Some(Selector::Adaptive { target, decay: values.adaptive_decay })
    }

    /// Returns the width of the beam search, or `None` if there is no search.
    #[doc(hidden)]
    pub fn beams(&self) -> Option<usize> {
        self.beam_width.filter(|&width| width > 1)
    }

    /// Returns the settings of the keyed Gumbel draw, unless `watermarking` switches it off.
    #[doc(hidden)]
    pub fn keyed_gumbel(&self) -> Option<&KeyedGumbel> {
        self.watermark_config.as_ref().filter(|_| self.watermarking != Some(false))
    }

    /// Returns the name and the value of the first parameter that is on, and is not among `names`. A
    /// parameter is off if it is unset, false, an empty list or a number at its default. The text of a
    /// list or a map does not show its contents, which can be a watermark's keys.
    #[doc(hidden)]
    pub fn first_on_outside(&self, names: &[&str]) -> Option<(String, String)> {
        let mut others = self.clone().keep_only(names);
        others.unset_defaults();
        let Value::Map(entries) = others.to_value() else { return None };
        entries.into_iter().find_map(|entry| match entry {
            (_, Value::Bool(false)) => None,
            (_, Value::List(items)) if items.is_empty() => None,
            (Value::Text(name), value) => Some((name, value.to_string())),
            _ => None,
        })
    }

    /// Returns whether samples carry logprobs.
    #[doc(hidden)]
    pub fn wants_logprobs(&self) -> bool {
        self.logprobs.is_some()
            || self.logprob_token_ids.as_ref().is_some_and(|ids| !ids.is_empty())
    }

    /// Returns whether samples carry logprobs, and in one of the processed modes.
    pub(super) fn wants_processed_logprobs(&self) -> bool {
        self.wants_logprobs() && self.logprobs_mode.is_some_and(|mode| !mode.is_raw())
    }

    /// Changes the parameters so that only the masks and penalties run before a greedy choice, in
    /// the thinking and in the answer.
    ///
    /// Returns the names of the settings that lose their effect. A stage other than the dynamic
    /// temperature is named only if `is_stated` is true of it, so that the caller can keep quiet
    /// about the defaults of another engine's [`Dialect`](crate::Dialect).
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
                Some(_) => {
                    if is_stated(stage) {
                        unused.push(stage.to_string());
                    }
                }
            }
            self.turn_off(stage);
        }
        if self.mirostat > Some(0) {
            self.mirostat = None;
            unused.push("mirostat".to_owned());
        }
        if self.adaptive_target.is_some() {
            self.adaptive_target = None;
            unused.push("adaptive_target".to_owned());
        }
        if let Some(answer) = &mut self.answer_settings {
            unused.extend(answer.keep_only_penalties());
        }
        self.temperature = Some(0.0);
        unused
    }

    /// Returns the step of the dynamic temperature, or `None` if it is off.
    pub(crate) fn dynamic_temperature(&self) -> Option<Step> {
        let Filled { dynatemp_min: min, dynatemp_max: max, dynatemp_exponent: exponent, .. } =
            self.filled();
        (max > 0.0).then_some(Step::DynamicTemperature { min, max, exponent })
    }

    /// Returns the step that `temperature` asks for, even if a dynamic temperature replaces it.
    pub(crate) fn fixed_temperature(&self) -> Option<Step> {
        match self.filled().temperature {
            1.0 => None,
            ..GREEDY_BELOW => Some(Step::Greedy),
            temperature => Some(Step::Temperature(temperature)),
        }
    }
}
