//! Holding a sequence to its grammar and to the caller's constraint.

use std::sync::Arc;

use sampling_ops::backend::is_allowed;

use super::error::RowError;
use super::journal::Journal;
use crate::Constraint;
use crate::grammar::{Enforcer, Lead, Output};
use crate::request::Request;
use crate::rules::reasoning::Opening;
use crate::rules::thinking::Thinking;

/// Bit `id % 32` of word `id / 32` allows a token. An enforcer shares the words with its cache until they change.
pub(super) type Bitmask = Arc<Vec<u32>>;

/// The part of a sequence that constrains its answer. Its enforcers sleep while the sequence thinks.
#[derive(Clone, Debug)]
pub(super) struct Grammars {
    /// The enforcer of the grammar in the settings.
    of_settings: Option<Enforcer>,
    /// The enforcer of the constraint that the caller has attached.
    attached: Option<Enforcer>,
}

/// What the enforcers are asked about: a sequence's output so far, with all that says how to read it.
#[derive(Clone, Copy)]
pub(super) struct SoFar<'a> {
    pub(super) request: &'a Request,
    pub(super) output: &'a [u32],
    pub(super) journal: &'a Journal,
    pub(super) thinking: Thinking,
    /// Whether the output is the start of a whole text.
    pub(super) opens_text: bool,
}

impl Grammars {
    /// The request's grammar, if it has one, applies from the output token at `start` on.
    pub(super) fn new(request: &Request, start: usize) -> Self {
        let of_settings = request.grammar.clone().map(|origin| Enforcer::new(origin, start));
        Self { of_settings, attached: None }
    }

    /// The enforcers for the settings `new`, which replace `old` after `output_len` tokens. A grammar that stays the
    /// same keeps its place, and another starts at the next token.
    pub(super) fn for_new_settings(self, old: &Request, new: &Request, output_len: usize) -> Self {
        let is_same_grammar = new.has_grammar_of(old);
        // A grammar's masks have the stop tokens in them, so other stop tokens need a new enforcer.
        if is_same_grammar && new.stops.ending_tokens() == old.stops.ending_tokens() {
            return self;
        }
        let start = self.start().filter(|_| is_same_grammar).unwrap_or(output_len);
        Self { attached: self.attached, ..Self::new(new, start) }
    }

    /// Brings back any enforcer that starts past the end of an output of this length. Enforcers are not told of
    /// tokens as they come and go, so nothing else has to change.
    pub(super) fn truncate(&mut self, output_len: usize) {
        for enforcer in self.of_settings.iter_mut().chain(&mut self.attached) {
            enforcer.start = enforcer.start.min(output_len);
        }
    }

    /// Holds the output to `constraint` from the token at `start` on.
    pub(super) fn attach(&mut self, constraint: Box<dyn Constraint>, start: usize) {
        self.attached = Some(Enforcer::attached(constraint, start));
    }

    /// Removes the attached constraint, and returns whether there was one.
    pub(super) fn detach(&mut self) -> bool {
        self.attached.take().is_some()
    }

