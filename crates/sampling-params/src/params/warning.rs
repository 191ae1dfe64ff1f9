//! Settings that are valid, but will not do what their author probably meant.

use super::plan::Step;
use crate::error::excerpt;
use crate::{LogprobsMode, SamplingParams, Stage};

/// A setting that was read, but will have no effect or a surprising one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Warning {
    /// The dialect has no such key.
    UnknownKey(String),
    /// The key turns on something that this library does not do.
    Unsupported(String),
    /// The stage is turned on, but `order` leaves it out.
    LeftOutOfOrder(Stage),
    /// The key shapes a random draw, but without `do_sample` decoding is greedy.
    NeedsDoSample(String),
    /// Another setting, or the lack of one, keeps this key from working.
    #[non_exhaustive]
    NoEffect {
        /// The key that has no effect.
        key: String,
        /// A description of what keeps the key from working.
        reason: String,
    },
    /// Adaptive-p has no truncation before it, so it will draw from the far tail.
    AdaptiveWithoutTruncation,
    /// DRY runs without its text breakers, as the sampler has no vocabulary.
    BreakersNeedVocabulary,
    /// The key works, but only a later version of the engine has it, whose order and units differ.
    #[non_exhaustive]
    LaterVersion {
        /// The key that belongs to the later version.
        key: String,
        /// The name of the later version's dialect.
        dialect: &'static str,
    },
}

impl Warning {
    /// Makes a [`Warning::NoEffect`].
    #[doc(hidden)]
    pub fn no_effect(key: impl ToString, reason: impl ToString) -> Self {
        Self::NoEffect { key: key.to_string(), reason: reason.to_string() }
    }

    /// Returns the warning with the middle of a huge key cut out.
    pub(crate) fn shortened(self) -> Self {
        match self {
            Self::UnknownKey(key) => Self::UnknownKey(excerpt(key)),
            Self::Unsupported(key) => Self::Unsupported(excerpt(key)),
            other => other,
        }
    }
}

/// Joins the warnings about the thinking and about the answer, and gives each once. A setting that
/// has no effect in only one of the two parts gets a reason that names the part.
fn of_both_parts(thinking: &[Warning], answer: &[Warning]) -> Vec<Warning> {
    let only_in = |part: &str, warning: &Warning| match warning {
        Warning::NoEffect { key, reason } => {
            Warning::no_effect(key, format!("in the {part}, {reason}"))
        }
        other => other.clone(),
    };
    let mut warnings = Vec::new();
    for warning in thinking {
        let is_in_both = answer.contains(warning);
        warnings.push(if is_in_both { warning.clone() } else { only_in("thinking", warning) });
    }
    for warning in answer.iter().filter(|warning| !thinking.contains(warning)) {
        warnings.push(only_in("answer", warning));
    }
    warnings
}

impl SamplingParams {
    /// Returns a warning for each setting that the others keep from working, such as a stage that
    /// `order` leaves out.
    ///
    /// Parsing includes these in [`Parsed::warnings`](crate::Parsed::warnings).
    pub fn warnings(&self) -> Vec<Warning> {
        let warnings = self.warnings_apart_from_answer();
        match self.for_answer() {
            Some(answer) => of_both_parts(&warnings, &answer.warnings_apart_from_answer()),
            None => warnings,
        }
    }

    /// Returns the warnings that these parameters would have without their `answer_settings`.
    fn warnings_apart_from_answer(&self) -> Vec<Warning> {
        let mut warnings: Vec<Warning> = self.left_out().map(Warning::LeftOutOfOrder).collect();
        if self.dynamic_temperature().is_some() && self.fixed_temperature().is_some() {
            warnings.push(Warning::no_effect("temperature", "dynatemp_max replaces it"));
        }
        let has_limit = self.max_tokens.is_some() || self.max_total_tokens.is_some();
        if self.forced_last_token_id.is_some() && !has_limit {
            let reason = "neither max_tokens nor max_total_tokens is set";
            warnings.push(Warning::no_effect("forced_last_token_id", reason));
        }
        if self.adaptive_target.is_some() && !self.runs_a_truncation() {
            warnings.push(Warning::AdaptiveWithoutTruncation);
        }
        self.warn_of_missing_companions(&mut warnings);
        self.warn_of_what_beams_skip(&mut warnings);
        self.warn_of_unused_rescalings(&mut warnings);
        warnings
    }

