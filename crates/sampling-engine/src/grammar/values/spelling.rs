//! The ways in which the characters of a string can be written.
//!
//! A schema puts conditions on a string's characters, but a grammar sees how they are written: `é` can be `\u00e9`. So
//! each class of characters in a condition becomes a terminal for all the spellings of its members.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

use super::lark::{Expr, Lark};
use crate::grammar::literals::class_pattern;
use crate::schema::pattern::Pattern;

/// The letters that can follow a backslash in JSON, by RFC 8259.
pub(super) const JSON_ESCAPES: &str = "\"\\/bfnrtu";
/// The letters that can follow a backslash in a Python string here. They are those that `repr` writes for all but the
/// rarest characters, and those that JSON shares.
pub(super) const PYTHON_ESCAPES: &str = "\"'\\bfnrtux";

/// How a string's characters are written.
#[derive(Clone, Copy, Debug)]
pub(super) enum Spelling<'a> {
    /// Every character stands for itself.
    Raw,
    /// The string is between two of `quote`, and a backslash can be followed by these `letters`.
    Escaped { quote: char, letters: &'a str },
}

/// Which characters can be written by their number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Numbered {
    All,
    /// All but the [plain](is_plain) characters. This is for keys, listed values and formats, where no model numbers a
    /// plain character, and where allowing it would make the grammar several times as large.
    NotPlain,
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.: ".contains(character)
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

impl Spelling<'_> {
    /// Matches any one character.
    pub(super) fn any_character(self, lark: &mut Lark, numbered: Numbered) -> Expr {
        self.class(lark, &class_of(&[('\0', char::MAX)]), numbered)
    }

    /// Matches exactly `text`.
    pub(super) fn literal(self, lark: &mut Lark, text: &str, numbered: Numbered) -> Expr {
        let stands_for_itself = |character: char| {
            matches!(self, Self::Raw) || (numbered == Numbered::NotPlain && is_plain(character))
        };
        let mut parts = Vec::new();
        let mut rest = text;
        while let Some(first) = rest.chars().next()
            && !lark.is_full()
        {
            let run_len =
                rest.find(|character| !stands_for_itself(character)).unwrap_or(rest.len());
            parts.push(match run_len {
                0 => self.class(lark, &class_of(&[(first, first)]), numbered),
                _ => Expr::text(&rest[..run_len]),
            });
            rest = &rest[run_len.max(first.len_utf8())..];
        }
        lark.fuse(&parts)
    }

    /// Matches the strings that meet `pattern`.
    pub(super) fn pattern(self, lark: &mut Lark, pattern: &Pattern, numbered: Numbered) -> Expr {
        let key = format!("{self:?} {numbered:?} {} {}", pattern.is_format, pattern.source);
        lark.remembered(key, |lark| self.expression(lark, &pattern.expression, numbered))
    }

    /// Matches the strings that `expression` matches as a whole. The expression has no assertions.
    fn expression(self, lark: &mut Lark, expression: &Hir, numbered: Numbered) -> Expr {
        let mut each_of = |parts: &[Hir]| -> Vec<Expr> {
            parts.iter().map(|part| self.expression(lark, part, numbered)).collect()
        };
        match expression.kind() {
            HirKind::Empty | HirKind::Look(_) => Expr::text(""),
            HirKind::Literal(text) => {
                self.literal(lark, &String::from_utf8_lossy(&text.0), numbered)
            }
            HirKind::Class(Class::Unicode(class)) => self.class(lark, class, numbered),
            HirKind::Class(Class::Bytes(class)) => self.class(
                lark,
                &class.to_unicode_class().unwrap_or_else(ClassUnicode::empty),
                numbered,
            ),
            HirKind::Capture(group) => self.expression(lark, &group.sub, numbered),
            HirKind::Repetition(repeat) => {
                let inner = self.expression(lark, &repeat.sub, numbered);
                lark.repeat(&inner, repeat.min as usize, repeat.max.map(|most| most as usize))
            }
            HirKind::Concat(parts) => {
                let parts = each_of(parts);
                lark.fuse(&parts)
            }
            HirKind::Alternation(options) => {
                let options = each_of(options);
                lark.any_of(options)
            }
        }
    }

    /// Matches one character of `class`.
    fn class(self, lark: &mut Lark, class: &ClassUnicode, numbered: Numbered) -> Expr {
        // Most classes come many times, and spelling one out takes far longer than finding it again.
        let key = format!("{self:?} {numbered:?} {}", class_pattern(class));
        lark.remembered(key, |lark| self.spell_class(lark, class, numbered))
    }

    fn spell_class(self, lark: &mut Lark, class: &ClassUnicode, numbered: Numbered) -> Expr {
        let Self::Escaped { quote, letters } = self else {
            return lark.regex(&class_pattern(class));
        };
        let mut unescaped = class.clone();
        unescaped.difference(&class_of(&[('\0', '\x1f'), (quote, quote), ('\\', '\\')]));
        let mut options = vec![class_pattern(&unescaped)];

        let mut by_number = class.clone();
        if numbered == Numbered::NotPlain {
            let plain: Vec<(char, char)> =
                (' '..='z').filter(|&it| is_plain(it)).map(|it| (it, it)).collect();
            by_number.difference(&class_of(&plain));
        }
        for letter in letters.chars() {
            let character = match letter {
                'u' | 'x' => {
                    let ranges =
                        by_number.iter().map(|range| (range.start().into(), range.end().into()));
                    options.extend(
                        ranges.flat_map(|(first, last)| numbered_escapes(letter, first, last)),
                    );
                    continue;
                }
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                itself => itself,
            };
            if class.iter().any(|range| (range.start()..=range.end()).contains(&character)) {
                options.push(format!(r"\\\x{{{:x}}}", u32::from(letter)));
            }
        }
        lark.regex(&options.join("|"))
    }
}

