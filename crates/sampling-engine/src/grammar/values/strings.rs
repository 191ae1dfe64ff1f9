//! The contents of strings and keys, as terminals.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::lark::{Expr, Lark};
use super::spelling::{Numbered, Spelling};
use crate::grammar::literals::class_pattern;
use crate::schema::{Objects, Others, Strings};
use crate::vocabulary::TokenTable;
use crate::vocabulary::marker::{Marker, Symbol};

/// A set of strings.
#[derive(Clone, Copy)]
pub(super) enum Content<'a> {
    Meeting(&'a Strings),
    OneOf(&'a [&'a str]),
    /// The keys of one group of the properties that the object does not name.
    OtherKeys(&'a Objects, &'a Others),
}

impl Content<'_> {
    /// Matches these strings as they are written between their quotation marks.
    pub(super) fn write(self, lark: &mut Lark, spelling: Spelling<'_>) -> Expr {
        if lark.is_full() {
            return Expr::text("");
        }
        match self {
            Self::Meeting(strings) => {
                let mut wanted = Vec::new();
                for pattern in &strings.patterns {
                    let numbered =
                        if pattern.is_format { Numbered::NotPlain } else { Numbered::All };
                    wanted.push(spelling.pattern(lark, pattern, numbered));
                }
                if wanted.is_empty() || !strings.lengths.is_any() {
                    let character = spelling.any_character(lark, Numbered::All);
                    wanted.push(lark.repeat(
                        &character,
                        strings.lengths.fewest,
                        strings.lengths.most,
                    ));
                }
                lark.all_of(&wanted, Vec::new())
            }
            Self::OneOf(texts) => {
                let options = texts
                    .iter()
                    .map(|text| spelling.literal(lark, text, Numbered::NotPlain))
                    .collect();
                lark.any_of(options)
            }
            Self::OtherKeys(objects, others) => {
                // A named key has no spelling but those that are ruled out here, so it cannot come again as another.
                let numbered =
                    if objects.named.is_empty() { Numbered::All } else { Numbered::NotPlain };
                let mut wanted = Vec::new();
                let mut unwanted: Vec<Expr> = objects
                    .named
                    .iter()
                    .map(|property| spelling.literal(lark, &property.key, numbered))
                    .collect();
                for (pattern, &is_match) in objects.patterns.iter().zip(&others.matches) {
                    let keys = spelling.pattern(lark, pattern, numbered);
                    let list = if is_match { &mut wanted } else { &mut unwanted };
                    list.push(keys);
                }
                if wanted.is_empty() {
                    let character = spelling.any_character(lark, numbered);
                    wanted.push(lark.repeat(&character, 0, None));
                }
                lark.all_of(&wanted, unwanted)
            }
        }
    }

    /// Matches those of the strings that can stand unescaped before the marker `end`, because they do not hold it.
    pub(super) fn write_before(self, lark: &mut Lark, end: &Marker, table: &TokenTable) -> Expr {
        let end = ending_text(end, table);
        // llguidance searches each intersection for a text when it compiles, which a list of texts can be spared.
        if matches!(self, Self::OneOf(texts) if !texts.iter().any(|text| text.contains(&end))) {
            return self.write(lark, Spelling::Raw);
        }
        let without_end =
            lark.remembered(format!("without {end}"), |lark| text_without(lark, &end));
        if matches!(self, Self::Meeting(strings) if strings.are_any()) {
            return without_end;
        }
        let own = self.write(lark, Spelling::Raw);
        lark.all_of(&[own, without_end], Vec::new())
    }
}

/// Returns the text that a string before `marker` must not hold. If the marker starts with a special token, that is the
/// token's text, which a reader of text alone would take for the token.
fn ending_text(marker: &Marker, table: &TokenTable) -> String {
    let starts_with_token = matches!(marker.symbols(), [Symbol::Token(_), ..]);
    let mut bytes = Vec::new();
    for symbol in &marker.symbols()[..if starts_with_token { 1 } else { marker.len() }] {
        match *symbol {
            Symbol::Byte(byte) => bytes.push(byte),
            Symbol::Token(id) => bytes.extend_from_slice(table.bytes_of(id)),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Matches any text that does not hold `excluded`, which is not empty.
fn text_without(lark: &mut Lark, excluded: &str) -> Expr {
    let characters: Vec<char> = excluded.chars().collect();
    let first = characters[0];
    if characters[1..].contains(&first) {
        let any = lark.regex("(?s:.*)");
        let holding = lark.fuse(&[any.clone(), Expr::text(excluded), any.clone()]);
        return lark.all_of(&[any], vec![holding]);
    }
    // llguidance makes a mask without trying every token only if a terminal starts with a plain loop, so the text is
    // written as one. Each round is a character, or a start of the excluded text that then takes another way.
    let none_of = |characters: &[char]| {
        let mut class =
            ClassUnicode::new(characters.iter().map(|&it| ClassUnicodeRange::new(it, it)));
        class.negate();
        class_pattern(&class)
    };
    let mut starts = Vec::new();
    let mut turning_away = Vec::new();
    for len in 1..characters.len() {
        let start: String =
            characters[..len].iter().map(|&it| format!(r"\x{{{:x}}}", u32::from(it))).collect();
        turning_away.push(format!("{start}{}", none_of(&[first, characters[len]])));
        starts.push(start);
    }
    if starts.is_empty() {
        return lark.regex(&format!("{}*", none_of(&[first])));
    }
    let starts = starts.join("|");
    lark.regex(&format!(
        "({}|({starts})*({}))*({starts})*",
        none_of(&[first]),
        turning_away.join("|")
    ))
}
