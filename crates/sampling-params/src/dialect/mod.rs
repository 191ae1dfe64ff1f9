//! Other engines' spellings and defaults, mapped to the native parameters.

mod aphrodite;
mod bias;
pub(crate) mod deferred;
mod formats;
mod hf;
mod llama_cpp;
pub(crate) mod native;
mod ollama;
mod openai;
mod outputs;
mod reader;
mod textgen;

use std::fmt;
use std::str::FromStr;

use crate::document::{self, modelfile};
use crate::{Layer, ParamsError};

/// Whose names, defaults and stage order a settings document uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// The fields of [`SamplingParams`](crate::SamplingParams). Unknown keys are refused.
    #[default]
    Native,
    /// The `generation_config.json` of Hugging Face transformers.
    Hf,
    /// An OpenAI request, with vLLM's extensions and the native names.
    OpenAi,
    /// A request to aphrodite-engine's classic sampler.
    Aphrodite,
    /// A request to llama.cpp's server.
    LlamaCpp,
    /// An Ollama request or Modelfile.
    Ollama,
    /// A text-generation-webui or SillyTavern preset.
    Textgen,
}

impl Dialect {
    const ALL: [Self; 7] = [
        Self::Native,
        Self::Hf,
        Self::OpenAi,
        Self::Aphrodite,
        Self::LlamaCpp,
        Self::Ollama,
        Self::Textgen,
    ];

    /// The name that [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Hf => "hf",
            Self::OpenAi => "openai",
            Self::Aphrodite => "aphrodite",
            Self::LlamaCpp => "llama.cpp",
            Self::Ollama => "ollama",
            Self::Textgen => "textgen",
        }
    }

    pub(crate) fn read(self, text: &str) -> Result<Layer, ParamsError> {
        let text = &document::content(text)?;
        let document = match (modelfile::is_modelfile(text), self) {
            (false, _) => document::read(text)?,
            (true, Self::Ollama) => modelfile::read(text)?,
            (true, _) => {
                return Err(ParamsError::invalid("dialect", self, "ollama for a Modelfile"));
            }
        };
        let settings = document.into_settings()?;
        match self {
            Self::Native => native::read(&settings).map(Layer::from),
            Self::Hf => hf::read(settings),
            Self::OpenAi => openai::read(settings),
            Self::Aphrodite => aphrodite::read(settings),
            Self::LlamaCpp => llama_cpp::read(settings),
            Self::Ollama => ollama::read(settings),
            Self::Textgen => textgen::read(settings),
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Dialect {
    type Err = ParamsError;

    fn from_str(name: &str) -> Result<Self, ParamsError> {
        Self::ALL.into_iter().find(|dialect| dialect.name() == name).ok_or_else(|| {
            let expected = format!("one of {}", Self::ALL.map(Self::name).join(", "));
            ParamsError::invalid("dialect", format!("{name:?}"), expected)
        })
    }
}
