//! One token to draw, as the engine describes it.

use candle_core::Tensor;
use sampling_params::plan::{Penalties, Step};

use super::effect::{Effect, Phase};
use super::outcome::RowFault;
use crate::noise::DrawKey;

/// What a batch of jobs is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Each job's token, and what it [wants](Wants) to know about it.
    Token,
    /// The logits that each job would draw from.
    Row,
}

/// How often a token is in the penalty window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TokenCount {
    /// The token, which is in the vocabulary.
    pub id: u32,
    /// How often the token occurs in the window, which is at least once.
    pub seen: u32,
    /// How many of the token's occurrences the frequency and presence penalties count.
    pub counted: u32,
    /// How many of the token's occurrences are in the newer half of the window. Only a penalty with
    /// a slope counts them.
    pub recent: u32,
}

impl TokenCount {
    /// Whether `penalties` applies to this token. A slope splits the penalties into two steps, one
    /// for the recent tokens and one for the others.
    pub(crate) fn is_penalised_by(&self, penalties: &Penalties) -> bool {
        penalties.only_recent.is_none_or(|is_recent| is_recent == (self.recent > 0))
    }
}

/// The tokens that some of a job's steps single out. Each list ascends, and is in the vocabulary.
#[derive(Debug, Default)]
pub struct TokenSets {
    /// The tokens of the source text, which the source penalty scales.
    pub source: Vec<u32>,
    /// The stop tokens, which the length decay raises.
    pub stops: Vec<u32>,
    /// The tokens that XTC must not remove.
    pub spared: Vec<u32>,
}

impl TokenSets {
    /// The sets of a job that singles out no token.
    pub const NONE: &Self = &Self { source: Vec::new(), stops: Vec::new(), spared: Vec::new() };
}

/// What a job does before its stages. Every id is in the vocabulary.
#[derive(Clone, Copy, Debug)]
pub enum Masks<'a> {
    /// This token's logit is 0, and no other token survives. `None` means that a mask forbids the
    /// forced token, so that nothing survives.
    Forced(Option<u32>),
    /// Masks and biases on the row's own logits.
    Edits {
        /// The only tokens that can be drawn, ascending.
        allowed: Option<&'a [u32]>,
        /// Bit `id % 32` of word `id / 32` allows token `id`. The words cover the vocabulary.
        bitmask: Option<&'a [u32]>,
        /// The plan's biases together with this step's, by ascending id. A ban is −∞.
        bias: &'a [(u32, f32)],
    },
}

/// Whether `bitmask` allows token `id`. Without a bitmask, every token is allowed.
///
/// # Panics
///
/// Panics if the bitmask has no bit for `id`.
#[inline]
pub fn is_allowed(bitmask: Option<&[u32]>, id: u32) -> bool {
    bitmask.is_none_or(|words| words[id as usize / 32] >> (id % 32) & 1 == 1)
}

/// What a job does after its stages: its selector, in its current state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// The job has no selector, and draws from the row that its stages leave.
    Plain,
    /// Mirostat's cut.
    Mirostat {
        /// The version of mirostat, which is 1 or 2.
        version: u8,
        /// The largest surprise, in bits.
        mu: f32,
        /// Whether the token's probability is taken after the cut.
        renormalize: bool,
    },
    /// Adaptive-p's reshaping around this probability.
    Adaptive(f32),
}

/// What a job wants to know about its token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wants<'a> {
    /// Whether the job wants its token's logprob in the model's own distribution.
    pub raw_logprob: bool,
    /// Whether the job wants its token's logprob after the masks and the steps that precede
    /// truncation.
    pub untruncated_logprob: bool,
    /// The listing that the job wants, which has the token's value and rank among other tokens'
    /// values.
    pub listing: Option<Listing<'a>>,
    /// The form of the row whose entropy the job wants.
    pub entropy: Option<View>,
    /// Whether the job wants the ids of the tokens that its token was drawn among.
    pub survivors: bool,
    /// Whether the job wants the row that its token was drawn from. Only the CPU kernel gives that beside a token.
    pub row: bool,
}

impl Wants<'_> {
    /// Whether the job wants anything besides its token.
    #[inline]
    pub fn is_any(&self) -> bool {
        self.raw_logprob
            || self.untruncated_logprob
            || self.listing.is_some()
            || self.entropy.is_some()
            || self.survivors
            || self.row
    }
}

/// Which values to list.
#[derive(Clone, Copy, Debug)]
pub struct Listing<'a> {
    /// The form of the row that the values come from.
    pub view: View,
    /// Whether the values are logprobs. Otherwise they are logits.
    pub is_normalized: bool,
    /// How many of the first ranks to list. It is at most the vocabulary size.
    pub top: usize,
    /// Further tokens to list, all of which are in the vocabulary.
    pub named: &'a [u32],
}

/// A form of a job's row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    /// The model's own logits, rescaled. A value of 1 turns either rescaling off, and a listing
    /// that is not normalised ignores both.
    Raw {
        /// The temperature that divides the logits.
        temperature: f32,
        /// The mass of the nucleus that is kept after the division.
        top_p: f32,
    },
    /// The row that the token was drawn from, or the row that reached a greedy choice.
    Processed,
}

