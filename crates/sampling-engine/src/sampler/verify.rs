//! Verifying drafts, for [speculative decoding](crate::speculation).
//!
//! Each sequence gets a [`Check`], which knows the rules. This file runs the checks' tasks together, in rounds.

use rayon::prelude::*;
use sampling_ops::backend::{Drawn, Few, Goal};
use sampling_params::require;

use super::Sampler;
use super::call::{Call, Decision};
use crate::batch::{CallKind, FittedBatch};
use crate::rules::needs::Need;
use crate::sequence::Task;
use crate::sharded::agreement;
use crate::speculation::check::{Check, OwnEdits, RoundResults};
use crate::speculation::{Draft, Verified};
use crate::{Batch, Error, Logits, RowEdits, RowError, Sequence};

impl Sampler {
    /// Checks each sequence's draft against the model's logits, and commits the accepted tokens and
    /// one more. `drafts` has the draft that was [pushed](Batch::push_draft) with each sequence, and an empty draft for
    /// a sequence that was pushed without one.
    ///
    /// Afterwards, cut each sequence's cache to all of its tokens but the last. `docs/needs.md` says which settings
    /// cannot go with a draft, or with some rules of acceptance. [`verify_groups`](Self::verify_groups) takes groups.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no sequence has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed, or there is not one draft for each.
    /// - The batch has a sequence that is ahead.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault concerns one sequence, and is in [`Verified::rows`].
    pub fn verify<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        drafts: &[Draft],
    ) -> Result<Verified, Error> {
        self.verify_with(logits, batch, sequences, drafts, &[])
    }

    /// Verifies drafts as [`verify`](Self::verify) does, with the caller's own edits. `edits` can be:
    ///
    /// - empty;
    /// - one for each sequence, which holds at all of that sequence's positions;
    /// - one for each position, which is, for each sequence in turn, one more than its draft has tokens.
    ///
    /// # Errors
    ///
    /// The outer error fails the whole call, and no sequence has then changed:
    ///
    /// - `logits` has a wrong shape or dtype, or has neither all of the batch's rows nor just the needed ones.
    /// - The sequences are not as many as were pushed, or there is not one draft for each.
    /// - `edits` is not empty, and has neither one for each sequence nor one for each position.
    /// - The batch has a sequence that is ahead.
    /// - A batch processor or the device fails.
    ///
    /// Any other fault concerns one sequence, and is in [`Verified::rows`].
    pub fn verify_with<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        drafts: &[Draft],
        edits: &[RowEdits<'_>],
    ) -> Result<Verified, Error> {
        self.call(logits.into(), edits)?.verify(batch, sequences, drafts)
    }
}

/// A check, with the index of its entry in the batch.
pub(super) type NumberedCheck<'c, 'a> = (usize, &'c mut Check<'a>);

