//! The one reading of an output as thinking, answer and tool calls.
//!
//! A request's markers, its tools and the sampler's format are compiled to a [`Layout`]. A [`Reading`] is the state of
//! one output under that layout, and moves on with each token. Everything that depends on the parts of an output comes
//! from that state:
//!
//! - the masks allow a token if a copy of the reading can take it;
//! - the message and the streamed parts are made from the [`Event`]s that the reading reports;
//! - stop strings, grammars and the thinking budget ask it where the answer starts, and how much was thinking.
//!
//! `compile` turns markers and templates into the steps of a `program`, `machine` runs that over an output, and a
//! `scanner` takes over from it inside a call's arguments.

mod compile;
mod event;
mod layout;
mod machine;
mod program;
mod scanner;

pub(crate) use event::{Event, Role};
pub(crate) use layout::{Ingredients, Layout, ThinkingMarkers};
use machine::Machine;
pub(crate) use program::Point;
use program::{Purpose, Thread};
use scanner::{Scanned, Scanner};

use crate::tools::offer::Demand;
use crate::vocabulary::marker::Symbol;

/// A stretch of an output.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece<'a> {
    /// The token, if the piece is one. Without it the piece is only text.
    pub(crate) token: Option<u32>,
    pub(crate) bytes: &'a [u8],
}

/// The state of reading one output.
#[derive(Clone, Debug)]
pub(crate) struct Reading {
    place: Place,
    /// The ways in which the latest symbols could be markup. Inside arguments, they are the calls that wait for the end.
    threads: Vec<Thread>,
    /// The end of all that has been read.
    end: Point,
    /// The number of bytes that have been reported in spans.
    settled: usize,
    /// Where the answer starts, after any thinking and any marker of its own.
    answer_start: Point,
    thinking_tokens: usize,
    has_thought: bool,
    has_called: bool,
    /// Whether the request's grammar and tools apply yet. Tokens from before a change of settings are only read.
    is_in_force: bool,
}

/// The part of the output that a reading is in.
#[derive(Clone, Debug)]
enum Place {
    /// Each field counts the symbols so far of one form of the end marker.
    Thinking { text_matched: usize, tokens_matched: usize },
    /// The reading is in the answer, or is before or after calls.
    Text,
    /// The reading is in the markup before a call's arguments, and has to go on to them.
    BeforeArguments,
    /// `tool` is an index into the offer's tools.
    Arguments { tool: usize, start: Point, scanner: Scanner },
    /// The reading is in the markup after a call's arguments, and has to go on to its end or to another call.
    AfterArguments,
}

impl Reading {
    /// The reading of an empty output, which `is_thinking` if the prompt has left the thinking open.
    pub(crate) fn new(layout: &Layout, is_thinking: bool) -> Self {
        let mut reading = Self {
            place: Place::Text,
            threads: Vec::new(),
            end: Point::default(),
            settled: 0,
            answer_start: Point::default(),
            thinking_tokens: 0,
            has_thought: false,
            has_called: false,
            is_in_force: false,
        };
        Machine::new(&mut reading, layout, |_| {}).begin(is_thinking);
        reading
    }

    /// Makes the request's grammar and tools apply from here on.
    pub(crate) fn put_in_force(&mut self, layout: &Layout, report: impl FnMut(Event)) {
        if !self.is_in_force {
            Machine::new(self, layout, report).put_in_force();
        }
    }

    /// Reads the next piece, and returns whether the layout allows it there. If it does not, the markup that it breaks
    /// becomes part of the answer, so a reading can go on after any text.
    pub(crate) fn read(
        &mut self,
        layout: &Layout,
        piece: Piece<'_>,
        report: impl FnMut(Event),
    ) -> bool {
        Machine::new(self, layout, report).read(piece)
    }

    /// Reports the text that is still held back, for an output that has ended.
    pub(crate) fn finish(&mut self, layout: &Layout, report: impl FnMut(Event)) {
        Machine::new(self, layout, report).finish();
    }

    /// The number of bytes that have been read.
    pub(crate) fn byte_len(&self) -> usize {
        self.end.byte
    }

