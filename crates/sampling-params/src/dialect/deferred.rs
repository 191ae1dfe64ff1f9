//! Keys whose meaning depends on other keys, which may come from another layer.

use std::collections::HashSet;

use super::priority::{self, Sampler};
use crate::{ParamsError, SamplingParams, Stage, Warning, require};

/// Stands for "no limit" in a layer, where it must override a limit below. Resolving removes it.
pub(super) const UNLIMITED: usize = usize::MAX;
pub(super) const TRANSFORMERS_TOP_K: usize = 50;

/// How a layer sets the dynamic temperature.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Dynatemp {
    /// With the native parameters.
    Stated,
    /// As the temperature, plus or minus this.
    AroundTemperature(f32),
    /// With a switch for the ends that are given separately.
    Switched(bool),
}

/// Whether a layer's `adaptive_target` counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Adaptive {
    On,
    Off,
    /// Only if llama.cpp's `samplers` has `adaptive_p`.
    IfListed,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Deferred {
    pub(crate) do_sample: Option<bool>,
    /// What the dialect assumes if no layer has `do_sample`.
    pub(crate) samples_by_default: Option<bool>,
    /// Limits on the prompt and output, which give way to limits on the output.
    pub(crate) max_length: Option<usize>,
    pub(crate) min_length: Option<usize>,
    pub(crate) added_stop_tokens: Option<Vec<u32>>,
    /// Whether a bad word that is just a stop token is dropped.
    pub(crate) drops_lone_stop_words: bool,
    pub(crate) dynatemp: Option<Dynatemp>,
    pub(crate) dynatemp_low: Option<f32>,
    pub(crate) dynatemp_high: Option<f32>,
    pub(crate) adaptive: Option<Adaptive>,
    pub(crate) lists_adaptive: Option<bool>,
    /// With mirostat the engine runs only these stages, and the rest of this sentence says so.
    pub(crate) with_mirostat: Option<(&'static [Stage], &'static str)>,
    /// Whether a temperature of 0 needs its place in the order, as any other does.
    pub(crate) greedy_needs_place: bool,
    /// An engine's order, and what rearranges it.
    pub(crate) priority: Option<(Vec<Stage>, Vec<Sampler>)>,
    /// The frequency and presence penalties of a file for transformers, which only vLLM reads there.
    pub(crate) unread_penalties: [Option<f32>; 2],
    /// Whether the prompt is scored as the output is.
    pub(crate) echoes: bool,
    pub(crate) use_beam_search: Option<bool>,
    /// A switch beside the count.
    pub(crate) has_logprobs: Option<bool>,
}

impl Deferred {
    /// `stated` is the upper layer's own parameters.
    pub(crate) fn over(self, defaults: &Self, stated: &SamplingParams) -> Self {
        let owner_of_bad_words = if stated.bad_words_ids.is_some() { &self } else { defaults };
        Self {
            drops_lone_stop_words: owner_of_bad_words.drops_lone_stop_words,
            do_sample: self.do_sample.or(defaults.do_sample),
            samples_by_default: self.samples_by_default.or(defaults.samples_by_default),
            max_length: self.max_length.or(defaults.max_length),
            min_length: self.min_length.or(defaults.min_length),
            added_stop_tokens: self
                .added_stop_tokens
                .or_else(|| defaults.added_stop_tokens.clone()),
            dynatemp: self.dynatemp.or(defaults.dynatemp),
            dynatemp_low: self.dynatemp_low.or(defaults.dynatemp_low),
            dynatemp_high: self.dynatemp_high.or(defaults.dynatemp_high),
            adaptive: self.adaptive.or(defaults.adaptive),
            lists_adaptive: self.lists_adaptive.or(defaults.lists_adaptive),
            with_mirostat: self.with_mirostat.or(defaults.with_mirostat),
            greedy_needs_place: self.greedy_needs_place
                || (defaults.greedy_needs_place && stated.temperature.is_none()),
            priority: self
                .priority
                .or_else(|| defaults.priority.clone().filter(|_| stated.order.is_none())),
            unread_penalties: [0, 1]
                .map(|at| self.unread_penalties[at].or(defaults.unread_penalties[at])),
            echoes: self.echoes || defaults.echoes,
            use_beam_search: self
                .use_beam_search
                .or(defaults.use_beam_search.filter(|_| stated.beam_width.is_none())),
            has_logprobs: self
                .has_logprobs
                .or(defaults.has_logprobs.filter(|_| stated.logprobs.is_none())),
        }
    }

