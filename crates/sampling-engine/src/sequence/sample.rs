//! A drawn token, and what a sequence remembers of it.

use sampling_ops::backend::DrawKey;

use super::selector::Memory;
use crate::{FinishReason, Logprobs};

/// A drawn token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The token's id.
    pub token: u32,
    /// Set if the sequence ends with this token.
    pub finish_reason: Option<FinishReason>,
    /// Set if the request has `logprobs` or `logprob_token_ids`.
    pub logprobs: Option<Logprobs>,
    /// The text that becomes safe to send with this token, if the sampler has a vocabulary.
    /// The samples' texts add up to [`Sequence::text`](crate::Sequence::text).
    pub text: String,
    /// With `return_entropy`, that of the distribution that `logprobs_mode` names, in nats.
    pub entropy: Option<f32>,
    /// With `return_sampling_mask`, the tokens that it was drawn among, ascending.
    pub sampling_mask: Option<Vec<u32>>,
    /// Set if the token would complete one of `banned_strings`. It is then not kept, and committing the sample drops
    /// this many earlier tokens too. None of their text has been sent. Cut the sequence's cache to all of its
    /// tokens but the last.
    pub rewind: Option<usize>,
    pub(super) receipt: Receipt,
}

/// What only the logits could tell about a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Evidence {
    /// The selector's, after it.
    pub(super) memory: Memory,
    pub(super) raw_logprob: Option<f32>,
    /// Before truncation.
    pub(super) probability: Option<f32>,
}

/// The state after one output token, so that going back to it is only a cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Entry {
    pub(super) evidence: Evidence,
    /// How many bytes the output has.
    pub(super) byte_len: usize,
    /// How many of them have been given out as text.
    pub(super) released: usize,
    /// Where a stop string or a character could have started that is not yet whole. It is before what has been
    /// given out only if a length limit let that go, or if the stop strings have changed since.
    pub(super) open_from: usize,
    /// Of the whole history, up to this token.
    pub(super) fingerprint: u64,
}

/// The fingerprint of a history with one more token. It tells apart histories that no one has made to collide.
#[inline]
pub(super) fn fingerprint_after(before: u64, token: u32) -> u64 {
    (before.rotate_left(29) ^ u64::from(token)).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

pub(super) fn fingerprint_of_prompt(prompt: &[u32]) -> u64 {
    prompt.iter().copied().fold(prompt.len() as u64, fingerprint_after)
}

/// What a sample needs to be committed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Receipt {
    pub(super) key: DrawKey,
    pub(super) token: u32,
    pub(super) entry: Entry,
}
