//! Keys whose meaning depends on other keys, which may come from another layer.
//!
//! For example, llama.cpp's `dynatemp_range` is a distance from `temperature`, and a request can set
//! one of them over a preset that sets the other. So a dialect does not translate such a key at
//! once. It stores the key in a [`Deferred`], which is merged along with the layers, and turned into
//! native parameters last.

use std::collections::HashSet;

use super::priority::{self, PriorityEntry};
use crate::{ParamsError, SamplingParams, Stage, Warning, require};

/// The value that stands for "no limit" in a layer, where `None` could not override a limit below.
/// Resolving turns it back into `None`.
pub(super) const UNLIMITED: usize = usize::MAX;
/// The default `top_k` of transformers.
pub(super) const TRANSFORMERS_TOP_K: usize = 50;

/// The way in which a layer sets the dynamic temperature.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Dynatemp {
    /// The layer gives the native `dynatemp_max` itself.
    Stated,
    /// The range is the temperature plus or minus this width. A width of 0 or less is off.
    AroundTemperature(f32),
    /// A switch turns on or off the range from `dynatemp_low` to `dynatemp_high`.
    Switched(bool),
}

/// Says whether a layer's `adaptive_target` counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Adaptive {
    On,
    Off,
    /// The target counts only if llama.cpp's `samplers` lists `adaptive_p`.
    IfListed,
}

/// The stages that an engine still runs while mirostat is on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MirostatStages {
    pub(crate) order: &'static [Stage],
    /// The reason that the warning about any other stage gives.
    pub(crate) reason: &'static str,
}

/// A `sampler_priority` of text-generation-webui, with the order that it rearranges.
#[derive(Clone, Debug)]
pub(crate) struct Reordering {
    pub(crate) engine_order: Vec<Stage>,
    pub(crate) priority: Vec<PriorityEntry>,
}

/// The keys of a layer, and the rules of its engine, that can be applied only after merging.
#[derive(Clone, Debug, Default)]
pub(crate) struct Deferred {
    /// The `do_sample` switch of transformers. `Some(false)` makes decoding greedy.
    pub(crate) do_sample: Option<bool>,
    /// The value that the dialect assumes for `do_sample` if no layer has one.
    pub(crate) samples_by_default: Option<bool>,
    /// A limit on the prompt and output together, which applies only if `max_tokens` is not set.
    pub(crate) max_length: Option<usize>,
    /// A minimum for the prompt and output together, which applies only if `min_tokens` is not set.
    pub(crate) min_length: Option<usize>,
    /// Stop tokens that add to the model's, as those of an OpenAI-style request do.
    pub(crate) added_stop_tokens: Option<Vec<u32>>,
    /// Whether an entry of `bad_words_ids` that is just a stop token is dropped.
    pub(crate) drops_lone_stop_words: bool,
    pub(crate) dynatemp: Option<Dynatemp>,
    /// The lower end of the dynamic temperature, which counts only with [`Dynatemp::Switched`].
    pub(crate) dynatemp_low: Option<f32>,
    /// The upper end of the dynamic temperature, which counts only with [`Dynatemp::Switched`].
    pub(crate) dynatemp_high: Option<f32>,
    pub(crate) adaptive: Option<Adaptive>,
    /// Whether llama.cpp's `samplers` lists `adaptive_p`. `None` means that there is no such list.
    pub(crate) lists_adaptive: Option<bool>,
    /// The stages that run beside mirostat, for an engine in which mirostat replaces the others.
    pub(crate) with_mirostat: Option<MirostatStages>,
    /// Whether a temperature of 0 runs only if it has a place in the order, as any other does.
    pub(crate) greedy_needs_place: bool,
    pub(crate) reordering: Option<Reordering>,
    /// The `frequency_penalty` of a `generation_config.json`. vLLM reads it there, and transformers
    /// does not.
    pub(crate) unread_frequency_penalty: Option<f32>,
    /// The `presence_penalty` of a `generation_config.json`. vLLM reads it there, and transformers
    /// does not.
    pub(crate) unread_presence_penalty: Option<f32>,
    /// OpenAI's `echo`, with which the prompt gets the same logprobs as the output.
    pub(crate) echoes: bool,
    /// vLLM's switch for a beam search, whose width can come from other keys.
    pub(crate) use_beam_search: Option<bool>,
    /// A switch for logprobs that is given apart from their count, such as `logprobs: true`.
    pub(crate) has_logprobs: Option<bool>,
}

