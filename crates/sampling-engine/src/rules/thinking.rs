//! Telling a sequence's thinking from its answer.

use super::needs::{Need, Setting, Switch};
use super::reasoning::{Opening, Reasoning};
use crate::history::History;

/// On while a sequence with a budget is thinking, because the budget's end must see the tokens so far.
pub(crate) const BUDGET: Setting =
    Setting { name: "thinking_budget", needs: &[Need::LastToken], switch: Switch::Elsewhere };

/// The part of a sequence that knows where its answer starts. Its methods take the request's markers as `reasoning`,
/// and the sequence's tokens as `output`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Thinking {
    /// Whether it is up to the output to open the thinking, because the prompt has not.
    is_optional: bool,
    /// The place in the output of the answer's first token. `None` while the sequence thinks, or may be about to.
    answer_start: Option<usize>,
}

impl Thinking {
    pub(crate) fn new(reasoning: &Reasoning, history: &History) -> Self {
        let is_optional = reasoning.is_optional_after(&history.prompt);
        Self { is_optional, answer_start: reasoning.answer_start(is_optional, &history.output) }
    }

    /// Takes `token`, which is about to be added to `output`.
    #[inline]
    pub(crate) fn push(&mut self, reasoning: &Reasoning, output: &[u32], token: u32) {
        self.answer_start = self.answer_start_after(reasoning, output, token);
    }

    /// Goes back to `output`, which is what remains of a longer one.
    pub(crate) fn truncate(&mut self, reasoning: &Reasoning, output: &[u32]) {
        let has_lost_its_end = self.answer_start.is_some_and(|start| start > output.len());
        if has_lost_its_end || self.could_open(reasoning, output, None) {
            self.answer_start = None;
        }
    }

    pub(crate) fn is_optional(self) -> bool {
        self.is_optional
    }

    /// The place in the output of the answer's first token, once that is known.
    #[inline]
    pub(crate) fn answer_start(self) -> Option<usize> {
        self.answer_start
    }

    /// Where the answer will start once `token` has followed `output`.
    #[inline]
    pub(crate) fn answer_start_after(
        self,
        reasoning: &Reasoning,
        output: &[u32],
        token: u32,
    ) -> Option<usize> {
        self.answer_start.or_else(|| reasoning.answer_start_after(self.is_optional, output, token))
    }

    /// Whether `output` could still be the start of either the thinking or the answer.
    #[inline]
    pub(crate) fn is_undecided(self, reasoning: &Reasoning, output: &[u32]) -> bool {
        self.answer_start.is_none() && self.could_open(reasoning, output, None)
    }

    /// Whether the next token is sure to be thinking.
    #[inline]
    pub(crate) fn is_under_way(self, reasoning: &Reasoning, output: &[u32]) -> bool {
        self.answer_start.is_none() && !self.could_open(reasoning, output, None)
    }

    /// Whether `output`, and then `next`, are only a beginning of the marker that opens optional thinking.
    #[inline]
    pub(crate) fn could_open(
        self,
        reasoning: &Reasoning,
        output: &[u32],
        next: Option<u32>,
    ) -> bool {
        self.is_optional && reasoning.opening(output, next) == Opening::Undecided
    }
}
