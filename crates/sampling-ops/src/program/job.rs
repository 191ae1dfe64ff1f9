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
    /// Its occurrences, at least 1.
    pub seen: u32,
    /// Those of them that the frequency and presence penalties count.
    pub counted: u32,
    /// With a slope, those in the newer half of the window.
    pub recent: u32,
}

impl TokenCount {
    pub(crate) fn is_penalised_by(&self, penalties: &Penalties) -> bool {
        penalties.only_recent.is_none_or(|is_recent| is_recent == (self.recent > 0))
    }
}

/// The tokens that some of a job's steps single out. Each list ascends, and is in the vocabulary.
#[derive(Debug, Default)]
pub struct TokenSets {
    /// For the source penalty.
    pub source: Vec<u32>,
    /// For the length decay.
    pub stops: Vec<u32>,
    /// For XTC.
    pub spared: Vec<u32>,
}

impl TokenSets {
    /// All empty.
    pub const NONE: &Self = &Self { source: Vec::new(), stops: Vec::new(), spared: Vec::new() };
}

/// What a job does before its stages. Every id is in the vocabulary.
#[derive(Clone, Copy, Debug)]
pub enum Masks<'a> {
    /// This token's logit is 0, and no other survives. `None` if a mask forbids it.
    Forced(Option<u32>),
    /// Masks and biases on the row's own logits.
    Edits {
        /// The only tokens that can be drawn, ascending.
        allowed: Option<&'a [u32]>,
        /// Bit `id % 32` of word `id / 32` allows a token. It covers the vocabulary.
        bitmask: Option<&'a [u32]>,
        /// The plan's biases together with this step's, by ascending id. A ban is −∞.
        bias: &'a [(u32, f32)],
    },
}

/// Whether `id` passes a bitmask that covers it, if there is one.
#[inline]
pub fn is_allowed(bitmask: Option<&[u32]>, id: u32) -> bool {
    bitmask.is_none_or(|words| words[id as usize / 32] >> (id % 32) & 1 == 1)
}

/// What a job does after its stages: its selector, in its current state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// Nothing but the draw.
    Plain,
    /// Mirostat's cut.
    Mirostat {
        /// 1 or 2.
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
    /// Its logprob in the model's own distribution.
    pub raw_logprob: bool,
    /// Its logprob after the masks and the steps that precede truncation.
    pub untruncated_logprob: bool,
    /// Its value and rank, among other tokens'.
    pub listing: Option<Listing<'a>>,
    /// The entropy of this form of the row.
    pub entropy: Option<View>,
    /// The tokens that it was drawn among.
    pub survivors: bool,
}

impl Wants<'_> {
    /// Whether it wants anything.
    #[inline]
    pub fn is_any(&self) -> bool {
        self.raw_logprob
            || self.untruncated_logprob
            || self.listing.is_some()
            || self.entropy.is_some()
            || self.survivors
    }
}

/// Which values to list.
#[derive(Clone, Copy, Debug)]
pub struct Listing<'a> {
    /// The row that they come from.
    pub view: View,
    /// Whether they are logprobs, and not logits.
    pub is_normalized: bool,
    /// How many ranks, at most the vocabulary size.
    pub top: usize,
    /// Further tokens, all in the vocabulary.
    pub named: &'a [u32],
}

/// A form of a job's row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    /// The model's own logits. Each rescaling is off at 1, and is off unless normalised.
    Raw {
        /// Divides them.
        temperature: f32,
        /// Then removes the tokens outside this nucleus.
        top_p: f32,
    },
    /// What the token was drawn from, or what reached a greedy choice.
    Processed,
}

impl View {
    /// The model's own logits, with no rescaling.
    pub const RAW: Self = Self::Raw { temperature: 1.0, top_p: 1.0 };
}

/// How a job weighs a drafted token against the distribution that it would draw from.
#[derive(Clone, Copy, Debug)]
pub enum Trial<'a> {
    /// It finds the [standing](super::Standing) of its given token.
    Standing,
    /// It takes this token with probability p / q, and otherwise draws from max(p − q, 0). The token
    /// can be past the vocabulary. q is `[at least the vocabulary]`; without it, all of q is on the token.
    Rejection(u32, Option<&'a Tensor>),
}

impl Trial<'_> {
    /// How far a draft's probabilities may be from adding up to 1. It allows for bf16.
    pub(crate) const SUM_TOLERANCE: f32 = 0.02;
}

