//! Choosing the tokens of like jobs, in tensor ops.

use candle_core::{Result, Tensor};

use super::effects;
use crate::noise::DrawKey;
use crate::plain::draw::race;
use crate::plain::rows::first_argmax;
use crate::program::{Job, Phase};

/// Returns each row's token, as an f32 column. Every row must have a survivor, and no NaN.
pub(super) fn tokens(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor> {
    if jobs[0].given.is_some() {
        let given = jobs.iter().filter_map(|job| job.given.map(|token| token as f32));
        return Tensor::from_iter(given, logits.device())?.unsqueeze(1);
    }
    if jobs[0].effects_in(Phase::Draw).next().is_some() {
        // An effect that draws leaves each token's score in the row, and the highest score wins.
        return first_argmax(&effects::run(logits, None, jobs, Phase::Draw)?);
    }
    let keys: Vec<DrawKey> = jobs.iter().map(|job| job.key).collect();
    race(logits, &keys)
}
