//! The caller's own processors, stages and stoppers.

use std::sync::Arc;

use sampling_ops::backend::{CustomStage, RowFault};

use super::{RowError, Sequence};
use crate::callbacks::{Callback, contained};
use crate::{BoxError, FinishReason, Progress, Stage, Stopper};

/// Gets the prompt, the output, and the logits to change.
type RowProcessor = dyn Fn(&[u32], &[u32], &mut [f32]) -> Result<(), BoxError> + Send + Sync;
type OwnStage = dyn Fn(Survivors<'_>) -> Result<(), BoxError> + Send + Sync;

/// Where in a request's order a [stage of your own](Sequence::add_stage) runs.
///
/// The stage that is named need not be on. One that the request's `order` leaves out counts as last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// After the masks and the bias, and before every stage.
    First,
    /// Just before this stage.
    Before(Stage),
    /// Just after this stage.
    After(Stage),
    /// After every stage, and before mirostat, adaptive-p and the draw.
    Last,
}

/// The tokens that have reached a [stage of your own](Sequence::add_stage).
#[derive(Debug)]
#[non_exhaustive]
pub struct Survivors<'a> {
    /// The sequence that draws, for its tokens and its [noise](Sequence::generator).
    pub sequence: &'a Sequence,
    /// Their ids, ascending. There is at least one.
    pub ids: &'a [u32],
    /// Their logits, which are finite. Change them at will: −∞ removes a token.
    pub logits: &'a mut [f32],
}

/// The part of a sequence that holds the caller's code, each kind in the order added. Clones share that code.
#[derive(Clone, Debug, Default)]
pub(super) struct Hooks {
    processors: Vec<Callback<RowProcessor>>,
    stages: Vec<(Place, Callback<OwnStage>)>,
    stoppers: Vec<Callback<dyn Stopper>>,
}

impl Sequence {
    /// Runs `processor` at every step, with the prompt, the output and a copy of this row's logits.
    ///
    /// Processors run in the order added, on the calling thread, and before the masks and bias, so
    /// none can undo a ban. An error or a panic fails this row alone. Clones share them.
    ///
    /// ```
    /// # use sampling_engine::{Sampler, SamplingParams};
    /// let mut sequence = Sampler::new(4).sequence(&SamplingParams::default(), &[1])?;
    /// sequence.add_processor(|_prompt, output, logits| {
    ///     logits[2] += 0.1 * output.len() as f32;
    ///     Ok(())
    /// });
    /// # Ok::<(), sampling_engine::ParamsError>(())
    /// ```
    pub fn add_processor(
        &mut self,
        processor: impl Fn(&[u32], &[u32], &mut [f32]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) {
        self.hooks.processors.push(Callback(Arc::new(processor)));
    }

    /// Runs `stage` at this place in the order, on the tokens that have survived so far.
    ///
    /// It runs on the calling thread, and before a greedy choice wherever it is placed. The row is
    /// sampled by the CPU kernel, so one on a GPU is copied. An error, a panic, a NaN or the removal of
    /// every token fails this row alone. Stages at one place run in the order added. Clones share them.
    ///
    /// ```
    /// # use sampling_engine::candle_core::{Device, Tensor};
    /// # use sampling_engine::{Place, Sampler, SamplingParams, Stage};
    /// let sampler = Sampler::new(4);
    /// let mut sequence = sampler.sequence(&SamplingParams::builder().top_k(2).build()?, &[])?;
    /// sequence.add_stage(Place::After(Stage::TopK), |survivors| {
    ///     assert_eq!(survivors.ids, [1, 2]);
    ///     survivors.logits[0] = f32::NEG_INFINITY;
    ///     Ok(())
    /// });
    /// let logits = Tensor::new(&[0f32, 9., 1., 0.], &Device::Cpu)?;
    /// assert_eq!(sampler.step(&logits, [&mut sequence])?.remove(0)?.token, 2);
    /// # Ok::<(), sampling_engine::candle_core::Error>(())
    /// ```
    pub fn add_stage(
        &mut self,
        place: Place,
        stage: impl Fn(Survivors<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) {
        self.hooks.stages.push((place, Callback(Arc::new(stage))));
    }

    /// Asks `stopper` about every new token, after the request's own stops. Clones share it.
    pub fn add_stopper(&mut self, stopper: impl Stopper + 'static) {
        self.hooks.stoppers.push(Callback(Arc::new(stopper)));
    }

    #[inline]
    pub(crate) fn has_processors(&self) -> bool {
        self.hooks.has_processors()
    }

    /// Runs its processors on `logits`. That is a copy which is dropped on failure, so no half-changed row is used.
    pub(crate) fn process(&self, logits: &mut [f32]) -> Result<(), RowError> {
        for Callback(processor) in &self.hooks.processors {
            contained(|| processor(self.prompt(), self.output(), logits))
                .map_err(|message| RowError::Processor { message })?;
        }
        Ok(())
    }
}

impl Hooks {
    #[inline]
    pub(super) fn has_processors(&self) -> bool {
        !self.processors.is_empty()
    }

    #[inline]
    pub(super) fn has_stages(&self) -> bool {
        !self.stages.is_empty()
    }

    #[inline]
    pub(super) fn has_stoppers(&self) -> bool {
        !self.stoppers.is_empty()
    }

    /// The stages, placed among the steps that `sequence` has on now, and ready to be shown that sequence.
    #[inline(never)]
    pub(super) fn placed_stages<'a>(&'a self, sequence: &'a Sequence) -> Vec<CustomStage<'a>> {
        let plan = sequence.stages();
        // A place is the index in the order that it precedes, and then its turn among the other places there.
        let slot = |place: Place| match place {
            Place::First => (0, 0),
            Place::After(stage) => (plan.index_of(stage) + 1, 1),
            Place::Before(stage) => (plan.index_of(stage), 2),
            Place::Last => (usize::MAX, 3),
        };
        let mut stages = Vec::from_iter(&self.stages);
        stages.sort_by_key(|(place, _)| slot(*place));

        let mut placed = Vec::with_capacity(stages.len());
        for (place, Callback(stage)) in stages {
            let change = move |ids: &[u32], logits: &mut [f32]| {
                contained(|| stage(Survivors { sequence, ids, logits })).map_err(RowFault::Custom)
            };
            let (index, _) = slot(*place);
            placed.push(CustomStage { place: plan.steps_before(index), change: Box::new(change) });
        }
        placed
    }

    /// Whether any stopper reads the tokens' probabilities. One that panics here is reported by
    /// [`ask_stoppers`](Self::ask_stoppers).
    pub(super) fn stoppers_read_probabilities(&self) -> bool {
        self.stoppers
            .iter()
            .any(|Callback(stopper)| contained(|| Ok(stopper.reads_probabilities())) == Ok(true))
    }

    /// The reason of the first stopper that ends the sequence with its new token.
    #[inline]
    pub(super) fn ask_stoppers(
        &self,
        progress: &Progress<'_>,
    ) -> Result<Option<FinishReason>, RowError> {
        for Callback(stopper) in &self.stoppers {
            let ask = || {
                // Making the job asked this too, but could not fail the row for a panic in it.
                stopper.reads_probabilities();
                Ok(stopper.check(progress))
            };
            if let Some(reason) = contained(ask).map_err(|message| RowError::Stopper { message })? {
                return Ok(Some(reason));
            }
        }
        Ok(None)
    }
}
