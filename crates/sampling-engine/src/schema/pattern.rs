//! The regular expressions of `pattern`, `patternProperties` and `format`.

use std::sync::{Arc, OnceLock};

use regex_automata::meta::Regex;
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

use super::pattern_work::Size;
use super::work::COMPARISONS_PER_WORK;
use super::{ENDLESS_LENGTH, formats};

/// The most bytes in a pattern. While it is parsed, it takes hundreds of times its length.
const LONGEST_PATTERN: usize = 32 << 10;

/// A condition on a string, as an expression that the whole string must match.
#[derive(Debug)]
pub(crate) struct Pattern {
    /// The expression, which holds no anchors and no other assertions.
    pub(crate) expression: Hir,
    /// Whether the pattern comes from `format`, and so is all in ASCII.
    pub(crate) is_format: bool,
    /// The pattern as the document has it, or the name of the format.
    #[cfg_attr(not(feature = "guided"), allow(dead_code))]
    pub(crate) source: String,
    size: Size,
    /// The compiled expression, which few patterns need. `None` if it is too large to compile.
    regex: OnceLock<Option<Regex>>,
}

impl Pattern {
    /// Reads a schema's pattern, which can match anywhere in a string. An error is the reason why no grammar can
    /// enforce it.
    pub(super) fn new(pattern: &str) -> Result<Self, &'static str> {
        if pattern.len() > LONGEST_PATTERN {
            return Err("it is longer than 32 KiB");
        }
        let parsed = regex_syntax::parse(&with_ascii_classes(pattern))
            .map_err(|_| "it looks ahead or behind, refers back, or is not a regular expression")?;
        let expression = whole_match(&parsed, Edge::Open, Edge::Open);
        if !expression.properties().look_set().is_empty() {
            return Err("it names the edge of a word or a line, or has an anchor in its middle");
        }
        if has_endless_count(&expression) {
            return Err("a count in it is too large");
        }
        Ok(Self::with_expression(pattern, expression, false))
    }

    fn with_expression(source: &str, expression: Hir, is_format: bool) -> Self {
        let size = Size::of(&expression);
        Self { expression, is_format, source: source.into(), size, regex: OnceLock::new() }
    }

    /// Returns the pattern of a `format`, or `None` if that format is only an annotation.
    pub(super) fn of_format(format: &str) -> Option<Arc<Self>> {
        // A format's expression is large, so all schemas share one copy.
        static PATTERNS: [OnceLock<Option<Arc<Pattern>>>; formats::NAMES.len()] =
            [const { OnceLock::new() }; _];
        let parse = || {
            let expression = regex_syntax::parse(&formats::expression(format)?).ok()?;
            Some(Arc::new(Self::with_expression(format, expression, true)))
        };
        let index = formats::NAMES.iter().position(|&name| name == format)?;
        PATTERNS[index].get_or_init(parse).clone()
    }

    /// Returns what [`matches`](Self::matches) would now cost for `text`, counted in comparisons.
    pub(super) fn comparisons_to_match(&self, text: &str) -> usize {
        // A format is known to be quick. Its cost must also not depend on whether another request has compiled it.
        if self.is_format {
            return text.len();
        }
        let compiling = if self.regex.get().is_some() { 0 } else { self.size.work_of_compiling() };
        compiling
            .saturating_mul(COMPARISONS_PER_WORK)
            .saturating_add(self.size.comparisons_in(text))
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

/// Whether an expression repeats something more times than llguidance can count.
fn has_endless_count(expression: &Hir) -> bool {
    let is_endless = matches!(
        expression.kind(),
        HirKind::Repetition(repeat) if repeat.max.unwrap_or(repeat.min) as usize >= ENDLESS_LENGTH
    );
    is_endless || expression.kind().subs().iter().any(has_endless_count)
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

/// What lies on one side of a part of an expression.
#[derive(Clone, Copy, PartialEq)]
enum Edge {
    /// The expression ends there, so any text can lie beyond the part.
    Open,
    /// Only anchors lie there, so the string ends with the part.
    Anchored,
    /// More of the expression lies there.
    Inner,
}

impl Edge {
    /// The edge of a part of a sequence that has this edge, given the parts `between` the two.
    fn behind(self, between: &[Hir], anchor: Look) -> Self {
        /// Looking no further keeps a pattern of nothing but anchors from taking quadratic time.
        const MOST_ANCHORS: usize = 8;
        if between.is_empty() || self == Self::Inner {
            return self;
        }
        let is_anchor = |part: &Hir| *part.kind() == HirKind::Look(anchor);
        let is_anchored = between.len() <= MOST_ANCHORS && between.iter().all(is_anchor);
        if is_anchored { Self::Anchored } else { Self::Inner }
    }

    /// Matches what can lie beyond this edge.
    fn beyond(self) -> Hir {
        let sub = Box::new(Hir::dot(Dot::AnyChar));
        let any_text = Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub });
        if self == Self::Open { any_text } else { Hir::empty() }
    }
}

/// Turns a part of an expression that searches into one that matches the whole string. An end of the expression that
/// has no anchor gets "any text" added to it.
fn whole_match(part: &Hir, before: Edge, after: Edge) -> Hir {
    if part.properties().look_set().is_empty() {
        return Hir::concat(vec![before.beyond(), part.clone(), after.beyond()]);
    }
    match part.kind() {
        HirKind::Look(Look::Start) if before != Edge::Inner => after.beyond(),
        HirKind::Look(Look::End) if after != Edge::Inner => before.beyond(),
        HirKind::Capture(group) => whole_match(&group.sub, before, after),
        HirKind::Alternation(options) => Hir::alternation(
            options.iter().map(|option| whole_match(option, before, after)).collect(),
        ),
        HirKind::Concat(parts) => {
            let rewrite = |(at, inner): (usize, &Hir)| {
                let before = before.behind(&parts[..at], Look::Start);
                whole_match(inner, before, after.behind(&parts[at + 1..], Look::End))
            };
            Hir::concat(parts.iter().enumerate().map(rewrite).collect())
        }
        _ => part.clone(),
    }
}
