//! Classifier-free guidance, from Sanchez et al., ["Stay on Topic with Classifier-Free
//! Guidance"](https://arxiv.org/abs/2306.17806) (2023).

use candle_core::{DType, Tensor};

use super::rows::{
    check_table, constant, edit_finite, filter_rows, is_nan, only_in_rows, survivors,
};
use super::softmax::log_softmax;
use super::{PerRow, kind};
use crate::Error;

/// Gives u + `scale` · (c − u), where c is the log-softmax of `logits` and u that of `unconditional`, the model's
/// logits after a negative prompt. Where c or u is −∞, a token gets c.
///
/// `unconditional` has one row for all or one for each. A NaN in either row leaves no logprob defined, and so makes
/// the whole row NaN.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `scale` is on another device, or has neither one value nor one for
/// each row. `unconditional` must be a tensor of f32, bf16 or f16 on the same device, of shape
/// `[vocab]`, `[1, vocab]` or `[rows, vocab]`.
pub fn guidance(
    logits: &Tensor,
    unconditional: &Tensor,
    scale: &PerRow<kind::GuidanceScale>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |rows| {
        check_unconditional(unconditional, rows)?;
        let unconditional = unconditional.detach().to_dtype(DType::F32)?;
        let unconditional = unconditional.broadcast_as(rows.shape())?.contiguous()?;
        let scale = scale.column(rows)?;

        let c = log_softmax(rows)?;
        let u = log_softmax(&unconditional)?;
        // With u = c, the formula gives c.
        let u = survivors(&u)?.where_cond(&u, &c)?;
        let guided = edit_finite(&c, &(&u + (&c - &u)?.broadcast_mul(&scale)?)?)?;

        // `rows` has −∞ in place of each NaN, so the NaNs are looked for in the caller's own logits.
        let own_nans = is_nan(&logits.to_dtype(DType::F32)?.reshape(rows.shape())?)?;
        let has_nan = own_nans.maximum(&is_nan(&unconditional)?)?.max_keepdim(1)?;
        let guided = only_in_rows(&has_nan, &constant(f32::NAN, rows)?, &guided)?;
        Ok(only_in_rows(&scale.ne(1f32)?, &guided, rows)?)
    })
}

/// Checks that `unconditional` can be the second row of each row of the matrix `logits`.
pub(crate) fn check_unconditional(unconditional: &Tensor, logits: &Tensor) -> Result<(), Error> {
    let found = unconditional.dtype();
    if Error::check_logits_dtype(found).is_err() {
        return Err(Error::DType { name: "unconditional", found, expected: "f32, bf16 or f16" });
    }
    check_table("unconditional", unconditional, found, logits)
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn logprobs_move_away_from_the_unconditional_ones_and_a_scale_of_one_is_off() {
        let logits = tensor(&[[3.0, 3.0, GONE]; 3]);
        let unconditional = tensor(&[[0.8f32, 0.2, 0.0].map(f32::ln)]);
        let rows = values(guidance(&logits, &unconditional, &per_row(&[2.0, 0.0, 1.0])));
        let expected = [[0.25 / 0.8, 0.25 / 0.2], [0.8, 0.2]];
        for (row, expected) in rows.iter().zip(expected) {
            approx::assert_relative_eq!(&row[..2], &expected.map(f32::ln)[..], epsilon = 1e-5);
            assert_eq!(row[2], GONE);
        }
        assert_eq!(rows[2], [3.0, 3.0, GONE]);
    }

    #[test]
    fn a_token_that_the_unconditional_row_removes_keeps_its_own_logprob() {
        let guided = guidance(&tensor(&[[1.0, 1.0]]), &tensor(&[[GONE, 7.0]]), &per_row(&[3.0]));
        assert_close(guided, &[&[0.5f32.ln(), 3.0 * 0.5f32.ln()]]);
    }

    #[test]
    fn a_nan_in_either_row_spoils_that_row_alone() {
        let logits = tensor(&[[f32::NAN, 1.0], [1.0, 1.0], [1.0, 1.0]]);
        let unconditional = tensor(&[[1.0, 1.0], [1.0, f32::NAN], [1.0, 1.0]]);
        let rows = values(guidance(&logits, &unconditional, &per_row(&[2.0])));
        let nans: Vec<usize> =
            rows.iter().map(|row| row.iter().filter(|z| z.is_nan()).count()).collect();
        assert_eq!(nans, [2, 2, 0]);
    }
}