/// Returns expressions for the escapes with this `letter`, which is `x` or `u`, of the characters from `first` to `last`.
fn numbered_escapes(letter: char, first: u32, last: u32) -> Vec<String> {
    let within = |start: u32, end: u32| {
        Some((first.max(start), last.min(end))).filter(|(first, last)| first <= last)
    };
    if letter == 'x' {
        return Vec::from_iter(
            within(0, 0xff).map(|(first, last)| format!(r"\\x{}", hexadecimal(first, last, 2))),
        );
    }
    let escape = |first: u32, last: u32| format!(r"\\u{}", hexadecimal(first, last, 4));
    let mut escapes: Vec<String> = [within(0, 0xd7ff), within(0xe000, 0xffff)]
        .into_iter()
        .flatten()
        .map(|(first, last)| escape(first, last))
        .collect();
    // A later character is a pair of surrogates, which hold the high and the low ten bits of its distance from 0x10000.
    if let Some((first, last)) = within(0x10000, char::MAX.into()) {
        for [high, low] in split_by_unit(first - 0x10000, last - 0x10000, 1 << 10) {
            escapes.push(
                escape(0xd800 + high.0, 0xd800 + high.1) + &escape(0xdc00 + low.0, 0xdc00 + low.1),
            );
        }
    }
    escapes
}

/// Returns an expression for the numbers from `first` to `last`, written with this many hexadecimal digits.
fn hexadecimal(first: u32, last: u32, digits: u32) -> String {
    let Some(later_digits) = digits.checked_sub(1) else { return String::new() };
    let option = |[high, low]: [(u32, u32); 2]| {
        let leading: String =
            (high.0..=high.1).map(|digit| format!("{digit:x}{digit:X}")).collect();
        format!("[{leading}]{}", hexadecimal(low.0, low.1, later_digits))
    };
    let options: Vec<String> =
        split_by_unit(first, last, 16u32.pow(later_digits)).into_iter().map(option).collect();
    format!("(?:{})", options.join("|"))
}

/// Splits the numbers from `first` to `last` into at most three blocks. A block is a range of quotients by `unit`, each
/// with the same range of remainders.
fn split_by_unit(first: u32, last: u32, unit: u32) -> Vec<[(u32, u32); 2]> {
    let mut quotients = (first / unit, last / unit);
    if quotients.0 == quotients.1 {
        return vec![[quotients, (first % unit, last % unit)]];
    }
    let mut blocks = Vec::new();
    if !first.is_multiple_of(unit) {
        blocks.push([(quotients.0, quotients.0), (first % unit, unit - 1)]);
        quotients.0 += 1;
    }
    if last % unit != unit - 1 {
        blocks.push([(quotients.1, quotients.1), (0, last % unit)]);
        quotients.1 -= 1;
    }
    if quotients.0 <= quotients.1 {
        blocks.push([quotients, (0, unit - 1)]);
    }
    blocks
}
