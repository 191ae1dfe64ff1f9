//! Following the structure of a call's arguments, to find their parts and their end.
//!
//! A scanner does not check the arguments against their schema. That is the work of their grammar.

use super::event::Role;
use crate::schema::Schema;
use crate::tools::notation::{Notation, Tags};
use crate::vocabulary::marker::{Marker, Symbol};

/// How many bytes of a tagged argument's key are kept, to look up its schema. A sequence stores its scanner after each
/// token, so a key that a model never ends would otherwise take memory in the square of its length.
const LONGEST_KEPT_KEY: usize = 256;

/// The state of reading one call's arguments.
#[derive(Clone, Debug)]
pub(super) enum Scanner {
    /// The arguments are JSON, or are written like it. `matched` counts the symbols of Gemma's quotation mark.
    Nested { nesting: Nesting, matched: usize },
    /// Tagged arguments are before, between or after their tags. Each field counts the symbols so far of the marker that
    /// it is named for, and is `None` once that marker is ruled out.
    Between { before_key: Option<usize>, closing: Option<usize> },
    /// `matched` counts the symbols of the marker after the key.
    Key { key: Vec<u8>, matched: usize },
    /// `matched` counts the symbols of the marker before the value.
    BeforeValue { value: ValueForm, matched: usize },
    /// `matched` counts the symbols of the marker after the value.
    Value { value: ValueForm, matched: usize },
}

/// Whether the value of a tagged argument is JSON, inside whose strings no marker counts.
#[derive(Clone, Copy, Debug)]
pub(super) enum ValueForm {
    /// The value is JSON if it starts with a bracket. It has had only white space so far.
    Undecided,
    Json(Nesting),
    Plain,
}

/// The brackets and the string that are open in a text like JSON.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Nesting {
    depth: usize,
    /// The quotation mark that has opened the current string.
    quote: Option<u8>,
    /// Whether the last byte was a backslash that escapes the next one.
    is_escaped: bool,
}

/// What a symbol has done to the arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scanned {
    GoesOn,
    Ends,
    /// The symbol cannot come at this place in any arguments.
    Misfit,
}

impl Nesting {
    /// Reads a byte of a text whose strings are opened by any of `quotes`, and returns its role.
    fn read(&mut self, byte: u8, quotes: &[u8]) -> Role {
        match self.quote {
            Some(quote) if byte == quote && !self.is_escaped => {
                self.quote = None;
                Role::Quote
            }
            Some(_) => {
                self.is_escaped = byte == b'\\' && !self.is_escaped;
                Role::Quoted
            }
            None if quotes.contains(&byte) => {
                self.quote = Some(byte);
                Role::Quote
            }
            None => {
                match byte {
                    b'{' | b'[' | b'(' => self.depth += 1,
                    b'}' | b']' | b')' => self.depth = self.depth.saturating_sub(1),
                    _ => {}
                }
                Role::Syntax
            }
        }
    }

    fn scanned(self) -> Scanned {
        if self.depth == 0 { Scanned::Ends } else { Scanned::GoesOn }
    }
}

impl Scanner {
    const BETWEEN_TAGS: Self = Self::Between { before_key: Some(0), closing: Some(0) };

    /// Returns a scanner for arguments that start with `symbol`, which it has not read yet. The result is `None` if no
    /// arguments start with that.
    pub(super) fn starting_with(notation: &Notation, symbol: Symbol) -> Option<Self> {
        let nested = Self::Nested { nesting: Nesting::default(), matched: 0 };
        match notation {
            Notation::Json | Notation::Gemma { .. } => {
                (symbol == Symbol::Byte(b'{')).then_some(nested)
            }
            Notation::Python => (symbol == Symbol::Byte(b'(')).then_some(nested),
            Notation::Tagged(tags) => {
                let starts = |marker: &Marker| marker.symbols()[0] == symbol;
                (starts(&tags.before_key) || starts(&tags.closing)).then_some(Self::BETWEEN_TAGS)
            }
        }
    }

    /// Reads the next symbol of arguments that have this `schema`. For each span that becomes certain, `report` gets
    /// its role, and how many bytes before the end of the symbol it ends.
    #[inline]
    pub(super) fn read(
        &mut self,
        notation: &Notation,
        schema: &Schema,
        symbol: Symbol,
        mut report: impl FnMut(Role, usize),
    ) -> Scanned {
        // Only a marker can take a whole token, so anywhere else it counts as a byte with no meaning.
        let byte = match symbol {
            Symbol::Byte(byte) => byte,
            Symbol::Token(_) => 0,
        };
        match (notation, self) {
            (Notation::Json, Self::Nested { nesting, .. }) => {
                report(nesting.read(byte, b"\""), 0);
                nesting.scanned()
            }
            (Notation::Python, Self::Nested { nesting, .. }) => {
                report(nesting.read(byte, b"\"'"), 0);
                nesting.scanned()
            }
            (Notation::Gemma { quote }, Self::Nested { nesting, matched }) => {
                let is_in_string = nesting.quote.is_some();
                let role = if is_in_string { Role::Quoted } else { nesting.read(byte, b"") };
                if search(quote, matched, symbol, [role, Role::Quote], report) {
                    nesting.quote = if is_in_string { None } else { Some(b'"') };
                }
                nesting.scanned()
            }
            (Notation::Tagged(tags), scanner) => {
                scanner.read_tagged(tags, schema, symbol, byte, report)
            }
            _ => Scanned::Misfit,
        }
    }

