//! Building the terminals of a grammar in Lark.

use std::collections::HashMap;

use llguidance::derivre::ExprRef;
use llguidance::substring::{chunk_into_chars, chunk_into_words};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use serde::Deserialize;

use super::scanner::unquote;
use super::syntax::{Document, Term};
use crate::grammar::allowance::Allowance;
use crate::grammar::depth;
use crate::grammar::patterns::{self, Alphabet};
use crate::grammar::terminals::Terminals;

/// The JSON after `%regex`: a text, and the chunks at whose edges its substrings start and end.
#[derive(Deserialize)]
enum Substrings {
    #[serde(rename = "substring_chunks")]
    Chunks(Vec<String>),
    #[serde(rename = "substring_words")]
    Words(String),
    #[serde(rename = "substring_chars")]
    Characters(String),
}

/// The terminals that one document defines. Each is built when it is first used.
pub(in crate::grammar) struct TerminalScope<'a> {
    document: &'a Document<'a>,
    allowance: &'a Allowance,
    /// The terminal of each name and regex, by its text. `None` means that it is still being built.
    known: HashMap<&'a str, Option<ExprRef>>,
    /// The number of terms around the one that is being built.
    depth: usize,
}

impl<'a> TerminalScope<'a> {
    pub(in crate::grammar) fn new(document: &'a Document<'a>, allowance: &'a Allowance) -> Self {
        Self { document, allowance, known: HashMap::new(), depth: 0 }
    }

    /// Builds a term as one terminal. The call fails if the term has something that only a rule can have.
    pub(in crate::grammar) fn build(
        &mut self,
        terminals: &mut Terminals<'_>,
        term: &'a Term<'a>,
    ) -> Result<ExprRef, String> {
        self.depth += 1;
        depth::check_levels(self.depth)?;
        let terminal = match term {
            Term::Name(name) => self.named(terminals, name),
            Term::Text(written) => self.text(terminals, written),
            Term::Regex(written) => self.regex(terminals, written),
            Term::Range(first, last) => {
                terminals.class(&ClassUnicode::new([ClassUnicodeRange::new(*first, *last)]))
            }
            Term::Substrings(json) => substrings(terminals, json),
            Term::Multiples(digits, places) => terminals.multiples(*digits, *places),
            Term::Not(inner) => self.build(terminals, inner).and_then(|it| terminals.negation(it)),
            Term::Repeat(inner, fewest, most) => {
                self.build(terminals, inner).and_then(|it| terminals.repeat(it, *fewest, *most))
            }
            Term::Sequence(parts) => {
                self.build_each(terminals, parts).and_then(|it| terminals.sequence(&it))
            }
            Term::Intersection(parts) => {
                self.build_each(terminals, parts).and_then(|it| terminals.intersection(&it))
            }
            Term::Choice(parts) => {
                self.build_each(terminals, parts).and_then(|it| terminals.choice(&it))
            }
            Term::Tokens(tokens) => Err(format!("a terminal cannot have the token {tokens:.60}")),
            Term::Reference(_) | Term::Nested(_) | Term::Json(_) => {
                Err("a terminal cannot have a sub-grammar or %json".into())
            }
            Term::Call(..) | Term::Conditional(_) => {
                Err("a terminal cannot have a parameter".into())
            }
        };
        self.depth -= 1;
        terminal
    }

    fn build_each(
        &mut self,
        terminals: &mut Terminals<'_>,
        terms: &'a [Term<'a>],
    ) -> Result<Vec<ExprRef>, String> {
        terms.iter().map(|term| self.build(terminals, term)).collect()
    }

    fn named(&mut self, terminals: &mut Terminals<'_>, name: &'a str) -> Result<ExprRef, String> {
        if let Some(known) = self.known.get(name) {
            return known.ok_or_else(|| format!("the terminal {name:.60} is a part of itself"));
        }
        let Some(body) = self.document.terminals.get(name) else {
            return Err(if self.document.rules.contains_key(name) {
                format!("a terminal cannot have the rule {name:.60}")
            } else {
                format!("{name:.60} is not defined")
            });
        };
        self.known.insert(name, None);
        let terminal = self.build(terminals, body)?;
        self.known.insert(name, Some(terminal));
        Ok(terminal)
    }

    fn text(&mut self, terminals: &mut Terminals<'_>, written: &str) -> Result<ExprRef, String> {
        let Some(quoted) = written.strip_suffix('i') else {
            return terminals.text(unquote(written)?.as_bytes());
        };
        self.pattern(terminals, &format!("(?i){}", regex_syntax::escape(&unquote(quoted)?)))
    }

    fn regex(
        &mut self,
        terminals: &mut Terminals<'_>,
        written: &'a str,
    ) -> Result<ExprRef, String> {
        if let Some(&Some(known)) = self.known.get(written) {
            return Ok(known);
        }
        let terminal = match written[1..].rsplit_once('/').unwrap_or_default() {
            (pattern, "") => self.pattern(terminals, pattern),
            (pattern, flags) => self.pattern(terminals, &format!("(?{flags}){pattern}")),
        }?;
        self.known.insert(written, Some(terminal));
        Ok(terminal)
    }

    fn pattern(&self, terminals: &mut Terminals<'_>, pattern: &str) -> Result<ExprRef, String> {
        let takes_bytes = self.document.options.allow_invalid_utf8;
        let alphabet = if takes_bytes { Alphabet::Bytes } else { Alphabet::Characters };
        terminals.regex(&patterns::parse(pattern, alphabet, self.allowance)?)
    }
}

fn substrings(terminals: &mut Terminals<'_>, json: &str) -> Result<ExprRef, String> {
    match serde_json::from_str(json).map_err(|error| format!("a %regex is invalid ({error})"))? {
        Substrings::Chunks(chunks) => terminals.substrings(chunks.iter().map(|it| &**it).collect()),
        Substrings::Words(text) => terminals.substrings(chunk_into_words(&text)),
        Substrings::Characters(text) => terminals.substrings(chunk_into_chars(&text)),
    }
}
