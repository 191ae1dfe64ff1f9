//! The markup of an output as a program of steps, and the threads that run it.
//!
//! Several markers can be under way at once, as can several ways to write one call. So the program is run as a
//! nondeterministic automaton: each *thread* is one way in which the latest symbols could be markup. A symbol moves
//! some threads on, and ends the others.

use std::ops::Range;

use crate::tools::offer::Offer;
use crate::tools::template::Run;
use crate::vocabulary::marker::Symbol;

/// The index of a step in its program.
pub(super) type StepId = usize;

#[derive(Clone, Debug)]
pub(super) enum Step {
    /// Takes this symbol.
    Take(Symbol),
    /// Takes up to this many bytes of white space.
    Space(usize),
    /// Takes the white space before or after all the calls. Its length is limited only where text is not free.
    Blank,
    Run(Run),
    /// Takes the name of a tool.
    Name,
    /// Waits while a scanner reads the arguments.
    Arguments,
    IdStart,
    IdEnd,
    /// From here on, the text has to become a call.
    Commit,
    /// Ends one call.
    CallEnd,
    /// Goes on at each of these steps.
    Fork(Vec<StepId>),
    /// Ends the thread, whose markup is complete.
    Done,
}

/// The most bytes that a [`Step::Blank`] takes where text is not free, so that a model cannot loop in it.
const LONGEST_BLANK: usize = 20;

/// What a thread's markup is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    OpensThinking,
    OpensAnswer,
    ClosesAnswer,
    Calls,
    /// The thread takes the white space after the calls, so the output can end while it lives.
    Trails,
}

/// A place in an output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Point {
    /// The number of bytes before it.
    pub(crate) byte: usize,
    /// The number of tokens that start before it.
    pub(crate) token: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Thread {
    pub(super) step: StepId,
    pub(super) purpose: Purpose,
    /// Where the thread's markup starts. Its `token` is the first token that counts as part of that markup.
    pub(super) start: Point,
    /// How many bytes the thread's step has taken.
    count: usize,
    /// The entries of the offer's `by_name` that the name so far can become. Once the name is whole, it is the first.
    names: Range<usize>,
    /// The bytes of the output that are the call's id. The range is empty if there is none.
    pub(super) id: Range<usize>,
    pub(super) is_committed: bool,
    /// Whether the thread has taken a whole name, and something after it.
    is_past_name: bool,
    /// Whether the thread has taken a [`Symbol::Token`].
    pub(super) has_token: bool,
}

impl Thread {
    pub(super) fn new(step: StepId, purpose: Purpose, start: Point) -> Self {
        Self {
            step,
            purpose,
            start,
            count: 0,
            names: 0..0,
            id: 0..0,
            is_committed: false,
            is_past_name: false,
            has_token: false,
        }
    }

    /// Whether the thread's text is too much like a call to be an answer, should the output end with it.
    pub(super) fn is_start_of_call(&self) -> bool {
        self.is_past_name || (self.purpose == Purpose::Calls && self.has_token)
    }

    /// The entry of the offer's `by_name` that the thread has named.
    pub(super) fn name(&self) -> usize {
        self.names.start
    }
}

/// The threads that are left after a symbol, and what has happened on their way.
pub(super) struct Progress<'a> {
    steps: &'a [Step],
    offer: Option<&'a Offer>,
    /// The number of bytes in the output, with the symbol.
    position: usize,
    pub(super) threads: Vec<Thread>,
    /// The first thread that has come to its end.
    pub(super) done: Option<Thread>,
    /// The id of a call that has ended, if the id came after the arguments.
    pub(super) late_id: Option<Range<usize>>,
    /// Whether another call may follow one that ends.
    takes_more_calls: bool,
}

impl<'a> Progress<'a> {
    pub(super) fn new(steps: &'a [Step], offer: Option<&'a Offer>, position: usize) -> Self {
        let takes_more_calls = offer.is_some_and(|offer| !offer.is_single);
        Self {
            steps,
            offer,
            position,
            threads: Vec::new(),
            done: None,
            late_id: None,
            takes_more_calls,
        }
    }

