//! Writing [`Rules`] in llguidance's Lark, with a line for each node that the root reaches.

use std::collections::HashSet;

use regex_syntax::hir::ClassUnicode;

use super::tokens::TokenWriter;
use super::{Node, NodeId, Rules, Times};
use crate::grammar::literals::{class_pattern, quoted};
use crate::vocabulary::TokenTable;

/// A node in one of its two roles. The same node can be inside a terminal in one place and be a
/// rule of the parser in another, and it is then written twice.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct LarkSymbol {
    id: NodeId,
    /// Whether the node is a terminal here, or a part of one.
    is_in_lexer: bool,
}

impl LarkSymbol {
    /// The symbol's name. Lark tells a terminal from a rule by its capital letter.
    fn name(self) -> String {
        let letter = if self.is_in_lexer { 'T' } else { 'r' };
        format!("{letter}{}", self.id)
    }
}

/// Writes the grammar that starts at `root`. `is_terminal` says which nodes are terminals where a
/// rule of the parser uses them.
pub(super) fn write(
    rules: &Rules<'_>,
    root: NodeId,
    is_terminal: &[bool],
    table: &TokenTable,
) -> Result<String, String> {
    let sets = rules
        .nodes
        .iter()
        .filter_map(|node| if let Node::Token(set) = node { Some(set) } else { None });
    let tokens = TokenWriter::new(sets, table);
    let start = LarkSymbol { id: root, is_in_lexer: is_terminal[root] };
    let mut lark = format!("start: {}\n", start.name());
    let mut unwritten = vec![start];
    let mut seen = HashSet::from([start]);
    while let Some(symbol) = unwritten.pop() {
        let node = &rules.nodes[symbol.id];
        let mut child_names = Vec::new();
        for id in node.children() {
            let child = LarkSymbol { id, is_in_lexer: symbol.is_in_lexer || is_terminal[id] };
            if seen.insert(child) {
                unwritten.push(child);
            }
            child_names.push(child.name());
        }
        let line = format!("{}: {}\n", symbol.name(), body(node, &child_names, &tokens));
        rules.allowance.spend(2 * line.len())?;
        lark += &line;
    }
    Ok(lark)
}

/// The right-hand side of a node's line.
fn body(node: &Node, child_names: &[String], tokens: &TokenWriter<'_>) -> String {
    match node {
        Node::Text(text) => quoted(text),
        Node::Class(class) => format!("/{}/", class_pattern(class)),
        Node::Sequence(parts) if parts.is_empty() => quoted(""),
        Node::Choice(parts) if parts.is_empty() => {
            format!("/{}/", class_pattern(&ClassUnicode::empty()))
        }
        Node::Sequence(_) | Node::Rule(_) => child_names.join(" "),
        Node::Choice(_) => child_names.join(" | "),
        Node::Repeat(_, times) => repetition(&child_names[0], *times),
        Node::Except { .. } => child_names.join(" & ~"),
        Node::Values { rule, .. } => rule.clone(),
        Node::Token(set) => tokens.write(set),
    }
}

fn repetition(name: &str, times: Times) -> String {
    match times {
        Times { fewest: 0, most: Some(0) } => quoted(""),
        Times::ZERO_OR_MORE => format!("{name}*"),
        Times { fewest, most: None } => format!("{name}{{{fewest},}}"),
        Times { fewest, most: Some(most) } => format!("{name}{{{fewest},{most}}}"),
    }
}
