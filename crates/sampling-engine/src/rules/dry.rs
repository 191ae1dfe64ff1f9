//! DRY's breakers, and the repeats that it penalises.

use std::collections::BTreeSet;

use sampling_ops::backend::{Repeats, unbroken_continuations};
use sampling_params::plan::{Dry, Plan};
use sampling_params::{SamplingParams, Warning};

use super::needs::{Need, Setting, Switch};
use crate::history::History;
use crate::vocabulary::TokenTable;

pub(super) const SETTING: Setting = Setting {
    name: "DRY",
    needs: &[Need::LastToken],
    switch: Switch::When(|request| request.plan.dry().is_some()),
};

const DEFAULT_TEXTS: [&str; 4] = ["\n", ":", "\"", "*"];

/// Ascending token ids; none if DRY does not run.
#[derive(Debug, Default)]
pub(crate) struct Breakers(Vec<u32>);

impl Breakers {
    pub(crate) fn new(
        params: &SamplingParams,
        plan: &Plan,
        table: Option<&TokenTable>,
        warnings: &mut Vec<Warning>,
    ) -> Self {
        if plan.dry().is_none() {
            return Self::default();
        }
        let mut ids = params.dry_breaker_ids.clone().unwrap_or_default();
        let texts: BTreeSet<&str> = match &params.dry_sequence_breakers {
            Some(texts) => texts.iter().map(String::as_str).collect(),
            // Ids are how a caller without a vocabulary replaces the default.
            None if table.is_none() && params.dry_breaker_ids.is_some() => BTreeSet::new(),
            None => DEFAULT_TEXTS.into(),
        };
        match table {
            Some(table) => {
                let mut is_found = vec![false; plan.vocab_size];
                for text in &texts {
                    table.for_each_containing(text, |id| is_found[id as usize] = true);
                }
                ids.extend((0..).zip(is_found).filter_map(|(id, is_found)| is_found.then_some(id)));
            }
            None if texts.is_empty() => {}
            None => warnings.push(Warning::BreakersNeedVocabulary),
        }
        ids.sort_unstable();
        ids.dedup();
        Self(ids)
    }

    /// The tokens that DRY penalises after `history`, with the lengths of their repeats.
    pub(crate) fn repeats(&self, dry: &Dry, vocab_size: usize, history: &History) -> Repeats {
        let is_breaker = |id: u32| self.0.binary_search(&id).is_ok();
        let mut repeats = history.with_latest(dry.window, |window| {
            unbroken_continuations(window, dry.allowed_length, is_breaker)
        });
        repeats.retain(|&mut (id, _)| (id as usize) < vocab_size);
        repeats
    }
}
