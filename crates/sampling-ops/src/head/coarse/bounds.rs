//! What is known of one row's logits, and the reuse of its buffers.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use super::state::RoundedState;

/// The most buffers that a thread keeps for reuse.
const MOST_SPARE: usize = 48;

thread_local! {
    /// The vectors of dropped buffers. They are reused because a fresh one of a row's size would
    /// take longer to fault in than to fill.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// How closely a token's bound follows its logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tightness {
    /// The bound is from the high plane alone.
    Loose,
    /// The bound is from both planes.
    Tight,
    /// The bound is the logit itself.
    Exact,
}

/// An upper bound on each logit of one row.
pub(crate) struct Bounds {
    /// The bounds by token, padded with −∞ to a whole number of blocks.
    pub(crate) upper: RowBuffer,
    /// How closely each token's bound follows its logit.
    pub(crate) tightness: Vec<Tightness>,
    /// The bits of each token's integer product with the high plane, to which the low plane's is added later. It is
    /// empty for a head that has no low plane.
    pub(super) products: RowBuffer,
    pub(super) state: RoundedState,
}

/// A float for each token of a row. Dropping it keeps its memory for this thread's next one.
pub(crate) struct RowBuffer(Vec<f32>);

impl RowBuffer {
    /// Returns a buffer of length `len`. It holds leftovers, so the caller must write every value.
    pub(crate) fn reused(len: usize) -> Self {
        let mut buffer =
            if len == 0 { Vec::new() } else { SPARE.with_borrow_mut(Vec::pop).unwrap_or_default() };
        buffer.resize(len, 0.0);
        Self(buffer)
    }
}

impl Deref for RowBuffer {
    type Target = Vec<f32>;

    fn deref(&self) -> &Vec<f32> {
        &self.0
    }
}

impl DerefMut for RowBuffer {
    fn deref_mut(&mut self) -> &mut Vec<f32> {
        &mut self.0
    }
}

impl Drop for RowBuffer {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| {
            if !self.0.is_empty() && spare.len() < MOST_SPARE {
                spare.push(std::mem::take(&mut self.0));
            }
        });
    }
}
