//! What each of the three watermarks does to a draw. Their detectors are in [`watermark`](crate::watermark).

use std::sync::Arc;

use sampling_ops::backend::{Effect, GreenSet, KeyedNoise, Primitive, Tournament};
use sampling_params::{ContextScope, GreenList, KeyedGumbel, SamplingParams, WatermarkingConfig};

use super::needs::{EffectRule, Need, Setting, Switch, Upcoming};
use crate::history::History;

pub(super) const GREEN_LIST: Setting = Setting {
    name: "a green-list watermark (watermarking_config)",
    needs: &[Need::LastToken, Need::Primitive(Primitive::Favour)],
    switch: Switch::Effects(compile_green_list),
};

fn compile_green_list(params: &SamplingParams) -> Option<Box<dyn EffectRule>> {
    match &params.watermarking_config {
        Some(WatermarkingConfig::GreenList(config)) => Some(Box::new(config.clone())),
        _ => None,
    }
}

impl EffectRule for GreenList {
    fn add_effects(&self, draw: &Upcoming<'_>, effects: &mut Vec<Effect>) {
        let length = draw.history.len();
        // `context_width` is at least 1, so such a history has a last token.
        if length >= self.context_width {
            let green = GreenSet::after(self, draw.history.at(length - 1), draw.width);
            effects.push(Effect::Favour { green, bias: self.bias });
        }
    }
}

pub(super) const SYNTH_ID: Setting = Setting {
    name: "a SynthID watermark (watermarking_config)",
    needs: &[Need::LastToken, Need::Primitive(Primitive::Tournament)],
    switch: Switch::Effects(compile_synth_id),
};

fn compile_synth_id(params: &SamplingParams) -> Option<Box<dyn EffectRule>> {
    match &params.watermarking_config {
        Some(WatermarkingConfig::SynthId(config)) => {
            Some(Box::new(Arc::new(Tournament::new(config))))
        }
        _ => None,
    }
}

impl EffectRule for Arc<Tournament> {
    fn add_effects(&self, draw: &Upcoming<'_>, effects: &mut Vec<Effect>) {
        let output = &draw.history.output;
        if self.marks_after(output) {
            let context_hash = self.context_hash(output);
            effects.push(Effect::Tournament { tournament: self.clone(), context_hash });
        }
    }
}

pub(super) const KEYED_DRAW: Setting = Setting {
    name: "watermark_config",
    needs: &[Need::LastToken, Need::OwnDraw, Need::Primitive(Primitive::DrawKeyed)],
    switch: Switch::Effects(compile_keyed_draw),
};

fn compile_keyed_draw(params: &SamplingParams) -> Option<Box<dyn EffectRule>> {
    // A greedy request makes no draw that could carry the mark.
    let is_greedy =
        || params.is_greedy() && params.for_answer().is_none_or(|answer| answer.is_greedy());
    let config = params.keyed_gumbel().filter(|_| !is_greedy())?;
    Some(Box::new(config.clone()))
}

impl EffectRule for KeyedGumbel {
    fn add_effects(&self, draw: &Upcoming<'_>, effects: &mut Vec<Effect>) {
        let output = &draw.history.output;
        let Some(start) = output.len().checked_sub(self.context_width) else { return };
        let context = &output[start..];
        // The same context gives the same noise, and so would bring the same token again. A second attempt and a
        // context that has come before therefore get a plain draw.
        if !draw.needs_new_noise && !has_come_before(self, context, draw.history) {
            effects.push(Effect::DrawKeyed(KeyedNoise::new(self.key, context)));
        }
    }
}

/// Whether `context`, with which `history` ends, is also earlier in the part of it that `config` has searched.
fn has_come_before(config: &KeyedGumbel, context: &[u32], history: &History) -> bool {
    let in_scope = match config.deduplicate_contexts {
        ContextScope::None => 0,
        ContextScope::All => history.len(),
        _ => history.output.len(),
    };
    let most_contexts = config.deduplicate_contexts_max_history.unwrap_or(usize::MAX);
    let searched = in_scope.min(most_contexts.saturating_add(context.len()));
    history.with_latest(searched, |latest| {
        let earlier = &latest[..latest.len().saturating_sub(1)];
        // Comparing the first token by itself saves a call to compare the slices at nearly every place.
        earlier.windows(context.len()).any(|window| window[0] == context[0] && window == context)
    })
}
