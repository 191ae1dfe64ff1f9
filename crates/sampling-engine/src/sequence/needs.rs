//! Asking a sequence what its settings need of a call.

use super::{Role, Sequence};
use crate::rules::guidance::{NegativePrompt, last_token};
use crate::rules::needs::{Need, Setting};
use crate::rules::{others, reasoning};

impl Sequence {
    /// With a `guidance_scale`, the model must also read the negative prompt and then the output, with a cache of
    /// their own. This is how many tokens that is.
    pub fn unconditional_position(&self) -> Option<usize> {
        Some(self.negative_prompt()?.tokens(self.prompt()).len() + self.output().len())
    }

    /// The negative prompt and then the output, from position `start` on: the tokens that the second cache of a
    /// request with a `guidance_scale` has yet to read.
    pub fn unconditional_tokens_from(&self, start: usize) -> Vec<u32> {
        let prompt = match &self.request.negative_prompt {
            Some(negative_prompt) => negative_prompt.tokens(self.prompt()),
            // A request without guidance has no compiled negative prompt, so its parameters give the tokens.
            None => {
                self.params().negative_prompt_ids.as_deref().unwrap_or(last_token(self.prompt()))
            }
        };
        let of_prompt = prompt.get(start..).unwrap_or_default();
        let of_output = self.output().get(start.saturating_sub(prompt.len())..).unwrap_or_default();
        [of_prompt, of_output].concat()
    }

    /// The prompt of the sequence's second row, if its draws read one. A draft is only a guess, and so goes without.
    #[inline]
    pub(super) fn negative_prompt(&self) -> Option<&NegativePrompt> {
        self.request.negative_prompt.as_ref().filter(|_| matches!(self.role, Role::Output))
    }

    /// Whether the sequence's draft can have any tokens. It cannot for a beam, or with `banned_strings`.
    pub fn takes_drafts(&self) -> bool {
        self.setting_with(Need::Rewinds).is_none()
    }

    /// The name of the first of the sequence's settings that has `need`, if any has.
    pub(crate) fn setting_with(&self, need: Need) -> Option<&'static str> {
        self.settings().find(|setting| setting.has(need)).map(|setting| setting.name)
    }

    /// The settings that are on: the request's, and then those that depend on the sequence's state.
    fn settings(&self) -> impl Iterator<Item = &'static Setting> {
        let has_second_row = self.negative_prompt().is_some();
        let of_request = self
            .request
            .settings
            .iter()
            .filter(move |setting| has_second_row || !setting.has(Need::SecondRow));
        let request = &*self.request;
        let can_think = || {
            self.outline
                .as_ref()
                .is_some_and(|outline| outline.reading().can_think(&outline.layout))
        };
        let can_cut =
            request.reasoning.budget < usize::MAX || request.stops.watches_for_repetition();
        let of_state = [
            self.is_constrained().then_some(&others::GRAMMAR),
            (can_cut && can_think()).then_some(&reasoning::CUT),
            (request.has_answer_settings() && can_think()).then_some(&reasoning::ANSWER_SETTINGS),
            (self.hooks.has_processors() || self.hooks.has_stages())
                .then_some(&others::CALLERS_CODE),
        ];
        of_request.chain(of_state.into_iter().flatten())
    }
}