    /// Moves `thread` over `symbol`, or drops it if it cannot take that.
    pub(super) fn advance(&mut self, thread: &Thread, symbol: Symbol, is_text_free: bool) {
        let mut names = thread.names.clone();
        let stays = match (&self.steps[thread.step], symbol) {
            (Step::Take(wanted), _) if *wanted == symbol => false,
            (Step::Space(most), _) if symbol.is_space() && thread.count < *most => true,
            (Step::Blank, _)
                if symbol.is_space() && (is_text_free || thread.count < LONGEST_BLANK) =>
            {
                true
            }
            (Step::Run(run), Symbol::Byte(byte)) if run.takes(byte) && thread.count < run.most => {
                true
            }
            (Step::Name, Symbol::Byte(byte)) => {
                names = self.names_going_on(thread, byte);
                if names.is_empty() {
                    return;
                }
                true
            }
            _ => return,
        };
        let is_in_name = matches!(self.steps[thread.step], Step::Name);
        self.add(Thread {
            step: thread.step + usize::from(!stays),
            count: if stays { thread.count + 1 } else { 0 },
            is_past_name: !is_in_name && !names.is_empty(),
            has_token: thread.has_token || matches!(symbol, Symbol::Token(_)),
            names,
            ..thread.clone()
        });
    }

    /// Returns those of a thread's names whose next byte is `byte`. They are neighbours, because the names are sorted.
    fn names_going_on(&self, thread: &Thread, byte: u8) -> Range<usize> {
        let Some(offer) = self.offer else { return 0..0 };
        let tools = &offer.by_name[thread.names.clone()];
        let next_byte =
            |&tool: &usize| offer.tools[tool].name.as_bytes().get(thread.count).copied();
        let start = tools.partition_point(|tool| next_byte(tool) < Some(byte));
        let end = tools.partition_point(|tool| next_byte(tool) <= Some(byte));
        thread.names.start + start..thread.names.start + end
    }

    /// Adds a thread, and follows it through the steps that need no symbol.
    pub(super) fn add(&mut self, mut thread: Thread) {
        loop {
            match &self.steps[thread.step] {
                Step::Take(_) | Step::Arguments => return self.keep(thread),
                Step::Space(_) | Step::Blank => self.keep(thread.clone()),
                Step::Run(run) => {
                    self.keep(thread.clone());
                    if thread.count < run.fewest {
                        return;
                    }
                }
                Step::Name => {
                    let Some(offer) = self.offer else { return };
                    if thread.count == 0 {
                        thread.names = 0..offer.by_name.len();
                    }
                    self.keep(thread.clone());
                    // A name that is whole sorts before all the longer names that start with it.
                    if offer.tools[offer.by_name[thread.name()]].name.len() > thread.count {
                        return;
                    }
                }
                Step::IdStart => thread.id = self.position..self.position,
                Step::IdEnd => thread.id.end = self.position,
                Step::Commit => thread.is_committed = true,
                Step::CallEnd => {
                    if !thread.id.is_empty() {
                        self.late_id = Some(thread.id.clone());
                    }
                    thread = Thread::new(thread.step, thread.purpose, thread.start);
                    // The step after the end of a call leads to the next call, and the one after that to the closing.
                    if self.takes_more_calls {
                        self.add(Thread { step: thread.step + 1, ..thread.clone() });
                    }
                    thread.step += 1;
                }
                Step::Fork(targets) => {
                    for &step in targets {
                        self.add(Thread { step, ..thread.clone() });
                    }
                    return;
                }
                Step::Done => {
                    self.done.get_or_insert(thread);
                    return;
                }
            }
            thread.step += 1;
            thread.count = 0;
        }
    }

    /// Keeps a thread unless an equal one is there. That one started no later, so it holds back at least as much text.
    fn keep(&mut self, thread: Thread) {
        let counts_space = matches!(self.steps[thread.step], Step::Space(_) | Step::Blank);
        let equal = self.threads.iter_mut().find(|other| {
            other.step == thread.step
                && other.names == thread.names
                && (counts_space || other.count == thread.count)
        });
        match equal {
            Some(equal) => equal.count = equal.count.min(thread.count),
            None => self.threads.push(thread),
        }
    }
}
