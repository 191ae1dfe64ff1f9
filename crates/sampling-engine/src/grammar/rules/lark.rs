//! Writing rules in llguidance's Lark, with a line for each node.

use std::collections::HashSet;

use regex_syntax::hir::ClassUnicode;

use super::{Id, Node, Rules, class_pattern, quoted};

pub(super) fn write(rules: &Rules, root: Id, is_terminal: &[bool]) -> String {
    // A node can be both part of a terminal and, elsewhere, a rule.
    let name = |(id, in_lexer): (Id, bool)| format!("{}{id}", if in_lexer { 'T' } else { 'r' });
    let first = (root, is_terminal[root]);
    let (mut lark, mut waiting, mut seen) =
        (format!("start: {}\n", name(first)), vec![first], HashSet::from([first]));
    while let Some(symbol @ (id, in_lexer)) = waiting.pop() {
        let children = Vec::from_iter(
            rules.0[id].children().into_iter().map(|child| (child, in_lexer || is_terminal[child])),
        );
        waiting.extend(children.iter().filter(|&&child| seen.insert(child)));
        let names: Vec<String> = children.into_iter().map(name).collect();
        let body = match &rules.0[id] {
            Node::Text(text) => quoted(text),
            Node::Class(class) => format!("/{}/", class_pattern(class)),
            Node::Sequence(parts) if parts.is_empty() => quoted(""),
            Node::Choice(parts) if parts.is_empty() => {
                format!("/{}/", class_pattern(&ClassUnicode::empty()))
            }
            Node::Sequence(_) | Node::Rule(_) => names.join(" "),
            Node::Choice(_) => names.join(" | "),
            Node::Repeat(_, 0, Some(0)) => quoted(""),
            Node::Repeat(_, 0, None) => format!("{}*", names[0]),
            Node::Repeat(_, fewest, most) => format!(
                "{}{{{fewest},{}}}",
                names[0],
                most.map(|most| most.to_string()).unwrap_or_default()
            ),
            Node::Except(..) => names.join(" & ~"),
            Node::Json(lark) | Node::Token(lark) => lark.clone(),
        };
        lark += &format!("{}: {body}\n", name(symbol));
    }
    lark
}
