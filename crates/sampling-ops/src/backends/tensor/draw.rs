//! The two-level race in tensor ops. The host makes the noise: a few hundred values for each row.

use candle_core::{D, DType, Device, Result, Tensor};

use super::effects;
use crate::filters::rows::{first_argmax, in_blocks, times, weights};
use crate::noise::{DrawKey, exponential};
use crate::program::{Job, Phase};
use crate::{BLOCK, Generator};

/// Each row's token, as an f32 column. Every row has a survivor, and no NaN.
pub(super) fn tokens(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor> {
    let device = logits.device();
    if jobs[0].given.is_some() {
        let given = jobs.iter().filter_map(|job| job.given.map(|token| token as f32));
        return Tensor::from_iter(given, device)?.unsqueeze(1);
    }
    if jobs[0].effects_in(Phase::Draw).next().is_some() {
        return first_argmax(&effects::run(logits, None, jobs, Phase::Draw)?);
    }
    let weights = in_blocks(&weights(logits)?)?;
    let (rows, blocks, _) = weights.dims3()?;

    let block_noise = noise(jobs, DrawKey::block_noise, blocks, device)?;
    let block = first_argmax(&(weights.sum(D::Minus1)? / block_noise)?)?;

    let first_blocks = Tensor::from_iter((0..rows).map(|row| (row * blocks) as u32), device)?;
    let winners = (first_blocks + block.squeeze(1)?.to_dtype(DType::U32)?)?;
    let token_weights = weights.reshape((rows * blocks, BLOCK))?.index_select(&winners, 0)?;
    let token_noise = noise(jobs, DrawKey::token_noise, BLOCK, device)?;
    times(&block, BLOCK as f32)? + first_argmax(&(token_weights / token_noise)?)?
}

fn noise(
    jobs: &[Job<'_>],
    purpose: fn(DrawKey) -> Generator,
    count: usize,
    device: &Device,
) -> Result<Tensor> {
    let row = |job: &Job<'_>| {
        let generator = purpose(job.key);
        (0..).flat_map(move |group| generator.four_words(group)).take(count)
    };
    let values = jobs.iter().flat_map(row).map(|word| exponential(word) as f32);
    Tensor::from_vec(values.collect(), (jobs.len(), count), device)
}
