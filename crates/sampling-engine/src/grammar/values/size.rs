//! The limit on the size of the Lark that is written for schemas.
//!
//! llguidance checks its own limits only after it has parsed a whole grammar, which takes it tens to hundreds of times
//! the grammar's length. So that memory is estimated here, line by line, and the writing stops where it is past the limit.

use crate::grammar::Budget;

/// The memory that compiling may take for each symbol that a [`Budget`] allows.
const BYTES_PER_SYMBOL: usize = 380;

// These are the bytes that llguidance holds for each part of a line, as measured.
const LINE_BYTES: usize = 400;
const OPTION_BYTES: usize = 600;
const ATOM_BYTES: usize = 220;
const BYTES_PER_TEXT_BYTE: usize = 12;
const BYTES_PER_REGEX_BYTE: usize = 24;
// The rules are copied as they are optimised, so a rule and each of its atoms take this much more than a terminal's.
const RULE_BYTES: usize = 1200;
const RULE_ATOM_BYTES: usize = 300;
/// A regular expression takes this much for each of its bytes, but only while it is being parsed.
const PASSING_BYTES_PER_REGEX_BYTE: usize = 120;
/// A schema that is handed to llguidance's own compiler gets a grammar and a lexer of its own.
const NESTED_SCHEMA_BYTES: usize = 8000;

/// llguidance numbers its symbols in 16 bits, and panics if they run out.
const MOST_SYMBOLS: usize = 65_000;

/// An estimate of what compiling the lines so far will take.
pub(super) struct Size {
    bytes: usize,
    longest_regex: usize,
    symbols: usize,
    most_bytes: usize,
}

impl Default for Size {
    fn default() -> Self {
        Self::within(&Budget::DEFAULT)
    }
}

impl Size {
    pub(super) fn within(budget: &Budget) -> Self {
        Self {
            bytes: 0,
            longest_regex: 0,
            symbols: 0,
            most_bytes: BYTES_PER_SYMBOL * budget.symbols,
        }
    }

    /// Raises the limit a little for each of `count` tools. Under the untrusted budget, 500 tools of five arguments
    /// each would not fit otherwise.
    pub(super) fn make_room_for_tools(&mut self, count: usize) {
        const BYTES_PER_TOOL: usize = 52_000;
        const MOST_COUNTED_TOOLS: usize = 500;
        self.most_bytes += BYTES_PER_TOOL * count.min(MOST_COUNTED_TOOLS);
    }

    pub(super) fn add_terminal(&mut self, body: &str) {
        if body.starts_with('/') {
            self.add_line("", ATOM_BYTES);
            self.bytes += BYTES_PER_REGEX_BYTE * body.len();
            self.longest_regex = self.longest_regex.max(body.len());
        } else {
            self.add_line(body, ATOM_BYTES);
        }
    }

    pub(super) fn add_rule(&mut self, body: &str) {
        self.bytes += if body.starts_with("%json") { NESTED_SCHEMA_BYTES } else { RULE_BYTES };
        self.add_line(body, ATOM_BYTES + RULE_ATOM_BYTES);
        // Each use of a terminal is a symbol of its own. So are the rule, and each group in it.
        let terminals = body.matches(['V', '<']).count() + body.matches('"').count() / 2;
        let groups = body.matches(" (").count() + body.matches(['*', '?']).count();
        self.symbols += 1 + terminals + groups;
    }

    /// Counts a line of names and quoted texts, each of which takes `atom_bytes`.
    fn add_line(&mut self, body: &str, atom_bytes: usize) {
        self.bytes += LINE_BYTES + OPTION_BYTES + atom_bytes + BYTES_PER_TEXT_BYTE * body.len();
        let mut is_in_text = false;
        let mut is_in_condition = false;
        let mut bytes = body.bytes();
        while let Some(byte) = bytes.next() {
            match byte {
                // The escaped byte is skipped, as it may be a quotation mark that does not end the text.
                b'\\' => _ = bytes.next(),
                b'"' => is_in_text = !is_in_text,
                _ if is_in_text => {}
                b'%' => is_in_condition = true,
                b' ' if !is_in_condition => self.bytes += atom_bytes,
                b'|' | b'&' => {
                    is_in_condition = false;
                    self.bytes += OPTION_BYTES + atom_bytes;
                }
                _ => {}
            }
        }
    }

    /// Counts the rules that llguidance will make to repeat a rule up to `count` times.
    pub(super) fn add_repetition(&mut self, count: usize) {
        const RULES_PER_BIT: usize = 4;
        let rules = RULES_PER_BIT * count.checked_ilog2().unwrap_or(0) as usize;
        self.symbols += rules;
        self.bytes += rules * RULE_BYTES;
    }

    /// Counts memory that is held beside the lines. Work that adds no line is counted here too, a byte for each step.
    pub(super) fn add_bytes(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    pub(super) fn is_past_limit(&self) -> bool {
        self.symbols > MOST_SYMBOLS
            || self.bytes + PASSING_BYTES_PER_REGEX_BYTE * self.longest_regex > self.most_bytes
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.symbols > MOST_SYMBOLS {
            return Err(format!("it is too large: it needs more than {MOST_SYMBOLS} symbols"));
        }
        if self.is_past_limit() {
            let limit = self.most_bytes >> 20;
            return Err(format!("it is too large: compiling it would take more than {limit} MiB"));
        }
        Ok(())
    }
}
