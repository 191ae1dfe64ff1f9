//! Drawing the tokens of drafts, for [speculative decoding](crate::speculation).

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal};

use super::Sampler;
use super::call::{Call, only_draw};
use crate::sequence::Task;
use crate::speculation::Drafter;
use crate::{Error, Logits, RowError, Sample, filters};

/// A drafter that is about to draw a token.
struct DraftingRow<'a> {
    /// The drafter's row of the logits.
    row: usize,
    drafter: &'a mut Drafter,
    /// The distribution that the token will be drawn from, if the drafter keeps those.
    probabilities: Option<Tensor>,
    /// Why that distribution could not be computed. The drafter then draws nothing.
    error: Option<RowError>,
}

impl Sampler {
    /// Adds a token to each drafter's draft. `logits` has a row of the draft model's for each drafter.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no drafter has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each drafter.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, whose drafter keeps the tokens that it has.
    pub fn draft<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        drafters: impl IntoIterator<Item = &'a mut Drafter>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let mut call = self.call(logits.into(), &[])?;
        let drafters = call.one_row_each(drafters)?;
        // A job gives either a whole row or a token, so the distributions and the tokens take a run each.
        let rows = call.draft_distributions(drafters)?;
        call.draft_tokens(rows)
    }
}

impl Call<'_, '_> {
    /// Computes the next distribution of each drafter that keeps its probabilities. Each drafter comes paired with its
    /// row of the logits.
    fn draft_distributions<'d>(
        &mut self,
        drafters: Few<(usize, &'d mut Drafter)>,
    ) -> Result<Few<DraftingRow<'d>>, Error> {
        let rows = self.run(
            Goal::Row,
            drafters,
            |(row, drafter), tasks| {
                if drafter.keeps_probabilities() {
                    tasks.push(Task::own_row(*row, drafter.sequence()));
                }
                Ok(())
            },
            |_, draws, _| Ok(only_draw(draws)?),
            |(row, drafter), drawn| {
                let mut probabilities = None;
                if let Ok(drawn) = &drawn
                    && let Some(filtered) = &drawn.row
                {
                    probabilities = Some(filters::plain::probabilities(filtered)?);
                }
                Ok(DraftingRow { row, drafter, probabilities, error: drawn.err() })
            },
        )?;
        rows.into_iter().collect()
    }

    /// Draws a token for each drafter, and adds it to the draft with its distribution.
    fn draft_tokens(
        &mut self,
        rows: Few<DraftingRow<'_>>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        self.run(
            Goal::Token,
            rows,
            |drafting, tasks| {
                if let Some(error) = &drafting.error {
                    return Err(error.clone());
                }
                tasks.push(Task::own_row(drafting.row, drafting.drafter.sequence()));
                Ok(())
            },
            |drafting, draws, _| Ok(drafting.drafter.sequence().sample_of(only_draw(draws)?)?),
            |drafting, sample| {
                if let Ok(sample) = &sample {
                    drafting.drafter.add(sample, drafting.probabilities);
                }
                sample
            },
        )
    }
}
