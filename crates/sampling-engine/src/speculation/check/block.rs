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

use sampling_ops::backend::{Drawn, Excess, Weighted};

use super::{Ask, Check};
use crate::batch::FittedBatch;
use crate::sequence::{Checkpoint, Pick, Task};
use crate::{Error, RowError};

/// The purpose of the noise that the prefixes' coins come from. No other use of the noise has this number.
const COINS: u8 = 6;

/// Runs one task on the call's logits. The outer error fails the whole call, and the inner one only the task.
type RunTask<'r> = &'r mut dyn FnMut(Task<'_>) -> Result<Result<Drawn, RowError>, Error>;

/// A prefix of the draft whose coin has let it stand.
struct StandingPrefix<'a> {
    /// How many drafted tokens the prefix has.
    length: usize,
    /// Where the sequence stood after those tokens.
    end: Checkpoint,
    /// The position whose excess the token after the prefix is drawn from. `None` means the model's own distribution.
    residual: Option<Weighted<'a>>,
}

impl<'a> Check<'a> {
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

        let pick = residual.map_or(Pick::Residual, Pick::FromExcess);
        let drawn = run_task(self.task(batch, length, pick))?;
        if let Err(error) = drawn.and_then(|drawn| self.commit(drawn)) {
            self.fail(error);
        }
        Ok(())
    }

    /// Commits as much of the draft as the model could have drawn, and returns the longest prefix that stands.
    fn longest_prefix(
        &mut self,
        batch: &FittedBatch<'_>,
        run_task: RunTask<'_>,
    ) -> Result<StandingPrefix<'a>, Error> {
        let coins = self.sequence.generator(COINS);
        let mut weight = 1.0;
        let mut longest =
            StandingPrefix { length: 0, end: self.sequence.checkpoint(), residual: None };
        for length in 0..=self.draft.tokens.len() {
            let (residual, drawn) = self.weigh(batch, length, weight, run_task)?.unzip();
            let excess = drawn.as_ref().and_then(|drawn| drawn.excess);
            // The empty prefix always stands, so it has no coin.
            if length == 0 || coins.uniform(length as u32 - 1) < chance_of_standing(excess, weight)
            {
                longest = StandingPrefix { length, end: self.sequence.checkpoint(), residual };
            }

            // Without a ratio, the draft has ended or the model cannot draw its next token.
            let (Some(drawn), Some(Excess { ratio: Some(ratio), .. })) = (drawn, excess) else {
                break;
            };
            weight = (weight * ratio).min(1.0);
            if self.commit(drawn).is_err() {
                break;
            }
            self.verdict.accepted += 1;
        }
        Ok(longest)
    }

    /// Finds how the model's distribution exceeds the draft's at a position, after a prefix with this weight. The
    /// result also has all that it takes to commit the drafted token.
    ///
    /// It is `None` at the end of the draft. A draft also ends early where the sequence does, or where a row fails.
    /// If the draft's own probabilities are faulty, it is `None` and the check has been abandoned.
    fn weigh(
        &mut self,
        batch: &FittedBatch<'_>,
        position: usize,
        weight: f64,
        run_task: RunTask<'_>,
    ) -> Result<Option<(Weighted<'a>, Drawn)>, Error> {
        let weighed = match self.pick(position, Ask::Draw) {
            Ok(Pick::Rejection(token, probabilities)) => {
                let weighted = Weighted { token, probabilities, weight };
                let drawn = run_task(self.task(batch, position, Pick::WithExcess(weighted)))?;
                drawn.map(|drawn| (weighted, drawn))
            }
            Ok(_) => return Ok(None),
            Err(error) => Err(error),
        };
        if let Err(error @ RowError::InvalidDraft(_)) = &weighed {
            self.abandon(error.clone());
        }
        Ok(weighed.ok())
    }

    /// Commits the token at the current position. The error says why the sequence cannot take it.
    fn commit(&mut self, drawn: Drawn) -> Result<(), RowError> {
        let sample = self.sequence.sample_of(drawn)?;
        self.sequence.apply(&sample);
        self.verdict.samples.push(sample);
        Ok(())
    }
}

/// The chance that a prefix with this weight stands. `excess` is that after the prefix, or `None` if the draft ends
/// there.
fn chance_of_standing(excess: Option<Excess>, weight: f64) -> f64 {
    let Some(excess) = excess else { return weight };
    if excess.total == 0.0 && weight == 1.0 {
        // The model and the draft agree exactly, and the formula would give 0 / 0.
        return 1.0;
    }
    excess.total / (excess.total + 1.0 - weight)
}
