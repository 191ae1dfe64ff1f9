//! The way from logits to results that all the public calls share.
//!
//! A call is made for a list of *owners*, each of which is a sequence, a group, a drafter or the check of a draft. The
//! owners are asked for their tasks, all the tasks run together, and each owner's results become its *decision*. Only
//! then are the decisions committed, so a call that fails has changed nothing.
//!
//! Only [`Call::sample`] has a shorter way besides, for a single sequence that [can draw alone](Call::can_draw_alone).

use candle_core::Tensor;
use sampling_ops::backend::{ComputedRows, Drawn, Few, Goal, Wire};

use super::Sampler;
use crate::sequence::{Draws, Task};
use crate::sharded::agreement;
use crate::{Error, Logits, RowEdits, RowError};

/// One public call's logits and edits.
pub(super) struct Call<'a, 'w> {
    pub(super) sampler: &'a Sampler,
    /// The caller's logits, which have been checked. Those of a sharded call are this rank's columns. To read their
    /// values, use [`logits()`](Self::logits).
    pub(super) logits: Logits<'a>,
    /// The rows that the call has computed so far, if the logits are a head's.
    pub(super) computed_rows: ComputedRows,
    /// The caller's edits. It is empty if the caller has none.
    pub(super) edits: &'a [RowEdits<'a>],
    /// The connection to the other ranks. `None` unless the call is sharded.
    pub(super) wire: Option<&'a mut Wire<'w>>,
    /// The caller's tensor for the tokens of a call that is submitted, if it has given one.
    pub(super) tensor_for_tokens: Option<&'a Tensor>,
}

/// The results of one owner's tasks, in the order in which it asked for them.
pub(super) type OwnDraws<'a> = std::iter::Take<&'a mut <Draws as IntoIterator>::IntoIter>;

/// What the results of its tasks mean for an owner, before that is committed.
pub(super) trait Decision {
    /// The tokens in the decision, which the ranks of a sharded call must agree on.
    fn tokens(&self) -> Vec<u32>;
}

/// Why an owner has no decision.
pub(super) enum DecisionError {
    /// This owner alone has failed.
    Row(RowError),
    /// The whole call has failed, while it ran further tasks for this owner.
    Call(Error),
}

impl From<RowError> for DecisionError {
    fn from(error: RowError) -> Self {
        Self::Row(error)
    }
}

impl<'a, 'w> Call<'a, 'w> {
    /// Starts a call on `logits` that have already been [checked](Logits::checked).
    #[inline]
    pub(super) fn new(
        sampler: &'a Sampler,
        logits: Logits<'a>,
        edits: &'a [RowEdits<'a>],
        wire: Option<&'a mut Wire<'w>>,
    ) -> Self {
        Self {
            sampler,
            logits,
            computed_rows: ComputedRows::default(),
            edits,
            wire,
            tensor_for_tokens: None,
        }
    }

    /// The logits, in the form that has a head compute each row only once in this call.
    #[inline]
    pub(super) fn logits(&self) -> Logits<'_> {
        self.logits.kept_in(&self.computed_rows)
    }

    /// Runs the tasks of all the `owners`, commits their decisions, and gives a result for each owner.
    ///
    /// `ask` adds an owner's tasks, and `decide` works out what their results mean for it. Only `commit`
    /// changes anything, and by then nothing can fail the call.
    #[inline]
    pub(super) fn run<O, D: Decision, R>(
        &mut self,
        goal: Goal,
        owners: Few<O>,
        ask: impl for<'t> Fn(&'t O, &mut Few<Task<'t>>) -> Result<(), RowError>,
        decide: impl Fn(&O, &mut OwnDraws<'_>, &mut Self) -> Result<D, DecisionError>,
        mut commit: impl FnMut(O, Result<D, RowError>) -> R,
    ) -> Result<Vec<R>, Error> {
        let decisions = self.decide(goal, &owners, ask, decide)?;
        let mut results = Vec::with_capacity(owners.len());
        for (owner, decision) in owners.into_iter().zip(decisions) {
            results.push(commit(owner, decision));
        }
        Ok(results)
    }

    /// Runs the tasks of all the `owners`, and gives each owner's decision without committing it. In a sharded call,
    /// the ranks have agreed on the decisions.
    ///
    /// `ask` adds an owner's tasks, and `decide` works out what their results mean for it.
    #[inline(always)]
    pub(super) fn decide<O, D: Decision>(
        &mut self,
        goal: Goal,
        owners: &[O],
        ask: impl for<'t> Fn(&'t O, &mut Few<Task<'t>>) -> Result<(), RowError>,
        decide: impl Fn(&O, &mut OwnDraws<'_>, &mut Self) -> Result<D, DecisionError>,
    ) -> Result<Few<Result<D, RowError>>, Error> {
        let (tasks, counts) = tasks_of(owners, ask);
        let mut draws = self.draw(goal, &tasks)?.into_iter();
        let mut decisions = Few::new();
        for (owner, count) in owners.iter().zip(counts) {
            let decision = match count {
                Ok(count) => {
                    let mut own_draws = draws.by_ref().take(count);
                    let decision = decide(owner, &mut own_draws, self);
                    // `decide` can stop early, and the results that it leaves must not go to the next owner.
                    for _unread in own_draws {}
                    decision
                }
                Err(error) => Err(DecisionError::Row(error)),
            };
            decisions.push(match decision {
                Ok(decision) => Ok(decision),
                Err(DecisionError::Row(error)) => Err(error),
                Err(DecisionError::Call(error)) => return Err(error),
            });
        }
        if let Some(wire) = &mut self.wire {
            agreement::on_tokens(wire, &mut decisions, D::tokens)?;
        }
        Ok(decisions)
    }

    /// Pairs each owner with its row of the logits. It fails unless there is one row for each owner, and either no
    /// edits or one for each.
    pub(super) fn one_row_each<O>(
        &self,
        owners: impl IntoIterator<Item = O>,
    ) -> Result<Few<(usize, O)>, Error> {
        let mut numbered = Few::new();
        for (row, owner) in owners.into_iter().enumerate() {
            numbered.push((row, owner));
        }
        Error::check_row_count(self.logits.rows(), numbered.len())?;
        RowEdits::check_count(self.edits, numbered.len())?;
        Ok(numbered)
    }
}

/// For each owner, how many tasks it has, or the error that has left it with none.
pub(super) type TaskCounts = Few<Result<usize, RowError>>;

/// Asks each owner for its tasks. It returns all the tasks, one owner's after another's, and how many each owner has.
#[inline(always)]
pub(super) fn tasks_of<'t, O>(
    owners: &'t [O],
    ask: impl Fn(&'t O, &mut Few<Task<'t>>) -> Result<(), RowError>,
) -> (Few<Task<'t>>, TaskCounts) {
    let mut tasks = Few::with_capacity(owners.len());
    let mut counts = Few::new();
    for owner in owners {
        let before = tasks.len();
        let count = match ask(owner, &mut tasks) {
            Ok(()) => Ok(tasks.len() - before),
            Err(error) => {
                // The owner may have added some tasks before it failed.
                tasks.truncate(before);
                Err(error)
            }
        };
        counts.push(count);
    }
    (tasks, counts)
}

/// The result of an owner that has one task at most. An owner with no task gets an empty [`Drawn`].
pub(super) fn only_draw(
    draws: &mut impl Iterator<Item = Result<Drawn, RowError>>,
) -> Result<Drawn, RowError> {
    draws.next().unwrap_or_else(|| Ok(Drawn::default()))
}

impl Decision for Drawn {
    fn tokens(&self) -> Vec<u32> {
        vec![self.token]
    }
}
