//! Writing llguidance's Lark, one named line at a time.

use std::collections::HashMap;
use std::fmt::{self, Write};

use crate::grammar::allowance::Allowance;
use crate::grammar::literals::quoted;
use crate::vocabulary::marker::{Marker, Symbol};

/// The steps to write one line and to remember it, apart from its bytes.
const STEPS_PER_LINE: usize = 100;

/// A name or a short expression in Lark.
#[derive(Clone, Debug)]
pub(in crate::grammar) enum Expr {
    /// The lexer can match it, alone or as a part of a longer terminal.
    Terminal(String),
    /// It takes the parser.
    Rule(String),
}

impl Expr {
    /// The terminal that matches exactly `text`.
    pub(super) fn text(text: &str) -> Self {
        Self::Terminal(quoted(text))
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Terminal(text) | Self::Rule(text)) = self;
        f.write_str(text)
    }
}

/// The lines of a grammar. Their names start with `v` or `V`, so that other lines can be added to them.
pub(in crate::grammar) struct Lark {
    pub(in crate::grammar) lines: String,
    /// The name of each terminal, by its body. The tools of one request have many in common.
    terminals: HashMap<String, String>,
    /// The results of [`remembered`](Self::remembered), by their keys.
    remembered: HashMap<String, Expr>,
    rule_count: usize,
    pub(super) allowance: Allowance,
}

impl Lark {
    /// Starts a grammar that has no lines, and whose writing is paid for from `allowance`.
    pub(in crate::grammar) fn new(allowance: &Allowance) -> Self {
        Self {
            lines: String::new(),
            terminals: HashMap::new(),
            remembered: HashMap::new(),
            rule_count: 0,
            allowance: allowance.clone(),
        }
    }

    /// Whether the grammar is too large. It is then refused, so whatever is written from here on can be wrong, and
    /// costly steps are skipped.
    pub(super) fn is_full(&self) -> bool {
        self.allowance.left() == 0
    }

    /// Fails if the grammar is too large.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.is_full() { Err(self.allowance.refusal()) } else { Ok(()) }
    }

    pub(super) fn terminal(&mut self, body: String) -> Expr {
        self.allowance.record(body.len());
        if self.is_full() {
            return Expr::text("");
        }
        let count = self.terminals.len();
        let name = self.terminals.entry(body).or_insert_with_key(|body| {
            self.allowance.record(STEPS_PER_LINE + 2 * body.len());
            _ = writeln!(self.lines, "V{count}:{body}");
            format!("V{count}")
        });
        Expr::Terminal(name.clone())
    }

    /// Returns the terminal of a regular expression, in which any slash is escaped.
    pub(super) fn regex(&mut self, pattern: &str) -> Expr {
        self.terminal(format!("/{pattern}/"))
    }

    /// Returns what `write` gives, and calls it only the first time for each `key`.
    pub(super) fn remembered(
        &mut self,
        key: String,
        write: impl FnOnce(&mut Self) -> Expr,
    ) -> Expr {
        self.allowance.record(key.len());
        if self.is_full() {
            return Expr::text("");
        }
        if let Some(known) = self.remembered.get(&key) {
            return known.clone();
        }
        let written = write(self);
        self.remembered.insert(key, written.clone());
        written
    }

    /// Returns the name for a rule that is yet to be [defined](Self::define).
    pub(super) fn new_name(&mut self) -> String {
        self.rule_count += 1;
        format!("v{}", self.rule_count)
    }

    pub(super) fn define(&mut self, name: &str, body: impl fmt::Display) {
        if self.is_full() {
            return;
        }
        let body = body.to_string();
        self.allowance.record(STEPS_PER_LINE + 2 * body.len());
        _ = writeln!(self.lines, "{name}:{body}");
    }

    pub(super) fn rule(&mut self, body: impl fmt::Display) -> Expr {
        let name = self.new_name();
        self.define(&name, body);
        Expr::Rule(name)
    }

    /// Matches `parts` one after another, and makes one terminal of each run of terminals among them.
    ///
    /// The lexer is greedy and never goes back. So where a terminal could run on into the text after it, the two have
    /// to be one.
    pub(super) fn fuse(&mut self, parts: &[Expr]) -> Expr {
        let mut parts = parts.to_vec();
        parts.retain(|part| !matches!(part, Expr::Terminal(text) if *text == quoted("")));
        let mut fused = Vec::new();
        for run in parts
            .chunk_by(|left, right| matches!((left, right), (Expr::Terminal(_), Expr::Terminal(_))))
        {
            fused.push(match run {
                [only] => only.clone(),
                _ => self.terminal(joined(run, " ")),
            });
        }
        match fused.len() {
            0 => Expr::text(""),
            1 => fused.remove(0),
            _ => self.rule(joined(&fused, " ")),
        }
    }

    /// Matches any one of `options`, and makes one terminal of all the terminals among them.
    pub(super) fn any_of(&mut self, options: Vec<Expr>) -> Expr {
        let (mut terminals, mut rules): (Vec<Expr>, Vec<Expr>) =
            options.into_iter().partition(|option| matches!(option, Expr::Terminal(_)));
        if terminals.len() > 1 {
            terminals = vec![self.terminal(joined(&terminals, "|"))];
        }
        rules.append(&mut terminals);
        match rules.len() {
            0 => self.regex(r"[^\x{0}-\x{10ffff}]"),
            1 => rules.remove(0),
            _ => self.rule(joined(&rules, "|")),
        }
    }

    /// Matches what all the terminals in `wanted` match, and none of those in `unwanted`. `wanted` is not empty.
    pub(super) fn all_of(&mut self, wanted: &[Expr], unwanted: Vec<Expr>) -> Expr {
        if let ([only], true) = (wanted, unwanted.is_empty()) {
            return only.clone();
        }
        let mut body = joined(wanted, " & ");
        if !unwanted.is_empty() {
            _ = write!(body, " & ~{}", self.any_of(unwanted));
        }
        self.terminal(body)
    }

    /// Matches a terminal from `fewest` to `most` times. A `most` of `None` is no limit.
    pub(super) fn repeat(&mut self, terminal: &Expr, fewest: usize, most: Option<usize>) -> Expr {
        self.terminal(repetition(terminal, fewest, most))
    }
}

/// Returns the parts of a marker: a terminal for each run of its text, and a rule for each of its tokens.
pub(super) fn marker_parts(marker: &Marker) -> Vec<Expr> {
    let mut parts = Vec::new();
    let mut text = Vec::new();
    for symbol in marker.symbols().iter().map(Some).chain([None]) {
        if let Some(&Symbol::Byte(byte)) = symbol {
            text.push(byte);
            continue;
        }
        if !text.is_empty() {
            parts.push(Expr::text(&String::from_utf8_lossy(&std::mem::take(&mut text))));
        }
        if let Some(Symbol::Token(id)) = symbol {
            parts.push(Expr::Rule(format!("<[{id}]>")));
        }
    }
    parts
}

pub(super) fn joined(parts: &[impl ToString], separator: &str) -> String {
    parts.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator)
}

/// Writes a repetition of `inner`, which is a name or is in brackets.
pub(super) fn repetition(inner: impl fmt::Display, fewest: usize, most: Option<usize>) -> String {
    match (fewest, most) {
        (_, Some(0)) => quoted(""),
        (0, None) => format!("{inner}*"),
        (_, None) => format!("{inner}{{{fewest},}}"),
        (_, Some(most)) => format!("{inner}{{{fewest},{most}}}"),
    }
}
