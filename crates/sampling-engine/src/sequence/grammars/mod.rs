//! Holding a sequence to its grammar, to the format of its calls, and to the caller's constraint.
//!
//! [`masks`] works out what can come next, and [`ending`] checks what has come. Both go through [`asking`].

mod asking;
mod ending;
mod masks;

use std::sync::{Arc, OnceLock};

use super::error::RowError;
use super::outline::Outline;
use super::verdicts::Verdict;
use crate::Constraint;
use crate::grammar::Enforcer;
use crate::reading::{Layout, Piece, Reading};
use crate::request::Request;
pub(super) use asking::SoFar;
use asking::failed;

/// Some tokens with their verdicts, from the first time that they are needed.
type KnownVerdicts = OnceLock<Vec<(u32, Verdict)>>;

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
    in_plain_thinking: Option<Arc<KnownVerdicts>>,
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

    fn of_settings(&self) -> impl Iterator<Item = &Enforcer> {
        self.of_answer.iter().chain(&self.of_arguments)
    }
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
