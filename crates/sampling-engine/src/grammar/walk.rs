//! Trying bytes on a parser without taking them, while counting what that costs.
//!
//! llguidance limits the fuel of its lexer and the number of its parser's items. Two costs escape both. A new state of
//! the lexer takes no fuel if each of its terminals has been in its own state before, and the time for a row grows with
//! the cube of its items if the grammar is ambiguous. A [`Meter`] counts both, and ends the walk at its limit.
//!
//! It counts what the walk would cost on a lexer with nothing cached, so the count does not depend on other samples.

use llguidance::HashMap;
use llguidance::derivre::StateID;
use llguidance::earley::ParserRecognizer;
use llguidance::toktrie::Recognizer;

use super::work::{self, row_work};

/// The account of one walk, or of several that share a limit. Its unit is that of the module [`work`].
pub(super) struct Meter {
    limit: u64,
    /// The work that counts towards the limit.
    charged: u64,
    /// The bytes that have been tried. The vocabulary bounds them, so they do not count towards the limit.
    bytes: u64,
}

impl Meter {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit, charged: 0, bytes: 0 }
    }

    pub(super) fn charge(&mut self, work: u64) {
        self.charged = self.charged.saturating_add(work);
    }

    /// Whether the work is past the limit. From then on, a walk refuses every byte.
    pub(super) fn is_exhausted(&self) -> bool {
        self.charged > self.limit
    }

    /// Fails if the work is past the limit, in which case the answers of the walk are not to be used.
    pub(super) fn check(&self) -> Result<(), String> {
        if !self.is_exhausted() {
            return Ok(());
        }
        let limit = self.limit;
        Err(format!(
            "it is too complex: one token takes more than the limit of {limit} units of work"
        ))
    }

    /// All the work so far.
    pub(super) fn total(&self) -> u64 {
        self.charged.saturating_add(work::PER_TRIED_BYTE * self.bytes)
    }
}

/// A parser that is being tried, with the meter that pays for it.
pub(super) struct Walk<'a, 'p> {
    parser: &'a mut ParserRecognizer<'p>,
    pub(super) meter: &'a mut Meter,
    /// The parser's counts of rows and of items, as far as they have been charged.
    rows: usize,
    items: usize,
    /// The state of the lexer that the last byte was tried in.
    current: (StateID, Visited),
    /// The other states that bytes have been tried in.
    others: HashMap<StateID, Visited>,
}

/// What a walk has done in one state of the lexer.
#[derive(Clone, Copy, Default)]
struct Visited {
    /// The number of terminals that can still match, each of which is asked about every new byte.
    terminals: u64,
    /// A bit for each byte that has been tried.
    bytes: [u64; 4],
}

impl<'a, 'p> Walk<'a, 'p> {
    pub(super) fn new(parser: &'a mut ParserRecognizer<'p>, meter: &'a mut Meter) -> Self {
        let state = parser.lexer_state();
        let current = (state, first_visit(parser, state));
        let stats = parser.stats_mut();
        let rows = stats.rows;
        let items = stats.all_items;
        Self { parser, meter, rows, items, current, others: HashMap::default() }
    }

    /// Moves on by as many of `bytes` as the grammar allows, and returns how many that is.
    pub(super) fn push_all(&mut self, bytes: &[u8]) -> usize {
        // llguidance reserves the byte 0xFF for special tokens. It is never part of valid UTF-8.
        bytes.iter().take_while(|&&byte| byte != 0xff && self.try_push_byte(byte)).count()
    }

    /// Whether the grammar allows `bytes` next. The walk is left where it was.
    pub(super) fn allows(&mut self, bytes: &[u8]) -> bool {
        let pushed = self.push_all(bytes);
        self.pop_bytes(pushed);
        pushed == bytes.len()
    }

    #[inline]
    fn charge_lexer(&mut self, byte: u8) {
        let state = self.parser.lexer_state();
        if state != self.current.0 {
            self.enter(state);
        }
        let visited = &mut self.current.1;
        let word = &mut visited.bytes[usize::from(byte / 64)];
        let bit = 1 << (byte % 64);
        if *word & bit == 0 {
            *word |= bit;
            self.meter.charge(work::PER_TERMINAL_AND_BYTE * visited.terminals);
        }
    }

    fn enter(&mut self, state: StateID) {
        self.others.insert(self.current.0, self.current.1);
        let visited = self.others.get(&state).copied().unwrap_or_else(|| {
            self.meter.charge(work::PER_LEXER_STATE);
            first_visit(self.parser, state)
        });
        self.current = (state, visited);
    }

    #[inline]
    fn charge_parser(&mut self) {
        let stats = self.parser.stats_mut();
        if stats.rows != self.rows {
            self.meter.charge(row_work(stats.rows - self.rows, stats.all_items - self.items));
            self.rows = stats.rows;
            self.items = stats.all_items;
        }
    }
}

fn first_visit(parser: &ParserRecognizer<'_>, state: StateID) -> Visited {
    let terminals = parser.lexer().possible_lexemes(state).iter().count() as u64;
    Visited { terminals, bytes: [0; 4] }
}

impl Recognizer for Walk<'_, '_> {
    #[inline]
    fn try_push_byte(&mut self, byte: u8) -> bool {
        if self.meter.is_exhausted() {
            return false;
        }
        self.meter.bytes += 1;
        self.charge_lexer(byte);
        let is_allowed = self.parser.try_push_byte(byte);
        self.charge_parser();
        is_allowed
    }

    #[inline]
    fn pop_bytes(&mut self, count: usize) {
        self.parser.pop_bytes(count);
    }

    fn collapse(&mut self) {
        self.parser.collapse();
    }

    fn trie_started(&mut self, label: &str) {
        self.parser.trie_started(label);
    }

    fn trie_finished(&mut self) {
        self.parser.trie_finished();
    }
}
