//! What a back end answers.

use std::cmp::Ordering;
use std::num::NonZeroU32;

use candle_core::Tensor;

use super::kept_row::KeptRow;
use super::split::Few;

/// A job's token, or why it has none.
pub type Outcome = Result<Drawn, RowFault>;

/// Why a row has no token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowFault {
    /// The row holds a NaN, and this is the first token that has one.
    NaN(u32),
    /// No token survives the masks, an effect or a stage of the caller's.
    NoToken,
    /// The GPU kernel cannot run the job, and the host may not take it over.
    NeedsHost,
    /// A stage of the caller's failed, with this message.
    Custom(String),
    /// The draft's probabilities are not a distribution. The message says what is wrong with them.
    BadDraft(String),
}

impl RowFault {
    /// Returns the fault of a draft whose probabilities add up to `sum`. A `sum` of NaN stands for
    /// a probability that is negative or NaN.
    pub(crate) fn bad_draft(sum: f32) -> Self {
        Self::BadDraft(if sum.is_nan() {
            "negative or NaN".into()
        } else {
            format!("adding up to {sum}")
        })
    }
}

/// Where a surviving token stands in the distribution that its job would draw from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Standing {
    /// The token's rank, counted from 1. Ties go to the lower id.
    pub rank: NonZeroU32,
    /// The total probability of the tokens that rank before this one.
    pub share_before: f32,
}

/// How a job's distribution p exceeds a draft's q, after drafted tokens with the weight w. A token's
/// excess is max(w · p − q, 0).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Excess {
    /// The sum of the excess over all the tokens.
    pub total: f64,
    /// The drafted token's p / q. It is `None` if the job cannot draw that token.
    pub ratio: Option<f64>,
}

impl Excess {
    /// Returns the excess with this total, where the drafted token has the probabilities `p` and `q`.
    pub(crate) fn new(total: f64, p: f64, q: f64) -> Self {
        Self { total, ratio: (p > 0.0).then(|| p / q) }
    }
}

/// A job's token, and what else the job wanted. A number that the job did not want means nothing.
#[derive(Clone, Debug, Default)]
pub struct Drawn {
    /// The token's id.
    pub token: u32,
    /// The logarithm of the probability that the job's selector learns from. It is not finite for a given
    /// token that the stages have removed.
    pub log_probability: f32,
    /// The token's logprob in the model's own distribution.
    pub raw_logprob: f32,
    /// The token's logprob before any truncation.
    pub untruncated_logprob: f32,
    /// The entropy of the view that the job asked for, in nats.
    pub entropy: f32,
    /// The ids of the tokens that the token was drawn among, in ascending order.
    pub survivors: Option<Vec<u32>>,
    /// The answer to the job's listing.
    pub scores: Option<Scores>,
    /// The token's standing, if the job's trial asked for it and the token survives.
    pub standing: Option<Standing>,
    /// The excess over a draft, if the job's trial asked for it.
    pub excess: Option<Excess>,
    /// The row that the job would draw from, as f32 logits with −∞ for removed tokens. Only
    /// [`Goal::Row`](super::Goal::Row) sets it, and the other fields then mean nothing.
    pub row: Option<Tensor>,
    /// The row that the token was drawn from, if the job [wanted](super::Wants::row) it.
    pub kept_row: Option<KeptRow>,
    /// Whether the sampler's caller chose the token. No back end sets this, as a job is also given the tokens of drafts.
    pub is_given: bool,
}

/// The answer to a listing. A removed token's value is −∞.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// The value of the job's token.
    pub value: f32,
    /// How many tokens have at least the value of the job's token.
    pub rank: u32,
    /// The ids and values of the first ranks that survive, in order of rank.
    pub top: Vec<(u32, f32)>,
    /// The ids and values of the named tokens, in the order in which they were asked for.
    pub named: Vec<(u32, f32)>,
}

impl Scores {
    /// Sorts the first ranks, and normalises every value. Until this call the values are logits,
    /// and the first ranks can be in any order.
    pub(crate) fn finish(mut self, normalizer: Normalizer) -> Self {
        self.top.sort_unstable_by(by_rank);
        // Adding zero turns −0 into +0.
        for (_, logit) in self.top.iter_mut().chain(&mut self.named) {
            *logit = normalizer.apply(*logit + 0.0);
        }
        self.value = normalizer.apply(self.value + 0.0);
        self
    }
}

/// Orders `(id, logit)` pairs by logit, from the largest, and then by id.
pub fn by_rank(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    let (a_id, a_logit) = *a;
    let (b_id, b_logit) = *b;
    // Adding zero makes −0 equal to +0.
    (b_logit + 0.0).total_cmp(&(a_logit + 0.0)).then(a_id.cmp(&b_id))
}

/// Turns logits into logprobs. The default leaves them as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Normalizer {
    /// The row's largest logit.
    pub(crate) max: f32,
    /// The logarithm of the sum of exp(logit − `max`) over the row.
    pub(crate) log_mass: f32,
}

impl Normalizer {
    /// Returns the normaliser of a row with this maximum and mass. `mass` is not called for a row
    /// that has no survivor.
    pub(crate) fn new(max: f32, mass: impl FnOnce() -> f64) -> Self {
        if max == f32::NEG_INFINITY {
            return Self::default();
        }
        Self { max, log_mass: mass().ln() as f32 }
    }

    /// Returns the logprob of a logit. A survivor's logprob is kept finite, so that only a removed
    /// token gets −∞.
    #[inline(always)]
    pub(crate) fn apply(self, logit: f32) -> f32 {
        // The subtraction takes two steps, because a huge maximum would swallow `log_mass` in a sum.
        let value = logit - self.max - self.log_mass;
        // Unlike `f32::max`, a comparison is one vector instruction.
        let floor = if logit == f32::NEG_INFINITY { logit } else { f32::MIN };
        if value > floor { value } else { floor }
    }
}

/// Where one of a submitted batch's tokens comes from.
#[derive(Clone, Copy, Debug)]
pub enum Token {
    /// The host already has the token, and this is its id.
    Known(u32),
    /// The job with this index draws the token. A job gives one token at most.
    OfJob(usize),
}

/// Jobs whose tokens are a tensor already, though the device may not have drawn them yet. It is
/// safe to drop this without waiting.
pub struct Submitted {
    /// A u32 for each [`Token`]. A job that fails gives token 0.
    pub tokens: Tensor,
    /// Waits for each job's outcome.
    pub wait: Box<dyn FnOnce() -> candle_core::Result<Few<Outcome>> + Send>,
}
