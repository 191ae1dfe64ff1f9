//! Block verification, from Sun et al., "Block Verification Accelerates Speculative Decoding" (2024).
//!
//! The sequence runs through its whole draft. Each prefix has a weight w: how much of the draft's chance of
//! proposing it the model also has. The longest prefix whose own coin comes up stands, and the sequence goes back to it.

use sampling_ops::backend::{Cpu, Drawn, Excess, Goal, draft_probabilities};

use super::{Ask, Check};
use crate::batch::Layout;
use crate::sequence::{Checkpoint, Pick, Task};
use crate::{Error, RowError};

/// The noise's purpose for the coins.
const COINS: u8 = 6;

/// Runs one task.
type Draw<'d> = &'d mut dyn FnMut(Goal, Task<'_>) -> Result<Result<Drawn, RowError>, Error>;

/// The longest prefix that stands so far.
struct Prefix {
    length: usize,
    end: Checkpoint,
    /// What the token after it is drawn from. `None` means the model's own distribution.
    residual: Option<Excess>,
}

impl Check<'_> {
    /// Does nothing for a draft with another rule.
    pub(crate) fn judge_as_block(
        &mut self,
        layout: &Layout<'_>,
        draw: Draw<'_>,
    ) -> Result<(), Error> {
        if !self.is_block || self.error.is_some() {
            return Ok(());
        }
        let Prefix { length, end, residual } = self.longest_prefix(layout, draw)?;
        self.sequence.return_to(end);
        self.verdict.samples.truncate(length);
        self.verdict.accepted = length;
        if self.error.is_some() || (length > 0 && self.sequence.finish_reason().is_some()) {
            return Ok(());
        }
        let mut pick = Pick::Residual;
        if let Some(excess) = residual
            && let Some(token) = excess.draw(self.sequence.key_after(0).for_residual(), &Cpu)?
        {
            pick = Pick::Weighed(token);
        }
        self.add(layout, pick, draw)?.unwrap_or_else(|error| self.fail(error));
        Ok(())
    }

    fn longest_prefix(&mut self, layout: &Layout<'_>, draw: Draw<'_>) -> Result<Prefix, Error> {
        let coins = self.sequence.generator(COINS);
        let mut weight = 1.0;
        let mut best = Prefix { length: 0, end: self.sequence.checkpoint(), residual: None };
        for length in 0..=self.draft.tokens.len() {
            let excess = self.excess(layout, length, weight, draw)?;
            let chance = match &excess {
                // The formula below would give 0 / 0.
                Some(excess) if excess.total == 0.0 && weight == 1.0 => 1.0,
                Some(excess) => excess.total / (excess.total + 1.0 - weight),
                None => weight,
            };
            let ratio = excess.as_ref().and_then(|excess| excess.ratio);
            // The empty prefix always stands, so it has no coin.
            if length == 0 || coins.uniform(length as u32 - 1) < chance {
                best = Prefix { length, end: self.sequence.checkpoint(), residual: excess };
            }
            let Some(ratio) = ratio else { break };
            weight = (weight * ratio).min(1.0);
            if self.add(layout, Pick::Weighed(self.draft.tokens[length]), draw)?.is_err() {
                break;
            }
            self.verdict.accepted += 1;
        }
        Ok(best)
    }

    /// How the model's distribution exceeds the draft's at the position `at`, after a prefix with this weight.
    ///
    /// It is `None` at the end of the draft. A draft also ends early where the sequence does, or where a row fails.
    fn excess(
        &mut self,
        layout: &Layout<'_>,
        at: usize,
        weight: f64,
        draw: Draw<'_>,
    ) -> Result<Option<Excess>, Error> {
        let drafted = match self.pick(at, Ask::Draw) {
            Ok(Pick::Rejection(token, None)) => Ok((token, None)),
            Ok(Pick::Rejection(token, Some(row))) => match draft_probabilities(row)? {
                Ok(probabilities) => Ok((token, Some(probabilities))),
                Err(fault) => Err(fault.into()),
            },
            Ok(_) => return Ok(None),
            Err(error) => Err(error),
        };
        let (token, probabilities) = match drafted {
            Ok(drafted) => drafted,
            Err(error) => {
                self.abandon(error);
                return Ok(None);
            }
        };
        match draw(Goal::Row, self.task(layout, at, Pick::Draw))? {
            Ok(Drawn { row: Some(row), .. }) => {
                Ok(Some(Excess::new(&row, probabilities.as_deref(), token, weight)?))
            }
            _ => Ok(None),
        }
    }

    /// Commits the next token.
    fn add(
        &mut self,
        layout: &Layout<'_>,
        pick: Pick<'_>,
        draw: Draw<'_>,
    ) -> Result<Result<(), RowError>, Error> {
        let drawn = draw(Goal::Token, self.task(layout, self.verdict.accepted, pick))?;
        Ok(drawn.and_then(|drawn| self.sequence.sample_of(drawn)).map(|sample| {
            self.sequence.apply(&sample);
            self.verdict.samples.push(sample);
        }))
    }
}
