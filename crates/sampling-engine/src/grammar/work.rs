//! The prices of the things that running a grammar does. One unit is roughly a nanosecond of an optimised build.

use std::sync::atomic::{AtomicU64, Ordering};

/// Asking anything of a matcher, with its locks and its checks.
pub(super) const PER_CALL: u64 = 300;
/// Each 32 tokens of the vocabulary, in making and copying a mask.
pub(super) const PER_MASK_WORD: u64 = 1;
/// Taking one token, apart from its rows and the lexer's fuel.
pub(super) const PER_TAKEN_TOKEN: u64 = 500;
/// Trying one byte, in a state of the lexer that has seen it before.
pub(super) const PER_TRIED_BYTE: u64 = 15;
/// Making a state of the lexer, apart from its fuel.
pub(super) const PER_LEXER_STATE: u64 = 600;
/// Asking one of a state's terminals about a byte that is new to the state.
pub(super) const PER_TERMINAL_AND_BYTE: u64 = 16;
/// One step of the lexer's fuel.
pub(super) const PER_FUEL: u64 = 80;
/// Copying one KiB of a compiled lexer, by llguidance's estimate of its size, which is several times too high.
pub(super) const PER_COPIED_KIB: u64 = 400;
/// Following one state of the triggers' automaton.
pub(super) const PER_TRIGGER_STATE: u64 = 10;
/// Looking up one byte of a token in the triggers' table.
pub(super) const PER_TRIGGER_BYTE: u64 = 5;

/// What the rows of one grammar's parser cost.
#[derive(Clone, Copy)]
pub(super) struct RowPrice {
    /// The most work that one row can spend on finding items that it has already.
    pub(super) most_repeated_work: u64,
}

impl RowPrice {
    /// The price for a grammar that could be ambiguous in any way.
    pub(super) const OF_ANY_GRAMMAR: Self = Self { most_repeated_work: u64::MAX };

    /// The work of making `rows` rows that have `items` in all.
    ///
    /// The parser compares each new item with all the others in its row. In an ambiguous grammar, it also finds each
    /// item once for every rule that ends there.
    pub(super) fn work(self, rows: usize, items: usize) -> u64 {
        let width = (items / rows.max(1)).min(1 << 20) as u64;
        let repeated_work = (width.pow(3) / 32).min(self.most_repeated_work);
        (rows as u64).saturating_mul(200 + 20 * width + width.pow(2) / 2 + repeated_work)
    }
}

/// The work that all the samples of one request have done.
#[derive(Default)]
pub(super) struct Tally(AtomicU64);

impl Tally {
    pub(super) fn add(&self, work: u64) {
        self.0.fetch_add(work, Ordering::Relaxed);
    }

    pub(super) fn total(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
