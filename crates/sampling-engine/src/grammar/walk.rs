//! Trying bytes on a parser without taking them, while counting what that costs.
//!
//! llguidance limits the fuel of its lexer and the number of its parser's items. Two costs escape both. A new state of
//! the lexer takes no fuel if each of its terminals has been in its own state before, and the time for a row grows with
//! the cube of its items if the grammar is ambiguous. A [`Meter`] counts both, and ends the walk at its limit.
//!
//! It counts what the walk would cost on a lexer with nothing cached, so the count does not depend on other samples.

use llguidance::derivre::StateID;
use llguidance::earley::ParserRecognizer;
use llguidance::toktrie::Recognizer;

use super::work::{self, RowPrice};

/// The account of one walk, or of several that share a limit. Its unit is that of the module [`work`].
pub(super) struct Meter {
    limit: u64,
    /// The work that counts towards the limit.
    charged: u64,
    /// The bytes that have been tried. The vocabulary bounds them, so they do not count towards the limit.
    bytes: u64,
    /// The visits of the lexer that is walked on. They are lent to the meter for as long as it is used.
    pub(super) visits: Visits,
    pub(super) row_price: RowPrice,
}

impl Meter {
    pub(super) fn new(limit: u64) -> Self {
        Self {
            limit,
            charged: 0,
            bytes: 0,
            visits: Visits::default(),
            row_price: RowPrice::OF_ANY_GRAMMAR,
        }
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

/// What the walks on one lexer have done in each of its states. The lexer keeps it, so that a walk need not allocate.
#[derive(Default)]
pub(super) struct Visits {
    /// The number of walks that have started.
    walk_count: u64,
    by_state: Vec<Visit>,
}

/// What the latest walk that came to one state of the lexer has done there.
#[derive(Clone, Copy, Default)]
pub(super) struct Visit {
    /// The number of that walk, counted from 1.
    walk: u64,
    /// The work of a byte that is new to the state. Each terminal that can still match is asked about it.
    byte_work: u64,
    /// A bit for each byte that has been tried.
    bytes: [u64; 4],
}

/// A parser that is being tried, with the meter that pays for it.
pub(super) struct Walk<'a, 'p> {
    parser: &'a mut ParserRecognizer<'p>,
    meter: &'a mut Meter,
    /// The parser's counts of rows and of items, as far as they have been charged.
    rows: usize,
    items: usize,
}

impl<'a, 'p> Walk<'a, 'p> {
    pub(super) fn new(parser: &'a mut ParserRecognizer<'p>, meter: &'a mut Meter) -> Self {
        meter.visits.walk_count += 1;
        let stats = parser.stats_mut();
        let rows = stats.rows;
        let items = stats.all_items;
        Self { parser, meter, rows, items }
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

    #[inline(always)]
    fn charge_lexer(&mut self, byte: u8) {
        let state = self.parser.lexer_state();
        let visits = &mut self.meter.visits;
        let visit = match visits.by_state.get_mut(state.as_usize()) {
            Some(visit) if visit.walk == visits.walk_count => visit,
            _ => self.enter(state),
        };
        let word = &mut visit.bytes[usize::from(byte / 64)];
        let bit = 1 << (byte % 64);
        if *word & bit == 0 {
            *word |= bit;
            let work = visit.byte_work;
            self.meter.charge(work);
        }
    }

    /// Starts this walk's visit to `state`.
    #[cold]
    fn enter(&mut self, state: StateID) -> &mut Visit {
        self.meter.charge(work::PER_LEXER_STATE);
        let Visits { walk_count, by_state } = &mut self.meter.visits;
        if by_state.len() <= state.as_usize() {
            by_state.resize(state.as_usize() + 1, Visit::default());
        }
        let visit = &mut by_state[state.as_usize()];
        if visit.walk == 0 {
            let terminals = self.parser.lexer().possible_lexemes(state).iter().count();
            visit.byte_work = work::PER_TERMINAL_AND_BYTE * terminals as u64;
        }
        visit.walk = *walk_count;
        visit.bytes = [0; 4];
        visit
    }

    #[inline(always)]
    fn charge_parser(&mut self) {
        let stats = self.parser.stats_mut();
        if stats.rows != self.rows {
            let work =
                self.meter.row_price.work(stats.rows - self.rows, stats.all_items - self.items);
            self.meter.charge(work);
            self.rows = stats.rows;
            self.items = stats.all_items;
        }
    }
}

impl Recognizer for Walk<'_, '_> {
    // The loop over the trie was measured to be a fifth slower with this inlined.
    #[inline(never)]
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

    #[inline(always)]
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
