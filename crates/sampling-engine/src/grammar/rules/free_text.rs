//! Free text, which is any text that holds none of some excluded ones.
//!
//! It is a [`Node::Except`] wherever the lexer can tell where it ends. Where the lexer cannot, it is *spelled out* as an
//! automaton in the parser's rules, which is slower. A state of that automaton is the longest start of an excluded text
//! that the text so far ends with.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{Node, NodeId, Rules, Times};

/// The most bytes of excluded texts that one grammar can have spelled out. The rules grow with their square.
const MOST_SPELLED_BYTES: usize = 600;

/// What a [`Node::Except`] of unlimited length was made from.
pub(super) struct FreeText {
    node: NodeId,
    excluded: BTreeSet<String>,
    /// The excluded text that it has to end with, if any.
    end: Option<String>,
}

/// The rule of each state of an automaton, which matches the texts that lead to that state.
type States = BTreeMap<String, NodeId>;

impl Rules<'_> {
    /// Returns a node that matches any text of at most `most` characters that holds none of `excluded`.
    pub(super) fn free_text(&mut self, excluded: &[&str], most: Option<u32>) -> NodeId {
        let character = self.any_character();
        let any = self.repeat(character, Times { fewest: 0, most });
        let node = self.without(any, excluded, 0);
        if node != any && most.is_none() {
            self.record_free_text(node, excluded, None);
        }
        node
    }

    /// Returns a node that matches any text that holds none of `excluded`. Even if that list is empty, the node is an
    /// exception, which the lexer keeps whole unless it would run past its own end.
    pub(super) fn whole_free_text(&mut self, excluded: &[&str]) -> NodeId {
        let kept = self.free_text(excluded, None);
        if matches!(self.nodes[kept], Node::Except { .. }) {
            return kept;
        }
        let removed = self.choice(Vec::new());
        let node = self.add(Node::Except { kept, removed });
        self.record_free_text(node, &[], None);
        node
    }

    /// Returns a node that matches any text that ends with `end`, and in which none of `excluded`
    /// ends before the last character. `end` is one of `excluded`, and is not empty.
    pub(super) fn text_through(&mut self, end: &str, excluded: &[&str]) -> NodeId {
        let parts = [self.any_text(0), self.text(end)];
        let text = self.sequence(parts);
        let node = self.without(text, excluded, 1);
        self.record_free_text(node, excluded, Some(end));
        node
    }

    fn record_free_text(&mut self, node: NodeId, excluded: &[&str], end: Option<&str>) {
        let excluded =
            excluded.iter().filter(|text| !text.is_empty()).map(|&it| it.into()).collect();
        self.free_texts.push(FreeText { node, excluded, end: end.map(String::from) });
    }

    /// Returns a node that matches any text of at least `fewest` characters.
    fn any_text(&mut self, fewest: u32) -> NodeId {
        let character = self.any_character();
        self.repeat(character, Times { fewest, most: None })
    }

    /// Returns a node that matches what `kept` does, except for the texts that hold one of `texts`
    /// and then at least `fewest_after` more characters. Empty `texts` are ignored.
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

    /// Replaces every free text of unlimited length by rules of the parser. Returns false if they exclude too much.
    pub(super) fn spell_out_free_texts(&mut self) -> Result<bool, String> {
        let mut automata: HashMap<BTreeSet<String>, States> = HashMap::new();
        let mut bytes = 0;
        for FreeText { node, excluded, end } in std::mem::take(&mut self.free_texts) {
            if !automata.contains_key(&excluded) {
                bytes += excluded.iter().map(String::len).sum::<usize>();
                if bytes > MOST_SPELLED_BYTES {
                    return Ok(false);
                }
                automata.insert(excluded.clone(), self.automaton(&excluded)?);
            }
            self.allowance.check_room_for(0)?;
            let mut start = end.unwrap_or_default();
            let last = start.pop().map(|last| self.text(&last.to_string()));
            let states = automata[&excluded].iter().filter(|(state, _)| state.ends_with(&start));
            let text = self.choice(states.map(|(_, &rule)| rule).collect());
            self.nodes[node] = Node::Sequence([text].into_iter().chain(last).collect());
        }
        Ok(true)
    }

    /// Writes the automaton of the texts that hold none of `excluded`. Its rules recurse on the left, which costs the
    /// parser the same for every character, however long the text is.
    fn automaton(&mut self, excluded: &BTreeSet<String>) -> Result<States, String> {
        let mut states = States::from([(String::new(), self.add(Node::Rule(0)))]);
        for text in excluded {
            for (len, _) in text.char_indices() {
                let start = &text[..len];
                if !states.contains_key(start) && !excluded.iter().any(|it| start.contains(it)) {
                    states.insert(start.into(), self.add(Node::Rule(0)));
                }
            }
        }
        let named: BTreeSet<char> = excluded.iter().flat_map(|text| text.chars()).collect();
        let mut ways_in = BTreeMap::from([("", vec![self.sequence([])])]);
        for (state, &rule) in &states {
            self.allowance.check_room_for(0)?;
            // Every character leads back to the first state, unless it is found to do something else.
            let mut elsewhere = ClassUnicode::empty();
            for &character in &named {
                let text = format!("{state}{character}");
                let mut endings = text.char_indices().map(|(at, _)| &text[at..]);
                if !excluded.iter().any(|it| text.ends_with(it)) {
                    let Some((next, _)) = endings.find_map(|it| states.get_key_value(it)) else {
                        continue;
                    };
                    let parts = [rule, self.text(&character.to_string())];
                    ways_in.entry(next.as_str()).or_default().push(self.sequence(parts));
                }
                elsewhere.push(ClassUnicodeRange::new(character, character));
            }
            elsewhere.negate();
            let parts = [rule, self.add(Node::Class(elsewhere))];
            ways_in.entry("").or_default().push(self.sequence(parts));
        }
        for (state, ways) in ways_in {
            self.nodes[states[state]] = Node::Rule(self.choice(ways));
        }
        Ok(states)
    }
}
