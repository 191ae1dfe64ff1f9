//! Token sequences that must never be completed.

use sampling_params::{ParamsError, SamplingParams};

use super::history::History;
use crate::vocabulary::TokenTable;

/// Words by the token before their last, so that a step looks only at those that could match.
#[derive(Debug)]
pub(crate) struct BadWords(Vec<Vec<u32>>);

fn next_to_last(word: &[u32]) -> Option<u32> {
    word.iter().rev().nth(1).copied()
}

impl BadWords {
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
    ) -> Result<Self, ParamsError> {
        const FIELD: &str = "bad_words";
        const ENTRY: &str = "an entry in bad_words";
        let mut words = params.bad_words_ids.clone().unwrap_or_default();
        for text in params.bad_words.iter().flatten() {
            let table = table.ok_or_else(|| ParamsError::no_vocabulary(FIELD))?;
            let bare = text.strip_prefix(' ').filter(|bare| !bare.is_empty()).unwrap_or(text);
            words.push(table.encode(ENTRY, bare)?);
            words.push(table.encode(ENTRY, &format!(" {bare}"))?);
        }
        words.sort_unstable_by_key(|word| next_to_last(word));
        Ok(Self(words))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any has more than one token.
    pub(crate) fn has_longer_words(&self) -> bool {
        self.0.last().is_some_and(|word| word.len() > 1)
    }

    /// The tokens that would complete a word after `history`.
    pub(crate) fn endings(&self, history: &History) -> impl Iterator<Item = u32> {
        let single_tokens = self.following(None).iter();
        let longer = history.newest_first().take(1).flat_map(|last| self.following(Some(last)));
        single_tokens.chain(longer).filter_map(|word| {
            let (&last, start) = word.split_last()?;
            history.newest_first().take(start.len()).eq(start.iter().rev().copied()).then_some(last)
        })
    }

    fn following(&self, token: Option<u32>) -> &[Vec<u32>] {
        let words = &self.0[self.0.partition_point(|word| next_to_last(word) < token)..];
        &words[..words.partition_point(|word| next_to_last(word) == token)]
    }
}
