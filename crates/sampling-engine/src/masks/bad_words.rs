//! Token sequences that must never be completed.

use std::collections::BTreeSet;

use sampling_params::{ParamsError, SamplingParams};

use super::history::History;
use crate::vocabulary::TokenTable;

/// The words of several tokens: the tokens before each one's last, newest first, and then that last.
/// They are sorted, so a step narrows them down a token at a time, and looks only at those that match.
#[derive(Debug)]
pub(crate) struct BadWords(Vec<(Vec<u32>, u32)>);

impl BadWords {
    /// Those words, and the ones of a single token.
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
    ) -> Result<(Self, BTreeSet<u32>), ParamsError> {
        const FIELD: &str = "bad_words";
        const ENTRY: &str = "an entry in bad_words";
        let (mut longer, mut lone) = (BTreeSet::new(), BTreeSet::new());
        let mut add = |word: &[u32]| match word {
            [] => {}
            &[only] => _ = lone.insert(only),
            [start @ .., last] => _ = longer.insert((start.iter().rev().copied().collect(), *last)),
        };
        params.bad_words_ids.iter().flatten().for_each(|word| add(word));
        for text in BTreeSet::from_iter(params.bad_words.iter().flatten()) {
            let table = table.ok_or_else(|| ParamsError::no_vocabulary(FIELD))?;
            let bare = text.strip_prefix(' ').filter(|bare| !bare.is_empty()).unwrap_or(text);
            add(&table.encode(ENTRY, bare)?);
            add(&table.encode(ENTRY, &format!(" {bare}"))?);
        }
        Ok((Self(longer.into_iter().collect()), lone))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Visits the tokens that would complete a word after `history`.
    pub(crate) fn for_each_ending(&self, history: &History, mut visit: impl FnMut(u32)) {
        let mut words = &self.0[..];
        for (depth, token) in history.newest_first().enumerate() {
            words = &words[words.partition_point(|word| word.0[depth] < token)..];
            words = &words[..words.partition_point(|word| word.0[depth] == token)];
            let (whole, longer) =
                words.split_at(words.partition_point(|word| word.0.len() == depth + 1));
            whole.iter().for_each(|word| visit(word.1));
            if longer.is_empty() {
                return;
            }
            words = longer;
        }
    }
}
