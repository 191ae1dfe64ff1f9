//! A regular expression as rules.

use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::{Id, Node, Rules};

impl Rules {
    /// It matches a whole text, so `^` and `$` say nothing.
    pub(super) fn pattern(&mut self, pattern: &str) -> Result<Id, String> {
        self.expression(&regex_syntax::parse(pattern).map_err(|error| error.to_string())?)
    }

    fn expression(&mut self, expression: &Hir) -> Result<Id, String> {
        let mut each = |parts: &[Hir]| {
            parts.iter().map(|part| self.expression(part)).collect::<Result<Vec<Id>, _>>()
        };
        let node = match expression.kind() {
            HirKind::Empty | HirKind::Look(Look::Start | Look::End) => Node::Sequence(Vec::new()),
            HirKind::Literal(text) => Node::Text(String::from_utf8_lossy(&text.0).into()),
            HirKind::Class(Class::Unicode(class)) => Node::Class(class.clone()),
            HirKind::Class(Class::Bytes(class)) => {
                Node::Class(class.to_unicode_class().ok_or("a class of bytes is not supported")?)
            }
            HirKind::Look(_) => return Err("word and line boundaries are not supported".into()),
            HirKind::Repetition(repeat) => {
                Node::Repeat(self.expression(&repeat.sub)?, repeat.min, repeat.max)
            }
            HirKind::Capture(group) => return self.expression(&group.sub),
            HirKind::Concat(parts) => Node::Sequence(each(parts)?),
            HirKind::Alternation(parts) => Node::Choice(each(parts)?),
        };
        Ok(self.add(node))
    }
}
