//! Holding a sequence to its grammar, to the format of its calls, and to the caller's constraint.

use std::sync::{Arc, OnceLock};

use sampling_ops::backend::is_allowed;

use super::bitmask::{Allowed, Bitmask};
use super::error::RowError;
use super::journal::Journal;
use super::outline::Outline;
use super::verdicts::{Judge, Verdict};
use crate::Constraint;
use crate::grammar::{Enforcer, Lead, Output, selector};
use crate::reading::{Layout, Piece, Point, Reading};
use crate::request::Request;
use crate::text::transcript::Transcript;

/// The part of a sequence that constrains its answer and its calls. Its enforcers sleep while the sequence thinks.
#[derive(Clone, Debug)]
pub(super) struct Grammars {
    /// The first output token that the grammar and the tools in the settings apply to.
    start: usize,
    /// The enforcer of the grammar in the settings.
    of_answer: Option<Enforcer>,
    /// The enforcer of the arguments of whichever call is under way.
    of_arguments: Option<Enforcer>,
    /// The enforcer of the constraint that the caller has attached.
    attached: Option<Enforcer>,
    /// Whether tokens are masked around the markup of calls.
    masks_calls: bool,
    /// The verdicts in thinking that has begun no marker, which are the same at every such step. Clones share them.
    in_plain_thinking: Option<Arc<OnceLock<Vec<(u32, Verdict)>>>>,
}

/// What the enforcers are asked about: a sequence's output so far, with all that says how to read it.
#[derive(Clone, Copy)]
pub(super) struct SoFar<'a> {
    pub(super) request: &'a Request,
    pub(super) output: &'a [u32],
    pub(super) journal: &'a Journal,
    pub(super) transcript: &'a Transcript,
    pub(super) outline: Option<&'a Outline>,
}

/// The text that an enforcer is asked about.
#[derive(Clone, Copy)]
enum Stretch {
    /// The answer, which starts at this place.
    Answer(Point),
    /// The arguments of the tool with this index, which start at this place.
    Arguments(usize, Point),
}

impl Grammars {
    /// The request's grammar and tools, if it has any, apply from the output token at `start` on.
    pub(super) fn new(request: &Request, start: usize) -> Self {
        let parts = &request.parts;
        Self {
            start,
            of_answer: parts.answer_grammar.clone().map(|origin| Enforcer::new(origin, start)),
            of_arguments: parts.arguments_grammar.clone().map(|origin| Enforcer::new(origin, 0)),
            attached: None,
            masks_calls: parts.layout.as_ref().is_some_and(|layout| layout.masks_calls()),
            in_plain_thinking: parts.layout.as_ref().map(|_| Arc::default()),
        }
    }

    /// The enforcers for the settings `new`, which replace `old` after `output_len` tokens. A grammar that stays the
    /// same keeps its place, and another starts at the next token.
    pub(super) fn for_new_settings(self, old: &Request, new: &Request, output_len: usize) -> Self {
        let is_same_grammar = new.has_grammar_of(old);
        // A grammar's masks have the stop tokens in them, so other stop tokens need a new enforcer.
        if is_same_grammar && new.stops.ending_tokens() == old.stops.ending_tokens() {
            // The markers of the thinking can be new.
            return Self {
                in_plain_thinking: new.parts.layout.as_ref().map(|_| Arc::default()),
                ..self
            };
        }
        let start = if is_same_grammar { self.start } else { output_len };
        Self { attached: self.attached, ..Self::new(new, start) }
    }

