//! Counting what it costs to compile one grammar.
//!
//! Every stage of compiling draws on the same allowance, and does so before the work that it pays for. The unit is a
//! *step*: about one byte that is held until compiling ends, or a few nanoseconds of work that holds nothing.

use std::cell::Cell;
use std::rc::Rc;

/// About the memory that a JSON document takes for each byte of its text, once it is parsed.
pub(super) const STEPS_PER_JSON_BYTE: usize = 30;

/// The steps that one grammar may still take to compile. A clone draws on the same steps.
#[derive(Clone)]
pub(super) struct Allowance {
    limit: usize,
    spent: Rc<Cell<usize>>,
}

impl Allowance {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, spent: Rc::default() }
    }

    /// The steps that have been taken.
    pub(super) fn spent(&self) -> usize {
        self.spent.get()
    }

    /// The steps that can still be taken.
    pub(super) fn left(&self) -> usize {
        self.limit.saturating_sub(self.spent())
    }

    /// Takes `steps`, and fails if that is more than there were.
    pub(super) fn spend(&self, steps: usize) -> Result<(), String> {
        self.record(steps);
        self.check_room_for(0)
    }

    /// Takes `steps` for work that is too small to need a check of its own. The next check reports any excess.
    pub(super) fn record(&self, steps: usize) {
        self.spent.set(self.spent().saturating_add(steps));
    }

    /// Fails unless `steps` are left, but does not take them. This suits memory that is soon freed again.
    pub(super) fn check_room_for(&self, steps: usize) -> Result<(), String> {
        if self.spent().saturating_add(steps) > self.limit { Err(self.refusal()) } else { Ok(()) }
    }

    /// The error for a grammar that needs more than this allowance.
    pub(super) fn refusal(&self) -> String {
        format!("it is too large: compiling it takes more than the limit of {} steps", self.limit)
    }
}
