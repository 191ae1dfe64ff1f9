//! Changing a sequence other than by adding a token.

use std::borrow::Cow;

use sampling_ops::backend::DrawKey;
use sampling_params::{ParamsError, SamplingParams, require};

use super::{Past, Sequence, StillValid, resolve_seed};
use crate::request::Request;
use crate::rules::selector::Memory;
use crate::{Constraint, FinishReason};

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
        if output_len < self.output().len() {
            self.retries.set_discarded(0);
            self.cut_to(output_len);
        }
    }

    /// As [`truncate`](Self::truncate), but the draws that banned strings have discarded still count against the limits.
    pub(super) fn cut_to(&mut self, output_len: usize) {
        if output_len >= self.output().len() {
            return;
        }
        while self.output().len() > output_len {
            self.windows.pop(&self.history);
            self.history.output.pop();
        }
        self.journal.truncate(output_len);
        self.transcript.truncate(output_len);
        self.watch.truncate(output_len);
        if let Some(outline) = &mut self.outline {
            outline.truncate(output_len);
        }
        self.grammars.truncate(output_len);
        if let Some(membership) = &mut self.membership {
            membership.truncate(output_len);
        }
        self.finish_reason = None;
        self.start_position();
        self.apply_length_limits();
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            output_len: self.output().len(),
            key: self.key,
            vetoed: self.retries.vetoed().to_vec(),
        }
    }

    /// Undoes the tokens since the checkpoint, and brings back its attempt and its vetoes.
    pub(crate) fn return_to(&mut self, checkpoint: Checkpoint) {
        self.cut_to(checkpoint.output_len);
        self.key = checkpoint.key;
        self.retries.set_vetoed(checkpoint.vetoed);
    }

    /// Starts the next turn of a chat: the output, and then `tokens`, join the prompt.
    ///
    /// The sequence runs again, with an empty output. It keeps its seed, and what its selector has
    /// learnt. Its thinking and its grammar start afresh.
    ///
    /// # Errors
    ///
    /// The longer prompt leaves no room for a token, or makes the request cost more than the sampler's limits allow. The
    /// sequence is then unchanged.
    pub fn extend_prompt(&mut self, tokens: &[u32]) -> Result<(), ParamsError> {
        self.request.stops.check_prompt(self.position() + tokens.len())?;
        let prompt = [self.prompt(), self.output(), tokens].concat();
        self.request.check_cost_after(&prompt)?;
        let mut past = Past {
            grammars: self.grammars.clone(),
            hooks: self.hooks.clone(),
            membership: self.membership.take(),
            role: self.role,
            ..Past::before_output(&self.request, &prompt, self.seed(), self.journal.memory())
        };
        if let Some(membership) = &mut past.membership {
            membership.truncate(0);
        }
        past.key.stream = self.stream();
        *self = Self::assemble(self.request.clone(), past, StillValid::default());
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
    /// A value is out of range or past one of the sampler's limits, a parameter holds text and there is no
    /// vocabulary, or `n`, `best_of` or `beam_width` is neither 1 nor that of the sequence's group. The sequence is
    /// then unchanged.
    pub fn set_params(&mut self, params: &SamplingParams) -> Result<(), ParamsError> {
        let request =
            Request::new(&self.request.setup, &*self.in_own_group(params)?, self.prompt())?;
        let old = self.take();
        let has_same_windows = request.window_shapes == old.request.window_shapes;
        let has_same_bans = request.params.banned_strings == old.request.params.banned_strings;
        let still_valid = StillValid {
            watch: has_same_bans.then_some(old.watch),
            windows: has_same_windows.then_some(old.windows),
            outline: old.outline.filter(|_| request.has_layout_of(&old.request)),
        };
        let mut past = Past {
            grammars: old.grammars.for_new_settings(
                &old.request,
                &request,
                old.history.output.len(),
            ),
            history: old.history,
            journal: old.journal,
            key: old.key,
            finish_reason: old.finish_reason,
            transcript: old.transcript,
            retries: old.retries,
            hooks: old.hooks,
            membership: old.membership,
            role: old.role,
        };
        if !has_same_bans {
            past.retries.forget_rewinds(&past.journal);
        }
        if params.seed.is_some() {
            past.key.seed = resolve_seed(params.seed);
        }
        *self = Self::assemble(request, past, still_valid);
        self.run_on_if_no_grammar_is_complete();
        Ok(())
    }

    /// Moves the sequence out, so that its parts can be reused without a copy, and leaves one with no tokens.
    fn take(&mut self) -> Self {
        let past = Past::before_output(&self.request, &[], 0, Memory::Blank);
        std::mem::replace(self, Self::assemble(self.request.clone(), past, StillValid::default()))
    }

    /// Constrains the output from the next token on, beside any grammar in the settings. It replaces
    /// the constraint attached before. Clones and forks get their own copies.
    pub fn attach_constraint(&mut self, constraint: impl Constraint + 'static) {
        self.detach_constraint();
        self.grammars.attach(Box::new(constraint), self.history.output.len());
    }

    /// Removes the attached constraint. If completing it ended the sequence, that runs again.
    /// To remove a grammar in the settings, use [`set_params`](Self::set_params).
    pub fn detach_constraint(&mut self) {
        if self.grammars.detach() {
            self.run_on_if_no_grammar_is_complete();
        }
    }

    /// Lets a sequence run again if the grammar or constraint that ended it is gone.
    fn run_on_if_no_grammar_is_complete(&mut self) {
        if self.finish_reason == Some(FinishReason::Grammar)
            && !self.grammars.are_complete(self.so_far())
        {
            self.finish_reason = None;
            self.apply_length_limits();
        }
    }

    /// New settings, with the counts of the sequence's group in them. A member stays in its group, so the settings
    /// can only repeat those counts or leave them out.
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
}
