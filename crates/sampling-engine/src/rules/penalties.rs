//! The state behind the penalties: how often each token is in their windows, and which tokens they single out.

use std::sync::Arc;

use sampling_ops::backend::{TokenCount, TokenSets};
use sampling_params::SamplingParams;
use sampling_params::plan::{Plan, Step};

use super::counts::{Window, WindowCounts};
use super::needs::{Compiled, Need, Setting, Switch};
use crate::history::History;
use crate::vocabulary::TokenTable;

pub(super) const SETTING: Setting = Setting {
    name: "a repetition, frequency or presence penalty",
    needs: &[Need::LastToken],
    switch: Switch::When(|request| request.plans().any(|plan| plan.penalties().is_some())),
};

/// The stretches of the history whose tokens a request counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WindowShapes {
    penalties: Option<Window>,
    /// The whole history, if `no_repeat_ngram_size` is 1 and so no token may come again.
    unique: Option<Window>,
}

impl WindowShapes {
    pub(crate) fn new(request: &Compiled<'_>) -> Self {
        let forbids_repeats = request.params.no_repeat_ngram_size == Some(1);
        // The plans' windows differ at most in whether they tell their newer half apart, and one that does suits both.
        let windows = request.plans().filter_map(Window::of_penalties);
        Self {
            penalties: windows.max_by_key(|window| window.has_newer_half()),
            unique: forbids_repeats.then(|| Window::whole(request.plan.vocab_size)),
        }
    }
}

/// The part of a sequence that counts the tokens in its windows.
#[derive(Clone, Debug)]
pub(crate) struct Windows {
    shapes: WindowShapes,
    penalised: WindowCounts,
    seen: WindowCounts,
}

impl Windows {
    pub(crate) fn new(shapes: WindowShapes, history: &History) -> Self {
        Self {
            shapes,
            penalised: WindowCounts::of(shapes.penalties, history),
            seen: WindowCounts::of(shapes.unique, history),
        }
    }

    /// Counts the token that has just been added to `history`.
    #[inline]
    pub(crate) fn push(&mut self, history: &History) {
        self.penalised.slide(self.shapes.penalties, history);
        self.seen.slide(self.shapes.unique, history);
    }

    /// Forgets the token that is about to be taken off `history`.
    pub(crate) fn pop(&mut self, history: &History) {
        self.penalised.slide_back(self.shapes.penalties, history);
        self.seen.slide_back(self.shapes.unique, history);
    }

    /// The tokens in the penalty window, by ascending id.
    #[inline]
    pub(crate) fn penalised(&self) -> &[TokenCount] {
        self.penalised.as_slice()
    }

    /// Every token of the history if none may come again, and otherwise nothing.
    #[inline]
    pub(crate) fn seen(&self) -> &[TokenCount] {
        self.seen.as_slice()
    }
}

/// The tokens that a request's steps single out, or `None` if there are none. `source` is the text that the `encoder_`
/// settings read.
pub(crate) fn token_sets(
    params: &SamplingParams,
    plans: &[&Plan],
    table: Option<&TokenTable>,
    source: &[u32],
) -> Option<Arc<TokenSets>> {
    let stop_tokens = params.stop_token_ids.as_deref().unwrap_or_default();
    let mut sets = TokenSets::default();
    for step in plans.iter().flat_map(|plan| &plan.steps) {
        match step {
            Step::SourcePenalty(_) => sets.source = source.to_vec(),
            Step::LengthDecay => sets.stops = stop_tokens.to_vec(),
            Step::Xtc { .. } => {
                sets.spared = params.xtc_spared_ids.clone().unwrap_or_default();
                if params.xtc_spares_ends == Some(true) {
                    sets.spared.extend(stop_tokens);
                    sets.spared.extend(table.and_then(newline_token));
                }
            }
            _ => {}
        }
    }
    let mut has_any = false;
    for ids in [&mut sets.source, &mut sets.stops, &mut sets.spared] {
        ids.retain(|&id| (id as usize) < plans[0].vocab_size);
        ids.sort_unstable();
        ids.dedup();
        has_any |= !ids.is_empty();
    }
    has_any.then(|| Arc::new(sets))
}

fn newline_token(table: &TokenTable) -> Option<u32> {
    table.encode("a newline", "\n").ok()?.pop()
}
