//! Penalties for tokens that have already appeared.

use candle_core::{DType, Device, Tensor};
use sampling_params::range;

use super::rows::{
    check_device, check_ids_dtype, checked_matrix, edit_finite, filter_rows, per_token, quotient,
    where_or,
};
use super::{PerRow, kind};
use crate::Error;
use crate::device::{empty, upload};

/// Counts how often each token is in each history, as a u32 tensor of shape `[rows, vocab_size]`.
/// Ids past the vocabulary are not counted.
///
/// # Errors
///
/// Fails if `vocab_size` is 0 or above 2²⁴.
pub fn token_counts(
    histories: &[impl AsRef<[u32]>],
    vocab_size: usize,
    device: &Device,
) -> Result<Tensor, Error> {
    range::check_vocab_size(vocab_size)?;
    let mut counts = vec![0u32; histories.len() * vocab_size];
    for (row, history) in counts.chunks_mut(vocab_size).zip(histories) {
        for &id in history.as_ref() {
            if let Some(count) = row.get_mut(id as usize) {
                *count += 1;
            }
        }
    }
    Ok(upload(counts, (histories.len(), vocab_size), device)?)
}

/// Counts how often each token is in each row of `ids`, as a u32 tensor of shape
/// `[rows, vocab_size]` on the same device.
///
/// `ids` is `[length]` or `[rows, length]`, of u32 or i64. Negative ids and ids past the vocabulary
/// are not counted, so either can pad the shorter rows. On a GPU, one thread counts each row's ids.
///
/// # Errors
///
/// Fails if `ids` is not a `[length]` or `[rows, length]` tensor of u32 or i64, or if `vocab_size`
/// is 0 or above 2²⁴.
pub fn count_padded_ids(ids: &Tensor, vocab_size: usize) -> Result<Tensor, Error> {
    range::check_vocab_size(vocab_size)?;
    let (rows, length) = shape_of_ids(ids)?;
    if rows == 0 {
        return Ok(empty((0, vocab_size), DType::U32, ids.device())?);
    }
    // The ids that do not count go to one extra column, which is dropped at the end.
    let mut counts = Tensor::zeros((rows, vocab_size + 1), DType::F32, ids.device())?;
    if length > 0 {
        let ids = ids.to_dtype(DType::F32)?.reshape((rows, length))?;
        let is_token = ids.ge(0f32)?.minimum(&ids.lt(vocab_size as f32)?)?;
        let columns = where_or(&is_token, &ids, vocab_size as f32)?.to_dtype(DType::U32)?;
        counts = counts.scatter_add(&columns, &ids.ones_like()?, 1)?;
    }
    Ok(counts.narrow(1, 0, vocab_size)?.to_dtype(DType::U32)?)
}

/// Applies [`repetition_penalty`] to the tokens in `ids`.
///
/// `ids` has one row for all rows of logits or one for each. Negative ids and ids past the
/// vocabulary are ignored, so either can pad the shorter rows.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `penalty` is on another device, or has neither one value nor one for
/// each row. `ids` must be a u32 or i64 tensor on the same device, of shape `[length]`,
/// `[1, length]` or `[rows, length]`.
pub fn repetition_penalty_from_ids(
    logits: &Tensor,
    ids: &Tensor,
    penalty: &PerRow<kind::RepetitionPenalty>,
) -> Result<Tensor, Error> {
    let matrix = checked_matrix(logits)?;
    check_ids(ids, &matrix)?;
    repetition_penalty(logits, &count_padded_ids(ids, matrix.dim(1)?)?, penalty)
}

/// Checks that `ids` has one list of ids for all rows of the matrix `logits`, or one for each, and
/// is on its device.
pub(crate) fn check_ids(ids: &Tensor, logits: &Tensor) -> Result<(), Error> {
    let (lists, _) = shape_of_ids(ids)?;
    let rows = logits.dim(0)?;
    if lists != 1 && lists != rows {
        let expected = format!("[length] or [{rows}, length], to fit the logits");
        return Err(Error::shape("ids", ids.dims(), expected));
    }
    check_device("ids", ids, logits)
}

/// Checks the dtype and the rank of `ids`, and returns how many lists it has, and their length.
fn shape_of_ids(ids: &Tensor) -> Result<(usize, usize), Error> {
    check_ids_dtype(ids)?;
    match *ids.dims() {
        [length] => Ok((1, length)),
        [lists, length] => Ok((lists, length)),
        _ => Err(Error::shape("ids", ids.dims(), "[length] or [rows, length]".to_owned())),
    }
}

