//! What a back end answers.

use std::cmp::Ordering;
use std::num::NonZeroU32;

use candle_core::Tensor;

use super::effect::Primitive;
use super::split::Few;

/// A job's token, or why it has none.
pub type Outcome = Result<Drawn, RowFault>;

/// Why a row has no token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowFault {
    /// This is the first token whose logit is NaN.
    NaN(u32),
    /// Nothing survives the masks, or a stage of the caller's.
    NoToken,
    /// The GPU kernel met more survivors than it can sort for a cut, and the host may not take the job over.
    NeedsHost,
    /// The GPU kernel lacks this primitive, and the host may not take the job over.
    Declined(Primitive),
    /// A stage of the caller's failed, with this message.
    Custom(String),
    /// The draft's probabilities are not a distribution, but this.
    BadDraft(String),
}

impl RowFault {
    /// For probabilities with this sum, which is NaN if any of them is negative.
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
    /// From 1. Ties go to the lower id.
    pub rank: NonZeroU32,
    /// The probability of the ranks before it.
    pub share_before: f32,
}

/// A job's token, and what else it wanted. A number that it did not want means nothing.
#[derive(Clone, Debug, Default)]
pub struct Drawn {
    /// Its id.
    pub token: u32,
    /// The logarithm of the probability that the job's selector learns from. For a given token that
    /// did not survive, it means nothing.
    pub log_probability: f32,
    /// Its logprob in the model's own distribution.
    pub raw_logprob: f32,
    /// Its logprob before any truncation.
    pub untruncated_logprob: f32,
    /// In nats.
    pub entropy: f32,
    /// The tokens that it was drawn among, ascending.
    pub survivors: Option<Vec<u32>>,
    /// The answer to the job's listing.
    pub scores: Option<Scores>,
    /// The answer to a trial of the token's standing, unless it does not survive.
    pub standing: Option<Standing>,
    /// With the goal of a row, and in place of all else: f32 logits, with −∞ for removed tokens.
    pub row: Option<Tensor>,
}

/// The answer to a listing. A removed token's value is −∞.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// The value of the job's token.
    pub value: f32,
    /// How many tokens have at least that value.
    pub rank: u32,
    /// The first ranks that survive, in order.
    pub top: Vec<(u32, f32)>,
    /// The named tokens, in the order asked for.
    pub named: Vec<(u32, f32)>,
}

impl Scores {
    /// The finished scores, from ones that hold logits and whose first ranks are in any order.
    pub(crate) fn finish(mut self, normalizer: Normalizer) -> Self {
        self.top.sort_unstable_by(by_rank);
        let listed = self.top.iter_mut().chain(&mut self.named).map(|(_, logit)| logit);
        listed.chain([&mut self.value]).for_each(|logit| *logit = normalizer.apply(*logit + 0.0));
        self
    }
}

/// Orders tokens by logit, from the largest, and then by id.
pub fn by_rank(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    // Adding zero makes −0 equal to +0.
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// Turns logits into logprobs. The default leaves them as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Normalizer {
    pub(crate) max: f32,
    pub(crate) log_mass: f32,
}

impl Normalizer {
    /// For a row with this maximum and total weight. A row with no survivor is not weighed.
    pub(crate) fn new(max: f32, mass: impl FnOnce() -> f64) -> Self {
        match max {
            f32::NEG_INFINITY => Self::default(),
            _ => Self { max, log_mass: mass().ln() as f32 },
        }
    }

    #[inline(always)]
    pub(crate) fn apply(self, logit: f32) -> f32 {
        // Subtracting in two steps keeps the mass even beside a huge maximum.
        let value = logit - self.max - self.log_mass;
        // Unlike `max`, a comparison is one vector instruction.
        let floor = if logit == f32::NEG_INFINITY { logit } else { f32::MIN };
        if value > floor { value } else { floor }
    }
}

/// Where one of a submitted batch's tokens comes from.
#[derive(Clone, Copy, Debug)]
pub enum Token {
    /// The host has it already.
    Known(u32),
    /// The job with this index draws it. A job gives one token at most.
    OfJob(usize),
}

/// Jobs whose tokens are a tensor already. Dropping it is safe.
pub struct Submitted {
    /// A u32 for each [`Token`]. A job that fails gives token 0.
    pub tokens: Tensor,
    /// Waits for each job's outcome.
    pub wait: Box<dyn FnOnce() -> candle_core::Result<Few<Outcome>> + Send>,
}
