//! What a sequence's history does to a draw: to the next one, and to those that can be known early.

use std::sync::Arc;

use sampling_ops::backend::{DrawKey, Repeats, is_allowed};

use super::guidance::intersect;
use super::{RowError, Sequence};
use crate::RowEdits;
use crate::masks::counts::WindowCounts;
use crate::masks::reasoning::Pressure;
use crate::masks::{Extras, StepMasks};
use crate::request::Request;

/// One draw's masks and repeats. It borrows only from the caller's edits.
#[derive(Default)]
pub(super) struct Shaping<'a> {
    /// The caller's own, and then the grammars' with that one in it.
    edited: Option<&'a [u32]>,
    guided: Option<Arc<Vec<u32>>>,
    pub(super) masks: StepMasks,
    pub(super) repeats: Repeats,
    /// That of the length decay, once it has started.
    pub(super) growth: Option<f32>,
}

impl<'a> Shaping<'a> {
    #[inline]
    pub(super) fn bitmask(&self) -> Option<&[u32]> {
        self.guided.as_deref().map(Vec::as_slice).or(self.edited)
    }

    /// For the token that comes `ahead` after the next. Only a sequence that
    /// [can run ahead](Sequence::check_ahead) has more than 0.
    #[inline]
    pub(super) fn fill(
        &mut self,
        sequence: &Sequence,
        vocab_size: usize,
        edits: RowEdits<'a>,
        ahead: usize,
    ) -> Result<(), RowError> {
        sequence.check_unfinished()?;
        sequence.check_vocab_size(vocab_size)?;
        if edits.bitmask.is_some() || !edits.bias.is_empty() || edits.unconditional.is_some() {
            edits.validate(vocab_size).map_err(RowError::InvalidEdits)?;
        }
        self.edited = edits.bitmask;
        if sequence.is_guided()
            && let Some(mut words) = sequence.constraint_mask()?
        {
            edits.bitmask.inspect(|own| intersect(Arc::<Vec<u32>>::make_mut(&mut words), own));
            self.guided = Some(words);
        }
        let Request { plan, masks, breakers, stops, reasoning, .. } = &*sequence.request;
        let is_thinking = sequence.answer_start.is_none() && !sequence.is_undecided();
        let marker_place = match is_thinking
            .then(|| reasoning.pressure(sequence.output(), vocab_size))
            .flatten()
        {
            None => None,
            Some(Pressure::Marker(place)) => Some(place),
            Some(Pressure::Character(mut words)) => {
                self.bitmask().inspect(|others| intersect(&mut words, others));
                self.guided = Some(words.into());
                None
            }
        };
        if let Some((start, factor)) = sequence.params().exponential_decay_length_penalty {
            let steps = (sequence.output().len() + ahead).saturating_sub(start);
            self.growth = Some((f64::from(factor).powf(steps as f64) as f32).min(f32::MAX));
        }
        let extras = Extras {
            bitmask: self.bitmask(),
            seen: sequence.seen.as_slice(),
            bias: edits.bias,
            vetoed: if ahead == 0 { &sequence.vetoed } else { &[] },
            marker_place,
            awaits_grammar: is_thinking && sequence.is_guided(),
            ahead,
        };
        if !masks.adds_nothing(stops, &sequence.history, &extras) {
            self.masks = masks.at(plan, stops, &sequence.history, extras);
        }
        plan.dry()
            .inspect(|dry| self.repeats = breakers.repeats(dry, vocab_size, &sequence.history));
        Ok(())
    }
}

/// All that a draw takes from its sequence's history, kept so that the sequence can move on or back.
pub(crate) struct Outlook<'a> {
    pub(super) shaping: Shaping<'a>,
    pub(super) counts: WindowCounts,
    pub(super) key: DrawKey,
}

impl<'a> Outlook<'a> {
    /// Of the next draw of a sequence that [has outlooks](Sequence::has_outlooks).
    pub(crate) fn of(
        sequence: &Sequence,
        vocab_size: usize,
        edits: RowEdits<'a>,
    ) -> Result<Self, RowError> {
        let mut shaping = Shaping::default();
        shaping.fill(sequence, vocab_size, edits, 0)?;
        Ok(Self { shaping, counts: sequence.counts.clone(), key: sequence.key })
    }

    /// Whether the grammars and the caller's bitmask let this token of the vocabulary through.
    pub(crate) fn allows(&self, token: u32) -> bool {
        is_allowed(self.shaping.bitmask(), token)
    }
}

impl Sequence {
    /// Whether a draw follows from the tokens before it alone. A selector also learns from their
    /// logits, and code on the host is shown the sequence itself.
    pub(crate) fn has_outlooks(&self) -> bool {
        self.request.plan.selector.is_none()
            && self.processors.is_empty()
            && !self.has_host_stages()
    }

    /// Fails if a draw depends on what the tokens before it are, and not only on how many they are.
    pub(crate) fn check_ahead(&self) -> Result<(), RowError> {
        let Request { plan, masks, reasoning, .. } = &*self.request;
        let obstacles = [
            (plan.penalties().is_some(), "a repetition, frequency or presence penalty"),
            (plan.dry().is_some(), "DRY"),
            (masks.has_ngrams(), "no_repeat_ngram_size"),
            (masks.has_longer_words(), "a bad word or a sequence_bias of several tokens"),
            (!self.request.banned_strings.is_empty(), "banned_strings"),
            (self.guidance_scale().is_some(), "guidance_scale"),
            (self.request.mark.is_some(), "a watermark"),
            (self.request.timestamps.is_some(), "return_timestamps"),
            (plan.selector.is_some(), "mirostat or adaptive-p"),
            (self.is_guided(), "a grammar or constraint"),
            (self.answer_start.is_none() && reasoning.has_budget(), "thinking_budget"),
            (self.request.is_beam(), "beam search"),
            (!self.has_outlooks(), "a processor or stage of the caller's"),
        ];
        let obstacle = obstacles.into_iter().find(|&(is_there, _)| is_there);
        obstacle.map_or(Ok(()), |(_, setting)| Err(RowError::NeedsLastToken { setting }))
    }

    /// The key that its next draw will have, once it has `steps` more tokens.
    pub(crate) fn key_after(&self, steps: usize) -> DrawKey {
        let mut key = self.key;
        if steps > 0 {
            key.move_to(self.position() + steps);
        }
        key
    }
}
