//! Submitting the verification of drafts.
//!
//! Most checks need a single round, which is queued. The others cannot be, as what they ask depends on earlier answers,
//! so they run to their ends at once.

use std::fmt;

use candle_core::Tensor;
use sampling_ops::backend::{Few, Goal, Token};

use super::super::call::{Call, tasks_of};
use super::super::verify::{ask_of_check, results_of_check};
use super::{InFlight, PLACEHOLDER};
use crate::batch::FittedBatch;
use crate::rules::needs::Need;
use crate::speculation::check::Check;
use crate::speculation::{Draft, Verified};
use crate::{Batch, Error, Logits, RowEdits, Sampler, Sequence};

/// The verification of some drafts, queued on the logits' device.
///
/// It holds the sequences until it is waited for. Dropping it discards the verification, and leaves them as they were.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::speculation::Draft;
/// # use sampling_engine::{Batch, Sampler, SamplingParams};
/// # let sampler = Sampler::new(3);
/// let greedy = SamplingParams::builder().temperature(0.0).build()?;
/// let mut sequence = sampler.sequence(&greedy, &[1])?;
/// let drafts = [Draft::new([2, 0])];
/// let mut batch = Batch::new();
/// batch.push_draft(&sequence, 0..1, &drafts[0])?;
/// let logits = Tensor::new(&[[0f32, 0.0, 9.0], [0.0, 9.0, 0.0], [9.0, 0.0, 0.0]], &Device::Cpu)?;
///
/// let pending = sampler.submit_verify(&logits, &batch, [&mut sequence], &drafts, &[])?;
/// // Other work can be queued here, and can read `pending.tokens()`.
/// assert_eq!(pending.wait()?.tokens(), [2, 1]);
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[must_use]
pub struct PendingVerification<'a> {
    call: Call<'a, 'a>,
    batch: FittedBatch<'a>,
    checks: Unfinished<'a>,
    /// The entries of the checks whose round is on the device.
    queued_entries: Vec<usize>,
    in_flight: InFlight,
}

/// A check for each entry of a batch. Dropping them takes back the tokens that they have committed.
struct Unfinished<'a>(Vec<Check<'a>>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        for check in self.0.drain(..) {
            _ = check.finish(true);
        }
    }
}

impl Sampler {
    /// Queues the verification of each sequence's draft. This call and [`PendingVerification::wait`] are the two halves
    /// of [`verify_with`](Self::verify_with), and take the same arguments.
    ///
    /// With a GPU kernel this call does not wait for the device, if every draft's rule is `Match`, `Rejection` or
    /// `Never` and no request needs a step for each position. `docs/needs.md` says which settings do. Any other draft
    /// is verified before the call returns.
    ///
    /// # Errors
    ///
    /// Fails as [`verify_with`](Self::verify_with) does, and no sequence has then changed.
    pub fn submit_verify<'a, 's: 'a>(
        &'a self,
        logits: impl Into<Logits<'a>>,
        batch: &'a Batch,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        drafts: &'a [Draft],
        edits: &'a [RowEdits<'a>],
    ) -> Result<PendingVerification<'a>, Error> {
        let mut call = self.call(logits.into(), edits)?;
        let (batch, checks) = call.start_checks(batch, sequences, drafts)?;
        let mut checks = Unfinished(checks);

        let uses_gpu = self.router.uses_gpu(call.logits.device());
        let can_queue = |check: &Check<'_>| {
            uses_gpu
                && check.takes_one_round()
                && self.setting_with(Need::EachStep, check.sequence).is_none()
        };
        let (mut queued, mut at_once): (Vec<_>, Vec<_>) =
            checks.0.iter_mut().enumerate().partition(|(_, check)| can_queue(check));
        call.run_checks(&batch, &mut at_once, true)?;
        call.look_ahead(&mut queued);
        let queued_entries: Vec<usize> = queued.iter().map(|(entry, _)| *entry).collect();

        let in_flight = call.queue_round(&batch, &checks.0, &queued_entries)?;
        Ok(PendingVerification { call, batch, checks, queued_entries, in_flight })
    }
}

impl Call<'_, '_> {
    /// Queues the first round of the checks of `queued_entries`. The other checks are done, so their tokens are known.
    fn queue_round(
        &mut self,
        batch: &FittedBatch<'_>,
        checks: &[Check<'_>],
        queued_entries: &[usize],
    ) -> Result<InFlight, Error> {
        let mut tokens: Few<Token> = Few::new();
        let mut first_tokens = Vec::with_capacity(checks.len());
        for check in checks {
            first_tokens.push(tokens.len());
            let committed = check.tokens().unwrap_or_default();
            let known =
                |position| committed.get(position).copied().map_or(PLACEHOLDER, Token::Known);
            tokens.extend((0..check.positions()).map(known));
        }

        let (tasks, counts) = tasks_of(queued_entries, |&entry, tasks| {
            ask_of_check(batch, entry, &checks[entry], true, tasks)
        });
        // A check's tasks score its prompt, and then draw at each of its positions in turn.
        let mut numbered_tasks = tasks.iter().enumerate();
        for (&entry, count) in queued_entries.iter().zip(&counts) {
            let own_tasks = numbered_tasks.by_ref().take(*count.as_ref().unwrap_or(&0));
            let draws = own_tasks.filter(|(_, task)| !task.only_scores());
            for (position, (index, _)) in draws.enumerate() {
                tokens[first_tokens[entry] + position] = Token::OfJob(index);
            }
        }
        self.queue(Goal::Token, &tasks, counts, tokens)
    }
}

impl PendingVerification<'_> {
    /// A token for each position, in u32 on the logits' device. Each sequence in turn has one more position than its
    /// draft has tokens.
    ///
    /// A position that the verification reaches holds the token that it commits there, and any other holds some token
    /// of the vocabulary. Under `Match` and `Rejection`, it reaches a position if those before it hold the drafted
    /// tokens, unless the sequence ends or fails on the way. Only [`wait`](Self::wait) tells of that.
    pub fn tokens(&self) -> &Tensor {
        &self.in_flight.queued.tokens
    }

    /// Waits for the device, and commits each sequence's accepted tokens and one more.
    ///
    /// # Errors
    ///
    /// The error means that a batch processor or the device has failed, and no sequence has then changed. Any other
    /// fault concerns one sequence, and is in [`Verified::rows`].
    pub fn wait(self) -> Result<Verified, Error> {
        let Self { mut call, batch, mut checks, queued_entries, in_flight } = self;
        let draws_of_checks = in_flight.wait("the number of sequences", queued_entries.len())?;
        for (&entry, draws) in queued_entries.iter().zip(draws_of_checks) {
            let check = &mut checks.0[entry];
            let results = draws.and_then(|draws| {
                results_of_check(&batch, entry, check, true, &mut draws.into_iter())
            });
            check.take_results(results);
        }
        // A check is left open only where the masks of a later position had an error, which a round then reports.
        let mut open: Vec<_> =
            checks.0.iter_mut().enumerate().filter(|(_, check)| !check.is_done()).collect();
        call.run_checks(&batch, &mut open, false)?;
        Ok(Verified { rows: checks.0.drain(..).map(|check| check.finish(false)).collect() })
    }
}

impl fmt::Debug for PendingVerification<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingVerification")
            .field("in_flight", &self.in_flight)
            .finish_non_exhaustive()
    }
}