impl Deferred {
    /// Merges the deferred keys of the layer below, `defaults`, into these.
    ///
    /// `stated` is the upper layer's own parameters. Where it has a value itself, a key or rule
    /// from below that would alter that value is dropped.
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
            reordering: self
                .reordering
                .or_else(|| defaults.reordering.clone().filter(|_| stated.order.is_none())),
            unread_frequency_penalty: self
                .unread_frequency_penalty
                .or(defaults.unread_frequency_penalty),
            unread_presence_penalty: self
                .unread_presence_penalty
                .or(defaults.unread_presence_penalty),
            echoes: self.echoes || defaults.echoes,
            use_beam_search: self
                .use_beam_search
                .or(defaults.use_beam_search.filter(|_| stated.beam_width.is_none())),
            has_logprobs: self
                .has_logprobs
                .or(defaults.has_logprobs.filter(|_| stated.logprobs.is_none())),
        }
    }

    /// Returns the native parameters that the merged layers add up to: the `stated` values, over
    /// the dialects' `implied` defaults, with the deferred keys applied.
    pub(crate) fn resolve(
        self,
        stated: SamplingParams,
        implied: SamplingParams,
        warnings: &mut Vec<Warning>,
    ) -> Result<SamplingParams, ParamsError> {
        let mut params = stated.clone().or(implied);
        let with_mirostat = self.with_mirostat.filter(|_| params.mirostat > Some(0));
        let mirostat_takes_over = with_mirostat.is_some();
        self.settle_beams(&mut params, warnings);
        self.settle_adaptive(&mut params, mirostat_takes_over, warnings);
        self.settle_dynatemp(&mut params, mirostat_takes_over, warnings)?;
        self.settle_order(&mut params, mirostat_takes_over, warnings);
        self.warn_of_unread_penalties(warnings);
        self.turn_off_unused_stages(&mut params, &stated, with_mirostat, warnings);
        self.settle_logprobs(&mut params);
        self.settle_stopping(&mut params);
        drop_idle_defaults(&mut params, &stated);
        drop_unlimited(&mut params);
        Ok(params)
    }

    /// Warns about the two penalties of a `generation_config.json` that transformers does not read.
    /// Under a request for vLLM, they have been moved out of here and into the parameters.
    fn warn_of_unread_penalties(&self, warnings: &mut Vec<Warning>) {
        if self.unread_frequency_penalty.is_some() {
            warnings.push(Warning::UnknownKey("frequency_penalty".into()));
        }
        if self.unread_presence_penalty.is_some() {
            warnings.push(Warning::UnknownKey("presence_penalty".into()));
        }
    }

    /// Turns off the stages that the engine would not run, because `do_sample` is off or because
    /// mirostat replaces them.
    ///
    /// Only a stage that someone wrote is worth a warning. A dialect's default gives way silently,
    /// so it is also turned off where the order or a beam search would skip it and warn later.
    fn turn_off_unused_stages(
        &self,
        params: &mut SamplingParams,
        stated: &SamplingParams,
        with_mirostat: Option<MirostatStages>,
        warnings: &mut Vec<Warning>,
    ) {
        let is_dynamic = params.dynamic_temperature().is_some();
        let is_stated = |stage: Stage| {
            stated.step(stage).is_some() || (stage == Stage::Temperature && is_dynamic)
        };
        let samples = self.do_sample.or(self.samples_by_default).unwrap_or(true);
        if !samples {
            // transformers writes its own default into files that never asked for it.
            if params.top_k == Some(TRANSFORMERS_TOP_K) {
                params.top_k = None;
            }
            for key in params.make_greedy(is_stated) {
                warnings.push(Warning::NeedsDoSample(key));
            }
        } else if let Some(MirostatStages { order, reason }) = with_mirostat {
            for &stage in Stage::DEFAULT_ORDER.iter().filter(|stage| !order.contains(stage)) {
                params.turn_off(stage);
                if is_stated(stage) {
                    warnings.push(Warning::no_effect(stage, reason));
                }
                if let Some(answer) = &mut params.answer_settings
                    && let Some(key) = answer.turn_off(stage)
                {
                    warnings.push(Warning::no_effect(key, reason));
                }
            }
            // A single stage needs no order.
            params.order = if order.len() > 1 { Some(order.to_vec()) } else { None };
        }

        let mut skipped: Vec<Stage> = params.left_out().collect();
        if params.beams().is_some() {
            skipped.extend(Stage::DEFAULT_ORDER.iter().filter(|stage| !stage.is_penalty()));
        }
        for stage in skipped {
            if !is_stated(stage) {
                params.turn_off(stage);
            }
        }
    }

    /// Applies a `sampler_priority`, and drops a greedy temperature that the engine would not run
    /// because the order leaves it out.
    fn settle_order(
        &self,
        params: &mut SamplingParams,
        mirostat_takes_over: bool,
        warnings: &mut Vec<Warning>,
    ) {
        if let Some(reordering) = &self.reordering {
            let mut order = reordering.engine_order.clone();
            priority::reorder(&mut order, &reordering.priority, params);
            params.order = Some(order);
        }
        let is_left_out =
            !mirostat_takes_over && !params.full_order().contains(&Stage::Temperature);
        if self.greedy_needs_place && is_left_out && params.is_greedy() {
            params.temperature = None;
            warnings.push(Warning::LeftOutOfOrder(Stage::Temperature));
        }
    }

    /// Applies `use_beam_search`. Without a `beam_width`, the width comes from `best_of` or else
    /// from `n`, because vLLM took it from the first and later from the second.
    fn settle_beams(&self, params: &mut SamplingParams, warnings: &mut Vec<Warning>) {
        match self.use_beam_search {
            None => {}
            Some(false) => {
                if params.beams().is_some() {
                    warnings.push(Warning::no_effect("beam_width", "use_beam_search is false"));
                }
                params.beam_width = None;
            }
            Some(true) => {
                if params.beam_width.is_none() {
                    params.beam_width = params.best_of.take().or(params.n);
                }
                if params.beams().is_none() {
                    let reason = "none of beam_width, best_of and n is above 1";
                    warnings.push(Warning::no_effect("use_beam_search", reason));
                }
            }
        }
    }

    /// Applies the switch for logprobs, and `echo`.
    fn settle_logprobs(&self, params: &mut SamplingParams) {
        match self.has_logprobs {
            None => {}
            Some(true) => params.logprobs = params.logprobs.or(Some(0.into())),
            Some(false) => params.logprobs = None,
        }
        if self.echoes {
            params.prompt_logprobs = params.prompt_logprobs.or(params.logprobs);
        }
    }

    /// Unsets `adaptive_target` if the engine would not run adaptive-p, with a warning unless it
    /// was switched off on purpose.
    fn settle_adaptive(
        &self,
        params: &mut SamplingParams,
        mirostat_takes_over: bool,
        warnings: &mut Vec<Warning>,
    ) {
        let obstacle = match self.adaptive {
            None | Some(Adaptive::On) => return,
            Some(Adaptive::Off) => None,
            Some(Adaptive::IfListed) if mirostat_takes_over => Some("mirostat replaces it"),
            Some(Adaptive::IfListed) if self.lists_adaptive == Some(true) => return,
            Some(Adaptive::IfListed) => Some("samplers does not list adaptive_p"),
        };
        params.adaptive_target = None;
        if let Some(reason) = obstacle {
            warnings.push(Warning::no_effect("adaptive_target", reason));
        }
    }

    /// Works out `dynatemp_min` and `dynatemp_max` from an engine's own way of giving them.
    fn settle_dynatemp(
        &self,
        params: &mut SamplingParams,
        mirostat_takes_over: bool,
        warnings: &mut Vec<Warning>,
    ) -> Result<(), ParamsError> {
        let ends = match self.dynatemp {
            None | Some(Dynatemp::Stated) => return Ok(()),
            Some(Dynatemp::Switched(false) | Dynatemp::AroundTemperature(..=0.0)) => None,
            Some(Dynatemp::AroundTemperature(_)) if mirostat_takes_over => {
                let reason = "mirostat uses a fixed temperature";
                warnings.push(Warning::no_effect("dynatemp_range", reason));
                None
            }
            Some(Dynatemp::AroundTemperature(width)) => {
                let centre = params.temperature.unwrap_or(1.0);
                Some(((centre - width).max(0.0), (centre + width).min(f32::MAX)))
            }
            Some(Dynatemp::Switched(true)) => {
                let low = self.dynatemp_low.unwrap_or(1.0);
                let high = self.dynatemp_high.unwrap_or(1.0);
                require!(
                    low <= high,
                    "dynatemp_high",
                    format!("{high:?}"),
                    "at least dynatemp_low, {low:?}; these two are also called max_temp and min_temp"
                );
                Some((low, high))
            }
        };
        if let Some((low, high)) = ends {
            params.dynatemp_min = Some(low);
            params.dynatemp_max = Some(high);
            // The dynamic temperature replaces the fixed one. But a native `dynatemp_max` of 0 means
            // off, where the engine means greedy decoding, so that case needs a fixed 0.
            params.temperature = if high == 0.0 { Some(0.0) } else { None };
        } else {
            params.dynatemp_min = None;
            params.dynatemp_max = None;
        }
        Ok(())
    }

    /// Applies the limits on the total length, and the keys that depend on the final stop tokens.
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

