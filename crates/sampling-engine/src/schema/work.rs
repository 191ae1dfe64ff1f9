//! The limit on the work of reading schemas.
//!
//! A unit of work stands for about ten bytes that are held, or for a few dozen simple steps. Each step of the reading
//! is paid for before it is taken.

use serde_json::Value;

/// The work that any document allows, however short it is.
const BASE_WORK: usize = 200_000;
/// The further work that each byte of a document allows.
const WORK_PER_BYTE: usize = 8;
/// The further work on searches that each byte allows. It is less, because a search is slow and can be done without.
const SEARCH_WORK_PER_BYTE: usize = 2;

/// This many comparisons count as one unit of work. Each is quick, and a `oneOf` of constants with titles can have a
/// thousand options.
pub(super) const COMPARISONS_PER_WORK: usize = 16;

/// The error for a document that is past its [`WorkLimit`].
pub(super) const TOO_COMPLEX: &str =
    "its alternatives, references and patterns multiply past the limit on work";

/// The work that reading may still take. Nested `anyOf`s multiply, so a short document could otherwise take for ever.
pub(crate) struct WorkLimit {
    left: usize,
    /// The work that is left for asking whether a text exists. Without it, the answer is that one may.
    #[cfg_attr(not(feature = "guided"), allow(dead_code))]
    pub(super) left_for_searches: usize,
}

impl WorkLimit {
    /// The limit for documents of this many bytes in all. It is several times what ordinary ones take.
    pub(crate) fn for_bytes(bytes: usize) -> Self {
        Self {
            left: BASE_WORK + WORK_PER_BYTE * bytes,
            left_for_searches: BASE_WORK + SEARCH_WORK_PER_BYTE * bytes,
        }
    }

    pub(super) fn spend(&mut self, work: usize) -> Result<(), &'static str> {
        let left = self.left.checked_sub(work);
        self.left = left.unwrap_or(0);
        left.map(drop).ok_or(TOO_COMPLEX)
    }

    /// The number of comparisons that the remaining work would pay for. One more is past the limit.
    pub(super) fn comparisons_left(&self) -> usize {
        (self.left + 1) * COMPARISONS_PER_WORK - 1
    }
}

/// The work of copying a value.
pub(super) fn copying_work(value: &Value) -> usize {
    const VALUE_WORK: usize = 8;
    VALUE_WORK
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(copying_work).sum(),
            Value::Object(members) => members
                .iter()
                .map(|(key, member)| 2 * VALUE_WORK + key.len() + copying_work(member))
                .sum(),
            _ => 0,
        }
}
