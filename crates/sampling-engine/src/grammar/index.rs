//! A vocabulary in the form that llguidance needs.
//!
//! The index has the model's tokens under their own ids, and then these extra tokens, in order:
//! - One end token. llguidance wants a fixed one, but requests differ in their stop tokens.
//! - One token for each byte, so that a grammar can be given a part of a model's token.
//! - A *twin* of each token that looks like `<tool_call>` but is not special. A grammar can name
//!   only special tokens, so the twin is special, and stands for the token where it is named.
//! - A last token that no grammar names. Only an open range of ids allows it, so it shows when the
//!   twins are allowed without having been named.

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::derivre::Regex;
use llguidance::toktrie::{
    ApproximateTokEnv, InferenceCapabilities, SimpleVob, TokEnv, TokRxInfo, TokTrie,
};

use crate::vocabulary::TokenTable;

/// The most bytes that a token in llguidance's trie can have.
const LONGEST_TOKEN: usize = 1024;

/// The byte that starts each special token in llguidance's trie.
const SPECIAL_MARKER: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// The patterns of the [`Slice`]s, largest first. The second suits Python's strings and text that runs up to a tag, and
/// the others suit JSON's strings.
const SLICE_PATTERNS: [&str; 4] = [
    r#"[^"\\\x00-\x1F\x7F]+"#,
    r#"[^"'<\\\x00-\x1F\x7F]+"#,
    r#"[^"\\\x00-\x1F\x7F]{1,30}"#,
    r#"[^"\\\x00-\x1F\x7F]{1,10}"#,
];

/// The tokens that match a pattern. Where a terminal takes every text of that pattern, a mask allows them all at once,
/// and has to try only the other tokens.
pub(super) struct Slice {
    pub(super) members: SimpleVob,
    pub(super) others: TokTrie,
}

impl Slice {
    fn new(pattern: &str, trie: &TokTrie) -> Result<Self, String> {
        let mut regex = Regex::new(pattern).map_err(|error| error.to_string())?;
        let mut members = trie.alloc_token_set();
        let mut others = trie.alloc_token_set();
        for id in 0..trie.vocab_size() as u32 {
            let set = if regex.is_match_bytes(trie.token(id)) { &mut members } else { &mut others };
            set.allow_token(id);
        }
        Ok(Self { members, others: trie.filter(&others) })
    }
}

/// A model's vocabulary with the extra tokens, ready for llguidance to make parsers on.
pub(super) struct Index {
    pub(super) factory: ParserFactory,
    pub(super) table: Arc<TokenTable>,
    /// The size of the model's vocabulary, which is also the id of the extra end token.
    pub(super) vocab_size: u32,
    /// The bytes of all the model's tokens together.
    pub(super) token_bytes: usize,
    /// Every lexer has an extra terminal for each of these, under the same number.
    pub(super) slices: Vec<Slice>,
    /// The model's tokens that have twins, in ascending order.
    pub(super) twinned: Vec<u32>,
    /// The result of [`text_start_trie`](Self::text_start_trie), which few samplers need.
    text_start_trie: OnceLock<TokTrie>,
}

impl Index {
    pub(super) fn new(table: Arc<TokenTable>, vocab_size: usize) -> Result<Self, String> {
        let vocab_size = vocab_size as u32;
        let twinned: Vec<u32> = (0..vocab_size)
            .filter(|&id| looks_like_a_name(table.bytes_of(id)) && !table.is_special(id))
            .collect();

        let entries = trie_entries(&table, vocab_size, &twinned);
        let end_token = vocab_size;
        let trie = TokTrie::from(&TokRxInfo::new(entries.len() as u32, end_token), &entries);
        // This environment forces no tokenisation, so a mask allows every way to spell the output.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let slices = SLICE_PATTERNS.iter().map(|pattern| Slice::new(pattern, tokens.tok_trie()));
        let slices = slices.collect::<Result<_, _>>()?;
        let patterns = SLICE_PATTERNS.map(String::from);
        let mut factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), &patterns)
            .map_err(|error| error.to_string())?;
        factory.quiet();

        // The masks around a marker need this order. Sorting here keeps that work off the thread that decodes.
        table.walk(|_, _| false);
        let token_bytes = (0..vocab_size).map(|id| table.bytes_of(id).len()).sum();
        Ok(Self {
            factory,
            table,
            vocab_size,
            token_bytes,
            slices,
            twinned,
            text_start_trie: OnceLock::new(),
        })
    }

    /// The id of the extra token whose text is just `byte`.
    pub(super) fn byte_token(&self, byte: u8) -> u32 {
        self.vocab_size + 1 + u32::from(byte)
    }

    /// The id of the twin of `twinned[position]`.
    pub(super) fn twin(&self, position: usize) -> u32 {
        self.byte_token(u8::MAX) + 1 + position as u32
    }

    /// The id of the last extra token, which no grammar names.
    pub(super) fn unnamed_token(&self) -> u32 {
        self.twin(self.twinned.len())
    }

    /// The ids that can stand for `token` in a grammar: first its twin, if it has one, and then
    /// the token itself.
    pub(super) fn spellings(&self, token: u32) -> impl Iterator<Item = u32> {
        let twin = self.twinned.binary_search(&token).ok().map(|position| self.twin(position));
        twin.into_iter().chain([token])
    }

    /// A trie of the model's tokens with the bytes that they have at the start of a text, where the
    /// decoder may drop a leading space. The extra tokens are empty in it.
    pub(super) fn text_start_trie(&self) -> &TokTrie {
        self.text_start_trie.get_or_init(|| {
            let info = self.factory.tok_env().tok_trie().info();
            let mut entries: Vec<Vec<u8>> = (0..self.vocab_size)
                .map(|id| trie_entry(self.table.opening_bytes_of(id), self.table.is_special(id)))
                .collect();
            entries.resize(info.vocab_size as usize, Vec::new());
            TokTrie::from(info, &entries)
        })
    }
}

/// The bytes of every token of the index, by id. The module's documentation gives the layout.
fn trie_entries(table: &TokenTable, vocab_size: u32, twinned: &[u32]) -> Vec<Vec<u8>> {
    let model = (0..vocab_size).map(|id| trie_entry(table.bytes_of(id), table.is_special(id)));
    let end = trie_entry(b"<|end of grammar|>", true);
    let single_bytes = (0..=u8::MAX).map(|byte| trie_entry(&[byte], false));
    let twins = twinned.iter().map(|&id| trie_entry(table.bytes_of(id), true));
    let unnamed = trie_entry(b"<|any other|>", true);
    model.chain([end]).chain(single_bytes).chain(twins).chain([unnamed]).collect()
}

/// A token's bytes as the trie holds them. A token that does not fit the trie is left empty, and so
/// no grammar allows it.
fn trie_entry(bytes: &[u8], is_special: bool) -> Vec<u8> {
    if !fits_trie(bytes) {
        Vec::new()
    } else if is_special {
        [&[SPECIAL_MARKER], bytes].concat()
    } else {
        bytes.to_vec()
    }
}

fn fits_trie(bytes: &[u8]) -> bool {
    bytes.len() <= LONGEST_TOKEN && !bytes.contains(&SPECIAL_MARKER)
}

/// Whether a token has the form `<name>`, by which a grammar refers to a special token.
fn looks_like_a_name(bytes: &[u8]) -> bool {
    matches!(bytes, [b'<', _, .., b'>']) && fits_trie(bytes)
}