/// Changes the logits of the survivors with these ids, which ascend.
type Change<'a> = dyn Fn(&[u32], &mut [f32]) -> Result<(), RowFault> + Sync + 'a;

/// A stage of the caller's own.
pub struct CustomStage<'a> {
    /// How many of the job's steps come before it. A greedy choice never does.
    pub place: usize,
    /// The stage.
    pub change: Box<Change<'a>>,
}

/// Where a job's second row of logits is, such as that after the negative prompt of guidance.
#[derive(Clone, Copy, Debug)]
pub enum SecondRow<'a> {
    /// It is this row of the call's logits.
    InBatch(usize),
    /// It is this tensor, which has one row of at least the vocabulary's width and can be on any device.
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
    /// Its masks at this step.
    pub masks: Masks<'a>,
    /// The stages that follow them.
    pub steps: &'a [Step],
    /// The caller's own stages. Those at one place run in this order.
    pub custom: &'a [CustomStage<'a>],
    /// The penalty window's tokens, by ascending id.
    pub counts: &'a [TokenCount],
    /// The tokens that DRY penalises, by ascending id, each with the length of its repeat.
    pub repeats: &'a [(u32, u32)],
    /// The tokens that its steps single out.
    pub sets: &'a TokenSets,
    /// How much the length decay has grown: 1 until it starts.
    pub growth: f32,
    /// How the token is chosen.
    pub choice: Choice,
    /// Where the noise comes from.
    pub key: DrawKey,
    /// A token in the vocabulary to report on, in place of drawing one. It need not survive.
    pub given: Option<u32>,
    /// The drafted token that it weighs, if any. The goal of a row ignores it.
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

    /// The job whose [row](Goal::Row) is this job's row as it reaches the masks. `None` if that is the model's own.
    pub fn start(&self) -> Option<Self> {
        let effects = &self.effects[..self.count_effects_at_start()];
        let is_changed = !effects.is_empty() || self.repairs || self.starts_normalized;
        is_changed.then(|| Self {
            second_row: self.second_row,
            effects,
            repairs: self.repairs,
            starts_normalized: self.starts_normalized,
            ..Self::plain(self.row, &[], self.key)
        })
    }

    /// The rest of this job, for a copy of its [start](Self::start) that is at `row` of other logits.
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

    fn count_effects_at_start(&self) -> usize {
        self.effects.iter().take_while(|effect| effect.phase() == Phase::Start).count()
    }

    #[inline]
    pub(crate) fn effects_in(&self, phase: Phase) -> impl Iterator<Item = &'a Effect> + use<'a> {
        self.effects.iter().filter(move |effect| effect.phase() == phase)
    }

    /// Its steps, without the greedy choice that may end them.
    #[inline]
    pub(crate) fn steps_before_greedy(&self) -> &'a [Step] {
        &self.steps[..self.steps.len() - usize::from(self.is_greedy())]
    }

    /// How many penalties its steps begin with.
    pub(crate) fn leading_penalties(&self) -> usize {
        self.steps.iter().take_while(|step| step.is_penalty()).count()
    }

    /// Whether all that it names is in the vocabulary. A GPU kernel checks no bounds of its own.
    pub(crate) fn is_within(&self, vocab_size: usize) -> bool {
        let named = self.wants.listing.iter().flat_map(|listing| listing.named).copied();
        let edited = (self.bias().iter().map(|edit| edit.0))
            .chain(self.counts.iter().map(|count| count.id))
            .chain(self.repeats.iter().map(|repeat| repeat.0));
        let sets =
            [&self.sets.source, &self.sets.stops].into_iter().filter_map(|ids| ids.last().copied());
        edited.chain(sets).chain(named).chain(self.given).all(|id| (id as usize) < vocab_size)
            && self.draft().is_none_or(|draft| draft.elem_count() >= vocab_size)
    }

    /// The probabilities of its draft, if it weighs a token against them.
    pub(crate) fn draft(&self) -> Option<&'a Tensor> {
        if let Some(Trial::Rejection(_, draft)) = self.trial { draft } else { None }
    }

    pub(crate) fn bias(&self) -> &'a [(u32, f32)] {
        if let Masks::Edits { bias, .. } = self.masks { bias } else { &[] }
    }

    pub(crate) fn is_greedy(&self) -> bool {
        matches!(self.steps, [.., Step::Greedy])
    }

    /// The distinct rows that `jobs` read, and the same jobs on a copy of just those rows.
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
