//! A sampler's vocabulary, laid out for searching.

use std::fmt;
use std::sync::OnceLock;

use memchr::memmem::Finder;
use sampling_params::ParamsError;
use sampling_params::range::MAX_VOCAB_SIZE;

use super::Vocabulary;
use super::ordered::Ordered;
use crate::callbacks::contained;

/// The caller's [`Vocabulary`], with a copy of all its tokens' bytes in one buffer.
pub(crate) struct TokenTable {
    pub(crate) vocabulary: Box<dyn Vocabulary>,
    /// Whether any token has other bytes at the start of a text than in the middle of one.
    has_openings: bool,
    /// Every token's bytes, one after the other, so that one search covers them all.
    bytes: Vec<u8>,
    /// The offset in `bytes` at which each token ends, by id. The next token starts there.
    ends: Vec<usize>,
    /// The special tokens, and all the others, in the order of their bytes. Each is sorted when it is first needed.
    special: OnceLock<Ordered>,
    ordinary: OnceLock<Ordered>,
}

impl TokenTable {
    pub(crate) fn new(vocabulary: Box<dyn Vocabulary>, vocab_size: usize) -> Self {
        // The cap keeps an absurd size from exhausting memory here. Such a size is refused later,
        // when a sequence is made.
        let token_count = vocab_size.min(MAX_VOCAB_SIZE);
        let mut bytes = Vec::new();
        let mut ends = Vec::with_capacity(token_count);
        for id in 0..token_count as u32 {
            bytes.extend_from_slice(vocabulary.token_bytes(id).unwrap_or_default());
            ends.push(bytes.len());
        }
        let has_openings = (0..ends.len() as u32)
            .any(|id| vocabulary.opening_bytes(id) != vocabulary.token_bytes(id));
        Self {
            vocabulary,
            has_openings,
            bytes,
            ends,
            special: OnceLock::new(),
            ordinary: OnceLock::new(),
        }
    }

    /// The number of tokens.
    #[cfg(feature = "guided")]
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    /// Returns the token whose bytes are exactly `text`. A special token comes before an ordinary one.
    #[cfg(feature = "guided")]
    pub(crate) fn token_of(&self, text: &[u8]) -> Option<u32> {
        let is_whole = |&id: &u32| self.bytes_of(id).len() == text.len();
        let special = self.special_token_starting(text).filter(is_whole);
        special.or_else(|| {
            self.ordinary().longest_start_of(|id| self.bytes_of(id), text).filter(is_whole)
        })
    }

    fn ordinary(&self) -> &Ordered {
        self.ordinary
            .get_or_init(|| Ordered::new(self.tokens().filter(|&(id, _)| !self.is_special(id))))
    }

    /// Iterates over every id, with its token's bytes.
    pub(crate) fn tokens(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (0..self.ends.len() as u32).map(|id| (id, self.bytes_of(id)))
    }

    /// Returns the bytes that a token has as the first of a text, where a decoder may drop its
    /// leading space. They are empty for an id with no token.
    pub(crate) fn opening_bytes_of(&self, id: u32) -> &[u8] {
        match self.vocabulary.opening_bytes(id) {
            Some(bytes) if (id as usize) < self.ends.len() => bytes,
            _ => &[],
        }
    }

    /// Whether the token after `prompt` has to be read with its opening bytes. That is so when the
    /// prompt has no ordinary text, and the vocabulary writes a text's first token differently.
    pub(crate) fn opens_text_after(&self, prompt: &[u32]) -> bool {
        self.has_openings
            && prompt.iter().rev().all(|&id| self.is_special(id) || self.bytes_of(id).is_empty())
    }

    /// Returns the bytes that a token has in the middle of a text. They are empty for an id with no
    /// token.
    pub(crate) fn bytes_of(&self, id: u32) -> &[u8] {
        let id = id as usize;
        let Some(&end) = self.ends.get(id) else { return &[] };
        let start = if id == 0 { 0 } else { self.ends[id - 1] };
        &self.bytes[start..end]
    }

    /// Whether `id` is a control token, such as `<|im_start|>`.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.vocabulary.is_special(id)
    }

    /// Returns the longest special token whose bytes `text` starts with.
    pub(crate) fn special_token_starting(&self, text: &[u8]) -> Option<u32> {
        let sort = || Ordered::new(self.tokens().filter(|&(id, _)| self.is_special(id)));
        self.special.get_or_init(sort).longest_start_of(|id| self.bytes_of(id), text)
    }

    /// Returns the token that `text` starts with, if that is a marker of its own. Such a token is special, or is a name
    /// in brackets like `<tool_call>` and `[THINK]`.
    pub(crate) fn marker_token_starting(&self, text: &str) -> Option<u32> {
        self.special_token_starting(text.as_bytes()).or_else(|| {
            let first = *self.encode("a marker", text).ok()?.first()?;
            let bytes = self.bytes_of(first);
            let is_name = matches!(bytes, [b'<', _, .., b'>'] | [b'[', _, .., b']']);
            (is_name && text.as_bytes().starts_with(bytes)).then_some(first)
        })
    }

    /// Calls `visit` with each text that an ordinary token starts with, shortest first, and with the tokens that are
    /// exactly that text. If it returns false, no longer text that starts with that one is visited.
    pub(crate) fn walk(&self, visit: impl FnMut(&[u8], &[u32]) -> bool) {
        self.ordinary().walk(|id| self.bytes_of(id), visit);
    }

    /// Calls `visit` once for each token whose bytes contain `text`, which must not be empty.
    pub(crate) fn for_each_containing(&self, text: impl AsRef<[u8]>, mut visit: impl FnMut(u32)) {
        let text = text.as_ref();
        let finder = Finder::new(text);
        let mut from = 0;
        while let Some(offset) = finder.find(&self.bytes[from..]) {
            let start = from + offset;
            let id = self.ends.partition_point(|&end| end <= start);
            // The buffer has no separators, so a match can run on into the next token.
            if start + text.len() <= self.ends[id] {
                visit(id as u32);
            }
            // The rest of this token can be skipped. Either the token has been visited, or this
            // match crossed its end, and then so would any later match in it.
            from = self.ends[id];
        }
    }

    /// Encodes the `text` of the parameter `field` to at least one token. If the vocabulary fails,
    /// panics or gives no tokens, the error names that parameter.
    pub(crate) fn encode(&self, field: &str, text: &str) -> Result<Vec<u32>, ParamsError> {
        let problem = match contained(|| self.vocabulary.encode(text)) {
            Ok(ids) if !ids.is_empty() => return Ok(ids),
            Ok(_) => "it gives no tokens".to_owned(),
            Err(message) => message,
        };
        let expected = format!("text that the vocabulary can encode ({problem})");
        Err(ParamsError::invalid(field, format!("{text:?}"), expected))
    }
}

impl fmt::Debug for TokenTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenTable").field("tokens", &self.ends.len()).finish_non_exhaustive()
    }
}
