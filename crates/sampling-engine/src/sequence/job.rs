//! A sequence's draw, as a back end sees it.

use candle_core::Tensor;
use sampling_ops::backend::{
    CustomStage, Drawn, Few, Job, Listing, Masks, SecondRow, TokenSets, Trial, View, Wants,
    Weighted,
};
use sampling_params::{ParamsError, require};

use super::shaping::{CallInputs, Outlook, Shaping};
use super::{Role, RowError, Sequence};
use crate::rules::masks::StepMasks;

/// A sequence that reads a row of the logits.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub(crate) sequence: &'a Sequence,
    pub(crate) row: usize,
    /// The row of the logits after the sequence's negative prompt, if the batch has one.
    pub(crate) unconditional: Option<usize>,
    /// The index of the task's edits among the call's.
    pub(crate) entry: usize,
    pub(crate) pick: Pick<'a>,
    pub(crate) moment: Moment<'a>,
}

/// How a task comes by its token.
#[derive(Clone, Copy)]
pub(crate) enum Pick<'a> {
    /// The task draws with the sequence's noise.
    Draw,
    /// The task draws with the sequence's noise, and also gives the row that it draws from.
    DrawAndKeepRow,
    /// The task draws with rejection sampling's own noise.
    Residual,
    /// The task does rejection sampling, with this drafted token and perhaps the probabilities that it was drawn from.
    Rejection(u32, Option<&'a Tensor>),
    /// The task takes this token of the vocabulary, and finds its standing after the request's stages.
    Weighed(u32),
    /// The task takes the drafted token, and finds the excess over the draft for block verification.
    WithExcess(Weighted<'a>),
    /// The task draws from the excess over the draft, with rejection sampling's own noise.
    FromExcess(Weighted<'a>),
    /// The task only scores this token of the prompt, on the model's own row.
    ScorePrompt(u32),
    /// The task only scores this token of the output, on the model's own row.
    ScoreOutput(u32),
}

/// Which of its sequence's tokens a task is for.
#[derive(Clone, Copy)]
pub(crate) enum Moment<'a> {
    Next,
    /// The token after this many more, which only the device knows yet. The sampler checks that the sequence allows it.
    Ahead(usize),
    /// The token after some drafted ones.
    Drafted(&'a Outlook<'a>),
}

/// A result for each of some tasks.
pub(crate) type Draws = Few<Result<Drawn, RowError>>;

/// What a task's job borrows that is worked out anew at each step.
#[derive(Default)]
pub(crate) struct Prepared<'a> {
    /// The draw's masks and effects. They stay empty for a task that only scores, or that has an outlook.
    shaping: Shaping<'a>,
    custom: Vec<CustomStage<'a>>,
    second_row: Option<SecondRow<'a>>,
    /// The token that the caller's edits give in place of a draw.
    given: Option<u32>,
}

impl<'a> Prepared<'a> {
    /// Works out the task's masks and effects at this step, and finds its second row if it needs one.
    #[inline]
    pub(crate) fn fill(&mut self, task: &Task<'a>, inputs: CallInputs<'a>) -> Result<(), RowError> {
        if task.only_scores() {
            return Ok(());
        }
        let sequence = task.sequence;
        match task.moment {
            Moment::Next => self.shaping.fill(sequence, inputs, 0)?,
            Moment::Ahead(steps) => self.shaping.fill(sequence, inputs, steps)?,
            Moment::Drafted(_) => {}
        }
        if let Some(token) = inputs.edits.token {
            task.check_can_be_given(token).map_err(RowError::InvalidEdits)?;
            self.given = Some(token);
        }
        if sequence.hooks.has_stages() {
            self.custom = sequence.hooks.placed_stages(sequence);
        }
        if sequence.negative_prompt().is_some() {
            let separate = inputs.edits.unconditional.map(SecondRow::Separate);
            let in_batch = task.unconditional.map(SecondRow::InBatch);
            self.second_row = Some(separate.or(in_batch).ok_or(RowError::NeedsUnconditional)?);
        }
        Ok(())
    }
}

impl<'a> Task<'a> {
    /// A draw from the row with the sequence's own number in the batch.
    pub(crate) fn own_row(row: usize, sequence: &'a Sequence) -> Self {
        Self {
            sequence,
            row,
            unconditional: None,
            entry: row,
            pick: Pick::Draw,
            moment: Moment::Next,
        }
    }

    pub(crate) fn only_scores(&self) -> bool {
        matches!(self.pick, Pick::ScorePrompt(_) | Pick::ScoreOutput(_))
    }

    /// Refuses a token from the caller for a task that makes no plain draw for that token to replace.
    #[cold]
    fn check_can_be_given(&self, token: u32) -> Result<(), ParamsError> {
        const FIELD: &str = "the step's token";
        require!(!self.sequence.request.is_beam(), FIELD, token, "unset in a beam search");
        require!(
            matches!(self.pick, Pick::Draw),
            FIELD,
            token,
            "unset, unless the draft's acceptance is Match"
        );
        Ok(())
    }

