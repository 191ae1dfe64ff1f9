//! How a setting declares what it needs of a call, and what it does to a draw.

use sampling_ops::backend::{Effect, Primitive};
use sampling_params::SamplingParams;
use sampling_params::plan::Plan;

use crate::history::History;

/// Something that a plain draw can do without. A sequence has the needs of all its settings together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A draw depends on what the tokens before it are, and not only on how many they are. So the sequence cannot
    /// run ahead of the host.
    LastToken,
    /// A draw depends on more than the tokens before it: on their logits, or on code that is shown the sequence. So
    /// the positions of a draft cannot be verified at once.
    EachStep,
    /// A step can take earlier tokens back, or drop the whole sequence, so the sequence cannot have a draft.
    Rewinds,
    /// A draw reads a second row of logits: that after the negative prompt.
    SecondRow,
    /// The setting makes the draw itself, so a draft can only be matched against it.
    OwnDraw,
    /// The distribution at a position depends on a coin. Block verification looks at positions that are then drawn
    /// again with the same coin, which would bias them.
    Coins,
    /// Code of the caller's is shown the whole row, on the logits' device. So a sharded sampler gathers the row.
    WholeRow,
    /// The back end must run this primitive. The row leaves a back end that does not.
    Primitive(Primitive),
}

/// A setting, or a family of settings, with its needs.
pub struct Setting {
    /// The setting's name in errors and in the manual.
    pub name: &'static str,
    /// All that the setting needs.
    pub needs: &'static [Need],
    pub(super) switch: Switch,
}

impl Setting {
    /// Whether the setting has this need.
    pub fn has(&self, need: Need) -> bool {
        self.needs.contains(&need)
    }
}

/// What turns a [`Setting`] on.
pub(super) enum Switch {
    /// The setting is on for the requests of which this function is true. The plan or the masks do the setting's work.
    When(fn(&Compiled<'_>) -> bool),
    /// The setting is on if this function compiles a rule from the parameters. The rule's effects do the setting's work.
    Effects(fn(&SamplingParams) -> Option<Box<dyn EffectRule>>),
    /// The setting depends on more than the request, so `Sequence::settings` or `Sampler::setting_with` decides
    /// whether it is on.
    Elsewhere,
}

/// The facts about a request by which its settings know whether they are on.
pub(crate) struct Compiled<'a> {
    pub(crate) params: &'a SamplingParams,
    pub(crate) plan: &'a Plan,
    /// The plan for the answer, if that has other settings than the thinking.
    pub(crate) answer_plan: Option<&'a Plan>,
    /// Whether a bad word or a biased sequence has several tokens. For a text, only the vocabulary can tell.
    pub(crate) has_longer_words: bool,
}

impl Compiled<'_> {
    /// Each plan that the request's draws can have.
    pub(crate) fn plans(&self) -> impl Iterator<Item = &Plan> {
        [self.plan].into_iter().chain(self.answer_plan)
    }
}

/// The compiled form of a setting that has [effects](Effect).
pub(super) trait EffectRule: Send + Sync {
    /// Appends what the setting does to one draw, which can be nothing.
    fn add_effects(&self, draw: &Upcoming<'_>, effects: &mut Vec<Effect>);
}

/// The draw whose effects are being worked out.
pub(crate) struct Upcoming<'a> {
    /// The tokens before the draw. A rule that reads them has [`Need::LastToken`], so none of them is missing.
    pub(crate) history: &'a History,
    /// Whether an earlier draw at this position was discarded, so that this one must not repeat its noise.
    pub(crate) needs_new_noise: bool,
    /// The width of the model's logits, with their padding.
    pub(crate) width: usize,
    /// Whether a mask forces the draw's token.
    pub(crate) is_forced: bool,
    /// Whether the draw has a second row. A drafter's draws have none, and go without the settings that need one.
    pub(crate) has_second_row: bool,
}
