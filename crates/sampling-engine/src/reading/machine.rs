//! Moving a reading over the symbols of an output.

use super::event::{Event, Role};
use super::layout::{Calls, Layout};
use super::program::{Point, Progress, Purpose, Step, StepId, Thread};
use super::scanner::{Scanned, Scanner};
use super::{Piece, Place, Reading};
use crate::tools::offer::Demand;
use crate::vocabulary::marker::Symbol;

/// A reading at work, with its layout and the function that its events go to.
pub(super) struct Machine<'a, F> {
    reading: &'a mut Reading,
    layout: &'a Layout,
    report: F,
    /// The end of the output before the current piece.
    piece_start: Point,
    /// Whether the current piece has been counted as a token of thinking.
    is_piece_counted: bool,
    /// Whether the layout has allowed every symbol so far.
    fits: bool,
}

impl<'a, F: FnMut(Event)> Machine<'a, F> {
    pub(super) fn new(reading: &'a mut Reading, layout: &'a Layout, report: F) -> Self {
        Self {
            piece_start: reading.end,
            reading,
            layout,
            report,
            is_piece_counted: false,
            fits: true,
        }
    }

    pub(super) fn begin(mut self, is_thinking: bool) {
        if is_thinking { self.start_thinking() } else { self.start_answer() }
    }

    pub(super) fn put_in_force(mut self) {
        if self.reading.is_in_call() {
            self.abandon_call(self.reading.end.byte);
        }
        self.reading.is_in_force = true;
        self.reading.has_called = false;
        if self.reading.is_thinking() {
            return;
        }
        // The markers that have not begun were chosen under the old rules, so they are chosen again.
        let end = self.reading.end;
        if self.reading.answer_start.byte == end.byte {
            return self.start_answer();
        }
        let is_free = self.reading.is_text_free(self.layout);
        let is_undecided = self.reading.is_undecided();
        self.reading.threads.retain(|thread| match thread.purpose {
            Purpose::Calls | Purpose::Trails => false,
            _ => is_free || is_undecided,
        });
        self.settle_text(Role::Answer);
        self.spawn(self.active_calls().map(|calls| (calls.start, Purpose::Calls)));
    }

    /// Reads one piece, and returns whether the layout allows it.
    pub(super) fn read(mut self, piece: Piece<'_>) -> bool {
        if self.reading.is_thinking() && piece.token.is_some_and(|token| self.opens_call(token)) {
            self.end_thinking(0);
        }
        self.reading.end.token += 1;
        let was_thinking = self.reading.is_thinking();
        if was_thinking {
            self.reading.thinking_tokens += 1;
            self.is_piece_counted = true;
        }

        match piece.token {
            Some(token) if !piece.bytes.is_empty() && self.takes_whole(token) => {
                self.take(Symbol::Token(token), piece.bytes.len());
            }
            _ if was_thinking && self.layout.end_text.is_empty() => {
                self.reading.end.byte += piece.bytes.len()
            }
            _ => {
                for &byte in piece.bytes {
                    self.take(Symbol::Byte(byte), 1);
                }
            }
        }

        if was_thinking && (piece.token.is_some() || !piece.bytes.is_empty()) {
            self.search_end_tokens(piece.token);
        }
        match self.reading.place {
            Place::Thinking { text_matched, tokens_matched } => {
                // The tokens of a marker that is given as text are held back as that text.
                let is_by_tokens = self.layout.end_text.is_empty();
                let held = if is_by_tokens {
                    self.layout.end_tokens.byte_len(tokens_matched)
                } else {
                    text_matched
                };
                self.settle(Role::Thinking, self.reading.end.byte.saturating_sub(held));
            }
            Place::Text => self.settle_text(Role::Answer),
            _ => {}
        }
        self.fits
    }

    pub(super) fn finish(mut self) {
        let reading = &*self.reading;
        let is_enforced = reading.is_enforced(self.layout);
        let role = match reading.place {
            Place::Thinking { .. } => Role::Thinking,
            Place::AfterArguments => Role::CallMarkup,
            Place::BeforeArguments | Place::Arguments { .. } if is_enforced => Role::CallMarkup,
            Place::BeforeArguments | Place::Arguments { .. } => {
                return self.abandon_call(self.reading.end.byte);
            }
            Place::Text => {
                // A format that marks its answers has none that starts with a special token.
                let marks_answers = !self.layout.answer_markers.is_empty();
                let is_markup = |thread: &Thread| {
                    (is_enforced && thread.is_start_of_call())
                        || (marks_answers && thread.has_token)
                };
                let is_answer = reading.allows_text(self.layout)
                    && !reading.is_trailing()
                    && !reading.threads.iter().any(is_markup);
                if is_answer { Role::Answer } else { Role::CallMarkup }
            }
        };
        self.settle(role, self.reading.end.byte);
    }

