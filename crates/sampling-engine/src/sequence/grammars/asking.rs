//! Putting a question to an enforcer about the stretch of an output that it governs.

use crate::grammar::{Enforcer, Lead, Output, selector};
use crate::reading::{Point, Reading};
use crate::request::Request;
use crate::sequence::bitmask::{Allowed, Bitmask};
use crate::sequence::error::RowError;
use crate::sequence::journal::Journal;
use crate::sequence::outline::Outline;
use crate::text::transcript::Transcript;

/// What the enforcers are asked about: a sequence's output so far, with all that says how to read it.
#[derive(Clone, Copy)]
pub(in crate::sequence) struct SoFar<'a> {
    pub(in crate::sequence) request: &'a Request,
    pub(in crate::sequence) output: &'a [u32],
    pub(in crate::sequence) journal: &'a Journal,
    pub(in crate::sequence) transcript: &'a Transcript,
    pub(in crate::sequence) outline: Option<&'a Outline>,
}

/// The text that an enforcer is asked about.
#[derive(Clone, Copy)]
pub(super) enum Stretch {
    /// The answer, which starts at this place.
    Answer(Point),
    /// The arguments of the tool with this index, which start at this place.
    Arguments(usize, Point),
}

impl SoFar<'_> {
    /// Narrows `allowed` to what an enforcer of the answer allows. If the output `has_other_reading`, an enforcer that
    /// refuses it as an answer allows nothing, and does not fail.
    pub(super) fn narrow_to_answer(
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
    pub(super) fn mask(self, enforcer: &Enforcer, stretch: Stretch) -> Result<Bitmask, RowError> {
        let vocab_size = self.request.plan.vocab_size;
        let stop_tokens = self.request.stops.ending_tokens();
        self.ask(enforcer, stretch, self.output.len(), |output| {
            enforcer.mask(output, vocab_size, stop_tokens)
        })
    }

    /// Whether an enforcer has finished after the first `end` tokens of the output, and then `next`.
    pub(super) fn is_finished_by(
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

pub(super) fn failed(message: String) -> RowError {
    RowError::Constraint { message }
}
