//! Putting a request over a model's defaults.

use super::deferred::{Adaptive, Deferred, Dynatemp};
use super::spellings::Spellings;
use crate::params::declared::{CLAIMANTS, Claim};
use crate::{Dialect, ParamsError, SamplingParams, Warning};

/// Validated parameters, and the settings that will have no effect.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Parsed {
    /// The settings as native parameters.
    pub params: SamplingParams,
    /// The settings that will have no effect or a surprising one. Show these to whoever wrote the
    /// settings.
    pub warnings: Vec<Warning>,
}

/// One source of settings, such as a request, a preset or a model's defaults.
///
/// A layer keeps what was written apart from what its dialect only assumes, so that an assumption
/// in a request never overrides a value that the model's file states.
///
/// ```
/// # use sampling_params::{Dialect, Layer};
/// let model = Layer::parse(r#"{"do_sample": true, "top_k": 20, "top_p": 0.8}"#, Dialect::Hf)?;
/// let request = Layer::parse(r#"{"top_p": 1.0}"#, Dialect::Hf)?;
/// let params = request.over(&model).resolve()?.params;
/// assert_eq!((params.top_k, params.top_p), (Some(20), Some(1.0)));
/// # Ok::<(), sampling_params::ParamsError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Layer {
    /// The values that the source itself gives.
    pub(crate) stated: SamplingParams,
    /// The dialect's defaults, which apply only where no layer states a value.
    pub(crate) implied: SamplingParams,
    /// The keys that can be translated only after the layers have been merged.
    pub(crate) deferred: Deferred,
    /// The warnings from reading the source.
    pub(crate) warnings: Vec<Warning>,
    pub(crate) dialect: Dialect,
    pub(crate) keys: KnownKeys,
    pub(crate) spellings: Spellings,
    /// Whether an OpenAI-style request has `echo` and a limit of 0 tokens, which `stated` has as 1.
    pub(crate) only_echoes: bool,
    /// The layers under this one, from the nearest down. What a layer gives can depend on the
    /// dialect of a layer above it, so they are kept apart until `resolve`.
    pub(crate) below: Vec<Layer>,
}

/// The keys that a dialect looked for while it read a document, whether or not they were there.
#[derive(Clone, Debug, Default)]
pub(crate) struct KnownKeys {
    /// The keys that the dialect translates into parameters.
    pub(crate) used: Vec<&'static str>,
    /// The keys that the dialect knows, but that only give a warning.
    pub(crate) warned: Vec<&'static str>,
}

impl From<SamplingParams> for Layer {
    fn from(params: SamplingParams) -> Self {
        let mut layer = Self { stated: params, ..Self::default() };
        layer.take_switches_from_values();
        layer
    }
}

impl Layer {
    /// Returns this layer, with whatever it does not set taken from `defaults`.
    ///
    /// Lists and maps replace those below them; they are not merged. The exception is
    /// `stop_token_ids` in an OpenAI-style request, which adds to the model's.
    ///
    /// Under a request in another engine's dialect, a `generation_config.json` gives only what it
    /// says, and not transformers' defaults.
    #[must_use]
    pub fn over(mut self, defaults: &Self) -> Self {
        let mut defaults = defaults.clone();
        let further = std::mem::take(&mut defaults.below);
        self.below.push(defaults);
        self.below.extend(further);
        self
    }

    /// Returns whether this layer, or one below it, has its own value for the native parameter
    /// `name`. Any other value in the resolved parameters is a dialect's default, or follows from
    /// several keys.
    pub fn states(&self, name: &str) -> bool {
        self.stated.to_value().get(name).is_some()
            || self.below.iter().any(|layer| layer.states(name))
    }

    /// Merges the layer `defaults` into this one, which wins wherever both have a value.
    fn merged_with(mut self, defaults: &Self) -> Self {
        self.warnings.extend_from_slice(&defaults.warnings);
        let mut below = defaults.stated.clone();
        unset_replaced(&mut below, &self.stated);
        Self {
            deferred: self.deferred.over(&defaults.deferred, &self.stated),
            stated: self.stated.or(below),
            implied: self.implied.or(defaults.implied.clone()),
            ..self
        }
    }

    /// Merges the layers, fills in the dialects' defaults, and validates the result.
    ///
    /// # Errors
    ///
    /// Fails if a value of the merged settings is out of range or does not fit another value, two
    /// settings exclude each other, or `order` lists a stage twice.
    pub fn resolve(mut self) -> Result<Parsed, ParamsError> {
        for mut below in std::mem::take(&mut self.below) {
            below.give_way_to(self.dialect);
            self = self.merged_with(&below);
            // The nearest layer that has an engine's dialect decides what the layers under it give.
            if self.dialect == Dialect::Native {
                self.dialect = below.dialect;
            }
        }
        self.stated.validate_each()?;
        let params = self.deferred.resolve(self.stated, self.implied, &mut self.warnings)?;
        params.validate()?;
        self.warnings.extend(params.warnings());
        Ok(Parsed { params, warnings: self.warnings })
    }

    /// Sets the switches that this layer's values imply, so that they override the switches of the
    /// layers below.
    ///
    /// For example, a native request has no `do_sample`, but its `temperature` must still take
    /// effect over a model's `do_sample: false`.
    pub(crate) fn take_switches_from_values(&mut self) {
        let Self { stated, deferred, .. } = self;
        let has_temperature =
            stated.temperature.is_some() || stated.dynamic_temperature().is_some();
        deferred.do_sample = has_temperature.then_some(true);
        deferred.dynatemp = stated.dynatemp_max.map(|_| Dynatemp::Stated);
        deferred.adaptive = stated.adaptive_target.map(|_| Adaptive::On);
    }
}

/// Unsets the settings in `lower` that `upper` replaces under another name.
///
/// A request can have only one grammar, one end of the thinking, one negative prompt and one
/// watermark, but each of those has several parameters. Merging them name by name would make a
/// request's `regex` conflict with the model's `json_schema`, when it is meant to replace it.
fn unset_replaced(lower: &mut SamplingParams, upper: &SamplingParams) {
    if upper.grammars().next().is_some() {
        lower.json_schema = None;
        lower.regex = None;
        lower.choice = None;
        lower.grammar = None;
        lower.structural_tag = None;
        lower.grammar_triggers = None;
    }
    if upper.has_reasoning_end() {
        lower.reasoning_end = None;
        lower.reasoning_end_token_ids = None;
    }
    if upper.negative_prompt.is_some() || upper.negative_prompt_ids.is_some() {
        lower.negative_prompt = None;
        lower.negative_prompt_ids = None;
    }
    let watermarks = CLAIMANTS.iter().filter(|setting| setting.claims.contains(&Claim::Watermark));
    if watermarks.clone().any(|watermark| (watermark.is_set)(upper)) {
        for watermark in watermarks {
            (watermark.unset)(lower);
        }
    }
}
