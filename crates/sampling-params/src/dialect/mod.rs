//! Other engines' spellings and defaults, mapped to the native parameters.

pub(crate) mod hf;
pub(crate) mod native;

use std::fmt;
use std::str::FromStr;

use crate::ParamsError;

/// Whose names, defaults and stage order a settings document uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// The fields of [`SamplingParams`](crate::SamplingParams). Unknown keys are refused.
    #[default]
    Native,
    /// The `generation_config.json` of Hugging Face transformers.
    Hf,
}

impl Dialect {
    const ALL: [Self; 2] = [Self::Native, Self::Hf];

    /// The name that [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Hf => "hf",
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