/// Penalises each token whose count is not 0. A positive logit is divided by `penalty`, and any
/// other logit is multiplied by it.
///
/// The penalty is from Keskar et al., ["CTRL"](https://arxiv.org/abs/1909.05858) (2019), with the
/// rule for negative logits that transformers uses. `counts` has one row for all rows of logits or
/// one for each, and usually covers the prompt too.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `penalty` is on another device, or has neither one value nor one for
/// each row. `counts` must be a u32 tensor on the same device, of shape `[vocab]`, `[1, vocab]` or
/// `[rows, vocab]`.
pub fn repetition_penalty(
    logits: &Tensor,
    counts: &Tensor,
    penalty: &PerRow<kind::RepetitionPenalty>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let is_seen = per_token("counts", counts, DType::U32, logits)?.gt(0u32)?;
        let penalty = penalty.column(logits)?;
        let divided = quotient(logits, &penalty)?;
        let multiplied = logits.broadcast_mul(&penalty)?;
        let penalized = logits.gt(0f32)?.where_cond(&divided, &multiplied)?;
        Ok(edit_finite(logits, &is_seen.where_cond(&penalized, logits)?)?)
    })
}

/// Subtracts `frequency` · count + `presence` from the logit of each token whose count is not 0, as
/// OpenAI's API does.
///
/// `counts` has one row for all rows of logits or one for each, and usually covers the output only.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `frequency` or `presence` is on another device, or has neither one
/// value nor one for each row. `counts` must be a u32 tensor on the same device, of shape
/// `[vocab]`, `[1, vocab]` or `[rows, vocab]`.
pub fn frequency_presence_penalty(
    logits: &Tensor,
    counts: &Tensor,
    frequency: &PerRow<kind::FrequencyPenalty>,
    presence: &PerRow<kind::PresencePenalty>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let counts = per_token("counts", counts, DType::U32, logits)?.to_dtype(DType::F32)?;
        let penalty = counts
            .broadcast_mul(&frequency.column(logits)?)?
            .broadcast_add(&presence.column(logits)?)?;
        let penalty = where_or(&counts.gt(0f32)?, &penalty, 0.0)?;
        Ok(edit_finite(logits, &(logits - penalty)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    fn counts() -> Tensor {
        token_counts(&[[0, 0, 0, 1, 3, 99]], 4, &crate::test_device()).unwrap()
    }

    #[test]
    fn repetition_applies_once_and_by_sign() {
        let logits = tensor(&[[4.0, -4.0, 4.0, GONE]; 2]);
        let penalized = repetition_penalty(&logits, &counts(), &per_row(&[2.0, 1.0]));
        assert_eq!(values(penalized), [[2.0, -8.0, 4.0, GONE], [4.0, -4.0, 4.0, GONE]]);
    }

    #[test]
    fn padding_and_foreign_ids_are_skipped() {
        let ids =
            Tensor::new(&[[0i64, 0, -1, 4], [3, -100, 1 << 32, i64::MIN]], &crate::test_device())
                .unwrap();
        let counts = count_padded_ids(&ids, 4).unwrap();
        assert_eq!(counts.to_vec2::<u32>().unwrap(), [[2, 0, 0, 0], [0, 0, 0, 1]]);

        let penalize = |ids: &Tensor| {
            repetition_penalty_from_ids(&tensor(&[[4.0; 4]; 2]), ids, &per_row(&[2.0]))
        };
        assert_eq!(values(penalize(&ids)), [[2.0, 4.0, 4.0, 4.0], [4.0, 4.0, 4.0, 2.0]]);
        assert_eq!(values(penalize(&ids.narrow(1, 0, 0).unwrap())), [[4.0; 4]; 2]);
        let message = penalize(&ids.t().unwrap()).unwrap_err().to_string();
        assert!(message.starts_with("ids has shape [4, 2]"), "{message}");
    }

    #[test]
    fn frequency_grows_with_the_count_and_presence_does_not() {
        let logits = tensor(&[[4.0, -4.0, 4.0, GONE]; 2]);
        let penalized = frequency_presence_penalty(
            &logits,
            &counts(),
            &per_row(&[0.5, 0.0]),
            &per_row(&[0.0, 0.5]),
        );
        assert_eq!(values(penalized), [[2.5, -4.5, 4.0, GONE], [3.5, -4.5, 4.0, GONE]]);
    }
}
