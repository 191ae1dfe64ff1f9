//! Whisper's rules for where timestamps stand in a transcript.

use sampling_ops::backend::{Effect, Primitive, TimestampIds};
use sampling_params::SamplingParams;

use super::needs::{EffectRule, Need, Setting, Switch, Upcoming};

pub(super) const SETTING: Setting = Setting {
    name: "return_timestamps",
    needs: &[
        Need::LastToken,
        Need::Primitive(Primitive::KeepRanges),
        Need::Primitive(Primitive::PreferFrom),
    ],
    switch: Switch::Effects(compile),
};

fn compile(params: &SamplingParams) -> Option<Box<dyn EffectRule>> {
    Some(Box::new(TimestampIds::of(params)?))
}

impl EffectRule for TimestampIds {
    fn add_effects(&self, draw: &Upcoming<'_>, effects: &mut Vec<Effect>) {
        // A forced token overrides the rules, which could otherwise leave the row empty.
        if !draw.is_forced {
            effects.push(Effect::KeepRanges(self.allowed_after(&draw.history.output)));
            effects.push(Effect::PreferFrom(self.first_timestamp()));
        }
    }
}
