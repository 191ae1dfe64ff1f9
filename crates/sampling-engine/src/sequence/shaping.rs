//! What a sequence's history does to a draw: to the next one, and to those that can be known early.

use std::sync::Arc;

use sampling_ops::backend::{DrawKey, Effect, Repeats, TokenCount, is_allowed};

use super::bitmask::{Bitmask, intersect};
use super::{RowError, Sequence};
use crate::RowEdits;
use crate::rules::masks::{Extras, StepMasks};
use crate::rules::needs::Upcoming;
use crate::rules::reasoning::Pressure;

/// What a draw takes from the call that it is part of.
#[derive(Clone, Copy)]
pub(crate) struct CallInputs<'a> {
    /// The sampler's number of tokens.
    pub(crate) vocab_size: usize,
    /// The width of the model's logits, with their padding.
    pub(crate) width: usize,
    /// The caller's edits for this draw.
    pub(crate) edits: RowEdits<'a>,
}

/// One draw's masks, repeats and effects. It borrows only from the caller's edits, and not from the sequence.
#[derive(Default)]
pub(super) struct Shaping<'a> {
    /// The bitmask in the caller's edits.
    callers_bitmask: Option<&'a [u32]>,
    /// The bitmask of the grammars or of the thinking budget. The caller's has already been applied to it.
    own_bitmask: Option<Bitmask>,
    /// Whether the draw runs the stages of the request's `answer_settings`.
    pub(super) is_answer: bool,
    pub(super) masks: StepMasks,
    pub(super) repeats: Repeats,
    /// The factor by which the length decay has grown, if the request has one.
    pub(super) growth: Option<f32>,
    pub(super) effects: Vec<Effect>,
}

impl<'a> Shaping<'a> {
    /// The tokens that all the bitmasks allow. `None` allows all.
    #[inline]
    pub(super) fn bitmask(&self) -> Option<&[u32]> {
        self.own_bitmask.as_deref().map(Vec::as_slice).or(self.callers_bitmask)
    }

    /// Works out the draw that comes `ahead` tokens after the next one of `sequence`. That is more than 0 only for a
    /// sequence that does not need its last token.
    ///
    /// It fills a value in place, because moving one this large would show in the time of a step.
    #[inline]
    pub(super) fn fill(
        &mut self,
        sequence: &Sequence,
        inputs: CallInputs<'a>,
        ahead: usize,
    ) -> Result<(), RowError> {
        let CallInputs { vocab_size, width, edits } = inputs;
        let Sequence { request, history, .. } = sequence;
        sequence.check_unfinished()?;
        sequence.check_vocab_size(vocab_size)?;
        if !edits.is_empty() {
            edits.validate(vocab_size).map_err(RowError::InvalidEdits)?;
        }

        self.callers_bitmask = edits.bitmask;
        if let Some(words) = sequence.grammar_mask()? {
            self.narrow_to(words);
        }
        let mut closing_place = None;
        let mut awaits_grammar = false;
        if let Some(outline) = &sequence.outline {
            awaits_grammar =
                outline.reading().is_thinking() && sequence.grammars.await_answer(outline);
            if let Some(overrun) = outline.overrun(request.reasoning.budget) {
                match request.reasoning.pressure(&history.output, overrun, vocab_size) {
                    Pressure::Closing(place) => closing_place = Some(place),
                    Pressure::Character(words) => self.narrow_to(Arc::new(words)),
                }
            }
        }
        self.is_answer = sequence.is_answering();

        let extras = Extras {
            bitmask: self.bitmask(),
            seen: sequence.windows.seen(),
            bias: edits.bias,
            vetoed: if ahead == 0 { sequence.retries.vetoed() } else { &[] },
            closing_place,
            awaits_grammar,
            ahead,
        };
        if !request.masks.adds_nothing(&request.stops, history, &extras) {
            self.masks = request.masks.at(&request.plan, &request.stops, history, extras);
        }

        if let Some(dry) = sequence.stages().dry() {
            self.repeats = request.breakers.repeats(dry, vocab_size, history);
        }
        if let Some((start, factor)) = request.params.exponential_decay_length_penalty {
            let steps = (history.output.len() + ahead).saturating_sub(start);
            self.growth = Some((f64::from(factor).powf(steps as f64) as f32).min(f32::MAX));
        }
        if request.settings.has_effects() {
            let attempt = sequence.key_after(ahead).attempt();
            // A banned string can have every token drawn twice, which would rid a request of the operator's mark. The
            // same noise cannot bring the same token there, as the rewind has banned it.
            let keeps_mark = request.setup.marking.is_some()
                && attempt == sequence.retries.attempt_at(history.output.len());
            self.effects = request.settings.effects(&Upcoming {
                history,
                needs_new_noise: attempt > 0 && !keeps_mark,
                width,
                is_forced: matches!(self.masks, StepMasks::Forced(_)),
                has_second_row: sequence.negative_prompt().is_some(),
            });
        }
        Ok(())
    }

    /// Allows only the tokens that both `words` and the bitmasks so far allow.
    fn narrow_to(&mut self, mut words: Bitmask) {
        if let Some(earlier) = self.bitmask() {
            intersect(Arc::<Vec<u32>>::make_mut(&mut words), earlier);
        }
        self.own_bitmask = Some(words);
    }
}

/// All that a draw takes from its sequence's history, kept so that the sequence can move on or back. Verification
/// makes one for each position of a draft.
pub(crate) struct Outlook<'a> {
    pub(super) shaping: Shaping<'a>,
    pub(super) counts: Vec<TokenCount>,
    pub(super) key: DrawKey,
}

impl<'a> Outlook<'a> {
    /// The outlook of the next draw of a sequence that does not need [each step](crate::rules::needs::Need::EachStep).
    pub(crate) fn of(sequence: &Sequence, inputs: CallInputs<'a>) -> Result<Self, RowError> {
        let mut shaping = Shaping::default();
        shaping.fill(sequence, inputs, 0)?;
        Ok(Self { shaping, counts: sequence.windows.penalised().to_vec(), key: sequence.key })
    }

    /// Whether the grammars and the caller's bitmask let this token of the vocabulary through.
    pub(crate) fn allows(&self, token: u32) -> bool {
        is_allowed(self.shaping.bitmask(), token)
    }
}
