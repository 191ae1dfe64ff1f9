//! The wording of warnings.
//!
//! People often do not know which dialect their file is in, so the message about an unknown key
//! names the dialects that have that key.

use std::fmt;

use super::Dialect;
use crate::Warning;

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownKey(key) => {
                write!(f, "{key} is not a known key and has no effect{}", other_dialects(key))
            }
            Self::LaterVersion { key, dialect } => {
                write!(f, "{key} is from a later version of the engine, which the {dialect} dialect follows")
            }
            Self::Unsupported(key) => write!(f, "{key} is not supported and has no effect"),
            Self::LeftOutOfOrder(stage) => {
                write!(f, "{stage} is set but does not run, as order leaves it out")
            }
            Self::NeedsDoSample(key) => {
                write!(f, "{key} has no effect: without do_sample, decoding is greedy")
            }
            Self::NoEffect { key, reason } => write!(f, "{key} has no effect: {reason}"),
            Self::AdaptiveWithoutTruncation => f.write_str(
                "adaptive_target draws from the far tail, as no truncation runs before it; add min_p",
            ),
            Self::BreakersNeedVocabulary => f.write_str(
                "dry_sequence_breakers are left out, as the sampler has no vocabulary",
            ),
        }
    }
}

/// Returns the end of a message about an unknown key, which names the dialects that have the key.
/// It is empty if none has.
pub(super) fn other_dialects(key: &str) -> String {
    let knowing = Dialect::ALL.into_iter().filter(|dialect| dialect.keys().used.contains(&key));
    let names: Vec<&str> = knowing.map(Dialect::name).collect();
    match names[..] {
        [] => String::new(),
        [only] => format!("; the {only} dialect has it"),
        [ref others @ .., last] => {
            format!("; the {} and {last} dialects have it", others.join(", "))
        }
    }
}
