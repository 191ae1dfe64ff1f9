//! The caller's own processors, stages and stoppers.

use std::sync::Arc;

use sampling_ops::backend::{CustomStage, RowFault};

use super::{RowError, Sequence};
use crate::callbacks::{Callback, contained};
use crate::{BoxError, Stage, Stopper};

pub(super) type RowProcessor =
    dyn Fn(&[u32], &[u32], &mut [f32]) -> Result<(), BoxError> + Send + Sync;
pub(super) type OwnStage = dyn Fn(Survivors<'_>) -> Result<(), BoxError> + Send + Sync;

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
        self.processors.push(Callback(Arc::new(processor)));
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
        self.stages.push((place, Callback(Arc::new(stage))));
    }

    /// Asks `stopper` about every new token, after the request's own stops. Clones share it.
    pub fn add_stopper(&mut self, stopper: impl Stopper + 'static) {
        self.stoppers.push(Callback(Arc::new(stopper)));
    }

    pub(crate) fn has_processors(&self) -> bool {
        !self.processors.is_empty()
    }

    /// `logits` is a copy that is dropped on failure, so nothing half-changed is seen again.
    pub(crate) fn process(&self, logits: &mut [f32]) -> Result<(), RowError> {
        let run =
            || self.processors.iter().try_for_each(|it| it.0(self.prompt(), self.output(), logits));
        contained(run).map_err(|message| RowError::Processor { message })
    }

    #[inline]
    pub(super) fn has_host_stages(&self) -> bool {
        !self.stages.is_empty() || self.request.mark.is_some() || self.request.timestamps.is_some()
    }

    /// Whisper's rules, its own stages and its watermark, for a row of this width. Nothing removes a forced token.
    #[inline(never)]
    pub(super) fn host_stages(&self, width: usize, is_forced: bool) -> Vec<CustomStage<'_>> {
        fn stage<'a>(
            place: usize,
            change: impl Fn(&[u32], &mut [f32]) + Sync + 'a,
        ) -> CustomStage<'a> {
            let change = move |ids: &[u32], logits: &mut [f32]| {
                change(ids, logits);
                Ok(())
            };
            CustomStage { place, change: Box::new(change) }
        }
        let (request, history) = (&self.request, &self.history);
        let timestamps = request.timestamps.filter(|_| !is_forced).map(|rules| {
            stage(request.plan.leading_penalties(), move |ids, logits| {
                rules.apply(&history.output, ids, logits)
            })
        });
        let mark = request.mark.as_ref().filter(|mark| !mark.is_keyed_draw());
        let mark = mark.map(|mark| {
            stage(usize::MAX, move |ids, logits| mark.reshape(history, width, ids, logits))
        });
        timestamps.into_iter().chain(self.custom_stages()).chain(mark).collect()
    }

    /// Its own stages, placed among the steps that are on now.
    fn custom_stages(&self) -> Vec<CustomStage<'_>> {
        let (plan, mut stages) = (&self.request.plan, Vec::from_iter(&self.stages));
        // The index in the order that it precedes, and its turn among the others there.
        let slot = |place: Place| match place {
            Place::First => (0, 0),
            Place::After(stage) => (plan.index_of(stage) + 1, 1),
            Place::Before(stage) => (plan.index_of(stage), 2),
            Place::Last => (usize::MAX, 3),
        };
        stages.sort_by_key(|(place, _)| slot(*place));
        let stages = stages.into_iter().map(|(place, Callback(stage))| {
            let change = move |ids: &[u32], logits: &mut [f32]| {
                contained(|| stage(Survivors { sequence: self, ids, logits }))
                    .map_err(RowFault::Custom)
            };
            CustomStage { place: plan.steps_before(slot(*place).0), change: Box::new(change) }
        });
        stages.collect()
    }
}