    fn read_tagged(
        &mut self,
        tags: &Tags,
        schema: &Schema,
        symbol: Symbol,
        byte: u8,
        mut report: impl FnMut(Role, usize),
    ) -> Scanned {
        match self {
            Self::Between { before_key: Some(0), .. } | Self::BeforeValue { matched: 0, .. }
                if symbol.is_space() =>
            {
                report(Role::Tag, 0);
            }
            Self::BeforeValue { matched: 0, .. }
                if tags.has_word && byte.is_ascii_alphanumeric() =>
            {
                report(Role::Tag, 0);
            }
            Self::Between { before_key, closing } => {
                *before_key = go_on(&tags.before_key, *before_key, symbol);
                *closing = go_on(&tags.closing, *closing, symbol);
                if before_key.is_none() && closing.is_none() {
                    return Scanned::Misfit;
                }
                report(Role::Tag, 0);
                if *closing == Some(tags.closing.len()) {
                    return Scanned::Ends;
                }
                if *before_key == Some(tags.before_key.len()) {
                    *self = Self::Key { key: Vec::new(), matched: 0 };
                }
            }
            Self::Key { key, matched } => {
                if key.len() < LONGEST_KEPT_KEY + tags.after_key.len() {
                    key.push(byte);
                }
                let has_gap = !tags.before_value.is_empty();
                let roles = [Role::Key, if has_gap { Role::Tag } else { Role::ValueStart }];
                if search(&tags.after_key, matched, symbol, roles, report) {
                    let key = String::from_utf8_lossy(&key[..key.len() - tags.after_key.len()]);
                    let can_be_json =
                        schema.kinds(&schema.nodes_of_property(&key)).bracket_opens_json();
                    let value = if can_be_json { ValueForm::Undecided } else { ValueForm::Plain };
                    *self = if has_gap {
                        Self::BeforeValue { value, matched: 0 }
                    } else {
                        Self::Value { value, matched: 0 }
                    };
                }
            }
            Self::BeforeValue { value, matched } => {
                let Some(count) = go_on(&tags.before_value, Some(*matched), symbol) else {
                    return Scanned::Misfit;
                };
                *matched = count;
                if count == tags.before_value.len() {
                    report(Role::ValueStart, 0);
                    *self = Self::Value { value: *value, matched: 0 };
                }
            }
            Self::Value { value, matched } => {
                if matches!(value, ValueForm::Undecided) && !symbol.is_space() {
                    let is_json = matches!(byte, b'[' | b'{');
                    *value = if is_json {
                        ValueForm::Json(Nesting::default())
                    } else {
                        ValueForm::Plain
                    };
                }
                if let ValueForm::Json(nesting) = value
                    && nesting.read(byte, b"\"") == Role::Quoted
                {
                    report(Role::Value, 0);
                    *matched = 0;
                } else if search(
                    &tags.after_value,
                    matched,
                    symbol,
                    [Role::Value, Role::ValueEnd],
                    report,
                ) {
                    *self = Self::BETWEEN_TAGS;
                }
            }
            Self::Nested { .. } => return Scanned::Misfit,
        }
        Scanned::GoesOn
    }
}

/// Returns how many symbols of `marker` there are after `symbol`, if that is the next one after `matched` of them.
fn go_on(marker: &Marker, matched: Option<usize>, symbol: Symbol) -> Option<usize> {
    matched
        .filter(|&matched| marker.symbols().get(matched) == Some(&symbol))
        .map(|matched| matched + 1)
}

/// Moves a search for `marker` over `symbol`, and returns whether it has been found. The text that cannot be the marker
/// is reported with the first of the roles, and the marker with the second.
fn search(
    marker: &Marker,
    matched: &mut usize,
    symbol: Symbol,
    [before, own]: [Role; 2],
    mut report: impl FnMut(Role, usize),
) -> bool {
    *matched = marker.advance(*matched, symbol);
    report(before, marker.byte_len(*matched));
    let is_found = *matched == marker.len();
    if is_found {
        report(own, 0);
        *matched = 0;
    }
    is_found
}