    /// The native parameters that the layers add up to.
    pub(crate) fn resolve(
        self,
        stated: SamplingParams,
        implied: SamplingParams,
        warnings: &mut Vec<Warning>,
    ) -> Result<SamplingParams, ParamsError> {
        let mut params = stated.clone().or(implied);
        let with_mirostat = self.with_mirostat.filter(|_| params.mirostat > Some(0));
        let runs_alone = with_mirostat.is_some();
        self.settle_beams(&mut params, warnings);
        self.settle_adaptive(&mut params, runs_alone, warnings);
        self.settle_dynatemp(&mut params, runs_alone, warnings)?;
        self.settle_order(&mut params, runs_alone, warnings);
        let unread =
            ["frequency_penalty", "presence_penalty"].into_iter().zip(self.unread_penalties);
        warnings.extend(
            unread.filter_map(|(key, value)| value.map(|_| Warning::UnknownKey(key.into()))),
        );

        // Only what someone wrote is worth a warning; a dialect's defaults give way silently.
        let is_dynamic = params.dynamic_temperature().is_some();
        let is_stated = |stage: Stage| {
            stated.step(stage).is_some() || (stage == Stage::Temperature && is_dynamic)
        };
        if !self.do_sample.or(self.samples_by_default).unwrap_or(true) {
            // transformers writes its own default into files that never asked for it.
            params.top_k.take_if(|k| *k == TRANSFORMERS_TOP_K);
            warnings.extend(params.make_greedy(is_stated).into_iter().map(Warning::NeedsDoSample));
        } else if let Some((order, reason)) = with_mirostat {
            for &stage in Stage::DEFAULT_ORDER.iter().filter(|stage| !order.contains(stage)) {
                params.turn_off(stage);
                warnings.extend(is_stated(stage).then(|| Warning::no_effect(stage, reason)));
            }
            params.order = (order.len() > 1).then(|| order.to_vec());
        }
        let mut idle: Vec<Stage> = params.left_out().collect();
        if params.beams().is_some() {
            idle.extend(Stage::DEFAULT_ORDER.iter().filter(|stage| !stage.is_penalty()));
        }
        idle.into_iter()
            .filter(|&stage| !is_stated(stage))
            .for_each(|stage| params.turn_off(stage));

        self.settle_logprobs(&mut params);
        self.settle_stopping(&mut params);
        drop_idle_defaults(&mut params, &stated);
        for limit in [
            &mut params.penalty_last_n,
            &mut params.dry_last_n,
            &mut params.max_tokens,
            &mut params.thinking_budget,
        ] {
            limit.take_if(|limit| *limit == UNLIMITED);
        }
        Ok(params)
    }

    fn settle_order(
        &self,
        params: &mut SamplingParams,
        runs_alone: bool,
        warnings: &mut Vec<Warning>,
    ) {
        if let Some((mut order, priority)) = self.priority.clone() {
            priority::reorder(&mut order, &priority, params);
            params.order = Some(order);
        }
        let is_left_out = !runs_alone && !params.full_order().contains(&Stage::Temperature);
        if self.greedy_needs_place && is_left_out && params.is_greedy() {
            params.temperature = None;
            warnings.push(Warning::LeftOutOfOrder(Stage::Temperature));
        }
    }

    /// vLLM took the width from `best_of`, and later from `n`.
    fn settle_beams(&self, params: &mut SamplingParams, warnings: &mut Vec<Warning>) {
        match self.use_beam_search {
            None => {}
            Some(false) => {
                let reason = "use_beam_search is false";
                warnings.extend(params.beams().map(|_| Warning::no_effect("beam_width", reason)));
                params.beam_width = None;
            }
            Some(true) => {
                params.beam_width =
                    params.beam_width.or_else(|| params.best_of.take()).or(params.n);
                if params.beams().is_none() {
                    let reason = "none of beam_width, best_of and n is above 1";
                    warnings.push(Warning::no_effect("use_beam_search", reason));
                }
            }
        }
    }

