//! The whole body of a request to an OpenAI-style server: its settings, and all its other keys.

use serde_json::value::RawValue;

use super::Dialect;
use super::spellings::Spellings;
use crate::document::body;
use crate::{Layer, ParamsError, Warning};

/// A body that has been read in the `openai` dialect.
#[derive(Clone, Debug)]
pub struct RequestBody {
    /// The body's settings.
    pub settings: Layer,
    /// The keys that are no settings and are not null, each with the JSON text of its value.
    pub others: Vec<(String, Box<RawValue>)>,
}

impl RequestBody {
    /// Reads a body's JSON text.
    ///
    /// # Errors
    ///
    /// Fails as [`Layer::parse_body`] does.
    pub fn parse(text: &str) -> Result<Self, ParamsError> {
        let dialect = Dialect::OpenAi;
        let (settings, others) = body::with_others(text, &|key| dialect.reads(key))?;
        Ok(Self { settings: dialect.read_value(settings)?, others })
    }

    /// Removes the value of a key that is no setting, and any warning that the key is unknown.
    pub fn take(&mut self, key: &str) -> Option<Box<RawValue>> {
        let at = self.others.iter().position(|(own, _)| own == key)?;
        self.settings
            .warnings
            .retain(|warning| !matches!(warning, Warning::UnknownKey(own) if own == key));
        Some(self.others.remove(at).1)
    }

    /// Whether the body has `echo`.
    pub fn echoes(&self) -> bool {
        self.settings.deferred.echoes
    }

    /// Whether the body has `echo` and asks for no tokens. The settings then ask for one, as their limit cannot be 0.
    pub fn only_echoes(&self) -> bool {
        self.settings.only_echoes
    }

    /// The keys under which the body has given its parameters.
    pub fn spellings(&self) -> &Spellings {
        &self.settings.spellings
    }
}
