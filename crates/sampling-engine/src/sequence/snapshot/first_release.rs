//! Recognising the text of a snapshot that release fbf06a0 stored.
//!
//! That release spelt some tokens of a `TokenizerVocabulary` differently, and its snapshots have the checksum and the
//! byte counts of its own spelling.

use crate::vocabulary::TokenTable;
use crate::vocabulary::respelt::Respelt;

/// Where each of `tokens` ended in that release's text, if that text has the checksum `crc32` and differs from today's.
pub(super) fn token_ends(table: &TokenTable, tokens: &[u32], crc32: u32) -> Option<Vec<usize>> {
    Respelt::of_live_tokenizers().into_iter().find_map(|respelt| {
        let mut text = Vec::new();
        let mut ends = Vec::with_capacity(tokens.len());
        let mut differs = false;
        for &token in tokens {
            let today = table.bytes_of(token);
            let former = respelt.former_bytes(token, today);
            differs |= former.is_some();
            text.extend_from_slice(former.unwrap_or(today));
            ends.push(text.len());
        }
        (differs && crc32fast::hash(&text) == crc32).then_some(ends)
    })
}