    /// Returns whether any stage that runs cuts off the tail of the distribution.
    fn runs_a_truncation(&self) -> bool {
        let mut steps = self.stages().into_iter().filter_map(|stage| self.step(stage));
        steps.any(|step| {
            matches!(
                step,
                Step::Greedy | Step::TopK(_) | Step::Cut { .. } | Step::SurvivorTailFree { .. }
            )
        })
    }

    /// Adds a warning for each setting that works only together with another one that is missing.
    fn warn_of_missing_companions(&self, warnings: &mut Vec<Warning>) {
        let mut warn = |key: &str, reason: &str| warnings.push(Warning::no_effect(key, reason));
        if self.filled().guidance_scale == 1.0 {
            let reason = "guidance_scale is 1";
            if self.negative_prompt.is_some() {
                warn("negative_prompt", reason);
            }
            if self.negative_prompt_ids.is_some() {
                warn("negative_prompt_ids", reason);
            }
        }
        if self.grammar_triggers.is_some() && self.grammars().next().is_none() {
            warn("grammar_triggers", "there is no grammar");
        }
        let has_stop_tokens = self.stop_token_ids.as_ref().is_some_and(|ids| !ids.is_empty());
        if self.exponential_decay_length_penalty.is_some() && !has_stop_tokens {
            warn("exponential_decay_length_penalty", "there are no stop tokens");
        }
        if self.keyed_gumbel().is_some() && self.is_greedy() {
            warn("watermark_config", "a greedy choice draws nothing");
        }
    }

    /// Adds a warning for each setting that is on, but that a beam search does not run.
    fn warn_of_what_beams_skip(&self, warnings: &mut Vec<Warning>) {
        if self.beams().is_none() {
            return;
        }
        let reason = "a beam search runs only the masks and penalties";
        // A beam search skips the same stages and selectors as greedy decoding does.
        for key in self.clone().make_greedy(|_| true) {
            warnings.push(Warning::no_effect(key, reason));
        }
        if self.early_stop_window > Some(0) {
            warnings.push(Warning::no_effect("early_stop_window", reason));
        }
    }

    /// Adds a warning for each rescaling of raw logprobs that is asked for and cannot apply.
    fn warn_of_unused_rescalings(&self, warnings: &mut Vec<Warning>) {
        const OTHER_MODE: &str = "logprobs_mode is not raw_logprobs";
        let mut warn = |key: &str, reason: &str| warnings.push(Warning::no_effect(key, reason));
        let is_other_mode =
            self.logprobs_mode.is_some_and(|mode| mode != LogprobsMode::RawLogprobs);
        if self.temp_scaled_logprobs == Some(true) {
            if is_other_mode {
                warn("temp_scaled_logprobs", OTHER_MODE);
            } else if self.dynamic_temperature().is_some() {
                warn("temp_scaled_logprobs", "the temperature is dynamic");
            }
        }
        if self.top_p_normalized_logprobs == Some(true) && is_other_mode {
            warn("top_p_normalized_logprobs", OTHER_MODE);
        }
    }

    /// Returns the stages that are on, but do not run because the order leaves them out. Greedy
    /// decoding is never among them, as it needs no place in the order.
    pub(crate) fn left_out(&self) -> impl Iterator<Item = Stage> {
        Stage::DEFAULT_ORDER.iter().copied().filter(|&stage| {
            let needs_place = self.step(stage).is_some_and(|step| step != Step::Greedy);
            needs_place && !self.full_order().contains(&stage)
        })
    }
}