impl<'a> Call<'a, '_> {
    /// Verifies each sequence's draft. If the call fails, every sequence goes back to where it started.
    pub(super) fn verify<'s>(
        &mut self,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        drafts: &[Draft],
    ) -> Result<Verified, Error> {
        let (fitted, mut checks) = self.start_checks(batch, sequences, drafts)?;
        // The checks commit tokens as they go, so they must be finished even if the call has failed.
        let mut numbered: Vec<_> = checks.iter_mut().enumerate().collect();
        let outcome = self.run_checks(&fitted, &mut numbered, true);
        let rows = checks.into_iter().map(|check| check.finish(outcome.is_err())).collect();
        outcome?;
        Ok(Verified { rows })
    }

    /// Fits the batch to the call's logits, and makes a check for each of its entries.
    pub(super) fn start_checks<'c, 's: 'c>(
        &self,
        batch: &'c Batch,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        drafts: &'c [Draft],
    ) -> Result<(FittedBatch<'c>, Vec<Check<'c>>), Error>
    where
        'a: 'c,
    {
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        let (fitted, edits) = self.fit_drafts(batch, sequences.len(), drafts)?;
        let mut checks = Vec::new();
        for (entry, sequence) in sequences.into_iter().enumerate() {
            let refusal = sequence.check_independent();
            let mut check = Check::new(
                sequence,
                &drafts[entry],
                &batch.entries[entry],
                edits[entry],
                self.sampler.vocab_size(),
            );
            if let Err(error) = refusal {
                check.abandon(error);
            }
            checks.push(check);
        }
        Ok((fitted, checks))
    }

    /// Checks `batch` against the call's logits and edits, and against the number of `sequences` and the `drafts` that
    /// it was given. It also returns the edits of each entry.
    pub(super) fn fit_drafts<'b>(
        &self,
        batch: &'b Batch,
        sequences: usize,
        drafts: &[Draft],
    ) -> Result<(FittedBatch<'b>, Vec<OwnEdits<'a>>), Error> {
        require!(
            drafts.len() == sequences,
            "the number of drafts",
            drafts.len(),
            "{sequences}, one for each sequence"
        );
        let vocab_size = self.sampler.vocab_size();
        let fitted = FittedBatch::new(
            batch,
            self.logits.rows(),
            sequences,
            vocab_size,
            CallKind::Verifying,
        )?;
        let are_per_position = self.has_edits_per_position(batch)?;

        let mut edits_of_entries = Vec::with_capacity(sequences);
        let mut edits = OwnEdits { all: self.edits, first: 0, are_per_position };
        for entry in &batch.entries {
            edits_of_entries.push(edits);
            // The next sequence's edits follow those of this one's last position.
            edits.first = edits.index(entry.draft_len) + 1;
        }
        Ok((fitted, edits_of_entries))
    }

    /// Whether the call has edits for each position of the batch. It fails unless the call has those, or edits for
    /// each sequence, or none.
    fn has_edits_per_position(&self, batch: &Batch) -> Result<bool, Error> {
        let count = batch.entries.len();
        let positions: usize = batch.entries.iter().map(|entry| entry.draft_len + 1).sum();
        if ![0, count, positions].contains(&self.edits.len()) {
            let expected = format!(
                "[{count}], one for each sequence, [{positions}], one for each position, or empty"
            );
            return Err(Error::shape("edits", &[self.edits.len()], expected));
        }
        Ok(self.edits.len() == positions)
    }

    /// Runs the checks to their ends. `is_first` says that they have had no round yet.
    ///
    /// On the CPU a round takes one position of each sequence, so the rows after a rejection are never read. Where a
    /// round costs more than its rows do, it takes every position whose masks can be known early.
    pub(super) fn run_checks(
        &mut self,
        batch: &FittedBatch<'_>,
        checks: &mut [NumberedCheck<'_, '_>],
        mut is_first: bool,
    ) -> Result<(), Error> {
        let are_rounds_costly = self.wire.is_some()
            || self.logits.is_of_head()
            || self.sampler.router.uses_gpu(self.logits.device());
        while is_first || !checks.iter().all(|(_, check)| check.is_done()) {
            if are_rounds_costly {
                self.look_ahead(checks);
            }
            self.run_round(batch, checks, is_first)?;
            is_first = false;
        }
        for (_, check) in checks.iter_mut() {
            check.judge_as_block(batch, &mut |task| {
                Ok(self.draw(Goal::Token, &[task])?.remove(0))
            })?;
        }
        self.agree_on_checks(checks)
    }

    /// Runs the next tasks of the checks that are not done. The first round takes the other checks too, because it
    /// also matches each sequence to its entry of the batch, and scores the prompts.
    fn run_round(
        &mut self,
        batch: &FittedBatch<'_>,
        checks: &mut [NumberedCheck<'_, '_>],
        is_first: bool,
    ) -> Result<(), Error> {
        let taking_part: Few<_> =
            checks.iter_mut().filter(|(_, check)| is_first || !check.is_done()).collect();
        self.run(
            Goal::Token,
            taking_part,
            |(entry, check), tasks| ask_of_check(batch, *entry, check, is_first, tasks),
            |(entry, check), draws, _| Ok(results_of_check(batch, *entry, check, is_first, draws)?),
            |(_, check), results| check.take_results(results),
        )?;
        Ok(())
    }

    /// In a sharded call, fails each check that has not committed the same tokens on every rank.
    fn agree_on_checks(&mut self, checks: &mut [NumberedCheck<'_, '_>]) -> Result<(), Error> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        let mut tokens_of_checks: Vec<_> = checks.iter().map(|(_, check)| check.tokens()).collect();
        agreement::on_tokens(wire, &mut tokens_of_checks, Vec::clone)?;
        for ((_, check), tokens) in checks.iter_mut().zip(tokens_of_checks) {
            if let Err(error) = tokens {
                check.abandon(error);
            }
        }
        Ok(())
    }

    /// Has each check work out the masks of its later positions, if its settings let those be known early.
    pub(super) fn look_ahead(&self, checks: &mut [NumberedCheck<'_, '_>]) {
        let sampler = self.sampler;
        let width = self.width();
        let look_ahead = |(_, check): &mut NumberedCheck<'_, '_>| {
            if sampler.setting_with(Need::EachStep, check.sequence).is_none() {
                check.look_ahead(width);
            }
        };
        // A grammar's masks are costly, so those of two or more sequences are made in parallel.
        if checks.iter().filter(|(_, check)| check.sequence.is_constrained()).nth(1).is_some() {
            checks.par_iter_mut().for_each(look_ahead);
        } else {
            for check in checks {
                look_ahead(check);
            }
        }
    }
}

/// Adds the tasks of one check for a round.
pub(super) fn ask_of_check<'t>(
    batch: &FittedBatch<'_>,
    entry: usize,
    check: &'t Check<'_>,
    is_first: bool,
    tasks: &mut Few<Task<'t>>,
) -> Result<(), RowError> {
    if is_first {
        batch.ask(entry, check.sequence, &[], tasks)?;
    }
    tasks.extend(check.tasks(batch));
    Ok(())
}

/// Sorts out the `draws` of the tasks that [`ask_of_check`] added.
pub(super) fn results_of_check(
    batch: &FittedBatch<'_>,
    entry: usize,
    check: &Check<'_>,
    is_first: bool,
    draws: &mut impl Iterator<Item = Result<Drawn, RowError>>,
) -> Result<RoundResults, RowError> {
    let mut prompt_logprobs = Vec::new();
    if is_first {
        prompt_logprobs = batch.read(entry, check.sequence, 0, draws)?.prompt_logprobs;
    }
    Ok(RoundResults { prompt_logprobs, draws: draws.collect() })
}

impl Decision for RoundResults {
    fn tokens(&self) -> Vec<u32> {
        /// Stands for a task that has failed. No vocabulary has this id.
        const NO_TOKEN: u32 = u32::MAX;
        self.draws
            .iter()
            .map(|drawn| drawn.as_ref().map_or(NO_TOKEN, |drawn| drawn.token))
            .collect()
    }
}
