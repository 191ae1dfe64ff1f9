//! The SynthID watermark, from Dathathri et al., ["Scalable watermarking for identifying large
//! language model outputs"](https://doi.org/10.1038/s41586-024-08025-4) (2024).

use std::fmt;

use candle_core::{DType, Device, Tensor};
use sampling_params::{SamplingParams, SynthId, range, require};

use super::rows::{
    blocked_sum, check_device, check_output_count, edit_finite, filter_rows, log_from_zero,
    only_in_rows,
};
use super::softmax::{Softmax, log_softmax};
use crate::Error;
use crate::device::upload;
use crate::noise::Tournament;

/// Each token's bit for each key, at the next position of each row, for [`synth_id`].
#[derive(Clone)]
pub struct SynthIdBits {
    /// For each key in turn, the bits as `[rows, vocab]` in u8.
    pub(crate) rounds: Vec<Tensor>,
    /// Whether each row is marked at this position.
    is_marked: Vec<bool>,
    vocab_size: usize,
}

impl SynthIdBits {
    /// The bits after each row's output so far, which does not include the prompt. A single output applies to every row.
    ///
    /// # Errors
    ///
    /// Fails if `config` is invalid, or if `vocab_size` is 0 or above 2²⁴.
    pub fn new(
        config: &SynthId,
        outputs: &[impl AsRef<[u32]>],
        vocab_size: usize,
        device: &Device,
    ) -> Result<Self, Error> {
        SamplingParams::builder().watermarking_config(config.clone()).build()?;
        range::check_vocab_size(vocab_size)?;
        let tournament = Tournament::new(config);
        let mut contexts = Vec::with_capacity(outputs.len());
        for output in outputs {
            let output = output.as_ref();
            contexts.push(
                tournament
                    .marks_after(output)
                    .then(|| (&tournament, tournament.context_hash(output))),
            );
        }
        Ok(Self::of_contexts(&contexts, vocab_size, device)?)
    }

    /// The bits of each row's tournament in the context with its hash. A row with no tournament is not marked.
    pub(crate) fn of_contexts(
        contexts: &[Option<(&Tournament, i64)>],
        vocab_size: usize,
        device: &Device,
    ) -> candle_core::Result<Self> {
        let most_keys =
            contexts.iter().flatten().map(|(tournament, _)| tournament.keys().len()).max();
        let mut rounds = Vec::new();
        for round in 0..most_keys.unwrap_or(0) {
            // A round in which every bit is 1 changes nothing, which suits the rows that have no key for it.
            let mut bits = vec![1u8; contexts.len() * vocab_size];
            for (row, context) in bits.chunks_mut(vocab_size).zip(contexts) {
                let Some((tournament, context_hash)) = *context else { continue };
                let Some(&key) = tournament.keys().get(round) else { continue };
                for (bit, id) in row.iter_mut().zip(0..) {
                    *bit = tournament.bit(Tournament::token_hash(context_hash, id), key) as u8;
                }
            }
            rounds.push(upload(bits, (contexts.len(), vocab_size), device)?);
        }
        Ok(Self { rounds, is_marked: contexts.iter().map(Option::is_some).collect(), vocab_size })
    }

    /// Checks that the bits fit the matrix `logits`.
    pub(crate) fn check(&self, logits: &Tensor) -> Result<(), Error> {
        check_output_count(self.is_marked.len(), logits)?;
        let columns = logits.dim(1)?;
        require!(
            self.vocab_size == columns,
            "the bits' vocab_size",
            self.vocab_size,
            "{columns}, to fit the logits"
        );
        self.rounds.iter().try_for_each(|round| check_device("bits", round, logits))
    }

    /// Whether a row of the logits that the bits were [checked](Self::check) against is marked.
    pub(crate) fn marks(&self, row: usize) -> bool {
        if let [only] = *self.is_marked { only } else { self.is_marked[row] }
    }
}

/// Shows no bits, because they would give the keys away.
impl fmt::Debug for SynthIdBits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SynthIdBits").field("keys", &self.rounds.len()).finish_non_exhaustive()
    }
}

/// For each key in turn, multiplies each token's p by its bit plus the sum of p over the tokens whose bit is 0.
/// The result is ln p. A survivor whose p reaches 0 stays one, with the lowest finite logit.
///
/// A row whose context came shortly before is left as it is.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `bits` is on another device, is for another vocabulary size, or has
/// neither one output nor one for each row.
pub fn synth_id(logits: &Tensor, bits: &SynthIdBits) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        bits.check(logits)?;
        let mut logprobs = log_softmax(logits)?;
        for round in &bits.rounds {
            let bits = round.broadcast_as(logits.shape())?.to_dtype(DType::F32)?;
            let probabilities = Softmax::of(&logprobs)?.probabilities()?;
            let losing_share = blocked_sum(&(probabilities * bits.affine(-1.0, 1.0)?)?)?;
            let log_factors = log_from_zero(&bits.broadcast_add(&losing_share)?)?;
            logprobs = edit_finite(&logprobs, &(&logprobs + log_factors)?)?;
        }
        let is_marked = bits.is_marked.iter().map(|&is_marked| u8::from(is_marked));
        let is_marked = Tensor::from_iter(is_marked, logits.device())?.unsqueeze(1)?;
        Ok(only_in_rows(&is_marked, &logprobs, logits)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn each_round_moves_probability_to_the_tokens_whose_bit_is_one() {
        let device = crate::test_device();
        let round = |bits: [u8; 4]| Tensor::new(&[bits], &device).unwrap();
        let bits = SynthIdBits {
            rounds: vec![round([1, 0, 0, 1]), round([1; 4])],
            is_marked: vec![true],
            vocab_size: 4,
        };
        // The tokens whose bit is 0 have half of the probability.
        assert_close(synth_id(&four_tokens(1), &bits), &[&[0.3f32, 0.2, 0.05, 0.45].map(f32::ln)]);
    }

    #[test]
    fn a_row_whose_context_came_before_is_left_as_it_is() {
        let outputs = [[1, 2, 3], [1, 2, 1]];
        let bits = SynthIdBits::new(&SynthId::new(2, [5, 6]), &outputs, 8, &crate::test_device());
        let rows = values(synth_id(&tensor(&[[1.0; 8]; 2]), &bits.unwrap()));
        approx::assert_relative_eq!(
            rows[0].iter().map(|z| z.exp()).sum::<f32>(),
            1.0,
            epsilon = 1e-5
        );
        assert_eq!(rows[1], [1.0; 8]);
    }
}
