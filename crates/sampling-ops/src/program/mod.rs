//! What a back end is given, what it runs, and what it answers.
//!
//! The engine describes each token to draw as a [`Job`]. [`stages`] says which primitive [`Op`] each
//! stage is, [`effect`] has the primitives of the other settings, and [`flow`] strings them all into the job's
//! whole program. The CPU, GPU and sharded back ends run primitives, and know no setting by name.
//!
//! The public filters run the same primitives, and [`filter`] has what their calls add to those.

mod effect;
pub(crate) mod filter;
mod flow;
mod job;
mod kept_row;
pub(crate) mod op;
mod outcome;
pub(crate) mod record;
mod split;
pub(crate) mod stages;
pub(crate) mod survey;

use crate::{Error, Logits};
pub use effect::{Effect, Phase, Primitive};
pub use job::{
    Choice, CustomStage, Goal, Job, Listing, Masks, SecondRow, TokenCount, TokenSets, Trial, View,
    Wants, Weighted, is_allowed,
};
pub use kept_row::KeptRow;
pub use outcome::{
    Drawn, Excess, Normalizer, Outcome, RowFault, Scores, Standing, Submitted, Token, by_rank,
};
pub use split::{Few, split};

/// A way of running jobs.
pub trait Backend {
    /// Whether it runs this kind of primitive. The router gives it no job that has another.
    fn supports(&self, primitive: Primitive) -> bool;

    /// Each job's outcome. `logits` have been checked, and `jobs` is not empty.
    ///
    /// # Errors
    ///
    /// The device fails.
    fn run(&self, logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal)
    -> Result<Few<Outcome>, Error>;
}
