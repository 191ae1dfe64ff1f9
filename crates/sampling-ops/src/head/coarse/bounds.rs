//! The bounds on one row's logits, and the reuse of their buffers.

use std::cell::RefCell;
use std::mem::take;

/// The most buffers that a thread keeps for reuse.
const MOST_SPARE: usize = 48;

thread_local! {
    /// The buffers of dropped bounds. They are reused because a fresh buffer of a row's size would
    /// take longer to fault in than to fill.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Bounds on one row of logits: token `id` has a logit from `lower[id]` to `upper[id]`.
///
/// Both vectors are padded with −∞ to a whole number of blocks.
pub(crate) struct Bounds {
    pub(crate) lower: Vec<f32>,
    pub(crate) upper: Vec<f32>,
}

impl Bounds {
    /// Returns bounds of length `len`, in spare buffers if this thread has any. The buffers hold
    /// leftovers, so the caller must write every value.
    pub(crate) fn reused(len: usize) -> Self {
        Self { lower: spare_buffer(len), upper: spare_buffer(len) }
    }
}

/// Takes one of this thread's spare buffers, or a new one, and gives it the length `len`.
fn spare_buffer(len: usize) -> Vec<f32> {
    let mut buffer = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    buffer.resize(len, 0.0);
    buffer
}

impl Drop for Bounds {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| {
            for buffer in [&mut self.lower, &mut self.upper] {
                if spare.len() < MOST_SPARE {
                    spare.push(take(buffer));
                }
            }
        });
    }
}