    /// Brings back any enforcer that starts past the end of an output of this length. Enforcers are not told of
    /// tokens as they come and go, so nothing else has to change.
    pub(super) fn truncate(&mut self, output_len: usize) {
        self.start = self.start.min(output_len);
        for enforcer in self.of_answer.iter_mut().chain(&mut self.attached) {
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

    /// Lets a throwaway copy of a sequence move the original's grammars, in place of copying them.
    pub(super) fn borrow_cursor(&mut self) {
        for enforcer in self.of_answer.iter_mut().chain(&mut self.of_arguments) {
            enforcer.borrow_cursor();
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.of_answer.is_none() && self.attached.is_none() && !self.masks_calls
    }

    pub(super) fn has_attached(&self) -> bool {
        self.attached.is_some()
    }

    /// Whether an output that stopped in its thinking would skip something that it has to have.
    pub(super) fn await_answer(&self, outline: &Outline) -> bool {
        self.of_answer.is_some() || self.attached.is_some() || outline.layout.demands_calls()
    }

    /// The first output token that the grammar and the tools in the settings apply to.
    pub(super) fn start(&self) -> usize {
        self.start
    }

    /// Whether the next mask can be made without waiting for a grammar to compile.
    pub(super) fn is_ready(&self, so_far: SoFar<'_>) -> bool {
        let are_asleep = so_far.outline.is_some_and(|outline| outline.reading().is_thinking());
        are_asleep || self.of_settings().all(Enforcer::is_ready)
    }

    /// Waits for the grammars in the settings to compile, and fails if one is invalid.
    pub(super) fn wait(&self) -> Result<(), RowError> {
        self.of_settings().try_for_each(Enforcer::check).map_err(failed)
    }

    /// Returns the work that is left for the masks of the request's samples in this step, and fails if there is none.
    fn work_left(&self, so_far: SoFar<'_>) -> Result<u64, RowError> {
        let grammar_work = || self.of_settings().map(Enforcer::work_done).sum();
        so_far.request.meter.work_left(grammar_work).map_err(failed)
    }

    /// Has each enforcer that is awake make its next mask, which it keeps.
    pub(super) fn prepare_masks(&self, so_far: SoFar<'_>) -> Result<(), RowError> {
        self.work_left(so_far)?;
        let mut of_answer = self.of_answer.as_ref();
        let mut answer_start = Point::default();
        if let Some(outline) = so_far.outline {
            let reading = outline.reading();
            if reading.is_thinking() {
                return Ok(());
            }
            if let Some(((tool, start), enforcer)) =
                reading.arguments().zip(self.of_arguments.as_ref())
            {
                so_far.mask(enforcer, Stretch::Arguments(tool, start))?;
            }
            of_answer = of_answer.filter(|_| reading.takes_answer(&outline.layout));
            answer_start = reading.answer_start();
        }
        for enforcer in of_answer.into_iter().chain(&self.attached) {
            so_far.mask(enforcer, Stretch::Answer(answer_start))?;
        }
        Ok(())
    }

    /// The tokens that may come next. `None` allows all.
    #[inline(never)]
    pub(super) fn mask(&self, so_far: SoFar<'_>) -> Result<Option<Bitmask>, RowError> {
        let work_left = self.work_left(so_far)?;
        let mut allowed = Allowed::all(so_far.request.plan.vocab_size);
        let Some(outline) = so_far.outline else {
            for enforcer in self.of_answer.iter().chain(&self.attached) {
                allowed.narrow_to(so_far.mask(enforcer, Stretch::Answer(Point::default()))?);
            }
            return Ok(allowed.words);
        };
        let reading = outline.reading();
        // An invalid grammar need not wait for the place where it applies to be reported.
        for enforcer in
            self.of_settings().filter(|enforcer| enforcer.is_ready() || !reading.is_thinking())
        {
            enforcer.check().map_err(failed)?;
        }

        let meter = &so_far.request.meter;
        let mut judge = Judge::new(
            &outline.layout,
            reading,
            self.of_answer.as_ref(),
            self.of_arguments.as_ref(),
        );
        judge.limit_work(work_left, meter);
        let before_answer = match (reading.arguments(), &self.of_arguments) {
            (Some((tool, start)), Some(enforcer)) => {
                allowed.narrow_to(so_far.mask(enforcer, Stretch::Arguments(tool, start))?);
                judge_tokens_past_arguments(outline, &mut judge, &mut allowed)?;
                Vec::new()
            }
            _ => self.mask_outside_arguments(so_far, outline, &mut judge, &mut allowed)?,
        };
        meter.add_markup_work(judge.own_work());
        if let Some(enforcer) = self.attached.as_ref().filter(|_| !reading.is_thinking()) {
            so_far.narrow_to_answer(&mut allowed, enforcer, reading, reading.is_undecided())?;
            for token in before_answer.into_iter().filter(|_| reading.is_undecided()) {
                allowed.set(token, true);
            }
        }
        Ok(allowed.words)
    }

    /// Narrows `allowed` to what the settings allow in the thinking, in the answer or in markup. Returns the tokens that
    /// are allowed because they could come before the answer.
    fn mask_outside_arguments(
        &self,
        so_far: SoFar<'_>,
        outline: &Outline,
        judge: &mut Judge<'_>,
        allowed: &mut Allowed,
    ) -> Result<Vec<u32>, RowError> {
        let layout = &*outline.layout;
        let reading = outline.reading();
        let is_in_answer = reading.takes_answer(layout);
        if let Some(enforcer) = self.of_answer.as_ref().filter(|_| is_in_answer) {
            so_far.narrow_to_answer(allowed, enforcer, reading, reading.is_in_markup())?;
        } else if self.masks_calls && !is_in_answer && !reading.is_thinking() {
            allowed.clear();
        }
        // A stop token ends the output, so it is never allowed for what its text could start.
        let stop_tokens = so_far.request.stops.ending_tokens();
        let may_stop = |&token: &u32| match self.of_answer {
            Some(_) if is_in_answer => allowed.has(token),
            _ => reading.is_thinking() || may_stop_with(layout, reading, token),
        };
        let stops_allowed: Vec<bool> = stop_tokens.iter().map(may_stop).collect();

        let mut before_answer = Vec::new();
        let mut apply = |token: u32, verdict: Verdict| {
            if verdict != Verdict::Plain {
                allowed.set(token, verdict != Verdict::Refused);
            }
            if verdict == Verdict::BeforeAnswer && !so_far.request.stops.ends_with(token) {
                before_answer.push(token);
            }
        };
        match self.in_plain_thinking.as_ref().filter(|_| reading.is_in_plain_thinking()) {
            Some(known) => {
                let verdicts = match known.get() {
                    Some(verdicts) => verdicts,
                    None => {
                        let verdicts = judge.all_verdicts().map_err(failed)?;
                        known.get_or_init(|| verdicts)
                    }
                };
                judge.charge_for_known(verdicts.len()).map_err(failed)?;
                for &(token, verdict) in verdicts {
                    apply(token, verdict);
                }
            }
            None => judge.for_each_token(apply).map_err(failed)?,
        }
        for (&token, is_allowed) in stop_tokens.iter().zip(stops_allowed) {
            allowed.set(token, is_allowed);
        }
        Ok(before_answer)
    }

    /// Whether `piece`, as the next one, leaves a grammar with nothing more to allow. It fails if one refuses the
    /// piece's token. A grammar that is still compiling judges the token at a later step.
    #[inline(never)]
    pub(super) fn are_completed_by(
        &self,
        so_far: SoFar<'_>,
        token: u32,
        piece: Piece<'_>,
        next_reading: Option<&Reading>,
    ) -> Result<bool, RowError> {
        self.work_left(so_far)?;
        let is_stop_token = so_far.request.stops.ends_with(token);
        let mut is_complete = false;
        let mut answer_start = Point::default();
        let mut enforcers = [self.of_answer.as_ref(), self.attached.as_ref()];
        if let Some((outline, next)) = so_far.outline.zip(next_reading) {
            let layout = &*outline.layout;
            if self.masks_calls {
                self.check_against_calls(so_far, outline, next, token, piece)?;
                is_complete = next.is_complete(layout);
            }
            answer_start = next.answer_start();
            if next.is_thinking() {
                return Ok(is_complete);
            }
            if answer_start.token > so_far.output.len() {
                return Ok(is_complete || self.are_completed_by_lead(next, piece.bytes));
            }
            // A stop token settles that the text so far is the answer. Any other token can leave that open.
            if !next.takes_answer(layout) || (next.is_in_markup() && !is_stop_token) {
                enforcers[0] = None;
            }
            if next.is_undecided() && !is_stop_token {
                enforcers[1] = None;
            }
        }
        let answer = Stretch::Answer(answer_start);
        for enforcer in enforcers.into_iter().flatten().filter(|enforcer| enforcer.is_ready()) {
            if !is_stop_token {
                is_complete |=
                    so_far.is_finished_by(enforcer, answer, so_far.output.len(), token)?;
            } else if !is_allowed(Some(&so_far.mask(enforcer, answer)?), token) {
                return Err(early_stop(token));
            }
        }
        Ok(is_complete)
    }

    /// Whether a grammar is complete although its answer began inside the last token. `bytes` are that token's, and
    /// `reading` is the one after it.
    fn are_completed_by_lead(&self, reading: &Reading, bytes: &[u8]) -> bool {
        let lead_len = reading.byte_len() - reading.answer_start().byte;
        let lead = &bytes[bytes.len().saturating_sub(lead_len)..];
        let mut enforcers = self.of_answer.iter().chain(&self.attached);
        !reading.is_in_markup()
            && enforcers.any(|enforcer| enforcer.is_ready() && enforcer.is_finished_by_lead(lead))
    }

    /// Fails if the format of calls or the grammar of their arguments refuses `token`, after which the reading is `next`.
    fn check_against_calls(
        &self,
        so_far: SoFar<'_>,
        outline: &Outline,
        next: &Reading,
        token: u32,
        piece: Piece<'_>,
    ) -> Result<(), RowError> {
        let layout = &*outline.layout;
        let reading = outline.reading();
        // Arguments that have ended are never looked at again, so their end has to wait for the grammar.
        let stays_in_arguments = next.arguments().is_some()
            && (reading.arguments().is_none() || reading.arguments() == next.arguments());
        let enforcer = self
            .of_arguments
            .as_ref()
            .filter(|enforcer| enforcer.is_ready() || !stays_in_arguments);
        let arguments = reading.arguments().map(|(tool, start)| Stretch::Arguments(tool, start));

        if so_far.request.stops.ends_with(token) {
            let may_stop = match (arguments, &self.of_arguments) {
                (Some(arguments), Some(enforcer)) => {
                    is_allowed(Some(&so_far.mask(enforcer, arguments)?), token)
                }
                _ => reading.is_thinking() || may_stop_with(layout, reading, token),
            };
            return if may_stop { Ok(()) } else { Err(early_stop(token)) };
        }
        if let (Some(arguments), Some(enforcer)) = (arguments, enforcer) {
            so_far.is_finished_by(enforcer, arguments, so_far.output.len(), token)?;
        }
        // Markup takes no special token but its own, although a reading passes over one that has no text.
        let is_in_markup =
            !reading.is_thinking() && !reading.takes_answer(layout) && arguments.is_none();
        let is_stray = is_in_markup
            && layout
                .table
                .as_ref()
                .is_some_and(|table| table.is_special(token) || table.bytes_of(token).is_empty())
            && !layout.marker_tokens().any(|own| own == token);
        if is_stray
            || Judge::new(layout, reading, None, enforcer).verdict(piece).map_err(failed)?
                == Verdict::Refused
        {
            let count = so_far.output.len();
            return Err(failed(format!(
                "token {token} is refused after {count} token(s): the format of calls does not allow it"
            )));
        }
        Ok(())
    }

    /// Whether the output's last token has left a grammar with nothing more to allow.
    pub(super) fn are_complete(&self, so_far: SoFar<'_>) -> bool {
        let Some((&last, before)) = so_far.output.split_last() else { return false };
        let mut answer_start = Point::default();
        if let Some(outline) = so_far.outline {
            let reading = outline.reading();
            if reading.is_thinking() || reading.is_undecided() {
                return false;
            }
            if reading.is_complete(&outline.layout) {
                return true;
            }
            answer_start = reading.answer_start();
            if answer_start.token > before.len() && self.start <= before.len() {
                let bytes = so_far.transcript.bytes_of(&so_far.request.speller, before.len(), last);
                return self.are_completed_by_lead(reading, bytes);
            }
        }
        self.of_answer.iter().chain(&self.attached).any(|enforcer| {
            let governs_last = answer_start.token.max(enforcer.start) <= before.len();
            governs_last
                && so_far.is_finished_by(
                    enforcer,
                    Stretch::Answer(answer_start),
                    before.len(),
                    last,
                ) == Ok(true)
        })
    }

    fn of_settings(&self) -> impl Iterator<Item = &Enforcer> {
        self.of_answer.iter().chain(&self.of_arguments)
    }
}

/// Bans the tokens that would end the current arguments, and then go on with what the format does not allow.
fn judge_tokens_past_arguments(
    outline: &Outline,
    judge: &mut Judge<'_>,
    allowed: &mut Allowed,
) -> Result<(), RowError> {
    let layout = &*outline.layout;
    let (Some(calls), Some(table)) = (&layout.calls, &layout.table) else { return Ok(()) };
    let reading = outline.reading();
    for &token in &calls.tokens_past_arguments {
        let bytes = table.bytes_of(token);
        if allowed.has(token)
            && reading.leaves_arguments_within(layout, bytes)
            && judge.verdict(Piece { token: Some(token), bytes }).map_err(failed)?
                == Verdict::Refused
        {
            allowed.set(token, false);
        }
    }
    Ok(())
}

/// Whether the layout lets the stop token `token` end the output. It does if the output is whole as it is, or if the token
/// is the marker that makes it whole.
fn may_stop_with(layout: &Layout, reading: &Reading, token: u32) -> bool {
    if reading.may_end(layout) {
        return true;
    }
    let bytes = layout.table.as_ref().map_or(&[][..], |table| table.bytes_of(token));
    let mut next = reading.clone();
    !reading.takes_answer(layout)
        && next.read(layout, Piece { token: Some(token), bytes }, |_| {})
        && next.may_end(layout)
}

impl SoFar<'_> {
    /// Narrows `allowed` to what an enforcer of the answer allows. If the output `has_other_reading`, an enforcer that
    /// refuses it as an answer allows nothing, and does not fail.
    fn narrow_to_answer(
        self,
        allowed: &mut Allowed,
        enforcer: &Enforcer,
        reading: &Reading,
        has_other_reading: bool,
    ) -> Result<(), RowError> {
        match self.mask(enforcer, Stretch::Answer(reading.answer_start())) {
            Ok(words) => allowed.narrow_to(words),
            Err(_) if has_other_reading => allowed.clear(),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The tokens that an enforcer allows after the whole output.
    fn mask(self, enforcer: &Enforcer, stretch: Stretch) -> Result<Bitmask, RowError> {
        let vocab_size = self.request.plan.vocab_size;
        let stop_tokens = self.request.stops.ending_tokens();
        self.ask(enforcer, stretch, self.output.len(), |output| {
            enforcer.mask(output, vocab_size, stop_tokens)
        })
    }

    /// Whether an enforcer has finished after the first `end` tokens of the output, and then `next`.
    fn is_finished_by(
        self,
        enforcer: &Enforcer,
        stretch: Stretch,
        end: usize,
        next: u32,
    ) -> Result<bool, RowError> {
        self.ask(enforcer, stretch, end, |output| enforcer.is_finished_by(output, next))
    }

    /// Puts a question to an enforcer about the tokens that it governs among the first `end` of the output.
    fn ask<T>(
        self,
        enforcer: &Enforcer,
        stretch: Stretch,
        end: usize,
        question: impl FnOnce(Output<'_>) -> Result<T, String>,
    ) -> Result<T, RowError> {
        let mut lead_bytes = Vec::new();
        let (Stretch::Answer(first) | Stretch::Arguments(_, first)) = stretch;
        if let Stretch::Arguments(tool, _) = stretch {
            let calls = self.outline.and_then(|outline| outline.layout.calls.as_ref());
            lead_bytes =
                selector(tool, calls.map_or(0, |calls| calls.offer.tools.len())).into_bytes();
        }
        let start = first.token.max(enforcer.start);
        if start > enforcer.start {
            // The token before the first whole one can hold the first bytes of the stretch.
            let bytes =
                self.transcript.bytes_of(&self.request.speller, start - 1, self.output[start - 1]);
            let count = self.transcript.after(start).byte_len - first.byte;
            lead_bytes.extend_from_slice(&bytes[bytes.len() - count..]);
        }
        let lead = match &lead_bytes[..] {
            [] if start == 0 && self.transcript.opens_text() => Lead::OpensText,
            [] => Lead::Plain,
            bytes => Lead::Bytes(bytes),
        };
        let fingerprint = &|count: usize| self.journal.fingerprint_at(start + count);
        question(Output { lead, tokens: &self.output[start..end], fingerprint }).map_err(failed)
    }
}

fn early_stop(token: u32) -> RowError {
    failed(format!("stop token {token} is refused: the output is not complete"))
}

fn failed(message: String) -> RowError {
    RowError::Constraint { message }
}
