//! Which part of its output a sequence is in, after each of its tokens.

use std::sync::Arc;

use crate::chunked::Chunked;
use crate::history::History;
use crate::reading::{Layout, Piece, Reading};
use crate::request::Request;
use crate::text::transcript::Transcript;

/// The part of a sequence that follows its thinking, its answer and its calls. Only a sequence whose request has a
/// layout has one.
#[derive(Clone, Debug)]
pub(super) struct Outline {
    pub(super) layout: Arc<Layout>,
    /// Whether the prompt has left the thinking open.
    pub(super) starts_as_thinking: bool,
    /// The state before each output token, so that going back to a token is only a cut.
    earlier: Chunked<State>,
    latest: State,
}

#[derive(Clone, Debug)]
struct State {
    reading: Reading,
    /// How many tokens of thinking there were when the thinking was found to loop, if it has been.
    looped_at: Option<usize>,
}

impl Outline {
    /// Reads the output of `history`. The request's grammar and tools apply from the token at `grammar_start` on.
    pub(super) fn new(
        request: &Request,
        history: &History,
        transcript: &Transcript,
        grammar_start: usize,
    ) -> Option<Box<Self>> {
        let layout = request.parts.layout.clone()?;
        let starts_as_thinking = request.reasoning.is_open_after(&history.prompt);
        let latest = State { reading: Reading::new(&layout, starts_as_thinking), looped_at: None };
        let mut outline =
            Box::new(Self { layout, starts_as_thinking, earlier: Chunked::default(), latest });
        for (place, &token) in history.output.iter().enumerate() {
            if place == grammar_start {
                outline.put_in_force();
            }
            let bytes = transcript.bytes_of(&request.speller, place, token);
            outline.push(request, &history.output[..place], Piece { token: Some(token), bytes });
        }
        outline.put_in_force();
        Some(outline)
    }

    fn put_in_force(&mut self) {
        self.latest.reading.put_in_force(&self.layout, |_| {});
    }

    pub(super) fn reading(&self) -> &Reading {
        &self.latest.reading
    }

    /// The reading as it would be after `piece`.
    pub(super) fn reading_after(&self, piece: Piece<'_>) -> Reading {
        let mut reading = self.reading().clone();
        reading.read(&self.layout, piece, |_| {});
        reading
    }

    /// Takes the token of `piece`, which is about to be added to `output`.
    #[inline(never)]
    pub(super) fn push(&mut self, request: &Request, output: &[u32], piece: Piece<'_>) {
        self.earlier.push(self.latest.clone());
        let State { reading, looped_at } = &mut self.latest;
        reading.read(&self.layout, piece, |_| {});
        if looped_at.is_none()
            && reading.is_thinking()
            && piece.token.is_some_and(|token| request.stops.is_repetition(output, token))
        {
            *looped_at = Some(reading.thinking_tokens());
        }
    }

    /// Goes back to an output of this length, which is shorter than the current one.
    pub(super) fn truncate(&mut self, output_len: usize) {
        self.latest = self.earlier.at(output_len).clone();
        self.earlier.truncate(output_len);
        // The grammar and the tools always apply to the next token, even if they came in after this place.
        self.put_in_force();
    }

    /// If the sequence is thinking and has to stop, by how many tokens it has passed the place where it had to.
    pub(super) fn overrun(&self, budget: usize) -> Option<usize> {
        let State { reading, looped_at } = &self.latest;
        let allowed = looped_at.map_or(budget, |count| count.min(budget));
        reading.thinking_tokens().checked_sub(allowed).filter(|_| reading.is_thinking())
    }
}
