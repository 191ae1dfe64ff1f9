//! The breakers of the DRY penalty, and the repeats that it penalises.
//!
//! DRY ("don't repeat yourself") penalises a token that would extend a repeat of earlier text, and the more so the
//! longer that repeat is. A *breaker* is a token that no repeat crosses, such as a newline.

use std::collections::BTreeSet;

use sampling_ops::backend::{Repeats, unbroken_continuations};
use sampling_params::plan::Dry;
use sampling_params::{SamplingParams, Warning};

use super::needs::{Compiled, Need, Setting, Switch};
use crate::history::History;
use crate::vocabulary::TokenTable;

pub(super) const SETTING: Setting = Setting {
    name: "DRY",
    needs: &[Need::LastToken],
    switch: Switch::When(|request| request.plans().any(|plan| plan.dry().is_some())),
};

/// The default of `dry_sequence_breakers`.
const DEFAULT_TEXTS: [&str; 4] = ["\n", ":", "\"", "*"];

/// The ids of a request's breakers, in ascending order. The list is empty if DRY does not run.
#[derive(Debug, Default)]
pub(crate) struct Breakers(Vec<u32>);

impl Breakers {
    /// Collects the tokens of `dry_breaker_ids`, and every token that contains one of the breaker texts. Without a
    /// vocabulary the texts cannot be used, which adds a warning.
    pub(crate) fn new(
        request: &Compiled<'_>,
        table: Option<&TokenTable>,
        warnings: &mut Vec<Warning>,
    ) -> Self {
        let Some(plan) = request.plans().find(|plan| plan.dry().is_some()) else {
            return Self::default();
        };
        let params = request.params;
        let mut ids = params.dry_breaker_ids.clone().unwrap_or_default();
        let texts = breaker_texts(params, table.is_some());
        if let Some(table) = table {
            // A flag for each token keeps the list short however many of the texts a token contains.
            let mut is_breaker = vec![false; plan.vocab_size];
            for text in &texts {
                table.for_each_containing(text, |id| is_breaker[id as usize] = true);
            }
            ids.extend((0..plan.vocab_size as u32).filter(|&id| is_breaker[id as usize]));
        } else if !texts.is_empty() {
            warnings.push(Warning::BreakersNeedVocabulary);
        }
        ids.sort_unstable();
        ids.dedup();
        Self(ids)
    }

    /// Returns the tokens that DRY penalises after `history`, each with the length of the repeat that it would extend.
    pub(crate) fn repeats(&self, dry: &Dry, vocab_size: usize, history: &History) -> Repeats {
        let is_breaker = |id: u32| self.0.binary_search(&id).is_ok();
        let mut repeats = history.with_latest(dry.window, |window| {
            unbroken_continuations(window, dry.allowed_length, is_breaker)
        });
        repeats.retain(|&mut (id, _)| (id as usize) < vocab_size);
        repeats
    }
}

/// Returns the distinct texts that make a token a breaker.
fn breaker_texts(params: &SamplingParams, has_vocabulary: bool) -> BTreeSet<&str> {
    if let Some(texts) = &params.dry_sequence_breakers {
        texts.iter().map(String::as_str).collect()
    } else if !has_vocabulary && params.dry_breaker_ids.is_some() {
        // A caller without a vocabulary gives ids in place of the default texts, and so needs no warning.
        BTreeSet::new()
    } else {
        DEFAULT_TEXTS.into()
    }
}
