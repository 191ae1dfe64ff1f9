//! Changing a sequence other than by adding a token.

use std::borrow::Cow;

use sampling_ops::backend::DrawKey;
use sampling_params::{ParamsError, SamplingParams, require};

use super::sample::fingerprint_of_prompt;
use super::{Sequence, resolve_seed};
use crate::FinishReason;
use crate::grammar::Guide;
use crate::masks::counts::WindowCounts;
use crate::masks::history::History;
use crate::request::Request;

/// A point that a running sequence can go back to.
pub(crate) struct Checkpoint {
    output_len: usize,
    key: DrawKey,
    vetoed: Vec<u32>,
}

impl Sequence {
    /// Keeps the first `output_len` tokens of the output, and rolls everything else back to match:
    /// penalties, selectors, grammars, text, logprobs and stops.
    /// It does nothing if there are no more than that.
    pub fn truncate(&mut self, output_len: usize) {
        if output_len >= self.output().len() {
            return;
        }
        while self.output().len() > output_len {
            self.counts.slide_back(self.request.penalty_window, &self.history);
            self.seen.slide_back(self.request.unique_window, &self.history);
            self.history.output.pop();
        }
        self.journal.truncate(output_len);
        self.finish_reason = None;
        self.start_position();
        self.pull_answer_back();
        self.pull_guides_back();
        self.settle_limits();
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint { output_len: self.output().len(), key: self.key, vetoed: self.vetoed.clone() }
    }

    /// Undoes the tokens since, and brings back the attempt and the vetoes.
    pub(crate) fn return_to(&mut self, checkpoint: Checkpoint) {
        self.truncate(checkpoint.output_len);
        (self.key, self.vetoed) = (checkpoint.key, checkpoint.vetoed);
    }

    /// Starts the next turn of a chat: the output, and then `tokens`, join the prompt.
    ///
    /// The sequence runs again, with an empty output. It keeps its seed, and what its selector has
    /// learnt. Its thinking and its grammar start afresh.
    ///
    /// # Errors
    ///
    /// The longer prompt leaves no room for a token. The sequence is then unchanged.
    pub fn extend_prompt(&mut self, tokens: &[u32]) -> Result<(), ParamsError> {
        self.request.stops.check_prompt(self.position() + tokens.len())?;
        self.history = History::new(&[self.prompt(), self.output(), tokens].concat());
        self.prompt_fingerprint = fingerprint_of_prompt(self.prompt());
        self.recount();
        self.sets = self.request.token_sets(self.prompt());
        self.opens_text = self
            .request
            .setup
            .table
            .as_ref()
            .is_some_and(|table| table.opens_text_after(self.prompt()));
        self.retries.clear();
        self.opening_memory = self.memory();
        self.journal.truncate(0);
        self.finish_reason = None;
        self.start_position();
        self.settle_guides();
        Ok(())
    }

    /// Replaces the settings, from the next token on.
    ///
    /// Without a `seed`, the sequence keeps its own. A selector that stays on keeps what it has
    /// learnt. A length limit that is already reached ends the sequence, and raising the limit that
    /// ended it lets it go on. So does replacing the grammar that ended it. A new grammar starts at
    /// the next token, and one that stays the same keeps its place.
    ///
    /// A member of a [`Group`](crate::Group) takes them alone. If they end it, it leaves the running ones at the next step.
    ///
    /// # Errors
    ///
    /// As [`Sampler::sequence`](crate::Sampler::sequence). The sequence is then unchanged.
    pub fn set_params(&mut self, params: &SamplingParams) -> Result<(), ParamsError> {
        let request =
            Request::new(&self.request.setup, &*self.in_own_group(params)?, self.prompt().len())?;
        let is_same_grammar = request.has_grammar_of(&self.request);
        let kept = self.grammar.as_ref().filter(|_| is_same_grammar);
        let start = kept.map_or(self.output().len(), |guide| guide.start);
        // A grammar's masks have the stop tokens in them.
        if !is_same_grammar || request.stops.ending_tokens() != self.request.stops.ending_tokens() {
            self.grammar = request.grammar.clone().map(|origin| Guide::new(origin, start));
        }
        let before = std::mem::replace(&mut self.request, request);
        self.sets = self.request.token_sets(self.prompt());
        let windows = |request: &Request| (request.penalty_window, request.unique_window);
        if windows(&before) != windows(&self.request) {
            self.recount();
        }
        if params.seed.is_some() {
            self.key.seed = resolve_seed(params.seed);
        }
        if !before.reasoning.has_same_markers(&self.request.reasoning) {
            self.settle_guides();
        }
        self.reopen_after_grammar();
        self.settle_limits();
        Ok(())
    }

    /// A member stays in its group, whose counts the new settings can repeat or leave out.
    fn in_own_group<'p>(
        &self,
        params: &'p SamplingParams,
    ) -> Result<Cow<'p, SamplingParams>, ParamsError> {
        let own = self.params();
        if own.check_single().is_ok() {
            return params.check_single().map(|()| Cow::Borrowed(params));
        }
        let mut params = params.clone();
        for (field, count, own) in [
            ("n", &mut params.n, own.n),
            ("best_of", &mut params.best_of, own.best_of),
            ("beam_width", &mut params.beam_width, own.beam_width),
        ] {
            let asked = std::mem::replace(count, own).unwrap_or(1);
            require!(
                asked == 1 || Some(asked) == own,
                field,
                asked,
                "1, or as it is in the sequence's group"
            );
        }
        Ok(Cow::Owned(params))
    }

    /// Makes the finish reason agree with the length limits now in force.
    pub(super) fn settle_limits(&mut self) {
        if !self.finish_reason.as_ref().is_none_or(FinishReason::is_length) {
            return;
        }
        self.finish_reason = self.request.stops.limit_reached(self.output().len(), self.position());
        self.settle_text();
    }

    pub(super) fn recount(&mut self) {
        self.counts = WindowCounts::of(self.request.penalty_window, &self.history);
        self.seen = WindowCounts::of(self.request.unique_window, &self.history);
    }
}
