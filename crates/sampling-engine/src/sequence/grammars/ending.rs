//! Checking a token that is about to be added, and whether it leaves a grammar complete.

use sampling_ops::backend::is_allowed;

use super::asking::{SoFar, Stretch, failed};
use super::{Grammars, may_stop_with};
use crate::reading::{Piece, Point, Reading};
use crate::sequence::error::RowError;
use crate::sequence::outline::Outline;
use crate::sequence::verdicts::{Judge, Verdict};

impl Grammars {
    /// Whether `piece`, as the next one, leaves a grammar with nothing more to allow. It fails if one refuses the
    /// piece's token. A grammar that is still compiling judges the token at a later step.
    #[inline(never)]
    pub(in crate::sequence) fn are_completed_by(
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
    pub(in crate::sequence) fn are_complete(&self, so_far: SoFar<'_>) -> bool {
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
}

fn early_stop(token: u32) -> RowError {
    failed(format!("stop token {token} is refused: the output is not complete"))
}
