//! Where a call's rows are: all here, or spread over ranks.

use sampling_ops::backend::{Drawn, Job, Outcome, Rows};

use super::{Results, Sampler, Task};
use crate::{Error, RowError};

pub(crate) trait RowReader {
    fn count(&self) -> usize;

    /// As [`Sampler::draw`].
    fn draw(
        &mut self,
        tasks: &[Task<'_>],
        scoring: &[Job<'_>],
    ) -> Result<(Results<Drawn>, Vec<Outcome>), Error>;

    /// The last word before a call changes anything. `results` has each row's tokens or its error,
    /// and is not made unless it is needed. The answer is the rows that must fail after all.
    fn settle(
        &mut self,
        _results: &dyn Fn() -> Results<Vec<u32>>,
    ) -> Result<Vec<(usize, RowError)>, Error> {
        Ok(Vec::new())
    }
}

pub(crate) struct WholeRows<'a>(pub(crate) &'a Sampler, pub(crate) Rows<'a>);

impl RowReader for WholeRows<'_> {
    fn count(&self) -> usize {
        self.1.count()
    }

    fn draw(
        &mut self,
        tasks: &[Task<'_>],
        scoring: &[Job<'_>],
    ) -> Result<(Results<Drawn>, Vec<Outcome>), Error> {
        self.0.draw(&self.1, tasks, scoring)
    }
}

/// `results`, with the failures that other ranks have met.
pub(crate) fn settled<T>(
    reader: &mut dyn RowReader,
    mut results: Results<T>,
    tokens: fn(&T) -> Vec<u32>,
) -> Result<Results<T>, Error> {
    let summary = || {
        results.iter().map(|result| result.as_ref().map(tokens).map_err(RowError::clone)).collect()
    };
    for (row, error) in reader.settle(&summary)? {
        results[row] = Err(error);
    }
    Ok(results)
}
