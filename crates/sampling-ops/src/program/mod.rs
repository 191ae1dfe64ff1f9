//! What a back end is given, what it runs, and what it answers.
//!
//! The engine describes each token to draw as a [`Job`]. [`stages`] says which primitive [`Op`] each
//! stage is, and [`flow`] strings those into the job's whole program. The CPU, GPU and sharded back
//! ends run primitives, and know no stage by name.

mod flow;
mod job;
pub(crate) mod op;
mod outcome;
pub(crate) mod record;
mod split;
mod stages;
pub(crate) mod survey;

use crate::{Error, Logits};
pub use job::{
    Choice, CustomStage, Goal, Job, Listing, Masks, TokenCount, TokenSets, Trial, View, Wants,
    is_allowed,
};
pub use outcome::{
    Drawn, Normalizer, Outcome, RowFault, Scores, Standing, Submitted, Token, by_rank,
};
pub use split::{Few, split};

/// A way of running jobs.
pub trait Backend {
    /// Each job's outcome. `logits` have been checked, and `jobs` is not empty.
    ///
    /// # Errors
    ///
    /// The device fails.
    fn run(&self, logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal)
    -> Result<Few<Outcome>, Error>;
}
