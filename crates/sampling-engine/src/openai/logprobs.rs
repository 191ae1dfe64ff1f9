//! The `logprobs` of a chat completion and of a completion, as serde types.
//!
//! JSON has no −∞, so a token that was removed has a logprob of −9999.

use std::fmt::Write;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::sequence::logprobs::finite;
use crate::text::whole_characters;
use crate::{Logprobs, Vocabulary};

/// One token of a chat completion's `logprobs.content`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The token that is at this position.
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    /// The likeliest tokens at this position, best first.
    pub top_logprobs: Vec<TokenLogprob>,
}

/// A token with its logprob.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The token's text, with U+FFFD in place of any incomplete character.
    pub token: String,
    /// The natural logarithm of the token's probability, or −9999 if the token was removed.
    pub logprob: f32,
    /// The token's exact bytes. In a [`Responder`](super::Responder)'s responses, a token that adds nothing to the
    /// text, such as the stop token, has none.
    pub bytes: Vec<u8>,
}

/// The `logprobs` of a chat completion's choice, or of one streamed chunk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChatLogprobs {
    /// One entry for each token, in order.
    pub content: Vec<TokenLogprobs>,
}

/// The `logprobs` of a legacy completion's choice. Each list has an entry for each token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CompletionLogprobs {
    /// The text of each token. One that is no whole characters is written as `bytes:\xe8\x80`.
    pub tokens: Vec<String>,
    /// The logprob of each token. The first token of an echoed prompt has none.
    #[serde(serialize_with = "write_as_f64")]
    pub token_logprobs: Vec<Option<f32>>,
    /// For each position, the logprobs of the likeliest tokens and of the token itself, keyed by
    /// their texts. Where two tokens have one text, all but one are written as `token_id:7`.
    pub top_logprobs: Vec<Option<Map<String, Value>>>,
    /// For each token, the number of characters that start before it.
    pub text_offset: Vec<usize>,
}

/// A token at its place in a text.
#[derive(Clone, Copy)]
pub(super) struct PlacedToken<'a> {
    pub(super) id: u32,
    /// The bytes that the token has in the text. There are none if the text skips it.
    pub(super) spelling: &'a [u8],
    /// `None` if nothing has scored the token.
    pub(super) logprobs: Option<&'a Logprobs>,
}

impl<'a> PlacedToken<'a> {
    /// A token that is spelt as it is in the middle of a text.
    fn usual(id: u32, logprobs: Option<&'a Logprobs>, vocabulary: &'a dyn Vocabulary) -> Self {
        Self { id, spelling: vocabulary.token_bytes(id).unwrap_or_default(), logprobs }
    }

    /// The bytes by which the token `id` is shown at this place. A token that the text skips still shows its name.
    fn name_of(&self, id: u32, vocabulary: &'a dyn Vocabulary) -> &'a [u8] {
        if id == self.id && !self.spelling.is_empty() {
            self.spelling
        } else {
            vocabulary.token_bytes(id).unwrap_or_default()
        }
    }
}

/// The likeliest tokens of a position with their logprobs, and then those of `logprob_token_ids` that are not among them.
pub(super) fn listed(logprobs: &Logprobs) -> impl Iterator<Item = (u32, f32)> {
    let is_new = |(id, _): &&(u32, f32)| logprobs.top.iter().all(|(top_id, _)| top_id != id);
    logprobs.top.iter().chain(logprobs.named.iter().filter(is_new)).copied()
}

impl ChatLogprobs {
    /// Converts the logprobs of consecutive samples.
    pub fn new<'a>(
        logprobs: impl IntoIterator<Item = &'a Logprobs>,
        vocabulary: &dyn Vocabulary,
    ) -> Self {
        let mut all = Self::default();
        for logprobs in logprobs {
            all.push(PlacedToken::usual(logprobs.token, Some(logprobs), vocabulary), vocabulary);
        }
        all
    }

