//! A drawn token, and what a sequence remembers of it.

use sampling_ops::backend::DrawKey;

use super::journal::Evidence;
use crate::rules::banned_strings::Search;
use crate::text::transcript::Extent;
use crate::{FinishReason, Logprobs};

/// A token that has been drawn or [given](crate::RowEdits::token), with all that follows from it.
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
    /// With `return_entropy`, the entropy of the distribution that `logprobs_mode` names, in nats.
    pub entropy: Option<f32>,
    /// With `return_sampling_mask`, the tokens that it was drawn among, ascending.
    pub sampling_mask: Option<Vec<u32>>,
    /// Set if the token would complete one of `banned_strings`. It is then not kept, and committing the sample drops
    /// this many earlier tokens too. None of their text has been sent. Cut the sequence's cache to all of its
    /// tokens but the last.
    ///
    /// If the length limits allow no more such draws, this is 0, and the sample ends the sequence.
    pub rewind: Option<usize>,
    pub(super) receipt: Receipt,
}

/// What it takes to commit a sample. The caller can change a sample's public fields, and not these.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Receipt {
    /// The noise that the token was drawn with.
    pub(super) key: DrawKey,
    /// The fingerprint of the history that it was drawn after.
    pub(super) fingerprint: u64,
    pub(super) token: u32,
    /// Whether the sampler chose the token. One that was chosen elsewhere may complete a banned string.
    pub(super) is_drawn: bool,
    pub(super) evidence: Evidence,
    /// The state of the text after it.
    pub(super) extent: Extent,
    /// The search for banned strings after it, if the request has any.
    pub(super) search: Option<Search>,
}
