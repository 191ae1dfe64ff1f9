//! The one way from logits to results, which every public call takes.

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
    /// What the call has computed so far, if the logits are a head's.
    pub(super) computed_rows: ComputedRows,
    pub(super) edits: &'a [RowEdits<'a>],
    /// The other ranks of a sharded call.
    pub(super) wire: Option<&'a mut Wire<'w>>,
}

/// The results of one owner's tasks.
pub(super) type OwnDraws<'a> = std::iter::Take<&'a mut <Draws as IntoIterator>::IntoIter>;

/// What is about to happen to a sequence or a group.
pub(super) trait Decision {
    /// The tokens in it, which the ranks of a sharded call must agree on.
    fn tokens(&self) -> Vec<u32>;
}

/// Why there is no decision.
pub(super) enum Failure {
    Row(RowError),
    Call(Error),
}

impl From<RowError> for Failure {
    fn from(error: RowError) -> Self {
        Self::Row(error)
    }
}

impl<'a, 'w> Call<'a, 'w> {
    /// `logits` have been checked.
    #[inline]
    pub(super) fn new(
        sampler: &'a Sampler,
        logits: Logits<'a>,
        edits: &'a [RowEdits<'a>],
        wire: Option<&'a mut Wire<'w>>,
    ) -> Self {
        Self { sampler, logits, computed_rows: ComputedRows::default(), edits, wire }
    }

    /// The logits, in the form that has a head compute each row only once in this call.
    #[inline]
    pub(super) fn logits(&self) -> Logits<'_> {
        self.logits.kept_in(&self.computed_rows)
    }

    /// Prepares, executes and commits, and gives a result for each owner: a sequence, or a group.
    ///
    /// `ask` adds an owner's tasks, and `decide` works out what their results mean for it. Only `commit`
    /// changes anything, and by then nothing can fail the call.
    #[inline]
    pub(super) fn run<O, D: Decision, R>(
        &mut self,
        goal: Goal,
        owners: Few<O>,
        ask: impl for<'t> Fn(&'t O, &mut Few<Task<'t>>) -> Result<(), RowError>,
        decide: impl Fn(&O, &mut OwnDraws<'_>, &mut Self) -> Result<D, Failure>,
        mut commit: impl FnMut(O, Result<D, RowError>) -> R,
    ) -> Result<Vec<R>, Error> {
        let decisions = self.decide(goal, &owners, ask, decide)?;
        let mut results = Vec::with_capacity(owners.len());
        for (owner, decision) in owners.into_iter().zip(decisions) {
            results.push(commit(owner, decision));
        }
        Ok(results)
    }

    /// All of [`run`](Self::run) but the commit.
    #[inline(always)]
    pub(super) fn decide<O, D: Decision>(
        &mut self,
        goal: Goal,
        owners: &[O],
        ask: impl for<'t> Fn(&'t O, &mut Few<Task<'t>>) -> Result<(), RowError>,
        decide: impl Fn(&O, &mut OwnDraws<'_>, &mut Self) -> Result<D, Failure>,
    ) -> Result<Few<Result<D, RowError>>, Error> {
        let (tasks, counts) = tasks_of(owners, ask);
        let (mut draws, mut decisions) = (self.draw(goal, &tasks)?.into_iter(), Few::new());
        for (owner, count) in owners.iter().zip(counts) {
            let own = &mut draws.by_ref().take(*count.as_ref().unwrap_or(&0));
            let decision = count.map_err(Failure::Row).and_then(|_| decide(owner, own, self));
            own.for_each(drop);
            decisions.push(match decision {
                Ok(decision) => Ok(decision),
                Err(Failure::Row(error)) => Err(error),
                Err(Failure::Call(error)) => return Err(error),
            });
        }
        if let Some(wire) = &mut self.wire {
            agreement::on_tokens(wire, &mut decisions, D::tokens)?;
        }
        Ok(decisions)
    }

    /// Numbers the owners of a call that has a row of logits for each.
    pub(super) fn one_row_each<O>(
        &self,
        owners: impl IntoIterator<Item = O>,
    ) -> Result<Few<(usize, O)>, Error> {
        let mut numbered = Few::new();
        owners.into_iter().for_each(|owner| numbered.push((numbered.len(), owner)));
        Error::check_row_count(self.logits.rows(), numbered.len())?;
        RowEdits::check_count(self.edits, numbered.len()).map(|()| numbered)
    }
}

/// How many tasks each owner has, or why it has none.
pub(super) type TaskCounts = Few<Result<usize, RowError>>;

/// Every owner's tasks, one after the other.
#[inline(always)]
pub(super) fn tasks_of<'t, O>(
    owners: &'t [O],
    ask: impl Fn(&'t O, &mut Few<Task<'t>>) -> Result<(), RowError>,
) -> (Few<Task<'t>>, TaskCounts) {
    let (mut tasks, mut counts) = (Few::with_capacity(owners.len()), Few::new());
    for owner in owners {
        let before = tasks.len();
        let asked = ask(owner, &mut tasks).inspect_err(|_| tasks.truncate(before));
        counts.push(asked.map(|()| tasks.len() - before));
    }
    (tasks, counts)
}

/// The decision of an owner with one task at most, and no more to work out.
pub(super) fn as_drawn<O>(
    _: &O,
    draws: &mut OwnDraws<'_>,
    _: &mut Call<'_, '_>,
) -> Result<Drawn, Failure> {
    Ok(draws.next().transpose()?.unwrap_or_default())
}

impl Decision for Drawn {
    fn tokens(&self) -> Vec<u32> {
        vec![self.token]
    }
}