    /// Appends a token, unless nothing has scored it.
    pub(super) fn push(&mut self, token: PlacedToken<'_>, vocabulary: &dyn Vocabulary) {
        let Some(logprobs) = token.logprobs else { return };
        let entry = |(id, logprob): (u32, f32)| {
            let name = token.name_of(id, vocabulary);
            TokenLogprob {
                token: String::from_utf8_lossy(name).into(),
                logprob: finite(logprob),
                bytes: if id == token.id { token.spelling } else { name }.into(),
            }
        };
        let top_logprobs = listed(logprobs).map(entry).collect();
        self.content
            .push(TokenLogprobs { chosen: entry((token.id, logprobs.logprob)), top_logprobs });
    }
}

impl CompletionLogprobs {
    /// Converts the logprobs of consecutive tokens.
    ///
    /// For a request with `echo`, give the prompt's first token as `unscored`, and put the logprobs
    /// of the rest of the prompt before those of the samples.
    pub fn new<'a>(
        unscored: Option<u32>,
        logprobs: impl IntoIterator<Item = &'a Logprobs>,
        vocabulary: &dyn Vocabulary,
    ) -> Self {
        let mut all = Self::default();
        let mut characters = CharacterCount::default();
        let scored = logprobs.into_iter().map(|logprobs| (logprobs.token, Some(logprobs)));
        for (id, logprobs) in unscored.map(|id| (id, None)).into_iter().chain(scored) {
            let token = PlacedToken::usual(id, logprobs, vocabulary);
            all.push(token, characters.pass(token.spelling), vocabulary);
        }
        all
    }

    /// Appends a token, which starts after `offset` characters, to every list.
    pub(super) fn push(
        &mut self,
        token: PlacedToken<'_>,
        offset: usize,
        vocabulary: &dyn Vocabulary,
    ) {
        let own_key = key_of(token.id, token.name_of(token.id, vocabulary));
        let top_of = |logprobs: &Logprobs| {
            let mut top = Map::new();
            for (id, logprob) in listed(logprobs).chain([(token.id, logprobs.logprob)]) {
                let mut key = key_of(id, token.name_of(id, vocabulary));
                // The position's own token keeps its text, so that a client can look it up.
                if id != token.id && (key == own_key || top.contains_key(&key)) {
                    key = key_of(id, &[]);
                }
                top.insert(key, finite(logprob).into());
            }
            top
        };
        self.top_logprobs.push(token.logprobs.map(top_of));
        self.token_logprobs.push(token.logprobs.map(|logprobs| finite(logprobs.logprob)));
        self.text_offset.push(offset);
        self.tokens.push(own_key);
    }
}

/// Serialises logprobs with the digits that they have in `top_logprobs`, whose values are f64. Clients compare the two to
/// tell whether a token was the likeliest.
fn write_as_f64<S: Serializer>(logprobs: &[Option<f32>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(logprobs.iter().map(|logprob| logprob.map(f64::from)))
}

/// The text that stands for a token with these `bytes`. Unlike U+FFFD, it tells parts of characters apart.
fn key_of(id: u32, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}"),
        Ok(text) => text.to_owned(),
        Err(_) => {
            let mut key = String::from("bytes:");
            for byte in bytes {
                // Writing to a `String` cannot fail.
                _ = write!(key, "\\x{byte:02x}");
            }
            key
        }
    }
}

/// The number of characters in a text that arrives in pieces, which can end inside a character. Bytes that are not UTF-8
/// count as the U+FFFD that they become.
#[derive(Clone, Debug, Default)]
pub(super) struct CharacterCount {
    /// How many characters come before `unfinished`.
    whole: usize,
    /// The bytes of a character that has started and not ended.
    unfinished: Vec<u8>,
}

impl CharacterCount {
    /// Starts after a text with this many characters.
    pub(super) fn after(characters: usize) -> Self {
        Self { whole: characters, unfinished: Vec::new() }
    }

    /// Counts a further piece, and returns how many characters have started before it.
    pub(super) fn pass(&mut self, piece: &[u8]) -> usize {
        let before = self.whole + usize::from(!self.unfinished.is_empty());
        self.unfinished.extend_from_slice(piece);
        let end = whole_characters(&self.unfinished);
        self.whole += String::from_utf8_lossy(&self.unfinished[..end]).chars().count();
        self.unfinished.drain(..end);
        before
    }
}
