//! The order in which the stages run.

use crate::plan::Step;
use crate::{SamplingParams, Stage};

impl SamplingParams {
    /// Whether the temperature is so low that only the likeliest token can be drawn.
    pub fn is_greedy(&self) -> bool {
        self.step(Stage::Temperature) == Some(Step::Greedy)
    }

    /// The stages that will run, in order. Greedy decoding shows as a final [`Stage::Temperature`].
    pub fn stages(&self) -> Vec<Stage> {
        let is_greedy = self.is_greedy();
        let mut stages = self.listed_stages().to_vec();
        stages.retain(|&stage| self.step(stage).is_some());
        if self.beams().is_some() {
            stages.retain(|stage| stage.is_penalty());
            return stages;
        }
        let temperature_at = stages.iter().position(|&stage| stage == Stage::Temperature);
        match temperature_at {
            Some(at) if self.temperature_last == Some(true) => stages[at..].rotate_left(1),
            // One token is left, which no later stage can remove.
            Some(at) if is_greedy => stages.truncate(at + 1),
            None if is_greedy => stages.push(Stage::Temperature),
            _ => {}
        }
        stages
    }

    pub(crate) fn listed_stages(&self) -> &[Stage] {
        self.order.as_deref().unwrap_or(Stage::DEFAULT_ORDER)
    }
}
