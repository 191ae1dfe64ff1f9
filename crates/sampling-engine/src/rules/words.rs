//! Token sequences whose last token is banned or biased once the others have come.

use std::collections::{BTreeMap, BTreeSet};

use sampling_params::{ParamsError, SamplingParams};

use crate::vocabulary::TokenTable;

const BAN: f32 = f32::NEG_INFINITY;

/// The tokens before each sequence's last, newest first, and then that last with its bias.
/// They are sorted, so a step narrows them down a token at a time, and looks only at those that match.
#[derive(Debug)]
pub(crate) struct Endings(Vec<(Vec<u32>, (u32, f32))>);

/// A request's sequences.
#[derive(Debug)]
pub(crate) struct Words {
    pub(crate) in_history: Endings,
    pub(crate) in_output: Endings,
    /// Those of one token, which hold at every step.
    pub(crate) lone: Vec<(u32, f32)>,
}

impl Words {
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
    ) -> Result<Self, ParamsError> {
        const ENTRY: &str = "an entry in bad_words";
        let biases = params.sequence_bias.iter().flatten().cloned();
        let bans = params.bad_words_ids.iter().flatten().map(|word| (word.clone(), BAN));
        // Of equal sequences, the last counts.
        let mut lists = [biases.chain(bans).collect(), BTreeMap::new()];
        for text in BTreeSet::from_iter(params.bad_words.iter().flatten()) {
            let table = table.ok_or_else(|| ParamsError::no_vocabulary("bad_words"))?;
            let bare = text.strip_prefix(' ').filter(|bare| !bare.is_empty()).unwrap_or(text);
            let spellings = [table.encode(ENTRY, bare)?, table.encode(ENTRY, &format!(" {bare}"))?];
            lists[usize::from(params.bad_words_in_output_only == Some(true))]
                .extend(spellings.map(|word| (word, BAN)));
        }
        let mut lone = Vec::new();
        let [in_history, in_output] = lists.map(|words: BTreeMap<Vec<u32>, f32>| {
            let mut longer = Vec::new();
            for (mut word, bias) in words {
                let Some(last) = word.pop() else { continue };
                word.reverse();
                if word.is_empty() {
                    lone.push((last, bias))
                } else {
                    longer.push((word, (last, bias)))
                }
            }
            longer.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            Endings(longer)
        });
        Ok(Self { in_history, in_output, lone })
    }

    pub(crate) fn has_longer(&self) -> bool {
        !(self.in_history.0.is_empty() && self.in_output.0.is_empty())
    }
}

impl Endings {
    /// Visits each token that would complete a sequence, with its bias.
    pub(crate) fn for_each_after(
        &self,
        newest_first: impl Iterator<Item = u32>,
        mut visit: impl FnMut((u32, f32)),
    ) {
        let mut words = &self.0[..];
        for (depth, token) in newest_first.enumerate() {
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
