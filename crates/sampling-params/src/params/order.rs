//! The stages' names, and the order in which they run.

use std::fmt;
use std::str::FromStr;

use super::field::Field;
use super::plan::Step;
use crate::document::value::Value;
use crate::{ParamsError, SamplingParams, Stage, redact};

impl SamplingParams {
    /// Returns whether the temperature is so low that only the likeliest token can be drawn.
    pub fn is_greedy(&self) -> bool {
        self.step(Stage::Temperature) == Some(Step::Greedy)
    }

    /// Returns the stages that will run, in order. Greedy decoding shows as a final
    /// [`Stage::Temperature`].
    pub fn stages(&self) -> Vec<Stage> {
        let mut stages = self.full_order();
        stages.retain(|&stage| self.step(stage).is_some());
        if self.beams().is_some() {
            stages.retain(|stage| stage.is_penalty());
        } else if self.is_greedy() {
            // The greedy choice leaves one token, which no later stage can remove. It runs last if
            // the order has no place for it.
            stages.truncate(Stage::Temperature.place_in(&stages));
            stages.push(Stage::Temperature);
        }
        stages
    }

    /// Returns the stages that have a place in the order, whether or not they are on.
    pub(crate) fn full_order(&self) -> Vec<Stage> {
        let mut order = self.order.as_deref().unwrap_or(Stage::DEFAULT_ORDER).to_vec();
        if self.temperature_last == Some(true) {
            // The sort is stable, so the other stages keep their order.
            order.sort_by_key(|&stage| stage == Stage::Temperature);
        }
        order
    }
}

impl Stage {
    /// Returns whether the stage is a penalty. The penalties are the only stages that a beam search
    /// runs, and the only ones that stay on without `do_sample`.
    pub(crate) fn is_penalty(self) -> bool {
        matches!(self, Self::Penalties | Self::Dry)
    }

    /// Returns the index of this stage in `order`, or the length of `order` if it is left out.
    pub(super) fn place_in(self, order: &[Self]) -> usize {
        order.iter().take_while(|&&other| other != self).count()
    }

    /// Completes an engine's order with the stages that the engine lacks. Each missing stage goes
    /// right after the stage that it follows in the default order.
    pub(crate) fn completing(order: &[Self]) -> Vec<Self> {
        let mut order = order.to_vec();
        let mut after_previous = 0;
        for &stage in Self::DEFAULT_ORDER {
            if !order.contains(&stage) {
                order.insert(after_previous, stage);
            }
            after_previous = stage.place_in(&order) + 1;
        }
        order
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Stage {
    type Err = ParamsError;

    fn from_str(name: &str) -> Result<Self, ParamsError> {
        if let Some(&stage) = Self::DEFAULT_ORDER.iter().find(|stage| stage.name() == name) {
            return Ok(stage);
        }
        let names: Vec<&str> = Self::DEFAULT_ORDER.iter().map(|stage| stage.name()).collect();
        let expected = format!("one of {}", names.join(", "));
        Err(ParamsError::invalid(
            "a stage in order",
            format!("{:?}", redact::in_text(name)),
            expected,
        ))
    }
}

impl Field for Stage {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Text(text) => text.parse(),
            _ => Err(ParamsError::invalid(&format!("a stage in {name}"), value, "a name")),
        }
    }

    fn write(&self) -> Value {
        Value::Text(self.name().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::{self, *};

    #[test]
    fn a_stage_that_an_engine_lacks_follows_its_default_neighbour() {
        assert_eq!(Stage::completing(&[]), Stage::DEFAULT_ORDER);
        assert_eq!(
            Stage::completing(&[Xtc, Smoothing, Penalties])[..4],
            [Xtc, Smoothing, Penalties, Dry]
        );
    }
}
