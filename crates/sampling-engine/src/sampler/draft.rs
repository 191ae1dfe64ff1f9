//! Drawing the tokens of drafts, for [speculative decoding](crate::speculation).

use sampling_ops::backend::{Drawn, Few, Goal};

use super::Sampler;
use super::call::{Call, Decision, only_draw};
use crate::batch::draft_row::Form;
use crate::sequence::{Pick, Task};
use crate::speculation::Drafter;
use crate::{Error, Logits, RowError, Sample};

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
        let written = call.write_draft_rows(&drafters)?;
        let draws_keep_rows = call.draws_keep_rows();
        call.run(
            Goal::Token,
            drafters,
            |(row, drafter), tasks| {
                tasks.push(drawing_task(
                    Task::own_row(*row, drafter.sequence()),
                    drafter,
                    draws_keep_rows,
                ));
                Ok(())
            },
            |(row, drafter), draws, _| {
                let written = written.get(*row).cloned().transpose()?;
                Ok(DraftedToken::new(drafter, only_draw(draws)?, written)?)
            },
            |(_, drafter), token| Ok(token?.add_to(drafter)),
        )
    }
}

impl Call<'_, '_> {
    /// Whether a job that draws a token can also give the row that it draws from. If not, the rows take a run of their own.
    pub(super) fn draws_keep_rows(&self) -> bool {
        self.sampler.router.keeps_rows(&self.logits)
    }

    /// Writes out the next row of each drafter that keeps its probabilities. It gives a result for each drafter, or none
    /// at all if the draws can give those rows.
    fn write_draft_rows(
        &mut self,
        drafters: &[(usize, &mut Drafter)],
    ) -> Result<Few<Result<Drawn, RowError>>, Error> {
        if self.draws_keep_rows() {
            return Ok(Few::new());
        }
        self.decide(
            Goal::Row,
            drafters,
            |(row, drafter), tasks| {
                if drafter.keeps_probabilities() {
                    tasks.push(Task::own_row(*row, drafter.sequence()));
                }
                Ok(())
            },
            |_, draws, _| Ok(only_draw(draws)?),
        )
    }
}

/// Returns `task`, which draws a drafter's token, with a wish for its row if the drafter needs that and the draw can give it.
pub(super) fn drawing_task<'t>(
    task: Task<'t>,
    drafter: &Drafter,
    draws_keep_rows: bool,
) -> Task<'t> {
    if draws_keep_rows && drafter.keeps_probabilities() {
        Task { pick: Pick::DrawAndKeepRow, ..task }
    } else {
        task
    }
}

/// A drafter's next token, before it is added to the draft.
pub(super) struct DraftedToken {
    sample: Sample,
    /// The distribution that the token was drawn from, if the drafter keeps those.
    distribution: Option<Form>,
}

impl DraftedToken {
    /// Puts together what a drafter has `drawn`, and the row that was `written` for it by another run, if any was.
    pub(super) fn new(
        drafter: &Drafter,
        mut drawn: Drawn,
        written: Option<Drawn>,
    ) -> Result<Self, RowError> {
        let distribution = match drawn.kept_row.take() {
            Some(kept) => Some(Form::Kept(kept)),
            None => written.and_then(|written| written.row).map(Form::Logits),
        };
        // A drafter can have been told to keep its probabilities while its draw was on the device.
        if distribution.is_some() != drafter.keeps_probabilities() {
            return Err(RowError::StaleSample);
        }
        Ok(Self { sample: drafter.sequence().sample_of(drawn)?, distribution })
    }

    /// Adds the token to the draft of `drafter`, and returns its sample.
    pub(super) fn add_to(self, drafter: &mut Drafter) -> Sample {
        drafter.add(&self.sample, self.distribution);
        self.sample
    }
}

impl Decision for DraftedToken {
    fn tokens(&self) -> Vec<u32> {
        vec![self.sample.token]
    }
}
