//! The settings that depend on a sequence's history, or that need more of a call than a plain draw does.
//!
//! Each has a file here with its compiled form, its state, and a [`Setting`] that declares its [needs](Need) once.
//! Whatever has to know which settings go together asks those declarations, and names no setting itself.

pub(crate) mod banned_strings;
mod counts;
pub(crate) mod dry;
pub(crate) mod edits;
pub(crate) mod guidance;
pub(crate) mod masks;
pub(crate) mod needs;
pub(crate) mod others;
pub(crate) mod penalties;
pub(crate) mod reasoning;
pub(crate) mod selector;
pub(crate) mod stops;
mod timestamps;
mod watermarks;
mod words;

use std::fmt;

use sampling_ops::backend::Effect;

use needs::{Compiled, EffectRule, Need, Setting, Switch, Upcoming};

/// Every setting that has needs. If a request has several with one need, an error names the first of them here.
pub const SETTINGS: &[&Setting] = &[
    &penalties::SETTING,
    &dry::SETTING,
    &masks::NGRAMS,
    &masks::SOURCE_NGRAMS,
    &masks::LONGER_WORDS,
    &banned_strings::SETTING,
    &guidance::SETTING,
    &others::REPAIR,
    &timestamps::SETTING,
    &watermarks::GREEN_LIST,
    &watermarks::SYNTH_ID,
    &watermarks::KEYED_DRAW,
    &selector::SETTING,
    &others::XTC_COINS,
    &others::ENTROPY,
    &others::SAMPLING_MASK,
    &others::BEAMS,
    &others::GRAMMAR,
    &reasoning::CUT,
    &reasoning::ANSWER_SETTINGS,
    &others::CALLERS_CODE,
    &others::BATCH_PROCESSOR,
];

/// The [settings](SETTINGS) that one request has on.
#[derive(Default)]
pub(crate) struct SettingsInForce {
    settings: Vec<&'static Setting>,
    /// The compiled form of each of those that has effects.
    effect_rules: Vec<(&'static Setting, Box<dyn EffectRule>)>,
}

impl SettingsInForce {
    pub(crate) fn of(request: &Compiled<'_>) -> Self {
        let mut in_force = Self::default();
        for &setting in SETTINGS {
            match setting.switch {
                Switch::When(is_on) if is_on(request) => in_force.settings.push(setting),
                Switch::Effects(compile) => {
                    if let Some(rule) = compile(request.params) {
                        in_force.settings.push(setting);
                        in_force.effect_rules.push((setting, rule));
                    }
                }
                Switch::When(_) | Switch::Elsewhere => {}
            }
        }
        in_force
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &'static Setting> {
        self.settings.iter().copied()
    }

    #[inline]
    pub(crate) fn has_effects(&self) -> bool {
        !self.effect_rules.is_empty()
    }

    /// The effects of one draw, in the order in which they run.
    #[inline(never)]
    pub(crate) fn effects(&self, draw: &Upcoming<'_>) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (setting, rule) in &self.effect_rules {
            if draw.has_second_row || !setting.has(Need::SecondRow) {
                rule.add_effects(draw, &mut effects);
            }
        }
        effects.sort_by_key(Effect::phase);
        effects
    }
}

/// Shows only the names, because a watermark's compiled form holds its key.
impl fmt::Debug for SettingsInForce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|setting| setting.name)).finish()
    }
}
