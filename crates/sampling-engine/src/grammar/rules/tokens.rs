//! Rules that match whole tokens, and not their text.

use std::collections::BTreeSet;

use crate::vocabulary::TokenTable;

/// Some of a vocabulary's tokens.
#[derive(Clone)]
pub(super) enum TokenSet {
    Only(u32),
    AllBut(Vec<u32>),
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

/// Writes the sets of tokens of one grammar in Lark.
///
/// llguidance follows only the first of several ranges that hold a token. So each token that the grammar names
/// anywhere has a range to itself, and all the rest share one.
pub(super) struct TokenWriter {
    named: BTreeSet<u32>,
    /// The Lark for the tokens that are not named. `None` if there are none.
    rest: Option<String>,
}

impl TokenWriter {
    pub(super) fn new<'a>(sets: impl Iterator<Item = &'a TokenSet>, table: &TokenTable) -> Self {
        let mut named = BTreeSet::new();
        for set in sets {
            match set {
                TokenSet::Only(id) => named.extend([id]),
                TokenSet::AllBut(ids) => named.extend(ids),
            }
        }
        let mut ranges = Vec::new();
        let mut start = 0;
        for end in named.iter().copied().chain([table.len() as u32]) {
            if start < end {
                ranges.push(format!("{start}-{}", end - 1));
            }
            start = end + 1;
        }
        let rest = (!ranges.is_empty()).then(|| format!("<[{}]>", ranges.join(",")));
        Self { named, rest }
    }

    pub(super) fn write(&self, set: &TokenSet) -> String {
        let one = |id: &u32| format!("<[{id}]>");
        match set {
            TokenSet::Only(id) => one(id),
            TokenSet::AllBut(ids) => {
                let excluded: BTreeSet<u32> = ids.iter().copied().collect();
                let options: Vec<String> =
                    self.named.difference(&excluded).map(one).chain(self.rest.clone()).collect();
                if options.is_empty() {
                    r"/[^\x{0}-\x{10ffff}]/".into()
                } else {
                    options.join(" | ")
                }
            }
        }
    }
}
