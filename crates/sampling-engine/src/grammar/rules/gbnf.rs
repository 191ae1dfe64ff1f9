//! Reading GBNF, the grammar format of llama.cpp, by recursive descent.

use std::collections::BTreeMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::tokens::{TokenSet, token_with_id, token_with_text};
use super::{Node, NodeId, Rules, Times};
use crate::grammar::allowance::Allowance;
use crate::vocabulary::TokenTable;

/// The most brackets around a term, and the most repetitions after one. Reading a rule recurses
/// over both, so they are limited to protect the stack.
const DEEPEST_NESTING: usize = 200;

/// The largest count in a repetition such as `{2,5}`.
const MOST_REPEATS: u32 = 1_000_000;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Whether the text starts with a rule of GBNF, and so is not Lark.
pub(in super::super) fn is_gbnf(text: &str) -> bool {
    starts_with_rule(skip_space(text.trim_start_matches(BYTE_ORDER_MARK)))
}

/// Translates a grammar in GBNF to llguidance's Lark.
pub(in super::super) fn to_lark(
    text: &str,
    table: &TokenTable,
    allowance: &Allowance,
) -> Result<String, String> {
    let mut rules = Rules::new(allowance);
    let root = read(text, &mut rules, table)?;
    rules.into_lark(root, table)
}

/// Adds the nodes of a grammar to `rules`, and returns its rule `root`. An error gives the line and
/// the column of the fault.
pub(super) fn read(
    text: &str,
    rules: &mut Rules<'_>,
    table: &TokenTable,
) -> Result<NodeId, String> {
    let mut reader = GbnfReader::new(text, rules, table);
    reader.grammar().map_err(|fault| {
        let before = &text[..text.len() - reader.rest.len()];
        let line = 1 + before.matches('\n').count();
        let column = 1 + before.chars().rev().take_while(|&character| character != '\n').count();
        format!("{fault}, at line {line}, column {column}")
    })
}

struct GbnfReader<'a, 'r> {
    /// The text that has not been read. It never starts with white space or a comment, except
    /// inside a quoted text or a class. After an error, it starts at the fault.
    rest: &'a str,
    rules: &'a mut Rules<'r>,
    table: &'a TokenTable,
    /// Every name that has been used or defined. The map is ordered so that, of several undefined
    /// names, the same one is always reported.
    names: BTreeMap<&'a str, NamedRule<'a>>,
}

struct NamedRule<'a> {
    node: NodeId,
    /// The grammar's text from the name's first use onwards. `None` once the rule is defined.
    undefined_at: Option<&'a str>,
}

/// Returns `text` without the white space and comments at its start.
fn skip_space(mut text: &str) -> &str {
    while let Some(comment) = text.trim_start().strip_prefix('#') {
        text = comment.trim_start_matches(|character| !matches!(character, '\n' | '\r'));
    }
    text.trim_start()
}

/// Returns the name or number at the start of `text`, which may be empty, and then the text after
/// it and after any space.
fn split_name(text: &str) -> (&str, &str) {
    let rest = text.trim_start_matches(|character: char| {
        character.is_ascii_alphanumeric() || "-_".contains(character)
    });
    let name = &text[..text.len() - rest.len()];
    (name, skip_space(rest))
}

/// Whether `text` starts with a name and `::=`. A rule ends where the next one starts, so line breaks
/// can be treated as any other space.
fn starts_with_rule(text: &str) -> bool {
    let (name, rest) = split_name(text);
    !name.is_empty() && rest.starts_with("::=")
}

/// Returns the value of the `digits` hexadecimal digits that start `text`, and the text after them.
fn split_hex(text: &str, digits: usize) -> Result<(u32, &str), String> {
    // The digits are checked first because `from_str_radix` would also accept a sign.
    if let Some((hex, rest)) = text.split_at_checked(digits)
        && hex.bytes().all(|digit| digit.is_ascii_hexdigit())
        && let Ok(value) = u32::from_str_radix(hex, 16)
    {
        return Ok((value, rest));
    }
    Err(format!("expected {digits} hexadecimal digits"))
}

/// Returns the characters among the code points `first..=last`, or `None` if there are none. Either
/// end may be a surrogate or lie past the last character.
fn character_range(first: u32, last: u32) -> Option<ClassUnicodeRange> {
    let mut characters = (first..=last.min(char::MAX.into())).filter_map(char::from_u32);
    let first = characters.next()?;
    let last = characters.next_back().unwrap_or(first);
    Some(ClassUnicodeRange::new(first, last))
}