    fn settle_logprobs(&self, params: &mut SamplingParams) {
        match self.has_logprobs {
            None => {}
            Some(true) => params.logprobs = params.logprobs.or(Some(0.into())),
            Some(false) => params.logprobs = None,
        }
        params.prompt_logprobs = params.prompt_logprobs.or(params.logprobs.filter(|_| self.echoes));
    }

    fn settle_adaptive(
        &self,
        params: &mut SamplingParams,
        runs_alone: bool,
        warnings: &mut Vec<Warning>,
    ) {
        let obstacle = match self.adaptive {
            None | Some(Adaptive::On) => return,
            Some(Adaptive::Off) => None,
            Some(Adaptive::IfListed) if runs_alone => Some("mirostat replaces it"),
            Some(Adaptive::IfListed) if self.lists_adaptive == Some(true) => return,
            Some(Adaptive::IfListed) => Some("samplers does not list adaptive_p"),
        };
        params.adaptive_target = None;
        warnings.extend(obstacle.map(|reason| Warning::no_effect("adaptive_target", reason)));
    }

    fn settle_dynatemp(
        &self,
        params: &mut SamplingParams,
        runs_alone: bool,
        warnings: &mut Vec<Warning>,
    ) -> Result<(), ParamsError> {
        let ends = match self.dynatemp {
            None | Some(Dynatemp::Stated) => return Ok(()),
            Some(Dynatemp::Switched(false) | Dynatemp::AroundTemperature(..=0.0)) => None,
            Some(Dynatemp::AroundTemperature(_)) if runs_alone => {
                let reason = "mirostat uses a fixed temperature";
                warnings.push(Warning::no_effect("dynatemp_range", reason));
                None
            }
            Some(Dynatemp::AroundTemperature(width)) => {
                let centre = params.temperature.unwrap_or(1.0);
                Some(((centre - width).max(0.0), (centre + width).min(f32::MAX)))
            }
            Some(Dynatemp::Switched(true)) => {
                let (low, high) =
                    (self.dynatemp_low.unwrap_or(1.0), self.dynatemp_high.unwrap_or(1.0));
                let (field, shown) = ("dynatemp_high (max_temp)", format!("{high:?}"));
                require!(low <= high, field, shown, "at least dynatemp_low (min_temp), {low:?}");
                Some((low, high))
            }
        };
        (params.dynatemp_min, params.dynatemp_max) = ends.unzip();
        if let Some((_, high)) = ends {
            // Natively, an upper end of 0 means off.
            params.temperature = (high == 0.0).then_some(0.0);
        }
        Ok(())
    }

    fn settle_stopping(self, params: &mut SamplingParams) {
        if params.max_tokens.is_none() {
            params.max_total_tokens = params.max_total_tokens.or(self.max_length);
        }
        if params.min_tokens.is_none() {
            params.min_total_tokens = params.min_total_tokens.or(self.min_length);
        }
        if let Some(added) = self.added_stop_tokens {
            params.stop_token_ids.get_or_insert_default().extend(added);
        }
        if self.drops_lone_stop_words
            && let Some(words) = &mut params.bad_words_ids
        {
            let stops: HashSet<&u32> = params.stop_token_ids.iter().flatten().collect();
            words.retain(|word| !matches!(&word[..], [only] if stops.contains(only)));
        }
    }
}

/// A dialect's default for a setting that is off says nothing.
fn drop_idle_defaults(params: &mut SamplingParams, stated: &SamplingParams) {
    if params.step(Stage::Dry).is_none() && params.dry_last_n != Some(0) {
        (params.dry_last_n, params.dry_sequence_breakers) =
            (stated.dry_last_n, stated.dry_sequence_breakers.clone());
    }
    if params.step(Stage::Xtc).is_none() {
        params.xtc_spares_ends = stated.xtc_spares_ends;
    }
    if params.step(Stage::Tfs).is_none() {
        params.tfs_over_survivors = stated.tfs_over_survivors;
    }
    if params.bad_words.is_none() {
        params.bad_words_in_output_only = stated.bad_words_in_output_only;
    }
}
