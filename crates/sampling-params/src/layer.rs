//! Parsing, and putting a request over a model's defaults.

use crate::dialect::{hf, native};
use crate::plan::Step;
use crate::{Dialect, ParamsError, SamplingParams, Stage, Warning, document};

/// Validated parameters, and the settings that will have no effect.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Parsed {
    /// The settings as native parameters.
    pub params: SamplingParams,
    /// Worth showing to whoever wrote the settings.
    pub warnings: Vec<Warning>,
}

impl SamplingParams {
    /// Reads and validates a JSON, YAML or TOML document.
    ///
    /// `null` means "not set", `40.0` is an integer, and a byte order mark is ignored.
    /// To combine several documents, use [`Layer`].
    pub fn parse(text: &str, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::parse(text, dialect)?.resolve()
    }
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
    pub(crate) stated: SamplingParams,
    /// The dialect's defaults.
    pub(crate) implied: SamplingParams,
    pub(crate) do_sample: Option<bool>,
    pub(crate) greedy_by_default: bool,
    /// A limit on the prompt and output that gives way to `max_tokens` from any layer.
    pub(crate) fallback_total_tokens: Option<usize>,
    pub(crate) warnings: Vec<Warning>,
}

impl From<SamplingParams> for Layer {
    fn from(params: SamplingParams) -> Self {
        Self {
            // Natively the temperature alone decides between sampling and greedy decoding.
            do_sample: params.temperature.map(|_| true),
            stated: params,
            ..Self::default()
        }
    }
}

impl Layer {
    /// Reads a document as [`SamplingParams::parse`] does, leaving the dialect's defaults open.
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self, ParamsError> {
        let settings = document::read(text)?.into_settings()?;
        let layer = match dialect {
            Dialect::Native => native::read(&settings)?.into(),
            Dialect::Hf => hf::read(&settings)?,
        };
        layer.stated.validate()?;
        Ok(layer)
    }

    /// This layer, with whatever it does not set taken from `defaults`.
    ///
    /// Lists and maps replace those below them; they are not merged.
    #[must_use]
    pub fn over(mut self, defaults: &Self) -> Self {
        self.warnings.extend_from_slice(&defaults.warnings);
        Self {
            stated: self.stated.or(&defaults.stated),
            implied: self.implied.or(&defaults.implied),
            do_sample: self.do_sample.or(defaults.do_sample),
            greedy_by_default: self.greedy_by_default || defaults.greedy_by_default,
            fallback_total_tokens: self.fallback_total_tokens.or(defaults.fallback_total_tokens),
            warnings: self.warnings,
        }
    }

    /// Fills in the dialects' defaults and validates the result.
    pub fn resolve(mut self) -> Result<Parsed, ParamsError> {
        self.stated.validate()?;
        if !self.do_sample.unwrap_or(!self.greedy_by_default) {
            self.warnings.extend(unused_without_sampling(&self.stated));
            self.stated.temperature = Some(0.0);
        }
        let mut params = self.stated.or(&self.implied);
        if params.max_tokens.is_none() {
            params.max_total_tokens = params.max_total_tokens.or(self.fallback_total_tokens);
        }
        self.warnings.extend(params.warnings());
        Ok(Parsed { params, warnings: self.warnings })
    }
}

fn unused_without_sampling(params: &SamplingParams) -> impl Iterator<Item = Warning> {
    let stages = Stage::DEFAULT_ORDER.iter();
    stages
        .filter(|&&stage| match params.step(stage) {
            // transformers writes its own default into files that never asked for it.
            None | Some(Step::Penalties(_) | Step::Greedy | Step::TopK(hf::DEFAULT_TOP_K)) => false,
            Some(_) => true,
        })
        .map(|stage| Warning::NeedsDoSample(stage.to_string()))
}
