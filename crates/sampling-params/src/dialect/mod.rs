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
mod priority;
mod reader;
mod textgen;

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use crate::document::body;
use crate::document::value::Value;
use crate::params::native;
use crate::{Format, Layer, ParamsError, Parsed, SamplingParams, document, require};
use layer::Keys;

/// Whose names, defaults and stage order a settings document uses.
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
            Self::Kobold => "kobold",
            Self::LmStudio => "lmstudio",
            Self::Aphrodite06 => "aphrodite-0.6",
        }
    }

    fn read(self, text: &str, format: Option<Format>) -> Result<Layer, ParamsError> {
        let text = &document::content(text)?;
        let format = format.unwrap_or_else(|| Format::of(text));
        let fits = format != Format::Modelfile || self == Self::Ollama;
        require!(fits, "dialect", self, "ollama for a Modelfile");
        self.read_value(format.read(text)?)
    }

    /// Whether the value of this key makes a difference.
    fn reads(self, key: &str) -> bool {
        self.keys().used.contains(&key) || self.keys().warned.contains(&key)
    }

    fn keys(self) -> &'static Keys {
        // A reader looks for every key that it knows, whatever the document has.
        static KEYS: LazyLock<[Keys; Dialect::ALL.len()]> = LazyLock::new(|| {
            Dialect::ALL.map(|dialect| match dialect {
                Dialect::Native => {
                    Keys { used: SamplingParams::NAMES.to_vec(), warned: Vec::new() }
                }
                _ => dialect.read_value(Value::Null).unwrap_or_default().keys,
            })
        });
        &KEYS[self as usize]
    }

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
        layer.stated.validate_each().map(|()| Layer { dialect: self, ..layer })
    }
}

impl SamplingParams {
    /// Reads and validates a JSON, YAML or TOML document, or an Ollama Modelfile. Its first line
    /// shows which it is.
    ///
    /// `null` means "not set", `40.0` is an integer, and a byte order mark is ignored.
    /// To combine several documents, use [`Layer`].
    ///
    /// # Errors
    ///
    /// The document is malformed or past a limit, a key is unknown in the native dialect, or the
    /// values fail [`validate`](Self::validate).
    pub fn parse(text: &str, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::parse(text, dialect)?.resolve()
    }

    /// As [`parse`](Self::parse), for a document whose format is known, as that of a request's body is.
    ///
    /// ```
    /// # use sampling_params::{Dialect, Format, SamplingParams};
    /// assert!(SamplingParams::parse_as(r#"{"top_k": 5}"#, Dialect::OpenAi, Format::Json).is_ok());
    /// assert!(SamplingParams::parse_as("top_k: 5", Dialect::OpenAi, Format::Json).is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// As `parse`. A document in another format is malformed.
    pub fn parse_as(text: &str, dialect: Dialect, format: Format) -> Result<Parsed, ParamsError> {
        Layer::parse_as(text, dialect, format)?.resolve()
    }

    /// Reads the JSON body of a request. The values of keys that are not settings, such as a chat's
    /// `messages`, are skipped, and count towards no limit.
    ///
    /// ```
    /// # use sampling_params::{Dialect, SamplingParams};
    /// let body = serde_json::json!({"messages": [{"content": "a".repeat(20 << 20)}], "top_k": 5});
    /// let parsed = SamplingParams::parse_body(&body.to_string(), Dialect::OpenAi)?;
    /// assert_eq!(parsed, SamplingParams::from_body(&body, Dialect::OpenAi)?);
    /// # Ok::<(), sampling_params::ParamsError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`parse`](Self::parse). Only a JSON object with no comments is well-formed.
    pub fn parse_body(text: &str, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::parse_body(text, dialect)?.resolve()
    }

    /// As [`parse_body`](Self::parse_body), for a body that has been parsed already.
    ///
    /// # Errors
    ///
    /// As `parse_body`.
    pub fn from_body(body: &serde_json::Value, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::from_body(body, dialect)?.resolve()
    }
}

impl Layer {
    /// Reads a document, and leaves the dialect's defaults open.
    ///
    /// # Errors
    ///
    /// As [`SamplingParams::parse`], less the checks of values against each other.
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self, ParamsError> {
        dialect.read(text, None)
    }

    /// As [`parse`](Self::parse), for a document whose format is known.
    ///
    /// # Errors
    ///
    /// As `parse`. A document in another format is malformed.
    pub fn parse_as(text: &str, dialect: Dialect, format: Format) -> Result<Self, ParamsError> {
        dialect.read(text, Some(format))
    }

    /// As [`SamplingParams::parse_body`], and leaves the dialect's defaults open.
    ///
    /// # Errors
    ///
    /// As there, less the checks of values against each other.
    pub fn parse_body(text: &str, dialect: Dialect) -> Result<Self, ParamsError> {
        dialect.read_value(body::from_text(text, &|key| dialect.reads(key))?)
    }

    /// As [`parse_body`](Self::parse_body), for a body that has been parsed already.
    ///
    /// # Errors
    ///
    /// As `parse_body`.
    pub fn from_body(body: &serde_json::Value, dialect: Dialect) -> Result<Self, ParamsError> {
        dialect.read_value(body::from_value(body, &|key| dialect.reads(key))?)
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
