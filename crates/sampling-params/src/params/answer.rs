//! Reading and checking `answer_settings`, and the parameters that it gives the answer.

use super::declared::AnswerSettings;
use super::field::Field;
use super::records::Record;
use crate::document::value::Value;
use crate::{ParamsError, SamplingParams, Stage};

const NAME: &str = "answer_settings";

/// The numbers of the stages that shape a random draw.
#[rustfmt::skip]
const OF_THE_DRAW: &[&str] = &[
    "temperature", "dynatemp_min", "dynatemp_max", "dynatemp_exponent", "top_n_sigma", "top_h",
    "top_k", "top_p", "top_a", "min_p", "tfs", "eta_cutoff", "epsilon_cutoff", "typical_p",
    "smoothing_factor", "smoothing_curve", "xtc_probability", "xtc_threshold", "min_keep",
];

/// The numbers of the penalties and of DRY, which apply to greedy decoding too.
#[rustfmt::skip]
const OF_THE_PENALTIES: &[&str] = &[
    "repetition_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier", "dry_base",
    "dry_allowed_length",
];

impl AnswerSettings {
    /// Returns the values that the answer has of its own.
    pub fn values(&self) -> &SamplingParams {
        &self.0
    }

    /// Unsets all but the penalties and DRY. Returns the names of the stages that were on.
    pub(super) fn keep_only_penalties(&mut self) -> Vec<String> {
        let mut removed = self.0.keep_only(OF_THE_PENALTIES);
        removed.make_greedy(|_| true).iter().map(|stage| qualified(stage)).collect()
    }

    /// Unsets the values that turn `stage` on. Returns the stage's name for a warning, if it was on.
    pub(crate) fn turn_off(&mut self, stage: Stage) -> Option<String> {
        let was_on = self.0.step(stage).is_some();
        self.0.turn_off(stage);
        was_on.then(|| qualified(stage.name()))
    }
}

impl From<SamplingParams> for AnswerSettings {
    fn from(mut params: SamplingParams) -> Self {
        // Nested settings are emptied, which bounds the depth, but stay set so that validation
        // refuses them.
        if let Some(nested) = &mut params.answer_settings {
            *nested = Self::default();
        }
        Self(Box::new(params))
    }
}

impl Field for AnswerSettings {
    fn read(_name: &str, value: &Value) -> Result<Self, ParamsError> {
        let record = record(value)?;
        let mut params = SamplingParams::default();
        for key in OF_THE_DRAW.iter().chain(OF_THE_PENALTIES) {
            if let Some(value) = record.get(key) {
                params.set(key, value).map_err(with_qualified_field)?;
            }
        }
        Ok(params.into())
    }

    fn write(&self) -> Value {
        self.0.to_value()
    }

    fn validate(&self) -> Result<(), ParamsError> {
        record(&self.write())?;
        self.0.validate_ranges().map_err(with_qualified_field)
    }
}

/// Checks that `value` is a map with no keys but those that `answer_settings` can hold.
fn record(value: &Value) -> Result<Record<'_>, ParamsError> {
    Record::new(NAME, value, &[OF_THE_DRAW, OF_THE_PENALTIES].concat())
}

/// Returns the name by which a message refers to a key of `answer_settings`.
fn qualified(key: &str) -> String {
    format!("{NAME}.{key}")
}

/// Makes an error about a value say that the value is the answer's.
fn with_qualified_field(mut error: ParamsError) -> ParamsError {
    if let ParamsError::Invalid { field, .. } = &mut error {
        *field = qualified(field);
    }
    error
}

impl SamplingParams {
    /// Returns the parameters of the answer: a copy of these with the values of `answer_settings` laid
    /// over them, and `answer_settings` unset. Returns `None` if it is unset or empty.
    #[doc(hidden)]
    pub fn for_answer(&self) -> Option<Self> {
        let own = self.answer_values()?;
        let mut inherited = self.clone();
        // The fixed and the dynamic temperature are two forms of one stage, so the form that the
        // answer sets replaces the one that it inherits.
        if own.temperature.is_some() {
            inherited.dynatemp_max = None;
        }
        if own.dynamic_temperature().is_some() {
            inherited.temperature = None;
        }
        Some(Self { answer_settings: None, ..own.clone().or(inherited) })
    }

    /// Returns the values in `answer_settings`, if it has any.
    pub(super) fn answer_values(&self) -> Option<&Self> {
        let values = self.answer_settings.as_ref()?.values();
        (*values != Self::default()).then_some(values)
    }

    /// Checks the values of `answer_settings` against those that the answer inherits. The inherited
    /// ones must have been validated, so that any fault is the answer's.
    pub(super) fn validate_answer(&self) -> Result<(), ParamsError> {
        self.for_answer().map_or(Ok(()), |answer| answer.validate().map_err(with_qualified_field))
    }
}