    /// Whether the next token is sure to start as thinking.
    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self.place, Place::Thinking { .. })
    }

    /// Whether the output is thinking, has begun no end marker, and has made no call. Any token then does the same to
    /// the reading, whatever came before.
    pub(crate) fn is_in_plain_thinking(&self) -> bool {
        matches!(self.place, Place::Thinking { text_matched: 0, tokens_matched: 0 })
            && !self.has_called
    }

    /// Whether the output so far could still become a marker that comes before the answer.
    pub(crate) fn is_undecided(&self) -> bool {
        self.threads.iter().any(|thread| match thread.purpose {
            Purpose::OpensThinking => !self.has_thought,
            Purpose::OpensAnswer | Purpose::ClosesAnswer => {
                thread.start.byte == self.answer_start.byte
            }
            Purpose::Calls | Purpose::Trails => false,
        })
    }

    /// Whether the output is thinking, or could yet think.
    pub(crate) fn can_think(&self, layout: &Layout) -> bool {
        let can_open_again = self.is_text_free(layout)
            && layout.markup_in_text.iter().any(|markup| match markup.purpose {
                Purpose::OpensThinking => self.has_thought,
                purpose => purpose == Purpose::ClosesAnswer,
            });
        self.is_thinking()
            || can_open_again
            || self.threads.iter().any(|thread| thread.purpose == Purpose::OpensThinking)
    }

    /// How many of the output's tokens are thinking, with its markers.
    pub(crate) fn thinking_tokens(&self) -> usize {
        self.thinking_tokens
    }

    /// Where the answer starts, if the output goes on as one. It is of no meaning during the thinking.
    pub(crate) fn answer_start(&self) -> Point {
        self.answer_start
    }

    /// Whether the latest symbols could be the start of some markup, or are inside it.
    pub(crate) fn is_in_markup(&self) -> bool {
        match self.place {
            Place::Thinking { text_matched, .. } => text_matched > 0,
            _ => !self.threads.is_empty(),
        }
    }

    /// Whether the next symbol can be part of the answer.
    pub(crate) fn takes_answer(&self, layout: &Layout) -> bool {
        matches!(self.place, Place::Text) && self.allows_text(layout)
    }

    /// Whether the reading is inside a call.
    fn is_in_call(&self) -> bool {
        !matches!(self.place, Place::Text | Place::Thinking { .. })
    }

    /// If the reading is inside a call's arguments, the index of its tool and the place where they start.
    pub(crate) fn arguments(&self) -> Option<(usize, Point)> {
        match self.place {
            Place::Arguments { tool, start, .. } => Some((tool, start)),
            _ => None,
        }
    }

    /// Whether the current arguments would be over before the last of `bytes`. This is much quicker than reading them.
    pub(crate) fn leaves_arguments_within(&self, layout: &Layout, bytes: &[u8]) -> bool {
        let (Place::Arguments { tool, scanner, .. }, Some(calls)) = (&self.place, &layout.calls)
        else {
            return false;
        };
        let schema = &calls.offer.tools[*tool].schema;
        let mut scanner = scanner.clone();
        bytes[..bytes.len().saturating_sub(1)].iter().any(|&byte| {
            scanner.read(&calls.notation, schema, Symbol::Byte(byte), |_, _| {}) != Scanned::GoesOn
        })
    }

    /// Whether the format of calls lets the output end here, outside the thinking. A grammar of the answer has its own say.
    pub(crate) fn may_end(&self, layout: &Layout) -> bool {
        match self.place {
            _ if !self.is_enforced(layout) => true,
            Place::Text if self.allows_text(layout) => {
                !self.threads.iter().any(Thread::is_start_of_call)
            }
            Place::Text => self.is_trailing(),
            _ => false,
        }
    }

    /// Whether the calls are over, and nothing can follow them. White space still can if the request has a stop token
    /// to end it with.
    pub(crate) fn is_complete(&self, layout: &Layout) -> bool {
        !layout.can_stop
            && !self.allows_text(layout)
            && self.is_trailing()
            && self.threads.iter().all(|thread| thread.purpose == Purpose::Trails)
    }

    /// Whether only white space has come since the calls ended.
    fn is_trailing(&self) -> bool {
        self.has_called && self.threads.iter().any(|thread| thread.purpose == Purpose::Trails)
    }

    /// Whether masks hold the output to the format of calls.
    fn is_enforced(&self, layout: &Layout) -> bool {
        self.is_in_force && layout.masks_calls()
    }

    /// Whether the output can have text that is no markup, outside its thinking and its calls.
    fn allows_text(&self, layout: &Layout) -> bool {
        let Some(calls) = layout.calls.as_ref().filter(|_| self.is_enforced(layout)) else {
            return true;
        };
        let ends_with_calls =
            calls.are_only_at_start || calls.offer.is_single || layout.has_grammar;
        calls.offer.demand != Demand::Required && !(self.has_called && ends_with_calls)
    }

    /// Whether the output [allows text](Self::allows_text) outside its thinking and its calls, and no grammar binds that text.
    fn is_text_free(&self, layout: &Layout) -> bool {
        self.allows_text(layout) && !(self.is_in_force && layout.has_grammar)
    }
}
