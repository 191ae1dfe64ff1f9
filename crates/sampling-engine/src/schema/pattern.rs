//! The regular expressions of `pattern`, `patternProperties` and `format`.

use std::sync::OnceLock;

use regex_automata::meta::Regex;
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

use super::formats;

/// A condition on a string, as an expression that the whole string must match.
#[derive(Debug)]
pub(crate) struct Pattern {
    /// The expression, which holds no anchors and no other assertions.
    pub(crate) expression: Hir,
    /// Whether the pattern comes from `format`, and so is all in ASCII.
    pub(crate) is_format: bool,
    /// The compiled expression, which few patterns need. `None` if it is too large to compile.
    regex: OnceLock<Option<Regex>>,
}

impl Pattern {
    /// Reads a schema's pattern, which can match anywhere in a string. An error is the reason why no grammar can
    /// enforce it.
    pub(super) fn new(pattern: &str) -> Result<Self, &'static str> {
        let parsed = regex_syntax::parse(&with_ascii_classes(pattern))
            .map_err(|_| "it looks ahead or behind, refers back, or is not a regular expression")?;
        let expression = whole_match(&parsed, true, true);
        if !expression.properties().look_set().is_empty() {
            return Err("it names the edge of a word or a line, or has an anchor in its middle");
        }
        Ok(Self { expression, is_format: false, regex: OnceLock::new() })
    }

    /// Returns the pattern of a `format`, or `None` if that format is only an annotation.
    pub(super) fn of_format(format: &str) -> Option<Self> {
        let expression = regex_syntax::parse(&formats::expression(format)?).ok()?;
        Some(Self { expression, is_format: true, regex: OnceLock::new() })
    }

    /// Whether `text` matches. An expression that is too large to compile here is left to the grammar, and so lets
    /// every text pass.
    pub(super) fn matches(&self, text: &str) -> bool {
        let regex = self.regex.get_or_init(|| {
            let parts = vec![Hir::look(Look::Start), self.expression.clone(), Hir::look(Look::End)];
            Regex::builder().build_from_hir(&Hir::concat(parts)).ok()
        });
        regex.as_ref().is_none_or(|regex| regex.is_match(text))
    }
}

/// Spells out `\d`, `\w` and their opposites. JSON Schema has ECMAScript's expressions, where they cover only ASCII.
fn with_ascii_classes(pattern: &str) -> String {
    let mut rewritten = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            rewritten.push(character);
            continue;
        }
        match characters.next() {
            Some('d') => rewritten += "[0-9]",
            Some('D') => rewritten += "[^0-9]",
            Some('w') => rewritten += "[0-9A-Za-z_]",
            Some('W') => rewritten += "[^0-9A-Za-z_]",
            // Rust would take an escaped angle bracket for the edge of a word.
            Some(bracket @ ('<' | '>')) => rewritten.push(bracket),
            other => rewritten.extend(['\\'].into_iter().chain(other)),
        }
    }
    rewritten
}

/// Turns a part of an expression that searches into one that matches the whole string. `is_first` and `is_last` say
/// whether the part is at either end of the expression. An end that has no anchor gets "any text" added to it.
fn whole_match(part: &Hir, is_first: bool, is_last: bool) -> Hir {
    let any_text_if = |is_open: bool| {
        let sub = Box::new(Hir::dot(Dot::AnyChar));
        let any_text = Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub });
        if is_open { any_text } else { Hir::empty() }
    };
    if part.properties().look_set().is_empty() {
        return Hir::concat(vec![any_text_if(is_first), part.clone(), any_text_if(is_last)]);
    }
    match part.kind() {
        HirKind::Look(Look::Start) if is_first => any_text_if(is_last),
        HirKind::Look(Look::End) if is_last => any_text_if(is_first),
        HirKind::Capture(group) => whole_match(&group.sub, is_first, is_last),
        HirKind::Alternation(options) => Hir::alternation(
            options.iter().map(|option| whole_match(option, is_first, is_last)).collect(),
        ),
        HirKind::Concat(parts) => {
            let rewrite = |(at, inner): (usize, &Hir)| {
                whole_match(inner, is_first && at == 0, is_last && at + 1 == parts.len())
            };
            Hir::concat(parts.iter().enumerate().map(rewrite).collect())
        }
        _ => part.clone(),
    }
}
