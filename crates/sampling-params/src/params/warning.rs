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
        /// The key.
        key: String,
        /// What stands in its way.
        reason: String,
    },
    /// Adaptive-p has no truncation before it, so it will draw from the far tail.
    AdaptiveWithoutTruncation,
    /// DRY runs without its text breakers, as the sampler has no vocabulary.
    BreakersNeedVocabulary,
    /// The key works, but only a later version of the engine has it, whose order and units differ.
    #[non_exhaustive]
    LaterVersion {
        /// The key.
        key: String,
        /// The name of that version's dialect.
        dialect: &'static str,
    },
}

impl Warning {
    #[doc(hidden)]
    pub fn no_effect(key: impl ToString, reason: impl ToString) -> Self {
        Self::NoEffect { key: key.to_string(), reason: reason.to_string() }
    }

    /// The same, quoting only a little of a huge key.
    pub(crate) fn shortened(self) -> Self {
        match self {
            Self::UnknownKey(key) => Self::UnknownKey(excerpt(key)),
            Self::Unsupported(key) => Self::Unsupported(excerpt(key)),
            other => other,
        }
    }
}

impl SamplingParams {
    /// The settings that the others keep from working, such as a stage that `order` leaves out.
    ///
    /// Parsing includes these in [`Parsed::warnings`](crate::Parsed::warnings).
    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings: Vec<Warning> = self.left_out().map(Warning::LeftOutOfOrder).collect();
        if self.dynamic_temperature().is_some() && self.fixed_temperature().is_some() {
            warnings.push(Warning::no_effect("temperature", "dynatemp_max replaces it"));
        }
        if self.forced_last_token_id.is_some()
            && self.max_tokens.or(self.max_total_tokens).is_none()
        {
            let reason = "neither max_tokens nor max_total_tokens is set";
            warnings.push(Warning::no_effect("forced_last_token_id", reason));
        }
        let truncates = |stage: Stage| {
            matches!(
                self.step(stage),
                Some(
                    Step::Greedy | Step::TopK(_) | Step::Cut { .. } | Step::SurvivorTailFree { .. }
                )
            )
        };
        if self.adaptive_target.is_some() && !self.stages().into_iter().any(truncates) {
            warnings.push(Warning::AdaptiveWithoutTruncation);
        }
        warnings.extend(self.lacking_companions());
        warnings.extend(self.unused_by_beams());
        warnings.extend(self.unused_rescalings());
        warnings
    }

    /// The settings that work only together with another.
    fn lacking_companions(&self) -> impl Iterator<Item = Warning> {
        let no_end = (!self.has_reasoning_end())
            .then_some("neither reasoning_end nor reasoning_end_token_ids is set");
        let unguided = (self.filled().guidance_scale == 1.0).then_some("guidance_scale is 1");
        let no_grammar = || self.grammars().next().is_none().then_some("there is no grammar");
        let no_stops = self
            .stop_token_ids
            .iter()
            .flatten()
            .next()
            .is_none()
            .then_some("there are no stop tokens");
        [
            ("thinking_budget", self.thinking_budget.and(no_end)),
            ("reasoning_start", self.reasoning_start.as_ref().and(no_end)),
            ("negative_prompt", self.negative_prompt.as_ref().and(unguided)),
            ("negative_prompt_ids", self.negative_prompt_ids.as_ref().and(unguided)),
            ("grammar_triggers", self.grammar_triggers.as_ref().and_then(|_| no_grammar())),
            (
                "exponential_decay_length_penalty",
                self.exponential_decay_length_penalty.and(no_stops),
            ),
            (
                "watermark_config",
                self.keyed_gumbel()
                    .and(self.is_greedy().then_some("a greedy choice draws nothing")),
            ),
        ]
        .into_iter()
        .filter_map(|(key, obstacle)| Some(Warning::no_effect(key, obstacle?)))
    }

    fn unused_by_beams(&self) -> Vec<Warning> {
        if self.beams().is_none() {
            return Vec::new();
        }
        let mut keys = self.clone().make_greedy(|_| true);
        keys.extend((self.early_stop_window > Some(0)).then(|| "early_stop_window".to_owned()));
        let reason = "a beam search runs only the masks and penalties";
        keys.into_iter().map(|key| Warning::no_effect(key, reason)).collect()
    }

    fn unused_rescalings(&self) -> impl Iterator<Item = Warning> {
        let is_other_mode =
            self.logprobs_mode.is_some_and(|mode| mode != LogprobsMode::RawLogprobs);
        let mode = is_other_mode.then_some("logprobs_mode is not raw_logprobs");
        let dynamic = self.dynamic_temperature().map(|_| "the temperature is dynamic");
        [
            ("temp_scaled_logprobs", self.temp_scaled_logprobs, mode.or(dynamic)),
            ("top_p_normalized_logprobs", self.top_p_normalized_logprobs, mode),
        ]
        .into_iter()
        .filter(|(_, flag, _)| *flag == Some(true))
        .filter_map(|(key, _, obstacle)| Some(Warning::no_effect(key, obstacle?)))
    }

    /// The stages that are on, but do not run for want of a place in the order.
    pub(crate) fn left_out(&self) -> impl Iterator<Item = Stage> {
        Stage::DEFAULT_ORDER.iter().copied().filter(|stage| {
            !matches!(self.step(*stage), None | Some(Step::Greedy))
                && !self.full_order().contains(stage)
        })
    }
}