impl View {
    /// The model's own logits, with no rescaling.
    pub const RAW: Self = Self::Raw { temperature: 1.0, top_p: 1.0 };
}

/// How a job weighs a drafted token against the distribution that it would draw from.
#[derive(Clone, Copy, Debug)]
pub enum Trial<'a> {
    /// The job finds the [standing](super::Standing) of its [given](Job::given) token.
    Standing,
    /// The job takes this drafted token with probability p / q, and otherwise draws from max(p − q,
    /// 0). Here p is the job's own distribution, and q is the draft's.
    ///
    /// The token can be past the vocabulary. The tensor holds q as one row that is at least as wide
    /// as the vocabulary. Without a tensor, all of q is on the drafted token.
    Rejection(u32, Option<&'a Tensor>),
    /// The job finds the [excess](super::Excess) over a draft, and takes its [given](Job::given) token.
    Excess(Weighted<'a>),
    /// The job draws in proportion to the [excess](super::Excess) over a draft, or from its own
    /// distribution if there is none.
    Residual(Weighted<'a>),
}

/// One position of a draft under block verification.
#[derive(Clone, Copy, Debug)]
pub struct Weighted<'a> {
    /// The drafted token, which can be past the vocabulary.
    pub token: u32,
    /// The draft's probabilities, as in [`Trial::Rejection`].
    pub probabilities: Option<&'a Tensor>,
    /// The weight of the drafted tokens before this one, from 0 to 1.
    pub weight: f64,
}

impl<'a> Trial<'a> {
    /// Returns the drafted token and its draft, unless the trial only finds a standing. Rejection sampling
    /// is the case of a weight of 1.
    pub(crate) fn weighted(self) -> Option<Weighted<'a>> {
        match self {
            Self::Standing => None,
            Self::Rejection(token, probabilities) => {
                Some(Weighted { token, probabilities, weight: 1.0 })
            }
            Self::Excess(weighted) | Self::Residual(weighted) => Some(weighted),
        }
    }

    /// How far the sum of a draft's probabilities may be from 1. The margin allows for
    /// probabilities that were rounded to bf16.
    pub(crate) const SUM_TOLERANCE: f32 = 0.02;
}

/// A closure that is given the survivors' ids in ascending order, and changes their logits.
type CustomChange<'a> = dyn Fn(&[u32], &mut [f32]) -> Result<(), RowFault> + Sync + 'a;

/// A stage of the caller's own.
pub struct CustomStage<'a> {
    /// How many of the job's steps come before this stage. A greedy choice always comes after it.
    pub place: usize,
    /// The closure that changes the survivors' logits.
    pub change: Box<CustomChange<'a>>,
}

/// Where a job's second row of logits is, such as that after the negative prompt of guidance.
#[derive(Clone, Copy, Debug)]
pub enum SecondRow<'a> {
    /// The second row is the row with this index in the call's logits.
    InBatch(usize),
    /// The second row is this tensor, which is at least as wide as the vocabulary and can be on any
    /// device.
    Separate(&'a Tensor),
}

/// One token to draw.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The row of the logits to read.
    pub row: usize,
    /// The further row that an effect at the start of the program reads.
    pub second_row: Option<SecondRow<'a>>,
    /// What the settings that are no stage do to this draw, in the order in which they run.
    pub effects: &'a [Effect],
    /// Whether NaN and the infinities are made finite before the masks, and for raw logprobs too.
    pub repairs: bool,
    /// Whether to take the row's log-softmax before the masks, as a beam does.
    pub starts_normalized: bool,
    /// The job's masks and biases at this position.
    pub masks: Masks<'a>,
    /// The built-in stages, which run in this order after the masks.
    pub steps: &'a [Step],
    /// The caller's own stages. Stages that share a place run in this order.
    pub custom: &'a [CustomStage<'a>],
    /// The penalty window's tokens, by ascending id.
    pub counts: &'a [TokenCount],
    /// The tokens that DRY penalises, by ascending id, each with the length of its repeat.
    pub repeats: &'a [(u32, u32)],
    /// The tokens that the job's steps single out.
    pub sets: &'a TokenSets,
    /// The factor by which the length decay has grown. It is 1 until the decay starts.
    pub growth: f32,
    /// How the token is chosen.
    pub choice: Choice,
    /// Where the noise comes from.
    pub key: DrawKey,
    /// A token in the vocabulary to report on, in place of drawing one. The token need not survive.
    pub given: Option<u32>,
    /// How the job weighs a drafted token, if it has one. [`Goal::Row`] ignores the trial.
    pub trial: Option<Trial<'a>>,
    /// What to find out besides the token.
    pub wants: Wants<'a>,
}

