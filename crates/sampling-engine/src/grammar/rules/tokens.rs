//! Rules that match whole tokens, and not their text.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};

use super::conflicts::TOTAL_WORK;
use super::following::following_bytes;
use super::{Node, NodeId, Rules, Times};
use crate::vocabulary::TokenTable;

/// Some of a vocabulary's tokens.
#[derive(Clone)]
pub(super) enum TokenSet {
    Only(u32),
    AllBut(Vec<u32>),
    /// The special tokens, except for these.
    SpecialBut(Vec<u32>),
}

/// Checks that a grammar's token id is in the vocabulary.
pub(super) fn token_with_id(id: u64, table: &TokenTable) -> Result<u32, String> {
    let size = table.len();
    u32::try_from(id)
        .ok()
        .filter(|&id| (id as usize) < size)
        .ok_or(format!("token id {id} is not below the vocabulary size, {size}"))
}

/// Finds the token that a grammar names by its text.
pub(super) fn token_with_text(text: &str, table: &TokenTable) -> Result<u32, String> {
    table
        .token_of(text.as_bytes())
        .ok_or_else(|| format!("{text:.80} is not the text of one token"))
}

impl Rules<'_> {
    /// Rewrites each endless loop over "any token but these" that text can follow, as in `!<end>* "done"`.
    ///
    /// Where a token could be read both as a token and as text, llguidance takes it for a token, and so would never
    /// leave such a loop. The loop therefore becomes free text with special tokens in it. An ordinary token that it
    /// excludes is then excluded by its text.
    pub(super) fn read_token_loops_as_text(&mut self, table: &TokenTable) -> Result<(), String> {
        let loops: Vec<(NodeId, NodeId, u32)> = (0..self.nodes.len())
            .filter_map(|id| match self.nodes[id] {
                Node::Repeat(inner, Times { fewest, most: None }) => Some((id, inner, fewest)),
                _ => None,
            })
            .filter(|&(_, inner, _)| self.excluded_by(inner).is_some())
            .collect();
        if loops.is_empty() {
            return Ok(());
        }
        let follows = following_bytes(self, &mut 0, TOTAL_WORK);
        let mut rewritten = HashMap::new();
        for (id, token, fewest) in loops.into_iter().filter(|&(id, ..)| follows[id].has_text()) {
            self.allowance.check_room_for(0)?;
            let excluded = self.excluded_by(token).unwrap_or_default().to_vec();
            let ordinary = excluded.iter().filter(|&&id| !table.is_special(id));
            let texts: Result<Vec<&str>, _> =
                ordinary.map(|&id| str::from_utf8(table.bytes_of(id))).collect();
            let Ok(texts) = texts else { continue };
            // These are two nodes so that the bytes which follow the last text do not count against the inner one.
            let [inner, last] = [(); 2].map(|()| self.whole_free_text(&texts));
            let special = self.add(Node::Token(TokenSet::SpecialBut(excluded)));
            let round = self.sequence([inner, special]);
            let first = self.repeat(token, Times { fewest, most: Some(fewest) });
            let parts = vec![first, self.repeat(round, Times::ZERO_OR_MORE), last];
            self.nodes[id] = Node::Sequence(parts.clone());
            rewritten.insert(id, parts);
        }
        // The last free text can be one terminal with the text after it only if the two are in one list.
        for node in &mut self.nodes {
            if let Node::Sequence(parts) = node {
                let spliced = |&part: &NodeId| rewritten.get(&part).cloned().unwrap_or(vec![part]);
                *parts = parts.iter().flat_map(spliced).collect();
            }
        }
        Ok(())
    }

    /// The tokens that a node leaves out, if it matches any one token but those, itself or as a rule's whole body.
    fn excluded_by(&self, id: NodeId) -> Option<&[u32]> {
        let body = if let Node::Rule(body) = self.nodes[id] { body } else { id };
        match &self.nodes[body] {
            Node::Token(TokenSet::AllBut(ids)) => Some(ids),
            _ => None,
        }
    }
}

/// Writes the sets of tokens of one grammar in Lark.
///
/// llguidance follows only the first of several ranges that hold a token. So each token that the grammar names
/// anywhere has a range to itself. The other special tokens share one, and so do the other ordinary ones.
pub(super) struct TokenWriter<'a> {
    table: &'a TokenTable,
    named: BTreeSet<u32>,
    /// The result of [`unnamed`](Self::unnamed), which only a grammar with an open set needs.
    rest: OnceCell<(String, Option<String>)>,
}

impl<'a> TokenWriter<'a> {
    pub(super) fn new<'s>(sets: impl Iterator<Item = &'s TokenSet>, table: &'a TokenTable) -> Self {
        let mut named = BTreeSet::new();
        for set in sets {
            match set {
                TokenSet::Only(id) => named.extend([id]),
                TokenSet::AllBut(ids) | TokenSet::SpecialBut(ids) => named.extend(ids),
            }
        }
        Self { table, named, rest: OnceCell::new() }
    }

    pub(super) fn write(&self, set: &TokenSet) -> String {
        let one = |id: &u32| format!("<[{id}]>");
        let (ids, takes_ordinary) = match set {
            TokenSet::Only(id) => return one(id),
            TokenSet::AllBut(ids) => (ids, true),
            TokenSet::SpecialBut(ids) => (ids, false),
        };
        let excluded: BTreeSet<u32> = ids.iter().copied().collect();
        let named = self.named.difference(&excluded);
        let mut options: Vec<String> =
            named.filter(|&&id| takes_ordinary || self.table.is_special(id)).map(one).collect();
        let (ordinary, special) = self.rest.get_or_init(|| self.unnamed());
        options.extend(takes_ordinary.then(|| ordinary.clone()));
        options.extend(special.clone());
        if options.is_empty() { r"/[^\x{0}-\x{10ffff}]/".into() } else { options.join(" | ") }
    }

    /// Writes the ordinary tokens that are not named, and the special ones if there are any.
    ///
    /// The first range is open, as "all but these". That tells the matcher that a stop token in it has not been named.
    fn unnamed(&self) -> (String, Option<String>) {
        let mut taken = self.named.clone();
        taken.extend((0..self.table.len() as u32).filter(|&id| self.table.is_special(id)));
        let special = ranges(taken.difference(&self.named));
        let ordinary = ranges(taken.iter()).map_or("<[*]>".into(), |taken| format!("<[^{taken}]>"));
        (ordinary, special.map(|special| format!("<[{special}]>")))
    }
}

/// Writes ascending ids as a list of ranges, or returns `None` if there are no ids.
fn ranges<'a>(ids: impl Iterator<Item = &'a u32>) -> Option<String> {
    let ids: Vec<u32> = ids.copied().collect();
    let ranges: Vec<String> = ids
        .chunk_by(|left, right| left + 1 == *right)
        .map(|run| format!("{}-{}", run[0], run[run.len() - 1]))
        .collect();
    (!ranges.is_empty()).then(|| ranges.join(","))
}
