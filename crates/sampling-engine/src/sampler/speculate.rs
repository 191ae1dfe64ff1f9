//! The calls of [speculative decoding](crate::speculation).

use rayon::prelude::*;
use sampling_ops::backend::Goal;
use sampling_params::require;

use super::Sampler;
use super::call::{Call, Decision, as_drawn};
use crate::batch::{Layout, Purpose};
use crate::rules::needs::Need;
use crate::sequence::Task;
use crate::sharded::agreement;
use crate::speculation::check::{Check, OwnEdits, Round};
use crate::speculation::{Draft, Drafter, Verified};
use crate::{Batch, Error, Logits, RowEdits, RowError, Sample, Sequence, filters};

impl Sampler {
    /// Adds a token to each draft, from a row of the draft model's logits for each.
    ///
    /// # Errors
    ///
    /// As [`sample`](Self::sample). A drafter whose row fails keeps the tokens that it has.
    pub fn draft<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        drafters: impl IntoIterator<Item = &'a mut Drafter>,
    ) -> Result<Vec<Result<Sample, RowError>>, Error> {
        let mut call = self.call(logits.into(), &[])?;
        let drafters = call.run(
            Goal::Row,
            call.one_row_each(drafters)?,
            |(row, drafter), tasks| {
                tasks.extend(
                    drafter.keeps_probabilities().then(|| Task::own_row(*row, drafter.sequence())),
                );
                Ok(())
            },
            as_drawn,
            |(row, drafter), drawn| {
                let logits = drawn.as_ref().ok().and_then(|drawn| drawn.row.as_ref());
                Ok((row, drafter, logits.map(filters::probabilities).transpose()?, drawn.err()))
            },
        )?;
        call.run(
            Goal::Token,
            drafters.into_iter().collect::<Result<_, Error>>()?,
            |(row, drafter, _, error), tasks| {
                tasks.push(Task::own_row(*row, drafter.sequence()));
                error.clone().map_or(Ok(()), Err)
            },
            |owner, draws, call| Ok(owner.1.sequence().sample_of(as_drawn(owner, draws, call)?)?),
            |(_, drafter, probabilities, _), sample| {
                sample.inspect(|it| drafter.add(it, probabilities))
            },
        )
    }

    /// Checks each sequence's draft against the model's logits, and commits the accepted tokens and
    /// one more. `drafts` has the one [pushed](Batch::push_draft) with each sequence; that of a
    /// sequence pushed without one is empty.
    ///
    /// Afterwards, cut each sequence's cache to all of its tokens but the last.
    ///
    /// # Errors
    ///
    /// As [`step_batch`](Self::step_batch), or there is not a draft for each sequence. No sequence has
    /// then changed.
    pub fn verify<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        drafts: &[Draft],
    ) -> Result<Verified, Error> {
        self.verify_with(logits, batch, sequences, drafts, &[])
    }

    /// As [`verify`](Self::verify), with the caller's own edits. There are none, or one for each
    /// sequence, which holds at all of its positions, or one for each position: for each sequence in
    /// turn, one more than its draft has tokens.
    ///
    /// # Errors
    ///
    /// As `verify`, or there is another number of edits.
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

impl Call<'_, '_> {
    pub(super) fn verify<'s>(
        &mut self,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'s mut Sequence>,
        drafts: &[Draft],
    ) -> Result<Verified, Error> {
        let sequences: Vec<&mut Sequence> = sequences.into_iter().collect();
        let count = sequences.len();
        require!(
            drafts.len() == count,
            "the number of drafts",
            drafts.len(),
            "{count}, one for each sequence"
        );
        let layout = Layout::new(
            batch,
            self.logits.rows(),
            count,
            self.sampler.vocab_size(),
            Purpose::Verifying,
        )?;
        let positions: usize = batch.entries.iter().map(|entry| entry.draft_len + 1).sum();
        if ![0, count, positions].contains(&self.edits.len()) {
            let expected = format!(
                "[{count}], one for each sequence, [{positions}], one for each position, or empty"
            );
            return Err(Error::shape("edits", &[self.edits.len()], expected));
        }

        let (mut checks, mut first, step) =
            (Vec::new(), 0, usize::from(self.edits.len() == positions));
        for ((sequence, draft), entry) in sequences.into_iter().zip(drafts).zip(&batch.entries) {
            checks.push(Check::new(
                sequence,
                draft,
                entry,
                OwnEdits { all: self.edits, first, step },
                self.sampler.vocab_size(),
            ));
            first += 1 + step * entry.draft_len;
        }
        let result = self.check_all(&layout, &mut checks);
        let rows = checks.into_iter().map(|check| check.finish(result.is_err())).collect();
        result.map(|()| Verified { rows })
    }

    /// On the CPU a round takes one position of each sequence, so rows after a rejection are never read.
    /// Where a round costs more than its rows, it takes every position that it can foresee.
    fn check_all(&mut self, layout: &Layout<'_>, checks: &mut [Check<'_>]) -> Result<(), Error> {
        let is_costly = self.wire.is_some()
            || self.logits.is_of_head()
            || self.sampler.router.uses_gpu(self.logits.device());
        let mut is_first = true;
        while is_first || !checks.iter().all(Check::is_done) {
            if is_costly {
                self.look_ahead(checks);
            }
            self.run(
                Goal::Token,
                checks
                    .iter_mut()
                    .enumerate()
                    .filter(|(_, check)| is_first || !check.is_done())
                    .collect(),
                |(entry, check), tasks| {
                    is_first.then(|| layout.ask(*entry, check.sequence, &[], tasks)).transpose()?;
                    tasks.extend(check.tasks(layout));
                    Ok(())
                },
                |(entry, check), draws, _| {
                    let reading = is_first
                        .then(|| layout.read(*entry, check.sequence, 0, draws))
                        .transpose()?;
                    let prompt_logprobs = reading.map(|it| it.prompt_logprobs).unwrap_or_default();
                    Ok(Round { prompt_logprobs, draws: draws.collect() })
                },
                |(_, check), round| check.take(round),
            )?;
            is_first = false;
        }
        for check in checks.iter_mut() {
            check.judge_as_block(layout, &mut |goal, task| {
                Ok(self.draw(goal, &[task])?.remove(0))
            })?;
        }
        if let Some(wire) = &mut self.wire {
            let mut tokens: Vec<_> = checks.iter().map(Check::tokens).collect();
            agreement::on_tokens(wire, &mut tokens, Vec::clone)?;
            checks
                .iter_mut()
                .zip(tokens)
                .for_each(|(check, it)| _ = it.map_err(|error| check.abandon(error)));
        }
        Ok(())
    }

    /// Has each check work out the masks of its later positions, if its settings let those be known early.
    fn look_ahead(&self, checks: &mut [Check<'_>]) {
        let sampler = self.sampler;
        let width = self.width();
        let look_ahead = |check: &mut Check<'_>| {
            if sampler.setting_with(Need::EachStep, check.sequence).is_none() {
                check.look_ahead(width);
            }
        };
        // A grammar's masks are costly, so those of two or more sequences are made in parallel.
        if checks.iter().filter(|check| check.sequence.is_constrained()).nth(1).is_some() {
            checks.par_iter_mut().for_each(look_ahead);
        } else {
            for check in checks {
                look_ahead(check);
            }
        }
    }
}

impl Decision for Round {
    fn tokens(&self) -> Vec<u32> {
        self.draws
            .iter()
            .map(|drawn| drawn.as_ref().map_or(u32::MAX, |drawn| drawn.token))
            .collect()
    }
}