    /// Lets a throwaway copy of a sequence move the original's grammar, in place of copying it.
    pub(super) fn borrow_cursor(&mut self) {
        if let Some(enforcer) = &mut self.of_settings {
            enforcer.borrow_cursor();
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.of_settings.is_none() && self.attached.is_none()
    }

    pub(super) fn has_attached(&self) -> bool {
        self.attached.is_some()
    }

    /// The first output token that the grammar in the settings applies to.
    pub(super) fn start(&self) -> Option<usize> {
        self.of_settings.as_ref().map(|enforcer| enforcer.start)
    }

    /// Whether the next mask can be made without waiting for a grammar to compile.
    pub(super) fn is_ready(&self, so_far: SoFar<'_>) -> bool {
        let are_asleep = so_far.thinking.is_under_way(&so_far.request.reasoning, so_far.output);
        are_asleep || self.enforcers().all(Enforcer::is_ready)
    }

    /// Waits for the grammar in the settings to compile, and fails if it is invalid.
    pub(super) fn wait(&self) -> Result<(), RowError> {
        self.of_settings.as_ref().map_or(Ok(()), Enforcer::check).map_err(failed)
    }

    /// The tokens that may come next. `None` allows all.
    #[inline(never)]
    pub(super) fn mask(&self, so_far: SoFar<'_>) -> Result<Option<Bitmask>, RowError> {
        if let Some(answer_start) = so_far.thinking.answer_start() {
            self.mask_of_answer(so_far, answer_start)
        } else if so_far.thinking.is_undecided(&so_far.request.reasoning, so_far.output) {
            self.mask_while_undecided(so_far).map(Some)
        } else {
            self.mask_while_thinking(so_far)
        }
    }

    /// The tokens that every enforcer allows, for an answer that starts at this place in the output.
    fn mask_of_answer(
        &self,
        so_far: SoFar<'_>,
        answer_start: usize,
    ) -> Result<Option<Bitmask>, RowError> {
        let mut allowed: Option<Bitmask> = None;
        for enforcer in self.enforcers() {
            let own = so_far.mask(enforcer, answer_start)?;
            match &mut allowed {
                None => allowed = Some(own),
                Some(words) => intersect(Arc::<Vec<u32>>::make_mut(words), &own),
            }
        }
        Ok(allowed)
    }

    /// The output could still open the thinking. So the next token either goes on towards that, or shows that all
    /// the output is the answer, which must then fit the enforcers.
    fn mask_while_undecided(&self, so_far: SoFar<'_>) -> Result<Bitmask, RowError> {
        self.wait()?;
        let vocab_size = so_far.request.plan.vocab_size;
        // If an enforcer refuses the output as the start of an answer, only the thinking is left.
        let as_answer = self.mask_of_answer(so_far, 0).ok().flatten();
        let mut words =
            as_answer.map_or_else(|| vec![0; vocab_size.div_ceil(32)], Arc::unwrap_or_clone);
        for id in 0..vocab_size as u32 {
            if so_far.request.reasoning.opening(so_far.output, Some(id)) != Opening::Declined {
                words[id as usize / 32] |= 1 << (id % 32);
            }
        }
        Ok(Arc::new(words))
    }

    /// Thinking is free, but for the tokens that would end it and also start an answer that the grammar refuses.
    fn mask_while_thinking(&self, so_far: SoFar<'_>) -> Result<Option<Bitmask>, RowError> {
        // An invalid grammar need not wait for the end of the thinking to be reported.
        for enforcer in self.enforcers().filter(|enforcer| enforcer.is_ready()) {
            enforcer.check().map_err(failed)?;
        }
        let Some(enforcer) = &self.of_settings else { return Ok(None) };
        let word_count = so_far.request.plan.vocab_size.div_ceil(32);
        let mut allowed = None;
        for (id, answer_bytes) in so_far.request.reasoning.overshooting(so_far.output) {
            if !enforcer.can_begin_with(answer_bytes) {
                let words = allowed.get_or_insert_with(|| vec![u32::MAX; word_count]);
                words[id as usize / 32] &= !(1 << (id % 32));
            }
        }
        Ok(allowed.map(Arc::new))
    }

    /// Whether `token`, as the next one, leaves an enforcer with nothing more to allow. It fails if one refuses the
    /// token. A grammar that is still compiling judges the token at a later step.
    #[inline(never)]
    pub(super) fn are_completed_by(&self, so_far: SoFar<'_>, token: u32) -> Result<bool, RowError> {
        let SoFar { request, output, thinking, .. } = so_far;
        let answer_start = match thinking.answer_start_after(&request.reasoning, output, token) {
            Some(start) if start <= output.len() => start,
            // The token is part of the thinking.
            _ => return Ok(false),
        };
        let mut is_complete = false;
        for enforcer in self.enforcers().filter(|enforcer| enforcer.is_ready()) {
            if !request.stops.ends_with(token) {
                is_complete |=
                    so_far.is_finished_by(enforcer, answer_start, output.len(), token)?;
            } else if !is_allowed(Some(&so_far.mask(enforcer, answer_start)?), token) {
                return Err(failed(format!(
                    "stop token {token} is refused: the output is not complete"
                )));
            }
        }
        Ok(is_complete)
    }

    /// Whether the output's last token has left an enforcer with nothing more to allow.
    pub(super) fn are_complete(&self, so_far: SoFar<'_>) -> bool {
        let Some(answer_start) = so_far.thinking.answer_start() else { return false };
        let Some((&last, before)) = so_far.output.split_last() else { return false };
        self.enforcers().any(|enforcer| {
            let governs_last = answer_start.max(enforcer.start) <= before.len();
            governs_last
                && so_far.is_finished_by(enforcer, answer_start, before.len(), last) == Ok(true)
        })
    }

    fn enforcers(&self) -> impl Iterator<Item = &Enforcer> {
        self.of_settings.iter().chain(&self.attached)
    }
}

impl SoFar<'_> {
    /// The tokens that an enforcer allows after the whole output.
    fn mask(self, enforcer: &Enforcer, answer_start: usize) -> Result<Bitmask, RowError> {
        let vocab_size = self.request.plan.vocab_size;
        let stop_tokens = self.request.stops.ending_tokens();
        self.ask(enforcer, answer_start, self.output.len(), |output| {
            enforcer.mask(output, vocab_size, stop_tokens)
        })
    }

    /// Whether an enforcer has finished after the first `end` tokens of the output, and then `next`.
    fn is_finished_by(
        self,
        enforcer: &Enforcer,
        answer_start: usize,
        end: usize,
        next: u32,
    ) -> Result<bool, RowError> {
        self.ask(enforcer, answer_start, end, |output| enforcer.is_finished_by(output, next))
    }

    /// Puts a question to an enforcer about the tokens that it governs among the first `end` of the output.
    fn ask<T>(
        self,
        enforcer: &Enforcer,
        answer_start: usize,
        end: usize,
        question: impl FnOnce(Output<'_>) -> Result<T, String>,
    ) -> Result<T, RowError> {
        let start = answer_start.max(enforcer.start);
        let mut lead = Lead::Plain;
        if start == 0 && self.opens_text {
            lead = Lead::OpensText;
        } else if start > enforcer.start {
            // The token that ended the thinking can hold the first bytes of the answer.
            let bytes = self.request.reasoning.answer_bytes_in_last(&self.output[..start]);
            if !bytes.is_empty() {
                lead = Lead::Bytes(bytes);
            }
        }
        let fingerprint = &|count: usize| self.journal.fingerprint_at(start + count);
        question(Output { lead, tokens: &self.output[start..end], fingerprint }).map_err(failed)
    }
}

/// Clears the bits of `words` that are not set in `others`.
pub(super) fn intersect(words: &mut [u32], others: &[u32]) {
    for (word, other) in words.iter_mut().zip(others) {
        *word &= other;
    }
}

fn failed(message: String) -> RowError {
    RowError::Constraint { message }
}
