//! The logprobs of chosen tokens.

use candle_core::{DType, Tensor};

use super::rows::{check_device, check_ids_dtype, checked_matrix, where_or};
use super::softmax::log_softmax;
use crate::Error;
use crate::device::empty;

/// Returns the log-softmax of each row at that row's `ids`, as an f32 tensor of their shape.
///
/// `ids` is u32 or i64. It has the shape of the logits without their last dimension, for one token of
/// each row, or with any other last dimension, for several. A removed token gets −∞, and so does an id
/// outside the vocabulary, such as [`NO_TOKEN`](super::NO_TOKEN). A token whose logit is NaN gets NaN,
/// and has no share in the other tokens' softmax.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns, or if `ids` has another dtype or shape, or is on another device.
pub fn logprobs(logits: &Tensor, ids: &Tensor) -> Result<Tensor, Error> {
    let matrix = checked_matrix(logits)?;
    let chosen = chosen_ids(logits, ids)?;
    if chosen.elem_count() == 0 {
        return Ok(empty(ids.shape(), DType::F32, logits.device())?);
    }
    let chosen = chosen.to_dtype(DType::F32)?;
    let is_token = chosen.ge(0f32)?.minimum(&chosen.lt(matrix.dim(1)? as f32)?)?;
    // An id outside the vocabulary is looked up as 0, so that no index is out of range on the device.
    let columns = where_or(&is_token, &chosen, 0.0)?.to_dtype(DType::U32)?;
    let gathered = log_softmax(&matrix)?.contiguous()?.gather(&columns, 1)?;
    Ok(where_or(&is_token, &gathered, f32::NEG_INFINITY)?.reshape(ids.shape())?)
}

/// Checks the ids that are chosen from `logits`, and returns a view of them as `[rows, count]`.
pub(crate) fn chosen_ids(logits: &Tensor, ids: &Tensor) -> Result<Tensor, Error> {
    check_ids_dtype(ids)?;
    check_device("ids", ids, logits)?;
    let refuse = |expected: String| Err(Error::shape("ids", ids.dims(), expected));
    match (logits.dims(), ids.dims()) {
        ([_], []) => Ok(ids.reshape((1, 1))?),
        ([_], [_]) => Ok(ids.unsqueeze(0)?),
        ([rows, _], [lists]) if lists == rows => Ok(ids.unsqueeze(1)?),
        ([rows, _], [lists, _]) if lists == rows => Ok(ids.clone()),
        ([rows, _], _) => refuse(format!("[{rows}] or [{rows}, count], to fit the logits")),
        _ => refuse("[] or [count], to fit the logits".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn each_row_gives_its_own_tokens_and_a_foreign_id_has_no_probability() {
        let ids = Tensor::new(&[[1i64, 4], [-1, 2]], &crate::test_device()).unwrap();
        assert_close(
            logprobs(&four_tokens(2), &ids),
            &[&[0.4f32.ln(), GONE], &[GONE, 0.1f32.ln()]],
        );
    }
}