/// Unsets each limit that is [`UNLIMITED`], now that there is no layer left for it to override.
fn drop_unlimited(params: &mut SamplingParams) {
    for limit in [
        &mut params.penalty_last_n,
        &mut params.dry_last_n,
        &mut params.max_tokens,
        &mut params.thinking_budget,
    ] {
        if *limit == Some(UNLIMITED) {
            *limit = None;
        }
    }
}

/// Removes a dialect's defaults for the options of features that are off, in the thinking and in the
/// answer, as they have no effect. What a layer stated itself stays.
fn drop_idle_defaults(params: &mut SamplingParams, stated: &SamplingParams) {
    let answer = params.for_answer();
    let [dry_is_off, xtc_is_off, tfs_is_off] = [Stage::Dry, Stage::Xtc, Stage::Tfs].map(|stage| {
        params.step(stage).is_none() && answer.iter().all(|answer| answer.step(stage).is_none())
    });
    if dry_is_off && params.dry_last_n != Some(0) {
        params.dry_last_n = stated.dry_last_n;
        params.dry_sequence_breakers = stated.dry_sequence_breakers.clone();
    }
    if xtc_is_off {
        params.xtc_spares_ends = stated.xtc_spares_ends;
    }
    if tfs_is_off {
        params.tfs_over_survivors = stated.tfs_over_survivors;
    }
    if params.bad_words.is_none() {
        params.bad_words_in_output_only = stated.bad_words_in_output_only;
    }
    if params.json_schema.is_none() && params.tools.is_none() && params.structural_tag.is_none() {
        params.closed_objects = stated.closed_objects;
    }
}
