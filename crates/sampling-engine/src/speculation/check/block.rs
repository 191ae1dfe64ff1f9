//! Block verification, from Sun et al., "Block Verification Accelerates Speculative Decoding" (2024).
//!
//! The sequence runs through its whole draft. Each prefix has a weight w: how much of the draft's chance of
//! proposing it the model also has. The longest prefix whose own coin comes up stands, and the sequence goes back to it.

use sampling_ops::backend::{Backend, Cpu, Drawn, Goal, Job, draft_probabilities};

use super::{Ask, Check};
use crate::batch::Layout;
use crate::sequence::{Checkpoint, Pick, Task};
use crate::{Error, Logits, RowError};

/// The noise's purpose for the coins.
const COINS: u8 = 6;

/// Runs one task.
type Draw<'d> = &'d mut dyn FnMut(Goal, Task<'_>) -> Result<Result<Drawn, RowError>, Error>;

/// The longest prefix that stands so far.
struct Prefix {
    length: usize,
    end: Checkpoint,
    /// The logits of the token after it, unless those are the model's own.
    residual: Option<Vec<f32>>,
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
        if let Some(logits) = residual {
            let (row, job) = (
                Logits::f32(&logits, logits.len()).checked(logits.len())?,
                Job::plain(0, &[], self.sequence.key.for_residual()),
            );
            pick = Cpu
                .run(&row, &[job], Goal::Token)?
                .remove(0)
                .map_or(pick, |drawn| Pick::Weighed(drawn.token));
        }
        self.add(layout, pick, draw)?.unwrap_or_else(|error| self.fail(error));
        Ok(())
    }

    fn longest_prefix(&mut self, layout: &Layout<'_>, draw: Draw<'_>) -> Result<Prefix, Error> {
        let (coins, mut weight) = (self.sequence.generator(COINS), 1.0);
        let mut best = Prefix { length: 0, end: self.sequence.checkpoint(), residual: None };
        for at in 0..=self.draft.tokens.len() {
            // A draft ends early where the sequence does, or where a row fails.
            let excess = match self.distributions(layout, at, draw)? {
                Some([model, draft]) => {
                    let excess = Vec::from_iter(
                        model.iter().zip(&draft).map(|(p, q)| (weight * p - q).max(0.0)),
                    );
                    let ratio = self
                        .drafted(at)
                        .map(|token| token as usize)
                        .filter(|&id| model[id] > 0.0)
                        .map(|id| model[id] / draft[id]);
                    Some((excess.iter().sum::<f64>(), excess, ratio))
                }
                None => None,
            };
            let chance = match excess {
                Some((0.0, ..)) if weight == 1.0 => 1.0,
                Some((mass, ..)) => mass / (mass + 1.0 - weight),
                None => weight,
            };
            if at == 0 || coins.uniform(at as u32 - 1) < chance {
                let residual = excess.as_ref().map(|(mass, excess, _)| {
                    excess.iter().map(|it| (it / mass.max(f64::MIN_POSITIVE)).ln() as f32).collect()
                });
                best = Prefix { length: at, end: self.sequence.checkpoint(), residual };
            }
            let Some((_, _, Some(ratio))) = excess else { break };
            weight = (weight * ratio).min(1.0);
            if self.add(layout, Pick::Weighed(self.draft.tokens[at]), draw)?.is_err() {
                break;
            }
            self.verdict.accepted += 1;
        }
        Ok(best)
    }

    /// The model's and the draft's, for the drafted token at this position.
    fn distributions(
        &mut self,
        layout: &Layout<'_>,
        at: usize,
        draw: Draw<'_>,
    ) -> Result<Option<[Vec<f64>; 2]>, Error> {
        let draft = match self.pick(at, Ask::Draw) {
            Ok(Pick::Rejection(_, Some(row))) => draft_probabilities(row)?.map_err(RowError::from),
            Ok(Pick::Rejection(token, None)) => {
                Ok((0..self.vocab_size as u32).map(|id| f32::from(id == token)).collect())
            }
            Ok(_) => return Ok(None),
            Err(error) => Err(error),
        };
        let Ok(draft) = draft.map_err(|error| self.abandon(error)) else { return Ok(None) };
        let Ok(Drawn { row: Some(row), .. }) = draw(Goal::Row, self.task(layout, at, Pick::Draw))?
        else {
            return Ok(None);
        };
        let logits: Vec<f32> = row.force_contiguous()?.to_vec1()?;
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let mut model =
            Vec::from_iter(logits.into_iter().map(|logit| f64::from((logit - max).exp())));
        let mass: f64 = model.iter().sum();
        model.iter_mut().for_each(|weight| *weight /= mass);
        Ok(Some([model, draft.into_iter().map(f64::from).collect()]))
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
