//! The reordering of the stages by text-generation-webui's `sampler_priority`.
//!
//! That list is finer than the native order: it names the three penalties separately, and the fixed
//! and dynamic temperatures too. A stage takes the position of the first of its samplers that is on,
//! so the order can be worked out only after all the layers have been merged.

use crate::{SamplingParams, Stage};

/// A sampler that `sampler_priority` can name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PriorityEntry {
    Repetition,
    Presence,
    Frequency,
    FixedTemperature,
    DynamicTemperature,
    /// A sampler that is exactly one native stage.
    Other(Stage),
}

impl PriorityEntry {
    /// Returns the stage that this sampler is part of, or `None` if the sampler is off.
    fn stage_if_on(self, params: &SamplingParams) -> Option<Stage> {
        let values = params.filled();
        let is_dynamic = params.dynamic_temperature().is_some();
        let (stage, is_on) = match self {
            Self::Repetition => (Stage::Penalties, values.repetition_penalty != 1.0),
            Self::Presence => (Stage::Penalties, values.presence_penalty != 0.0),
            Self::Frequency => (Stage::Penalties, values.frequency_penalty != 0.0),
            Self::FixedTemperature => (Stage::Temperature, !is_dynamic),
            Self::DynamicTemperature => (Stage::Temperature, is_dynamic),
            Self::Other(stage) => (stage, true),
        };
        (is_on && params.step(stage).is_some()).then_some(stage)
    }
}

/// Rearranges `order` by `priority`. The stages that are named and on trade places among
/// themselves, and the others stay where they are.
///
/// The thinking and the answer share one order, so a stage that only the answer runs is placed by the
/// answer's values.
pub(super) fn reorder(order: &mut [Stage], priority: &[PriorityEntry], params: &SamplingParams) {
    let mut named: Vec<Stage> = Vec::new();
    let answer = params.for_answer();
    let stage_of = |sampler: &PriorityEntry| {
        sampler.stage_if_on(params).or_else(|| {
            sampler.stage_if_on(answer.as_ref()?).filter(|&stage| params.step(stage).is_none())
        })
    };
    for stage in priority.iter().filter_map(stage_of) {
        if !named.contains(&stage) {
            named.push(stage);
        }
    }
    let places = order.iter_mut().filter(|stage| named.contains(stage));
    for (place, &stage) in places.zip(&named) {
        *place = stage;
    }
}
