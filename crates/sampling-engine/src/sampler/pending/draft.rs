//! Submitting the next token of each draft.

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal, Token};

use super::super::call::{Call, tasks_of};
use super::super::draft::{DraftedToken, drawing_task};
use super::{InFlight, PLACEHOLDER, Stamp};
use crate::sequence::{Moment, Task};
use crate::speculation::Drafter;
use crate::{Error, Logits, RowError, Sample, Sampler};

/// The next token of some drafts, queued on the logits' device. Dropping it discards those tokens.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::speculation::Drafter;
/// # use sampling_engine::{Sampler, SamplingParams};
/// # let sampler = Sampler::new(4);
/// # let table = Tensor::randn(0f32, 1.0, (4, 4), &Device::Cpu)?;
/// # let draft_model = |tokens: &Tensor| table.index_select(tokens, 0);
/// let sequence = sampler.sequence(&SamplingParams::default(), &[1])?;
/// let mut drafter = Drafter::new(&sequence).with_probabilities();
///
/// // The whole draft is queued before the host waits for any of it.
/// let mut tokens = Tensor::new(&[1u32], &Device::Cpu)?;
/// let mut queued = Vec::new();
/// for ahead in 0..3 {
///     let pending = sampler.submit_draft(&draft_model(&tokens)?, [&drafter], ahead)?;
///     tokens = pending.tokens().clone();
///     queued.push(pending);
/// }
/// for pending in queued {
///     pending.wait([&mut drafter])?.remove(0)?;
/// }
/// assert_eq!(drafter.sequence().output().len(), 3);
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct PendingDraft {
    /// A stamp for each drafter, in the order of the rows.
    stamps: Few<Stamp>,
    /// The rows that the tokens are drawn from, for the drafters that keep their probabilities. It is `None` if none does,
    /// or if the draws give their own rows.
    distributions: Option<InFlight>,
    tokens: InFlight,
}

impl Sampler {
    /// Queues a token for each drafter from its row of `logits`, and changes nothing. This call and
    /// [`PendingDraft::wait`] are the two halves of [`draft`](Self::draft).
    ///
    /// `ahead` is how many earlier tokens of these drafts have been submitted and not yet waited for. A drafter can be
    /// ahead if its sequence [can](Self::check_ahead), unless it drafts for block verification.
    ///
    /// # Errors
    ///
    /// The whole call fails in these cases:
    ///
    /// - `logits` has a wrong shape or dtype, or does not have one row for each drafter.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault fails one row, and [`PendingDraft::wait`] reports it.
    pub fn submit_draft<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        drafters: impl IntoIterator<Item = &'a Drafter>,
        ahead: usize,
    ) -> Result<PendingDraft, Error> {
        self.call(logits.into(), &[])?.submit_draft(drafters, ahead)
    }
}

impl Call<'_, '_> {
    /// Queues the drafters' distributions, unless their draws can give those, and then their tokens.
    pub(super) fn submit_draft<'d>(
        &mut self,
        drafters: impl IntoIterator<Item = &'d Drafter>,
        ahead: usize,
    ) -> Result<PendingDraft, Error> {
        // No draft is nearly so long, and the limit keeps a position from overflowing.
        let most_ahead = usize::from(u16::MAX);
        sampling_params::require!(ahead <= most_ahead, "ahead", ahead, "at most {most_ahead}");
        let drafters = self.one_row_each(drafters)?;
        // Nothing is queued for a call whose tensor is unfit.
        self.target_for(drafters.len())?;

        let draws_keep_rows = self.draws_keep_rows();
        let (tasks, counts) = tasks_of(&drafters, |&(row, drafter), tasks| {
            if drafter.keeps_probabilities() && !draws_keep_rows {
                tasks.push(task_of(row, drafter, ahead)?);
            }
            Ok(())
        });
        let distributions = if tasks.is_empty() {
            None
        } else {
            Some(self.queue(Goal::Row, &tasks, counts, Few::new())?)
        };

        let (tasks, counts) = tasks_of(&drafters, |&(row, drafter), tasks| {
            tasks.push(drawing_task(task_of(row, drafter, ahead)?, drafter, draws_keep_rows));
            Ok(())
        });
        let mut tokens: Few<Token> = drafters.iter().map(|_| PLACEHOLDER).collect();
        for (index, task) in tasks.iter().enumerate() {
            tokens[task.row] = Token::OfJob(index);
        }
        let stamp_of = |(_, drafter): &(usize, &Drafter)| Stamp::after(ahead, drafter.sequence());
        Ok(PendingDraft {
            stamps: drafters.iter().map(stamp_of).collect(),
            distributions,
            tokens: self.queue(Goal::Token, &tasks, counts, tokens)?,
        })
    }
}

/// Returns the task that reads a drafter's row, after `ahead` tokens that only the device knows.
fn task_of(row: usize, drafter: &Drafter, ahead: usize) -> Result<Task<'_>, RowError> {
    let task = Task::own_row(row, drafter.sequence());
    if ahead == 0 {
        Ok(task)
    } else if drafter.is_for_block_verification() {
        // Such a drafter changes its noise as it takes each token.
        Err(RowError::NeedsLastToken { setting: "drafting for block verification" })
    } else {
        Ok(Task { moment: Moment::Ahead(ahead), ..task })
    }
}

impl PendingDraft {
    /// Each drafter's token, as `[batch]` in u32 on the logits' device.
    ///
    /// A row that fails holds token 0, so that a model can read it. Only [`wait`](Self::wait) says which rows failed.
    pub fn tokens(&self) -> &Tensor {
        &self.tokens.queued.tokens
    }

    /// Waits for the device, and adds each drafter's token to its draft. `drafters` must be those that were submitted,
    /// in the same order, and their earlier tokens must have been waited for.
    ///
    /// # Errors
    ///
    /// The outer error means that the drafters are not as many as were submitted, or that the device has failed. No
    /// drafter has then changed.
    ///
    /// Any other fault fails one row, whose drafter keeps the tokens that it has. A drafter that does not stand where
    /// its draw expects fails with [`RowError::Finished`] if it has ended on the way, and otherwise with
    /// [`RowError::StaleSample`].
    pub fn wait<'a>(
        self,
        drafters: impl IntoIterator<Item = &'a mut Drafter>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        const FIELD: &str = "the number of drafters";
        let drafters: Few<&mut Drafter> = drafters.into_iter().collect();
        let tokens = self.tokens.wait(FIELD, drafters.len())?;
        let mut written_rows = match self.distributions {
            Some(in_flight) => Some(in_flight.wait(FIELD, drafters.len())?),
            None => None,
        };

        let rows = drafters.into_iter().zip(tokens).zip(&self.stamps);
        let samples = rows.map(|((drafter, draws), stamp)| {
            let written = written_rows.as_mut().and_then(Iterator::next).transpose();
            let drawn = stamp.check_draws(drafter.sequence(), draws)?.remove(0)?;
            let written = written?.and_then(|mut draws| draws.pop()).transpose()?;
            Ok(DraftedToken::new(drafter, drawn, written)?.add_to(drafter))
        });
        Ok(samples.collect())
    }
}