impl<'a, 'r> GbnfReader<'a, 'r> {
    fn new(text: &'a str, rules: &'a mut Rules<'r>, table: &'a TokenTable) -> Self {
        let rest = skip_space(text.trim_start_matches(BYTE_ORDER_MARK));
        Self { rest, rules, table, names: BTreeMap::new() }
    }

    fn is_at_end_of_alternative(&self) -> bool {
        self.rest.is_empty() || self.rest.starts_with(['|', ')']) || starts_with_rule(self.rest)
    }

    /// Reads `symbol` and the space after it if `symbol` comes next, and returns whether it did.
    fn take(&mut self, symbol: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.rest = skip_space(rest);
        true
    }

    fn expect(&mut self, symbol: &str) -> Result<(), String> {
        if self.take(symbol) { Ok(()) } else { Err(format!("expected {symbol}")) }
    }

    /// Reads a name and returns its rule. A name can be used before it is defined, so a new name
    /// gets a node whose body is a placeholder.
    fn name(&mut self) -> &mut NamedRule<'a> {
        let start = self.rest;
        let (name, rest) = split_name(start);
        self.rest = rest;
        self.names.entry(name).or_insert_with(|| NamedRule {
            node: self.rules.add(Node::Rule(0)),
            undefined_at: Some(start),
        })
    }

    /// Reads all the rules, and returns the one called `root`.
    fn grammar(&mut self) -> Result<NodeId, String> {
        while !self.rest.is_empty() {
            self.definition()?;
        }
        for (name, rule) in &self.names {
            if let Some(first_use) = rule.undefined_at {
                self.rest = first_use;
                return Err(format!("the rule {name} is not defined"));
            }
        }
        let root = self.names.get("root").ok_or("there is no rule called root")?;
        Ok(root.node)
    }

    /// Reads one rule: `name ::= alternatives`.
    fn definition(&mut self) -> Result<(), String> {
        if !starts_with_rule(self.rest) {
            return Err("expected a name and ::=".into());
        }
        let rule = self.name();
        rule.undefined_at = None;
        let node = rule.node;
        self.expect("::=")?;
        let body = self.alternatives(0)?;
        self.rules.define(node, body);
        Ok(())
    }

    /// Reads sequences of terms, separated by `|`. `depth` is the number of brackets around them.
    fn alternatives(&mut self, depth: usize) -> Result<NodeId, String> {
        let mut alternatives = Vec::new();
        loop {
            let mut terms = Vec::new();
            while !self.is_at_end_of_alternative() {
                terms.push(self.term(depth)?);
            }
            self.rules.allowance.check_room_for(0)?;
            alternatives.push(self.rules.sequence(terms));
            if !self.take("|") {
                return Ok(self.rules.choice(alternatives));
            }
        }
    }

    /// Reads an atom and the repetitions after it. Each repetition applies to all that comes before
    /// it in the term, so `a+?` means `(a+)?`.
    fn term(&mut self, depth: usize) -> Result<NodeId, String> {
        self.rules.allowance.check_room_for(0)?;
        let mut term = self.atom(depth)?;
        for _ in 0..=DEEPEST_NESTING {
            match self.repetition()? {
                Some(times) => term = self.rules.repeat(term, times),
                None => return Ok(term),
            }
        }
        Err(format!("the repetitions after one term are past the limit of {DEEPEST_NESTING}"))
    }

    /// Reads a bracketed group, a dot, a quoted text, a class, a token or a name.
    fn atom(&mut self, depth: usize) -> Result<NodeId, String> {
        let node = match self.rest.as_bytes() {
            [b'(', ..] => return self.group(depth),
            [b'.', ..] => {
                self.expect(".")?;
                return Ok(self.rules.any_character());
            }
            [b'"', ..] => Node::Text(self.quoted_text()?),
            [b'[', ..] => Node::Class(self.class()?),
            [b'<', ..] | [b'!', b'<', ..] => Node::Token(self.token()?),
            _ => {
                let (name, _) = split_name(self.rest);
                if name.is_empty() {
                    return Err("expected a text, a class, a name or a bracket".into());
                }
                return Ok(self.name().node);
            }
        };
        Ok(self.rules.add(node))
    }

    /// Reads alternatives in round brackets, inside `depth` other brackets.
    fn group(&mut self, depth: usize) -> Result<NodeId, String> {
        if depth == DEEPEST_NESTING {
            return Err(format!("brackets nest past the limit of {DEEPEST_NESTING}"));
        }
        self.expect("(")?;
        let inner = self.alternatives(depth + 1)?;
        self.expect(")")?;
        Ok(inner)
    }

    /// Reads `*`, `+`, `?`, `{n}`, `{n,}` or `{n,m}`, if one of them comes next.
    fn repetition(&mut self) -> Result<Option<Times>, String> {
        let times = if self.take("*") {
            Times::ZERO_OR_MORE
        } else if self.take("+") {
            Times::ONE_OR_MORE
        } else if self.take("?") {
            Times::OPTIONAL
        } else if self.take("{") {
            self.counts_in_braces()?
        } else {
            return Ok(None);
        };
        Ok(Some(times))
    }

    /// Reads the rest of a repetition whose `{` has been read.
    fn counts_in_braces(&mut self) -> Result<Times, String> {
        let fewest = self.count(0)?;
        let most = if !self.take(",") {
            Some(fewest)
        } else if self.rest.starts_with('}') {
            None
        } else {
            Some(self.count(fewest)?)
        };
        self.expect("}")?;
        Ok(Times { fewest, most })
    }

    /// Reads a number from `least` to [`MOST_REPEATS`].
    fn count(&mut self, least: u32) -> Result<u32, String> {
        let (digits, rest) = split_name(self.rest);
        if let Ok(count) = digits.parse()
            && (least..=MOST_REPEATS).contains(&count)
        {
            self.rest = rest;
            return Ok(count);
        }
        Err(format!("expected a number from {least} to {MOST_REPEATS}"))
    }

    /// Reads a text in double quotes, the first of which comes next.
    fn quoted_text(&mut self) -> Result<String, String> {
        // `take` will not do for the opening quote, as it would skip a space inside the text.
        self.rest = &self.rest[1..];
        let mut text = String::new();
        while !self.take("\"") {
            let character =
                char::from_u32(self.code_point()?).ok_or("an escape is no character")?;
            text.push(character);
        }
        Ok(text)
    }

    /// Reads a class such as `[a-z_]` or `[^"]`, whose `[` comes next.
    fn class(&mut self) -> Result<ClassUnicode, String> {
        let is_negated = self.rest.starts_with("[^");
        let opening = if is_negated { "[^" } else { "[" };
        self.rest = &self.rest[opening.len()..];
        let mut ranges = Vec::new();
        while !self.take("]") {
            let first = self.code_point()?;
            let mut last = first;
            // A hyphen just before the closing bracket stands for itself.
            if let Some(rest) = self.rest.strip_prefix('-')
                && !rest.starts_with(']')
            {
                self.rest = rest;
                last = self.code_point()?;
            }
            if first > last {
                return Err("a range runs backwards".into());
            }
            if let Some(range) = character_range(first, last) {
                ranges.push(range);
            }
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        Ok(class)
    }

    /// Reads one character or escape of a quoted text or a class. A hexadecimal escape can give a
    /// number that is no character.
    fn code_point(&mut self) -> Result<u32, String> {
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or("a text or a class is never closed")?;
        let escape = if first == '\\' { characters.next() } else { None };
        let after = characters.as_str();
        let (code, rest) = match escape {
            None => (first.into(), after),
            Some('x') => split_hex(after, 2)?,
            Some('u') => split_hex(after, 4)?,
            Some('U') => split_hex(after, 8)?,
            Some('t') => ('\t'.into(), after),
            Some('r') => ('\r'.into(), after),
            Some('n') => ('\n'.into(), after),
            Some(sign) if sign.is_ascii_punctuation() => (sign.into(), after),
            Some(unknown) => return Err(format!("unknown escape \\{unknown}")),
        };
        self.rest = rest;
        Ok(code)
    }

    /// Reads a reference to a token, which is `<[id]>` or the token's own text in angle brackets.
    /// After a `!`, it means any token but that one.
    fn token(&mut self) -> Result<TokenSet, String> {
        let text = self.rest.strip_prefix('!').unwrap_or(self.rest);
        let end = text.find('>').ok_or("expected a token and >")?;
        let (reference, rest) = text.split_at(end + 1);
        let id = match reference.strip_prefix("<[").and_then(|inner| inner.strip_suffix("]>")) {
            Some(digits) => {
                token_with_id(digits.parse().map_err(|_| "expected a token's id")?, self.table)?
            }
            None => token_with_text(reference, self.table)?,
        };
        let is_negated = self.rest.starts_with('!');
        self.rest = skip_space(rest);
        Ok(if is_negated { TokenSet::AllBut(vec![id]) } else { TokenSet::Only(id) })
    }
}
