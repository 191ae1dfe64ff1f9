//! The nodes of fixed text in a structural tag.

use crate::grammar::rules::tokens::TokenSet;
use crate::grammar::rules::{Node, NodeId, Rules};
use crate::vocabulary::TokenTable;

impl Rules<'_> {
    /// Returns a node that matches exactly `text`, with each special token in it as that token.
    pub(super) fn fixed_text(&mut self, text: &str, table: &TokenTable) -> NodeId {
        let mut parts = Vec::new();
        let mut written = 0;
        for (at, _) in text.char_indices() {
            if at >= written
                && let Some(id) = table.special_token_starting(&text.as_bytes()[at..])
                && text.is_char_boundary(at + table.bytes_of(id).len())
            {
                if at > written {
                    parts.push(self.text(&text[written..at]));
                }
                parts.push(self.add(Node::Token(TokenSet::Only(id))));
                written = at + table.bytes_of(id).len();
            }
        }
        if written < text.len() {
            parts.push(self.text(&text[written..]));
        }
        self.sequence(parts)
    }
}
