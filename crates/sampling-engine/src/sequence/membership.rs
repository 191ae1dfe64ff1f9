//! What a sequence keeps because it is in a [`Group`](crate::Group).
//!
//! A group lends its sequences out, and the caller can then step, verify or truncate them. So this state is in the
//! sequence, where it follows every such change, and not in the group.

use std::sync::Arc;

use super::Sequence;
use crate::chunked::Chunked;
use crate::{Logprobs, RowError};

/// The part of a sequence that only a member of a group has.
#[derive(Clone, Debug, Default)]
pub(super) struct Membership {
    /// The logprobs of each output token that has any, paired with the token's place in the output. They are shared,
    /// because a beam is copied at every step.
    logprobs: Chunked<(usize, Arc<Logprobs>)>,
    /// Whether the group's other samples are yet to be forked from this sequence.
    awaits_forks: bool,
}

impl Membership {
    /// Keeps the logprobs of the token at `place` in the output.
    #[inline(never)]
    pub(super) fn push(&mut self, place: usize, logprobs: &Logprobs) {
        self.logprobs.push((place, Arc::new(logprobs.clone())));
    }

    /// Forgets the logprobs of all but the first `output_len` tokens.
    pub(super) fn truncate(&mut self, output_len: usize) {
        self.logprobs.truncate(self.count_before(output_len));
    }

    /// How many of the tokens before `place` have logprobs. The search starts at the end, which `place` is usually near.
    fn count_before(&self, place: usize) -> usize {
        self.logprobs.iter().rposition(|(own, _)| *own < place).map_or(0, |last| last + 1)
    }
}

impl Sequence {
    /// Makes the sequence keep the logprobs of its tokens from now on, and forgets any that it has kept before.
    pub(crate) fn join_group(&mut self) {
        self.membership = Some(Box::default());
    }

    /// Notes whether the other samples of the sequence's group are yet to be forked from it.
    pub(crate) fn set_awaits_forks(&mut self, awaits_forks: bool) {
        if let Some(membership) = &mut self.membership {
            membership.awaits_forks = awaits_forks;
        }
    }

    /// Fails if the sequence's next token decides what the rest of its group does, so that only a call that has the
    /// whole group can verify it.
    pub(crate) fn check_independent(&self) -> Result<(), RowError> {
        let awaits_forks = self.membership.as_ref().is_some_and(|own| own.awaits_forks);
        if awaits_forks || self.request.is_beam() { Err(RowError::NeedsGroup) } else { Ok(()) }
    }

    /// The logprobs that the sequence has kept of the output's tokens from `place` on, each paired with its place.
    pub(crate) fn kept_logprobs(
        &self,
        place: usize,
    ) -> impl ExactSizeIterator<Item = (usize, &Logprobs)> {
        static NONE: Chunked<(usize, Arc<Logprobs>)> = Chunked::new();
        let (kept, first) = match &self.membership {
            Some(membership) => (&membership.logprobs, membership.count_before(place)),
            None => (&NONE, 0),
        };
        (first..kept.len()).map(move |index| {
            let (place, logprobs) = kept.at(index);
            (*place, &**logprobs)
        })
    }
}