    /// The request's calls, unless none can be made and none has to be refused.
    fn active_calls(&self) -> Option<&'a Calls> {
        let is_enforced = self.reading.is_enforced(self.layout);
        self.layout
            .calls
            .as_ref()
            .filter(|calls| is_enforced || calls.offer.demand != Demand::NoCall)
    }

    /// Whether `token` is the first marker of a call that may be made.
    fn opens_call(&self, token: u32) -> bool {
        let calls = self.layout.calls.as_ref();
        calls.is_some_and(|calls| {
            calls.offer.demand != Demand::NoCall && calls.opening_tokens.contains(&token)
        })
    }

    /// Whether `token` is one symbol at the current place, and not its bytes.
    fn takes_whole(&self, token: u32) -> bool {
        match (&self.reading.place, &self.layout.calls) {
            (Place::Thinking { .. }, _) => false,
            (Place::Arguments { .. }, Some(calls)) => calls.notation_tokens.contains(&token),
            _ => self.layout.whole_tokens.binary_search(&token).is_ok(),
        }
    }

    /// Reports that the bytes up to `end` have `role`, unless they have all been reported.
    fn settle(&mut self, role: Role, end: usize) {
        if end > self.reading.settled {
            self.reading.settled = end;
            (self.report)(Event::Span { role, end });
        }
    }

    /// Reports the bytes that no thread holds back.
    fn settle_text(&mut self, role: Role) {
        let starts = self.reading.threads.iter().map(|thread| thread.start.byte);
        self.settle(role, starts.min().unwrap_or(self.reading.end.byte));
    }

    /// Reads a symbol whose text has `len` bytes.
    #[inline]
    fn take(&mut self, symbol: Symbol, len: usize) {
        let start = self.reading.end.byte;
        self.reading.end.byte += len;
        match &mut self.reading.place {
            Place::Thinking { text_matched, .. } => {
                let marker = &self.layout.end_text;
                *text_matched = marker.advance(*text_matched, symbol);
                if *text_matched == marker.len() && !marker.is_empty() {
                    self.end_thinking(marker.len());
                }
            }
            Place::Arguments { .. } => self.scan(symbol, start),
            _ => self.follow(symbol, start),
        }
    }

    /// Moves the search for the end marker's tokens over a piece of thinking.
    fn search_end_tokens(&mut self, token: Option<u32>) {
        let Place::Thinking { tokens_matched, .. } = &mut self.reading.place else { return };
        let marker = &self.layout.end_tokens;
        *tokens_matched =
            token.map_or(0, |token| marker.advance(*tokens_matched, Symbol::Token(token)));
        if *tokens_matched == marker.len() {
            self.end_thinking(marker.byte_len(marker.len()));
        }
    }

    fn start_thinking(&mut self) {
        self.reading.place = Place::Thinking { text_matched: 0, tokens_matched: 0 };
        self.reading.threads.clear();
        self.reading.has_thought = true;
    }

    /// Ends the thinking, whose last `marker_len` bytes are its end marker.
    fn end_thinking(&mut self, marker_len: usize) {
        let end = self.reading.end.byte;
        self.settle(Role::Thinking, end.saturating_sub(marker_len));
        self.settle(Role::Marker, end);
        self.start_answer();
    }

    /// Starts an answer at the current place, with a thread for each marker that can come first in it.
    fn start_answer(&mut self) {
        let layout = self.layout;
        self.reading.place = Place::Text;
        self.reading.answer_start = self.reading.end;
        self.reading.threads.clear();

        // Once an output has thought, the grammar of its answer is awake and allows no more thinking.
        if !self.reading.has_thought || self.reading.is_text_free(layout) {
            self.spawn(layout.thinking_starts.iter().map(|&step| (step, Purpose::OpensThinking)));
        }
        if self.reading.allows_text(layout) {
            self.spawn(layout.answer_markers.iter().copied());
        }
        self.spawn(self.active_calls().map(|calls| (calls.start, Purpose::Calls)));
    }

    /// Adds threads that start at the current place.
    fn spawn(&mut self, starts: impl IntoIterator<Item = (StepId, Purpose)>) {
        let mut progress = self.progress();
        progress.threads = std::mem::take(&mut self.reading.threads);
        for (step, purpose) in starts {
            progress.add(Thread::new(step, purpose, self.reading.end));
        }
        self.reading.threads = progress.threads;
    }

    fn progress(&self) -> Progress<'a> {
        let offer = self.layout.calls.as_ref().map(|calls| &calls.offer);
        Progress::new(&self.layout.steps, offer, self.reading.end.byte)
    }

    /// Moves the threads over a symbol outside the thinking and the arguments. Its text begins at the byte `start`.
    fn follow(&mut self, symbol: Symbol, start: usize) {
        let is_in_text = matches!(self.reading.place, Place::Text);
        let is_free = is_in_text && self.reading.is_text_free(self.layout);
        let mut threads = std::mem::take(&mut self.reading.threads);
        if is_free {
            self.add_markup_in_text(&mut threads, symbol, start);
        }
        let mut progress = self.progress();
        for thread in &threads {
            progress.advance(thread, symbol, is_free);
        }

        // A longer name or more white space comes before the arguments, so they begin only where their call's own
        // markup cannot go on.
        threads.retain(|thread| {
            matches!(self.layout.steps[thread.step], Step::Arguments)
                && !progress
                    .threads
                    .iter()
                    .any(|other| other.purpose == Purpose::Calls && other.start == thread.start)
        });
        if !threads.is_empty()
            && let Some(calls) = &self.layout.calls
            && let Some(scanner) = Scanner::starting_with(&calls.notation, symbol)
        {
            return self.start_arguments(calls, threads, scanner, symbol, start);
        }

        let is_stuck = progress.threads.is_empty() && progress.done.is_none();
        if is_stuck && !is_in_text {
            self.abandon_call(start);
            // The symbol that has broken one call can be the start of the next.
            return self.follow(symbol, start);
        }
        if is_stuck && !self.reading.allows_text(self.layout) {
            self.fits = false;
        }
        self.apply(progress);
    }

    /// Adds a thread for each piece of markup that starts with `symbol` and can begin anywhere.
    fn add_markup_in_text(&self, threads: &mut Vec<Thread>, symbol: Symbol, start: usize) {
        for markup in
            self.layout.markup_in_text.iter().filter(|markup| markup.first_symbol == symbol)
        {
            let can_begin = match markup.purpose {
                Purpose::OpensThinking => self.reading.has_thought,
                Purpose::Calls => self.active_calls().is_some(),
                _ => true,
            };
            if can_begin {
                let mut progress = self.progress();
                progress.add(Thread::new(
                    markup.step,
                    markup.purpose,
                    Point { byte: start, ..self.piece_start },
                ));
                threads.extend(progress.threads);
            }
        }
    }

    /// Takes over the threads of `progress`, and acts on what has happened to them.
    fn apply(&mut self, progress: Progress<'_>) {
        if let Some(id) = progress.late_id {
            (self.report)(Event::Id(id));
        }
        self.reading.threads = progress.threads;
        if let Some(thread) = progress.done {
            return self.complete(&thread);
        }
        if matches!(self.reading.place, Place::Text)
            && let Some(start) = self
                .reading
                .threads
                .iter()
                .find(|thread| thread.is_committed)
                .map(|thread| thread.start)
        {
            self.settle(Role::Answer, start.byte);
            self.reading
                .threads
                .retain(|thread| thread.purpose == Purpose::Calls && thread.start == start);
            self.reading.place = Place::BeforeArguments;
            if self.is_call_forbidden() {
                self.abandon_call(self.reading.end.byte);
            }
        }
    }

    fn is_call_forbidden(&self) -> bool {
        self.layout.calls.as_ref().is_some_and(|calls| calls.offer.demand == Demand::NoCall)
    }

    /// Acts on a thread whose markup is complete.
    fn complete(&mut self, thread: &Thread) {
        let end = self.reading.end;
        if matches!(self.reading.place, Place::Text) {
            self.settle(Role::Answer, thread.start.byte);
        }
        self.settle(
            if thread.purpose == Purpose::Calls { Role::CallMarkup } else { Role::Marker },
            end.byte,
        );
        match thread.purpose {
            Purpose::OpensThinking => {
                // The marker's tokens are thinking too. The current one is among them, unless it is counted already.
                let earlier = self.piece_start.token.saturating_sub(thread.start.token);
                self.reading.thinking_tokens += earlier + usize::from(!self.is_piece_counted);
                self.is_piece_counted = true;
                self.start_thinking();
            }
            Purpose::OpensAnswer => {
                self.reading.threads.clear();
                self.reading.answer_start = end;
            }
            Purpose::ClosesAnswer => self.start_answer(),
            Purpose::Calls | Purpose::Trails => self.end_calls(),
        }
    }

    /// Goes back to text after calls. The threads that are left lead to a further call or to a longer closing.
    fn end_calls(&mut self) {
        let end = self.reading.end;
        self.reading.place = Place::Text;
        self.reading.has_called = true;
        self.reading.threads.retain(|thread| thread.purpose == Purpose::Calls);
        for thread in &mut self.reading.threads {
            thread.start = end;
            thread.is_committed = false;
        }
        let Some(calls) = &self.layout.calls else { return };
        self.spawn([(calls.trail, Purpose::Trails)]);
        if self.reading.is_text_free(self.layout) && !calls.are_only_at_start {
            self.spawn([(calls.start, Purpose::Calls)]);
        }
    }

    /// Starts the arguments that `waiting` threads have come to, with the symbol whose text begins at the byte `start`.
    fn start_arguments(
        &mut self,
        calls: &Calls,
        mut waiting: Vec<Thread>,
        scanner: Scanner,
        symbol: Symbol,
        start: usize,
    ) {
        // Where the markup can be read with two names, the longer one is meant. It sorts later.
        let Some(chosen) = waiting.iter().max_by_key(|thread| thread.name()).cloned() else {
            return;
        };
        waiting.retain(|thread| thread.name() == chosen.name());
        if matches!(self.reading.place, Place::Text) {
            self.settle(Role::Answer, chosen.start.byte);
        }
        if self.is_call_forbidden() {
            return self.abandon_call(self.reading.end.byte);
        }

        let tool = calls.offer.by_name[chosen.name()];
        let is_enforced = self.reading.is_enforced(self.layout);
        (self.report)(Event::Call { tool, arguments_start: start, is_enforced });
        if !chosen.id.is_empty() {
            (self.report)(Event::Id(chosen.id));
        }
        self.settle(Role::CallMarkup, start);
        for thread in &mut waiting {
            thread.id = 0..0;
        }
        self.reading.threads = waiting;
        let first = if start == self.piece_start.byte {
            self.piece_start
        } else {
            Point { byte: start, ..self.reading.end }
        };
        self.reading.place = Place::Arguments { tool, start: first, scanner };
        self.scan(symbol, start);
    }

    /// Reads a symbol of the arguments, whose text begins at the byte `start`.
    #[inline]
    fn scan(&mut self, symbol: Symbol, start: usize) {
        let Reading { place: Place::Arguments { tool, scanner, .. }, end, settled, .. } =
            self.reading
        else {
            return;
        };
        let Some(calls) = &self.layout.calls else { return };
        let scanned = scanner.read(
            &calls.notation,
            &calls.offer.tools[*tool].schema,
            symbol,
            |role, held| {
                *settled = (end.byte - held).max(*settled);
                (self.report)(Event::Span { role, end: *settled });
            },
        );
        match scanned {
            Scanned::GoesOn => {}
            Scanned::Ends => {
                (self.report)(Event::ArgumentsEnd);
                self.reading.place = Place::AfterArguments;
                let mut progress = self.progress();
                for mut thread in std::mem::take(&mut self.reading.threads) {
                    thread.step += 1;
                    progress.add(thread);
                }
                self.apply(progress);
            }
            Scanned::Misfit => {
                self.abandon_call(start);
                self.follow(symbol, start);
            }
        }
    }

    /// Gives up the current call, and makes the bytes that it holds back, up to `end`, part of the answer.
    fn abandon_call(&mut self, end: usize) {
        if matches!(self.reading.place, Place::Arguments { .. }) {
            (self.report)(Event::Misfit);
        }
        self.fits &= !self.reading.is_enforced(self.layout);
        self.settle(Role::Answer, end);
        self.reading.place = Place::Text;
        self.reading.threads.clear();
    }
}
