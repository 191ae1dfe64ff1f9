//! Reading a regular expression into [`Rules`], so that it can be taken apart like any other rule.

use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::{Node, NodeId, Rules, Times};
use crate::grammar::patterns::{self, Alphabet};

impl Rules<'_> {
    /// Adds the nodes of a regular expression, and returns its root. The expression has to match a
    /// whole text, so `^` and `$` are ignored.
    pub(super) fn pattern(&mut self, pattern: &str) -> Result<NodeId, String> {
        let expression = patterns::parse(pattern, Alphabet::Characters, self.allowance)?;
        self.expression(&expression)
    }

    fn expression(&mut self, expression: &Hir) -> Result<NodeId, String> {
        self.allowance.check_room_for(0)?;
        let node = match expression.kind() {
            HirKind::Empty | HirKind::Look(Look::Start | Look::End) => Node::Sequence(Vec::new()),
            HirKind::Literal(text) => Node::Text(String::from_utf8_lossy(&text.0).into()),
            HirKind::Class(Class::Unicode(class)) => Node::Class(class.clone()),
            HirKind::Class(Class::Bytes(class)) => {
                Node::Class(class.to_unicode_class().ok_or("a class of bytes is not supported")?)
            }
            HirKind::Look(_) => return Err("word and line boundaries are not supported".into()),
            HirKind::Repetition(repeat) => {
                let times = Times { fewest: repeat.min, most: repeat.max };
                Node::Repeat(self.expression(&repeat.sub)?, times)
            }
            HirKind::Capture(group) => return self.expression(&group.sub),
            HirKind::Concat(parts) => Node::Sequence(self.expressions(parts)?),
            HirKind::Alternation(parts) => Node::Choice(self.expressions(parts)?),
        };
        Ok(self.add(node))
    }

    fn expressions(&mut self, parts: &[Hir]) -> Result<Vec<NodeId>, String> {
        parts.iter().map(|part| self.expression(part)).collect()
    }
}
