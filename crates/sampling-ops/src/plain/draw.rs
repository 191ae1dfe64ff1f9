//! The seeded draw.
//!
//! A draw is an exponential race on two levels. The block whose mass ÷ noise is highest wins the
//! first race, and the token of that block whose weight ÷ noise is highest wins the second. So a
//! row needs only a few hundred values of noise, which the host makes and uploads.

use candle_core::{D, DType, Device, Tensor};

use super::rows::{
    checked_matrix, first_argmax, ids_where, in_blocks, is_nan, survivors, times, weights, where_or,
};
use crate::device::{check_not_capturing, empty};
use crate::noise::{DrawKey, exponential};
use crate::{BLOCK, Error, Generator};

/// The id that stands in a result where there is no token. It is past every vocabulary.
pub const NO_TOKEN: u32 = u32::MAX;

/// What decides the noise of one draw. With the same three numbers, a draw gives the token that a
/// sampler would draw from the same row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrawSeed(DrawKey);

impl DrawSeed {
    /// Returns the noise of a request's first sample. `position` is the length of the prompt and the
    /// output so far, so raise it at each step.
    pub fn new(seed: u64, position: u32) -> Self {
        Self(DrawKey::new(seed, position))
    }

    /// Returns the noise of the request's sample number `stream`, which is independent of every
    /// other sample's.
    #[must_use]
    pub fn with_stream(mut self, stream: u32) -> Self {
        self.0.stream = stream;
        self
    }
}

/// Returns the key of each of `rows` rows. A single seed gives each row a stream of its own.
pub(crate) fn keys_of_rows(seeds: &[DrawSeed], rows: usize) -> Result<Vec<DrawKey>, Error> {
    if let [seed] = *seeds {
        let of_row = |row: u32| seed.with_stream(seed.0.stream.wrapping_add(row)).0;
        return Ok((0..rows as u32).map(of_row).collect());
    }
    if seeds.len() != rows {
        let expected = format!("[1] or [{rows}], to fit the logits");
        return Err(Error::shape("seeds", &[seeds.len()], expected));
    }
    Ok(seeds.iter().map(|seed| seed.0).collect())
}

/// Draws one token from the softmax of each row, as a u32 tensor without the logits' last dimension.
///
/// `seeds` has one seed for each row. With a single seed, row i draws from that seed's stream plus i.
/// A row with a NaN or with no survivor gives [`NO_TOKEN`].
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns, or if there is neither one seed nor one for each row. During a CUDA graph's capture it
/// fails with [`Error::Capturing`], because every replay would draw with the same noise.
pub fn draw(logits: &Tensor, seeds: &[DrawSeed]) -> Result<Tensor, Error> {
    let matrix = checked_matrix(logits)?;
    let keys = keys_of_rows(seeds, matrix.dim(0)?)?;
    let shape = &logits.dims()[..logits.rank() - 1];
    if keys.is_empty() {
        return Ok(empty(shape, DType::U32, logits.device())?);
    }
    check_not_capturing(logits.device())?;
    let matrix = matrix.to_dtype(DType::F32)?.contiguous()?;
    // On masks, a < b means "b and not a".
    let has_token = is_nan(&matrix)?.max_keepdim(1)?.lt(&survivors(&matrix)?.max_keepdim(1)?)?;
    // A row with no token races as zeros, so that no index is out of range on the device.
    let winners = race(&where_or(&has_token, &matrix, 0.0)?, &keys)?;
    Ok(ids_where(&has_token, &winners, NO_TOKEN)?.reshape(shape)?)
}

/// Returns the winner of each row's race, as an f32 column. Every row must have a survivor, and no NaN.
pub(crate) fn race(logits: &Tensor, keys: &[DrawKey]) -> candle_core::Result<Tensor> {
    let device = logits.device();
    let weights = in_blocks(&weights(logits)?)?;
    let (rows, blocks, _) = weights.dims3()?;

    let block_noise = noise(keys, DrawKey::block_noise, blocks, device)?;
    let block = first_argmax(&(weights.sum(D::Minus1)? / block_noise)?)?;

    // The blocks of all the rows are numbered in one run, so that one op selects every winning block.
    let first_blocks = Tensor::from_iter((0..rows).map(|row| (row * blocks) as u32), device)?;
    let winners = (first_blocks + block.squeeze(1)?.to_dtype(DType::U32)?)?;
    let token_weights = weights.reshape((rows * blocks, BLOCK))?.index_select(&winners, 0)?;
    let token_noise = noise(keys, DrawKey::token_noise, BLOCK, device)?;
    let place_in_block = first_argmax(&(token_weights / token_noise)?)?;
    times(&block, BLOCK as f32)? + place_in_block
}

/// Returns a `[keys, count]` matrix of exponential noise. `generator_of` picks the generator of one
/// of the two races from a key.
fn noise(
    keys: &[DrawKey],
    generator_of: fn(DrawKey) -> Generator,
    count: usize,
    device: &Device,
) -> candle_core::Result<Tensor> {
    let words_of = |&key: &DrawKey| {
        let generator = generator_of(key);
        (0..).flat_map(move |group| generator.four_words(group)).take(count)
    };
    let values = keys.iter().flat_map(words_of).map(|word| exponential(word) as f32);
    Tensor::from_vec(values.collect(), (keys.len(), count), device)
}
