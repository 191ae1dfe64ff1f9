//! The nodes of fixed and of free text in a structural tag.

use crate::grammar::rules::tokens::TokenSet;
use crate::grammar::rules::{Node, NodeId, Rules, Times};
use crate::vocabulary::TokenTable;

impl Rules {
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

    /// Returns a node that matches any text of at least `fewest` characters.
    fn any_text(&mut self, fewest: u32) -> NodeId {
        let character = self.any_character();
        self.repeat(character, Times { fewest, most: None })
    }

    /// Returns a node that matches what `kept` does, except for the texts that hold one of `texts`
    /// and then at least `fewest_after` more characters. Empty `texts` are
    /// ignored.
    fn without(&mut self, kept: NodeId, texts: &[&str], fewest_after: u32) -> NodeId {
        let mut text_nodes = Vec::new();
        for text in texts {
            if !text.is_empty() {
                text_nodes.push(self.text(text));
            }
        }
        if text_nodes.is_empty() {
            return kept;
        }
        let middle = self.choice(text_nodes);
        let before = self.any_text(0);
        let after = self.any_text(fewest_after);
        let removed = self.sequence([before, middle, after]);
        self.add(Node::Except { kept, removed })
    }

    /// Returns a node that matches any text of at most `most` characters that holds none of `excluded`.
    pub(super) fn free_text(&mut self, excluded: &[&str], most: Option<u32>) -> NodeId {
        let character = self.any_character();
        let any = self.repeat(character, Times { fewest: 0, most });
        self.without(any, excluded, 0)
    }

    /// Returns a node that matches any text that ends with `end`, and in which none of `excluded`
    /// ends before the last character.
    pub(super) fn text_through(&mut self, end: &str, excluded: &[&str]) -> NodeId {
        let any = self.any_text(0);
        let end = self.text(end);
        let text = self.sequence([any, end]);
        self.without(text, excluded, 1)
    }
}
