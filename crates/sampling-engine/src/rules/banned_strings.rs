//! Finding the texts that an output must not contain, whether in upper or lower case.
//!
//! This file only searches. The sequence holds back text that could start a banned string, and takes back the tokens of
//! one that is completed.

use std::collections::VecDeque;
use std::ops::Range;

use sampling_params::{ParamsError, SamplingParams};

use super::needs::{Need, Setting, Switch};
use crate::text::whole_characters;

pub(super) const SETTING: Setting = Setting {
    name: "banned_strings",
    needs: &[Need::LastToken, Need::Rewinds],
    switch: Switch::When(|request| {
        request.params.banned_strings.as_ref().is_some_and(|texts| !texts.is_empty())
    }),
};

/// A request's banned strings in lower case, as the automaton of Aho and Corasick.
///
/// The `aho-corasick` crate does not tell how much of a string is under way, which decides what is held back. It also
/// lists every string that ends at each state, which can take memory in the square of the strings' length.
#[derive(Debug)]
pub(crate) struct BannedStrings {
    /// A node for each start of a banned string, the shorter ones first. The first node is the empty text.
    nodes: Vec<Node>,
}

/// A start of one or more banned strings. Its lengths count characters.
#[derive(Clone, Debug)]
struct Node {
    last_character: char,
    length: u32,
    /// The nodes that are one character longer, in the order of that character.
    children: Range<u32>,
    /// The node of the longest shorter text that this one ends with.
    fallback: u32,
    /// The length of the longest banned string that the node's text ends with, or 0 if there is none.
    banned_length: u32,
}

/// How far the search of an output has come. Its places count bytes from the start of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Search {
    /// The node of the longest end of the text that starts a banned string.
    node: u32,
    /// The place where that end starts. No later token can complete a banned string that starts before it.
    pub(crate) start: usize,
    /// The place after the last whole character.
    end: usize,
}

impl BannedStrings {
    /// Compiles the request's banned strings. The result is `None` if it has none.
    pub(crate) fn new(
        params: &SamplingParams,
        has_vocabulary: bool,
    ) -> Result<Option<Self>, ParamsError> {
        let lowered = |text: &String| text.chars().map(lower_case).collect();
        let mut texts: Vec<Vec<char>> =
            params.banned_strings.iter().flatten().map(lowered).collect();
        if texts.is_empty() {
            return Ok(None);
        }
        if !has_vocabulary {
            return Err(ParamsError::no_vocabulary("banned_strings"));
        }
        texts.sort_unstable();
        texts.dedup();

        let root =
            Node { last_character: '\0', length: 0, children: 0..0, fallback: 0, banned_length: 0 };
        let mut automaton = Self { nodes: vec![root] };
        // Each node waits here for its children, with the texts that start with it and are longer.
        let mut waiting = VecDeque::from([(0, &texts[..])]);
        while let Some((parent, texts)) = waiting.pop_front() {
            let length = automaton.nodes[parent].length as usize;
            let first_child = automaton.nodes.len() as u32;
            for run in texts.chunk_by(|left, right| left[length] == right[length]) {
                let is_banned = run[0].len() == length + 1;
                waiting.push_back((automaton.nodes.len(), &run[usize::from(is_banned)..]));
                automaton.add_child(parent, run[0][length], is_banned);
            }
            automaton.nodes[parent].children = first_child..automaton.nodes.len() as u32;
        }
        Ok(Some(automaton))
    }

    /// Appends the node for `parent` and then `character`. All the nodes that are shorter than `parent` have their children.
    fn add_child(&mut self, parent: usize, character: char, is_banned: bool) {
        let length = self.nodes[parent].length + 1;
        let fallback =
            if parent == 0 { 0 } else { self.next(self.nodes[parent].fallback, character) };
        let banned_length = if is_banned { length } else { self.node(fallback).banned_length };
        self.nodes.push(Node {
            last_character: character,
            length,
            children: 0..0,
            fallback,
            banned_length,
        });
    }

    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }

    /// Returns the node of the longest end of the text of `from` and then `character`.
    fn next(&self, mut from: u32, character: char) -> u32 {
        loop {
            let Node { children, fallback, .. } = self.node(from);
            let nodes = &self.nodes[children.start as usize..children.end as usize];
            match nodes.binary_search_by_key(&character, |node| node.last_character) {
                Ok(at) => return children.start + at as u32,
                Err(_) if from == 0 => return 0,
                Err(_) => from = *fallback,
            }
        }
    }

    /// Reads the characters that have come since `before`. `bytes` run from `before.start` to the end of the output.
    ///
    /// Returns the search after them, and the start of the earliest banned string that they complete.
    pub(crate) fn search(&self, before: Search, bytes: &[u8]) -> (Search, Option<usize>) {
        let text = &bytes[..whole_characters(bytes)];
        let mut node = before.node;
        // These count characters from `before.start`.
        let mut read_count = self.node(node).length;
        let mut earliest: Option<u32> = None;
        for (character, _) in characters(&text[before.end - before.start..]) {
            node = self.next(node, lower_case(character));
            read_count += 1;
            let banned_length = self.node(node).banned_length;
            if banned_length > 0 {
                let start = read_count - banned_length;
                earliest = Some(earliest.map_or(start, |other| other.min(start)));
            }
        }
        let place_after = |count: u32| {
            before.start + characters(text).take(count as usize).map(|(_, len)| len).sum::<usize>()
        };
        let start = place_after(read_count - self.node(node).length);
        (Search { node, start, end: before.start + text.len() }, earliest.map(place_after))
    }
}

/// Decodes `bytes` to characters, each with its number of bytes. Each invalid sequence becomes one U+FFFD, as in a lossy
/// conversion. It looks no further than it is asked to.
fn characters(mut bytes: &[u8]) -> impl Iterator<Item = (char, usize)> {
    std::iter::from_fn(move || {
        let chunk = bytes[..bytes.len().min(char::MAX_LEN_UTF8)].utf8_chunks().next()?;
        let (character, len) = match chunk.valid().chars().next() {
            Some(character) => (character, character.len_utf8()),
            None => (char::REPLACEMENT_CHARACTER, chunk.invalid().len()),
        };
        bytes = &bytes[len..];
        Some((character, len))
    })
}

/// Returns a character in lower case. Greek's final sigma becomes the ordinary one, because both have the same capital.
/// Turkish `İ`, whose lower case alone is two characters, becomes `i`.
fn lower_case(character: char) -> char {
    match character.to_lowercase().next() {
        Some('ς') => 'σ',
        lower => lower.unwrap_or(character),
    }
}
