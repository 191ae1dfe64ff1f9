//! The names that `order` can list.

use std::fmt;
use std::str::FromStr;

use crate::ParamsError;

macro_rules! stages {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A step between the masks and the draw.
        ///
        /// A stage runs only when a parameter turns it on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Stage {
            $($(#[$doc])* $variant,)*
        }

        impl Stage {
            /// Every stage, in the order that applies when `order` is not set.
            pub const DEFAULT_ORDER: &'static [Self] = &[$(Self::$variant),*];

            /// The name used in settings files.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

stages! {
    /// Repetition, frequency and presence penalties.
    Penalties = "penalties",
    /// The "don't repeat yourself" penalty.
    Dry = "dry",
    /// Temperature, fixed or dynamic, which is greedy decoding near zero.
    Temperature = "temperature",
    /// Top-nσ.
    TopNSigma = "top_n_sigma",
    /// Top-h.
    TopH = "top_h",
    /// Top-k.
    TopK = "top_k",
    /// Top-p, or nucleus sampling.
    TopP = "top_p",
    /// Top-a.
    TopA = "top_a",
    /// Min-p.
    MinP = "min_p",
    /// Tail-free sampling.
    Tfs = "tfs",
    /// The η cutoff.
    EtaCutoff = "eta_cutoff",
    /// The ε cutoff.
    EpsilonCutoff = "epsilon_cutoff",
    /// Locally typical sampling.
    TypicalP = "typical_p",
    /// Quadratic and cubic smoothing.
    Smoothing = "smoothing",
    /// "Exclude top choices".
    Xtc = "xtc",
}

impl Stage {
    /// Whether it runs even where nothing is drawn.
    pub(crate) fn is_penalty(self) -> bool {
        matches!(self, Self::Penalties | Self::Dry)
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Stage {
    type Err = ParamsError;

    fn from_str(name: &str) -> Result<Self, ParamsError> {
        let stages = Self::DEFAULT_ORDER.iter().copied();
        stages.clone().find(|stage| stage.name() == name).ok_or_else(|| {
            let names: Vec<&str> = stages.map(Self::name).collect();
            let expected = format!("one of {}", names.join(", "));
            ParamsError::invalid("a stage in order", format!("{name:?}"), expected)
        })
    }
}
