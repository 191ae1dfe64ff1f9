//! The bad words and the entries of `sequence_bias`.
//!
//! A *word* here is a list of tokens whose last token is banned or biased once the others have come.

use std::collections::{BTreeMap, BTreeSet};

use sampling_params::{ParamsError, SamplingParams};

use crate::history::History;
use crate::vocabulary::TokenTable;

/// The bias that bans a token.
pub(super) const BAN: f32 = f32::NEG_INFINITY;

/// The bias of each word, by the word's tokens.
type BiasByWord = BTreeMap<Vec<u32>, f32>;

/// A request's words of more than one token.
#[derive(Debug)]
pub(super) struct BiasedWords {
    /// The words that can start in the prompt as well as in the output.
    in_history: WordIndex,
    /// The words that count only if they start in the output, as `bad_words_in_output_only` asks.
    in_output: WordIndex,
}

impl BiasedWords {
    /// Compiles the words of `params`. The words of one token do not depend on the history, so they are returned
    /// separately, as ids with their biases.
    pub(super) fn compile(
        params: &SamplingParams,
        table: Option<&TokenTable>,
    ) -> Result<(Self, Vec<(u32, f32)>), ParamsError> {
        // A later entry for the same tokens replaces an earlier one, so a ban replaces a bias.
        let mut in_history = BiasByWord::new();
        for (word, bias) in params.sequence_bias.iter().flatten() {
            in_history.insert(word.clone(), *bias);
        }
        for word in params.bad_words_ids.iter().flatten() {
            in_history.insert(word.clone(), BAN);
        }

        let mut in_output = BiasByWord::new();
        let is_output_only = params.bad_words_in_output_only == Some(true);
        let from_texts = if is_output_only { &mut in_output } else { &mut in_history };
        let distinct_texts: BTreeSet<&String> = params.bad_words.iter().flatten().collect();
        for text in distinct_texts {
            let table = table.ok_or_else(|| ParamsError::no_vocabulary("bad_words"))?;
            for word in encode_bad_word(text, table)? {
                from_texts.insert(word, BAN);
            }
        }

        let mut single_tokens = Vec::new();
        let in_history = WordIndex::new(in_history, &mut single_tokens);
        let in_output = WordIndex::new(in_output, &mut single_tokens);
        Ok((Self { in_history, in_output }, single_tokens))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_history.0.is_empty() && self.in_output.0.is_empty()
    }

    /// Calls `visit` with each token that would complete a word after `history`, and with that word's bias.
    pub(super) fn for_each_completion(&self, history: &History, mut visit: impl FnMut(u32, f32)) {
        self.in_history.for_each_completion(history.newest_first(), &mut visit);
        self.in_output.for_each_completion(history.output.iter().rev().copied(), &mut visit);
    }
}

/// Encodes an entry of `bad_words` without a leading space and with one, because a tokenizer gives a word other tokens
/// after a space.
fn encode_bad_word(text: &str, table: &TokenTable) -> Result<[Vec<u32>; 2], ParamsError> {
    const FIELD: &str = "an entry in bad_words";
    let bare = match text.strip_prefix(' ') {
        Some(rest) if !rest.is_empty() => rest,
        _ => text,
    };
    Ok([table.encode(FIELD, bare)?, table.encode(FIELD, &format!(" {bare}"))?])
}

/// A word of more than one token, laid out for matching backwards from the end of a history.
#[derive(Debug)]
struct IndexedWord {
    /// The word's tokens before its last, newest first. The list is never empty.
    context: Vec<u32>,
    /// The token that gets the bias when the history ends with the context.
    last: u32,
    bias: f32,
}

/// Words in the order of their contexts, so that a step looks only at those that match its history.
#[derive(Debug)]
struct WordIndex(Vec<IndexedWord>);

impl WordIndex {
    /// Indexes the words of more than one token, and appends those of one token to `single_tokens`.
    fn new(words: BiasByWord, single_tokens: &mut Vec<(u32, f32)>) -> Self {
        let mut indexed = Vec::new();
        for (mut tokens, bias) in words {
            let Some(last) = tokens.pop() else { continue };
            if tokens.is_empty() {
                single_tokens.push((last, bias));
            } else {
                tokens.reverse();
                indexed.push(IndexedWord { context: tokens, last, bias });
            }
        }
        indexed.sort_unstable_by(|a, b| a.context.cmp(&b.context));
        Self(indexed)
    }

    /// Calls `visit` with the last token and the bias of each word whose context starts `newest_first`.
    ///
    /// The sorted list serves as a trie. The words that agree with the tokens read so far are one stretch of it, and
    /// two binary searches narrow that stretch by the next token. A context that has been matched in full sorts before
    /// the longer ones that start with it, so the finished words are at the front of the stretch.
    fn for_each_completion(
        &self,
        newest_first: impl Iterator<Item = u32>,
        mut visit: impl FnMut(u32, f32),
    ) {
        // Every candidate's context is longer than `depth`.
        let mut candidates = &self.0[..];
        for (depth, token) in newest_first.enumerate() {
            let start = candidates.partition_point(|word| word.context[depth] < token);
            candidates = &candidates[start..];
            let end = candidates.partition_point(|word| word.context[depth] == token);
            candidates = &candidates[..end];

            let finished_count = candidates.partition_point(|word| word.context.len() == depth + 1);
            let (finished, longer) = candidates.split_at(finished_count);
            for word in finished {
                visit(word.last, word.bias);
            }
            if longer.is_empty() {
                return;
            }
            candidates = longer;
        }
    }
}
