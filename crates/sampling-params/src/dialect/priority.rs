//! text-generation-webui's `sampler_priority`, in which only a sampler that is on has a say.

use crate::{SamplingParams, Stage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sampler {
    Repetition,
    Presence,
    Frequency,
    FixedTemperature,
    DynamicTemperature,
    Other(Stage),
}

impl Sampler {
    fn stage_if_on(self, params: &SamplingParams) -> Option<Stage> {
        let (values, is_dynamic) = (params.filled(), params.dynamic_temperature().is_some());
        let (stage, is_on) = match self {
            Self::Repetition => (Stage::Penalties, values.repetition_penalty != 1.0),
            Self::Presence => (Stage::Penalties, values.presence_penalty != 0.0),
            Self::Frequency => (Stage::Penalties, values.frequency_penalty != 0.0),
            Self::FixedTemperature => (Stage::Temperature, !is_dynamic),
            Self::DynamicTemperature => (Stage::Temperature, is_dynamic),
            Self::Other(stage) => (stage, true),
        };
        params.step(stage).filter(|_| is_on).map(|_| stage)
    }
}

/// The stages that are named trade places among themselves; the others stay where they are.
pub(super) fn reorder(order: &mut [Stage], priority: &[Sampler], params: &SamplingParams) {
    let mut named: Vec<Stage> = Vec::new();
    for stage in priority.iter().filter_map(|sampler| sampler.stage_if_on(params)) {
        named.extend(Some(stage).filter(|stage| !named.contains(stage)));
    }
    let places = order.iter_mut().filter(|stage| named.contains(stage));
    places.zip(&named).for_each(|(place, &stage)| *place = stage);
}