impl<'a> Job<'a> {
    /// A job with no masks, history or selector.
    pub fn plain(row: usize, steps: &'a [Step], key: DrawKey) -> Self {
        Self {
            row,
            second_row: None,
            effects: &[],
            repairs: false,
            starts_normalized: false,
            masks: Masks::Edits { allowed: None, bitmask: None, bias: &[] },
            steps,
            custom: &[],
            counts: &[],
            repeats: &[],
            sets: TokenSets::NONE,
            growth: 1.0,
            choice: Choice::Plain,
            key,
            given: None,
            trial: None,
            wants: Wants::default(),
        }
    }

    /// A job that draws nothing, and only reports on `token`.
    pub fn scoring(row: usize, token: u32, wants: Wants<'a>) -> Self {
        let plain = Self::plain(row, &[], DrawKey::new(0, 0));
        Self { masks: Masks::Forced(Some(token)), wants, ..plain }
    }

    /// Returns the job whose [row](Goal::Row) is this job's row as it reaches the masks. It returns
    /// `None` if no effect and no repair changes the model's own row before the masks. The caller
    /// then copies that row itself, and takes its log-softmax if the job `starts_normalized`.
    pub fn start(&self) -> Option<Self> {
        let effects = &self.effects[..self.count_effects_at_start()];
        let is_changed = !effects.is_empty() || self.repairs;
        if !is_changed {
            return None;
        }
        Some(Self {
            second_row: self.second_row,
            effects,
            repairs: self.repairs,
            starts_normalized: self.starts_normalized,
            ..Self::plain(self.row, &[], self.key)
        })
    }

    /// Returns the rest of this job, for other logits that hold the result of its
    /// [start](Self::start) at index `row`.
    #[must_use]
    pub fn after_start(&self, row: usize) -> Self {
        Self {
            row,
            second_row: None,
            effects: &self.effects[self.count_effects_at_start()..],
            repairs: false,
            starts_normalized: false,
            ..*self
        }
    }

    /// Counts the effects of [`Phase::Start`], which come first among the job's effects.
    fn count_effects_at_start(&self) -> usize {
        self.effects.iter().take_while(|effect| effect.phase() == Phase::Start).count()
    }

    #[inline]
    pub(crate) fn effects_in(&self, phase: Phase) -> impl Iterator<Item = &'a Effect> + use<'a> {
        self.effects.iter().filter(move |effect| effect.phase() == phase)
    }

    /// Returns the job's steps, without the greedy choice that may end them.
    #[inline]
    pub(crate) fn steps_before_greedy(&self) -> &'a [Step] {
        &self.steps[..self.steps.len() - usize::from(self.is_greedy())]
    }

    /// Counts the penalties with which the job's steps begin.
    pub(crate) fn leading_penalties(&self) -> usize {
        self.steps.iter().take_while(|step| step.is_penalty()).count()
    }

    /// Whether every token whose logit the job edits or reports is in the vocabulary, and its draft
    /// covers the vocabulary. A GPU kernel checks no bounds of its own, so it relies on this check.
    pub(crate) fn is_within(&self, vocab_size: usize) -> bool {
        let is_token = |id: u32| (id as usize) < vocab_size;
        // A set ascends, so its last id is its largest.
        let is_set_within = |ids: &[u32]| ids.last().copied().is_none_or(is_token);
        let named = self.wants.listing.map_or(&[][..], |listing| listing.named);
        self.bias().iter().all(|&(id, _)| is_token(id))
            && self.counts.iter().all(|count| is_token(count.id))
            && self.repeats.iter().all(|&(id, _)| is_token(id))
            && is_set_within(&self.sets.source)
            && is_set_within(&self.sets.stops)
            && named.iter().all(|&id| is_token(id))
            && self.given.is_none_or(is_token)
            && self.draft().is_none_or(|draft| draft.elem_count() >= vocab_size)
    }

    /// Returns the draft's probabilities, if the job weighs a token against them.
    pub(crate) fn draft(&self) -> Option<&'a Tensor> {
        self.trial?.weighted()?.probabilities
    }

    /// Returns the job's biases by ascending id. A job whose token is forced has none.
    pub(crate) fn bias(&self) -> &'a [(u32, f32)] {
        if let Masks::Edits { bias, .. } = self.masks { bias } else { &[] }
    }

    pub(crate) fn is_greedy(&self) -> bool {
        matches!(self.steps, [.., Step::Greedy])
    }

    /// Returns the distinct rows that `jobs` read, in ascending order, and the same jobs with their
    /// rows renumbered for a copy of just those rows.
    pub fn on_copied_rows(jobs: &[Self]) -> (Vec<usize>, Vec<Self>) {
        let mut rows = Vec::with_capacity(jobs.len());
        for job in jobs {
            rows.push(job.row);
            if let Some(SecondRow::InBatch(row)) = job.second_row {
                rows.push(row);
            }
        }
        rows.sort_unstable();
        rows.dedup();

        let place_in_copy = |row: usize| rows.partition_point(|&other| other < row);
        let mut moved = jobs.to_vec();
        for job in &mut moved {
            job.row = place_in_copy(job.row);
            if let Some(SecondRow::InBatch(row)) = &mut job.second_row {
                *row = place_in_copy(*row);
            }
        }
        (rows, moved)
    }
}
