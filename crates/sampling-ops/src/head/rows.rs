//! The rows of a head's logits in one call of a sampler, each computed once.
//!
//! A call can read a row several times: to draw, and again to score the token, to weigh a draft, or on another back
//! end. Reading the weights is most of a step's cost, so what one reading has found is kept for the next.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use candle_core::{Result, Tensor};

use super::{Bounds, Head};
use crate::device::stack_rows;
use crate::threads::lock;

/// What a call has computed of each row of a head's logits so far, by the row's index.
#[derive(Default)]
pub struct ComputedRows(Mutex<BTreeMap<usize, Computed>>);

enum Computed {
    /// A bound on every logit, which is the logit itself where that has been computed.
    Bounded(Bounds),
    /// A `[columns]` view of a product.
    Whole(Tensor),
}

/// A head, and the hidden states that it turns into rows of logits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadRows<'a> {
    pub(crate) head: &'a Head,
    pub(crate) hidden: &'a Tensor,
    /// Where the call keeps its rows. Without it, each reading computes its rows anew.
    pub(crate) computed: Option<&'a ComputedRows>,
}

impl HeadRows<'_> {
    /// The first `columns` logits of at least one row, as a matrix. One product gives all the rows that are new.
    pub(crate) fn whole(self, rows: &[usize], columns: usize) -> Result<Tensor> {
        let own = ComputedRows::default();
        let mut computed = lock(&self.computed.unwrap_or(&own).0);

        let mut missing = rows.to_vec();
        missing.retain(|row| !matches!(computed.get(row), Some(Computed::Whole(_))));
        missing.sort_unstable();
        missing.dedup();
        if !missing.is_empty() {
            let product = self.head.product(self.hidden, &missing, columns)?;
            for (index, &row) in missing.iter().enumerate() {
                if computed.insert(row, Computed::Whole(product.get(index)?)).is_none() {
                    self.head.count_rows(1);
                }
            }
            if missing == rows {
                return Ok(product);
            }
        }

        let whole_row = |row: &usize| match &computed[row] {
            Computed::Whole(logits) => logits.clone(),
            Computed::Bounded(_) => unreachable!("every missing row has just been computed"),
        };
        stack_rows(&rows.iter().map(whole_row).collect::<Vec<_>>())
    }

    /// Whether any of these rows has been computed whole.
    pub(crate) fn has_any_whole(self, rows: &[usize]) -> bool {
        self.computed.is_some_and(|computed| {
            let computed = lock(&computed.0);
            rows.iter().any(|row| matches!(computed.get(row), Some(Computed::Whole(_))))
        })
    }

    /// The bounds of distinct rows that are not [whole](Self::has_any_whole), given their hidden states. A state
    /// that is too large or not finite has none. Give them back with [`keep_bounds`](Self::keep_bounds).
    pub(crate) fn take_bounds(
        self,
        rows: &[usize],
        states: &[Vec<f32>],
        columns: usize,
    ) -> Vec<Option<Bounds>> {
        let take = |row: &usize| match lock(&self.computed?.0).remove(row) {
            Some(Computed::Bounded(bounds)) => Some(bounds),
            _ => None,
        };
        let mut bounds: Vec<Option<Bounds>> = rows.iter().map(take).collect();

        let new: Vec<usize> = (0..rows.len()).filter(|&index| bounds[index].is_none()).collect();
        if !new.is_empty() {
            let new_states: Vec<&[f32]> = new.iter().map(|&index| &states[index][..]).collect();
            for (index, found) in new.into_iter().zip(self.head.bounds(&new_states, columns)) {
                self.head.count_rows(usize::from(found.is_some()));
                bounds[index] = found;
            }
        }
        bounds
    }

    /// Keeps a row's bounds, with the logits that have been computed since they were taken.
    pub(crate) fn keep_bounds(self, row: usize, bounds: Bounds) {
        if let Some(computed) = self.computed {
            lock(&computed.0).insert(row, Computed::Bounded(bounds));
        }
    }
}

impl fmt::Debug for ComputedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ComputedRows").finish_non_exhaustive()
    }
}