    /// The task's job. `prepared` has been [filled](Prepared::fill) for this task.
    #[inline(always)]
    pub(crate) fn job<'j>(&'j self, prepared: &'j Prepared<'j>) -> Job<'j> {
        let sequence = self.sequence;
        let request = &*sequence.request;
        let (shaping, counts, key) = match self.moment {
            Moment::Next => (&prepared.shaping, sequence.windows.penalised(), sequence.key),
            Moment::Ahead(steps) => (&prepared.shaping, &[][..], sequence.key_after(steps)),
            Moment::Drafted(outlook) => (&outlook.shaping, &outlook.counts[..], outlook.key),
        };
        let (key, given, trial) = match self.pick {
            Pick::Draw | Pick::DrawAndKeepRow => (key, prepared.given, None),
            Pick::Residual => (key.for_residual(), None, None),
            Pick::Rejection(token, draft) => (key, None, Some(Trial::Rejection(token, draft))),
            Pick::Weighed(token) => (key, Some(token), Some(Trial::Standing)),
            Pick::WithExcess(weighted) => {
                // A token past the vocabulary has no ratio, and so is never committed. The last one stands in for it.
                let token = weighted.token.min(request.plan.vocab_size as u32 - 1);
                (key, Some(token), Some(Trial::Excess(weighted)))
            }
            Pick::FromExcess(weighted) => (key, None, Some(Trial::Residual(weighted))),
            Pick::ScorePrompt(id) => {
                return self.scoring_job(id, request.prompt_wants().unwrap_or_default());
            }
            Pick::ScoreOutput(id) => {
                return self.scoring_job(id, request.wants(sequence.is_answering()));
            }
        };
        let allowed = request.plan.allowed.as_deref();
        let bitmask = shaping.bitmask();
        Job {
            row: self.row,
            second_row: prepared.second_row,
            effects: &shaping.effects,
            repairs: request.repairs_rows(),
            // A beam's masks and penalties act on logprobs. An effect that reads a second row has already made those.
            starts_normalized: request.is_beam() && prepared.second_row.is_none(),
            masks: match &shaping.masks {
                StepMasks::Nothing => Masks::Edits { allowed, bitmask, bias: &request.plan.bias },
                StepMasks::Biases(bias) => Masks::Edits { allowed, bitmask, bias },
                StepMasks::Bitmask(words) => {
                    Masks::Edits { allowed, bitmask: Some(words), bias: &request.plan.bias }
                }
                StepMasks::Forced(token) => Masks::Forced(*token),
            },
            steps: &request.stages(shaping.is_answer).1.steps,
            custom: &prepared.custom,
            counts,
            repeats: &shaping.repeats,
            sets: sequence.token_sets.as_deref().unwrap_or(TokenSets::NONE),
            growth: shaping.growth.unwrap_or(1.0),
            choice: sequence.journal.memory().choice(request.plan.selector),
            key,
            given,
            trial,
            wants: Wants { row: matches!(self.pick, Pick::DrawAndKeepRow), ..wants_of(sequence) },
        }
    }

    fn scoring_job<'j>(&self, token: u32, wants: Wants<'j>) -> Job<'j> {
        Job {
            repairs: self.sequence.request.repairs_rows(),
            ..Job::scoring(self.row, token, wants)
        }
    }
}

/// What a sequence's job finds out besides the token.
#[inline]
pub(super) fn wants_of(sequence: &Sequence) -> Wants<'_> {
    let is_plain = sequence.request.wants_only_tokens
        && !sequence.hooks.has_stoppers()
        && matches!(sequence.role, Role::Output);
    if is_plain { Wants::default() } else { further_wants_of(sequence) }
}

#[inline(never)]
fn further_wants_of(sequence: &Sequence) -> Wants<'_> {
    let request = &*sequence.request;
    let processed_listing = |top: usize, is_normalized: bool| Listing {
        view: View::Processed,
        is_normalized,
        top: top.min(request.plan.vocab_size),
        named: &[],
    };
    if let Some(candidates) = request.candidates_of_each_beam() {
        let renormalizes = request.params.renormalize_logits == Some(true);
        return Wants {
            listing: Some(processed_listing(candidates, renormalizes)),
            ..Wants::default()
        };
    }
    let mut wants = request.wants(sequence.is_answering());
    if let Role::Draft { logprobs } = sequence.role {
        // A draft ends where the sequence would, so it needs only what the stops read, and its own listing.
        wants = Wants {
            untruncated_logprob: wants.untruncated_logprob,
            listing: logprobs.map(|top| processed_listing(top, true)),
            ..Wants::default()
        };
    }
    wants.untruncated_logprob |= sequence.hooks.stoppers_read_probabilities();
    wants
}
