//! The draw, in tensor ops.
//!
//! A draw is an exponential race on two levels. The block whose mass ÷ noise is highest wins the
//! first race, and the token of that block whose weight ÷ noise is highest wins the second. So a
//! row needs only a few hundred values of noise, which the host makes and uploads.

use candle_core::{D, DType, Device, Result, Tensor};

use super::effects;
use crate::filters::rows::{first_argmax, in_blocks, times, weights};
use crate::noise::{DrawKey, exponential};
use crate::program::{Job, Phase};
use crate::{BLOCK, Generator};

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
    race(logits, jobs)
}

/// Returns the winner of each row's race, as an f32 column.
fn race(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor> {
    let device = logits.device();
    let weights = in_blocks(&weights(logits)?)?;
    let (rows, blocks, _) = weights.dims3()?;

    let block_noise = noise(jobs, DrawKey::block_noise, blocks, device)?;
    let block = first_argmax(&(weights.sum(D::Minus1)? / block_noise)?)?;

    // The blocks of all the rows are numbered in one run, so that one op selects every winning block.
    let first_blocks = Tensor::from_iter((0..rows).map(|row| (row * blocks) as u32), device)?;
    let winners = (first_blocks + block.squeeze(1)?.to_dtype(DType::U32)?)?;
    let token_weights = weights.reshape((rows * blocks, BLOCK))?.index_select(&winners, 0)?;
    let token_noise = noise(jobs, DrawKey::token_noise, BLOCK, device)?;
    let place_in_block = first_argmax(&(token_weights / token_noise)?)?;
    times(&block, BLOCK as f32)? + place_in_block
}

/// Returns a `[jobs, count]` matrix of exponential noise. `generator_of` picks the generator of one
/// of the two races from a job's key.
fn noise(
    jobs: &[Job<'_>],
    generator_of: fn(DrawKey) -> Generator,
    count: usize,
    device: &Device,
) -> Result<Tensor> {
    let words_of = |job: &Job<'_>| {
        let generator = generator_of(job.key);
        (0..).flat_map(move |group| generator.four_words(group)).take(count)
    };
    let values = jobs.iter().flat_map(words_of).map(|word| exponential(word) as f32);
    Tensor::from_vec(values.collect(), (jobs.len(), count), device)
}
