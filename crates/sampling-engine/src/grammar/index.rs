//! A vocabulary as llguidance sees it.
//!
//! It gets some tokens of our own, past the model's:
//! - one end token, as requests differ in their stop tokens;
//! - one for each byte, so that a grammar can be given part of a token;
//! - a special twin of each token like `<tool_call>` that is not special, so that a grammar can name it;
//! - a last one that nothing names, and so only an open range of ids allows.

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use crate::vocabulary::TokenTable;

/// The deepest token that llguidance's trie can hold.
const LONGEST_TOKEN: usize = 1024;
const MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

pub(super) struct Index {
    pub(super) factory: ParserFactory,
    pub(super) table: Arc<TokenTable>,
    /// The model's, and so the id of our end token.
    pub(super) vocab_size: u32,
    /// The tokens that have twins, ascending.
    pub(super) twinned: Vec<u32>,
    /// The texts of the special tokens.
    pub(super) special: Vec<(String, u32)>,
    openings: OnceLock<TokTrie>,
}

impl Index {
    pub(super) fn new(table: Arc<TokenTable>, vocab_size: usize) -> Result<Self, String> {
        let end = vocab_size as u32;
        let is_name =
            |bytes: &[u8]| matches!(bytes, [b'<', _, .., b'>']) && word(bytes, false) == bytes;
        let twinned: Vec<u32> =
            (0..end).filter(|&id| is_name(table.bytes_of(id)) && !table.is_special(id)).collect();
        let words: Vec<Vec<u8>> = ((0..end)
            .map(|id| word(table.bytes_of(id), table.is_special(id))))
        .chain([word(b"<|end of grammar|>", true)])
        .chain((0..=u8::MAX).map(|byte| word(&[byte], false)))
        .chain(twinned.iter().map(|&id| word(table.bytes_of(id), true)))
        .chain([word(b"<|any other|>", true)])
        .collect();
        // This environment forces no tokenisation, so a mask allows every way to spell the output.
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        factory.quiet();
        let text_of = |id: u32| {
            Some((
                str::from_utf8(table.bytes_of(id)).ok().filter(|text| !text.is_empty())?.into(),
                id,
            ))
        };
        let special = (0..end).filter(|&id| table.is_special(id)).filter_map(text_of).collect();
        Ok(Self { factory, table, vocab_size: end, twinned, special, openings: OnceLock::new() })
    }

    pub(super) fn byte_token(&self, byte: u8) -> u32 {
        self.vocab_size + 1 + u32::from(byte)
    }

    /// The twin of this one among the tokens that have one. The last id is just past them.
    pub(super) fn twin(&self, at: usize) -> u32 {
        self.byte_token(u8::MAX) + 1 + at as u32
    }

    /// The ids that can stand for a token, best first.
    pub(super) fn spellings(&self, token: u32) -> impl Iterator<Item = u32> {
        self.twinned.binary_search(&token).ok().map(|at| self.twin(at)).into_iter().chain([token])
    }

    /// The tokens as they are at the start of a text.
    pub(super) fn openings(&self) -> &TokTrie {
        self.openings.get_or_init(|| {
            let info = self.factory.tok_env().tok_trie().info();
            let opening =
                |id: u32| word(self.table.opening_bytes_of(id), self.table.is_special(id));
            let mut words: Vec<Vec<u8>> = (0..self.vocab_size).map(opening).collect();
            words.resize(info.vocab_size as usize, Vec::new());
            TokTrie::from(info, &words)
        })
    }
}

/// It is empty for a token that no grammar can take.
fn word(bytes: &[u8], is_special: bool) -> Vec<u8> {
    match is_special {
        _ if bytes.len() > LONGEST_TOKEN || bytes.contains(&MARKER) => Vec::new(),
        true => [&[MARKER], bytes].concat(),
        false => bytes.to_vec(),
    }
}
