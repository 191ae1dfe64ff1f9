//! Other engines' spellings and defaults, mapped to the native parameters.

mod advice;
mod aphrodite;
mod bias;
mod defaults;
mod deferred;
mod formats;
mod hf;
mod kobold;
pub(crate) mod layer;
mod llama_cpp;
mod lmstudio;
mod ollama;
mod openai;
mod outputs;
mod parse;
mod priority;
mod reader;
pub(crate) mod request_body;
pub(crate) mod spellings;
mod textgen;
mod tools;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use crate::document::value::Value;
use crate::params::native;
use crate::{Format, Layer, ParamsError, SamplingParams, document, require};
use layer::KnownKeys;

/// The engine whose names, defaults and stage order a settings document uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// The fields of [`SamplingParams`]. Unknown keys are refused.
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
    /// A request to KoboldCpp, or SillyTavern's preset for it.
    Kobold,
    /// A preset of LM Studio, in either of its formats.
    LmStudio,
    /// A request to aphrodite-engine 0.6.
    Aphrodite06,
}

impl Dialect {
    /// Every dialect, in the order of declaration, which [`keys`](Self::keys) relies on.
    const ALL: [Self; 10] = [
        Self::Native,
        Self::Hf,
        Self::OpenAi,
        Self::Aphrodite,
        Self::LlamaCpp,
        Self::Ollama,
        Self::Textgen,
        Self::Kobold,
        Self::LmStudio,
        Self::Aphrodite06,
    ];

    /// Returns the dialect's name, which [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Hf => "hf",
            Self::OpenAi => "openai",
            Self::Aphrodite => "aphrodite",
            Self::LlamaCpp => "llama.cpp",
            Self::Ollama => "ollama",
            Self::Textgen => "textgen",
            Self::Kobold => "kobold",
            Self::LmStudio => "lmstudio",
            Self::Aphrodite06 => "aphrodite-0.6",
        }
    }

    /// Reads a document in this dialect. If `format` is `None`, the document's first line decides
    /// it.
    fn read(self, text: &str, format: Option<Format>) -> Result<Layer, ParamsError> {
        let text = &document::content(text)?;
        let format = format.unwrap_or_else(|| Format::of(text));
        let fits = format != Format::Modelfile || self == Self::Ollama;
        require!(fits, "dialect", self, "ollama for a Modelfile");
        self.read_value(format.read(text)?)
    }

    /// Returns whether the value under `key` makes a difference, either to the parameters or to the
    /// warnings.
    fn reads(self, key: &str) -> bool {
        self.keys().used.contains(&key) || self.keys().warned.contains(&key)
    }

    /// Returns the keys that this dialect knows.
    fn keys(self) -> &'static KnownKeys {
        // A dialect's reader looks for every key that it knows, whatever the document has, so
        // reading an empty document lists them all.
        static KEYS: LazyLock<[KnownKeys; Dialect::ALL.len()]> = LazyLock::new(|| {
            Dialect::ALL.map(|dialect| match dialect {
                Dialect::Native => {
                    KnownKeys { used: SamplingParams::NAMES.to_vec(), warned: Vec::new() }
                }
                _ => dialect.read_value(Value::Null).unwrap_or_default().keys,
            })
        });
        &KEYS[self as usize]
    }

    /// Translates a parsed document into a layer, and runs the checks that need no other layer.
    fn read_value(self, document: Value) -> Result<Layer, ParamsError> {
        let settings = document.into_settings()?;
        let layer = match self {
            Self::Native => native::read(&settings).map(Layer::from).map_err(|mut error| {
                if let ParamsError::UnknownKey { key, advice, .. } = &mut error {
                    *advice = advice::other_dialects(key);
                }
                error
            }),
            Self::Hf => hf::read(settings),
            Self::OpenAi => openai::read(settings),
            Self::Aphrodite => aphrodite::read(settings),
            Self::LlamaCpp => llama_cpp::read(settings),
            Self::Ollama => ollama::read(settings),
            Self::Textgen => textgen::read(settings),
            Self::Kobold => kobold::read(settings),
            Self::LmStudio => lmstudio::read(settings),
            Self::Aphrodite06 => aphrodite::read_0_6(settings),
        }?;
        layer.stated.validate_each()?;
        Ok(Layer { dialect: self, ..layer })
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
