//! Block verification, from Sun et al.,
//! ["Block Verification Accelerates Speculative Decoding"](https://arxiv.org/abs/2403.10444) (2024).
//!
//! Let p be the model's distribution at a position, and q the draft's. Each prefix of the draft has a *weight* w: how
//! much of the draft's chance of proposing it the model also has. The empty prefix has a weight of 1, and each token
//! multiplies the weight by its p / q, up to a limit of 1.
//!
//! The *excess* after a prefix is max(w · p − q, 0) for each token. With E for its sum, the prefix *stands* with the
//! chance E / (E + 1 − w), and the whole draft stands with the chance w. Each prefix has a coin of its own.
//!
//! The sequence runs through its whole draft, and then goes back to the longest prefix that stands. The token after
//! that prefix is drawn in proportion to its excess, or from p if the whole draft stands.

use sampling_ops::backend::{Cpu, Drawn, Excess, Goal, draft_probabilities};

use super::{Ask, Check};
use crate::batch::FittedBatch;
use crate::sequence::{Checkpoint, Pick, Task};
use crate::{Error, RowError};

/// The purpose of the noise that the prefixes' coins come from. No other use of the noise has this number.
const COINS: u8 = 6;

/// Runs one task on the call's logits. The outer error fails the whole call, and the inner one only the task.
type RunTask<'r> = &'r mut dyn FnMut(Goal, Task<'_>) -> Result<Result<Drawn, RowError>, Error>;

/// A prefix of the draft whose coin has let it stand.
struct StandingPrefix {
    /// How many drafted tokens the prefix has.
    length: usize,
    /// Where the sequence stood after those tokens.
    end: Checkpoint,
    /// What the token after the prefix is drawn from. `None` means the model's own distribution.
    residual: Option<Excess>,
}

impl Check<'_> {
    /// Verifies the whole draft, if its rule is block verification. A check with another rule is left as it is.
    pub(crate) fn judge_as_block(
        &mut self,
        batch: &FittedBatch<'_>,
        run_task: RunTask<'_>,
    ) -> Result<(), Error> {
        if !self.is_block || self.error.is_some() {
            return Ok(());
        }
        let StandingPrefix { length, end, residual } = self.longest_prefix(batch, run_task)?;
        self.sequence.return_to(end);
        self.verdict.samples.truncate(length);
        self.verdict.accepted = length;
        // A sequence that had finished before the call goes on to the last task, which fails it for that.
        let has_just_finished = length > 0 && self.sequence.finish_reason().is_some();
        if self.error.is_some() || has_just_finished {
            return Ok(());
        }

        let mut pick = Pick::Residual;
        if let Some(excess) = residual
            && let Some(token) = excess.draw(self.sequence.key_after(0).for_residual(), &Cpu)?
        {
            pick = Pick::Weighed(token);
        }
        if let Err(error) = self.commit_next(batch, pick, run_task)? {
            self.fail(error);
        }
        Ok(())
    }

    /// Commits as much of the draft as the model could have drawn, and returns the longest prefix that stands.
    fn longest_prefix(
        &mut self,
        batch: &FittedBatch<'_>,
        run_task: RunTask<'_>,
    ) -> Result<StandingPrefix, Error> {
        let coins = self.sequence.generator(COINS);
        let mut weight = 1.0;
        let mut longest =
            StandingPrefix { length: 0, end: self.sequence.checkpoint(), residual: None };
        for length in 0..=self.draft.tokens.len() {
            let excess = self.excess(batch, length, weight, run_task)?;
            let chance = chance_of_standing(excess.as_ref(), weight);
            let ratio = excess.as_ref().and_then(|excess| excess.ratio);
            // The empty prefix always stands, so it has no coin.
            if length == 0 || coins.uniform(length as u32 - 1) < chance {
                longest =
                    StandingPrefix { length, end: self.sequence.checkpoint(), residual: excess };
            }

            // Without a ratio, the draft has ended or the model cannot draw its next token.
            let Some(ratio) = ratio else { break };
            weight = (weight * ratio).min(1.0);
            let drafted = Pick::Weighed(self.draft.tokens[length]);
            if self.commit_next(batch, drafted, run_task)?.is_err() {
                break;
            }
            self.verdict.accepted += 1;
        }
        Ok(longest)
    }

    /// How the model's distribution exceeds the draft's at a position, after a prefix with this weight.
    ///
    /// It is `None` at the end of the draft. A draft also ends early where the sequence does, or where a row fails.
    /// If the draft's own probabilities are faulty, it is `None` and the check has been abandoned.
    fn excess(
        &mut self,
        batch: &FittedBatch<'_>,
        position: usize,
        weight: f64,
        run_task: RunTask<'_>,
    ) -> Result<Option<Excess>, Error> {
        let (token, draft_row) = match self.pick(position, Ask::Draw) {
            Ok(Pick::Rejection(token, draft_row)) => (token, draft_row),
            Ok(_) => return Ok(None),
            Err(error) => {
                self.abandon(error);
                return Ok(None);
            }
        };
        let mut probabilities = None;
        if let Some(draft_row) = draft_row {
            match draft_probabilities(draft_row)? {
                Ok(values) => probabilities = Some(values),
                Err(fault) => {
                    self.abandon(fault.into());
                    return Ok(None);
                }
            }
        }
        let filtered = run_task(Goal::Row, self.task(batch, position, Pick::Draw))?;
        let Ok(Drawn { row: Some(model_row), .. }) = filtered else { return Ok(None) };
        Ok(Some(Excess::new(&model_row, probabilities.as_deref(), token, weight)?))
    }

    /// Gets the token at the current position as `pick` says, and commits it. The outer error fails the whole call,
    /// and the inner one says why there is no token.
    fn commit_next(
        &mut self,
        batch: &FittedBatch<'_>,
        pick: Pick<'_>,
        run_task: RunTask<'_>,
    ) -> Result<Result<(), RowError>, Error> {
        let drawn = run_task(Goal::Token, self.task(batch, self.verdict.accepted, pick))?;
        let sample = match drawn.and_then(|drawn| self.sequence.sample_of(drawn)) {
            Ok(sample) => sample,
            Err(error) => return Ok(Err(error)),
        };
        self.sequence.apply(&sample);
        self.verdict.samples.push(sample);
        Ok(Ok(()))
    }
}

/// The chance that a prefix with this weight stands. `excess` is that after the prefix, or `None` if the draft ends
/// there.
fn chance_of_standing(excess: Option<&Excess>, weight: f64) -> f64 {
    let Some(excess) = excess else { return weight };
    if excess.total == 0.0 && weight == 1.0 {
        // The model and the draft agree exactly, and the formula would give 0 / 0.
        return 1.0;
    }
    excess.total / (excess.total + 1.0 - weight)
}
