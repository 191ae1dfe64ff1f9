//! Tensor idioms that the filters share. Here, logits are contiguous f32 of shape `[rows, vocab]`,
//! a *column* is `[rows, 1]`, and masks are u8.

use candle_core::{D, DType, Result, Tensor};
use sampling_params::range;

use crate::device::empty;
use crate::{BLOCK, Error};

/// Checks a caller's logits, and runs `filter` on them as an f32 matrix.
///
/// `filter` sees a NaN as a removed token, and it is put back afterwards. candle compiles its Metal
/// kernels with fast maths, under which a comparison or a clamp may do anything with a NaN.
pub(super) fn filter_rows(
    logits: &Tensor,
    filter: impl FnOnce(&Tensor) -> std::result::Result<Tensor, Error>,
) -> std::result::Result<Tensor, Error> {
    let (rows, vocab_size) = check_logits(logits)?;
    range::check_vocab_size(vocab_size)?;
    if rows == 0 {
        return Ok(empty(logits.shape(), DType::F32, logits.device())?);
    }
    let matrix = logits.detach().to_dtype(DType::F32)?.contiguous()?.reshape((rows, vocab_size))?;
    let is_nan = is_nan(&matrix)?;
    let filtered = filter(&is_nan.where_cond(&constant(f32::NEG_INFINITY, &matrix)?, &matrix)?)?;
    Ok(is_nan.where_cond(&matrix, &filtered)?.reshape(logits.shape())?)
}

/// The rows and columns of a caller's logits.
pub(super) fn check_logits(logits: &Tensor) -> std::result::Result<(usize, usize), Error> {
    Error::check_logits_dtype(logits.dtype())?;
    match *logits.dims() {
        [columns] => Ok((1, columns)),
        [rows, columns] => Ok((rows, columns)),
        _ => Err(Error::shape("logits", logits.dims(), "[vocab] or [rows, vocab]".to_owned())),
    }
}

/// Checks a tensor with a value for each token, and broadcasts it to the logits.
pub(super) fn per_token(
    name: &'static str,
    table: &Tensor,
    dtype: DType,
    logits: &Tensor,
) -> std::result::Result<Tensor, Error> {
    if table.dtype() != dtype {
        return Err(Error::DType { name, found: table.dtype(), expected: dtype.as_str() });
    }
    let (rows, vocab_size) = logits.dims2()?;
    let dims = table.dims();
    if dims != [vocab_size] && dims != [1, vocab_size] && dims != [rows, vocab_size] {
        let expected = format!("[{vocab_size}] or [{rows}, {vocab_size}], to fit the logits");
        return Err(Error::Shape { name, found: dims.to_vec(), expected });
    }
    Ok(table.broadcast_as(logits.shape())?)
}

/// `value` in the shape of `like`, without allocating that shape.
pub(crate) fn constant(value: f32, like: &Tensor) -> Result<Tensor> {
    Tensor::new(value, like.device())?.broadcast_as(like.shape())
}

/// `values` where `mask` is set, and `otherwise` elsewhere. The mask may be a column.
pub(crate) fn where_or(mask: &Tensor, values: &Tensor, otherwise: f32) -> Result<Tensor> {
    mask.broadcast_as(values.shape())?.where_cond(values, &constant(otherwise, values)?)
}

pub(crate) fn is_nan(logits: &Tensor) -> Result<Tensor> {
    is_nan_by(logits, |left, right| left.eq(right))
}

/// Under fast maths, a comparison with NaN may be always false or always true. A NaN shows either
/// way: it differs from itself, or it equals both 0 and 1.
fn is_nan_by(
    logits: &Tensor,
    equal: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let equals = |value: f32| equal(logits, &constant(value, logits)?);
    equal(logits, logits)?.le(&equals(0.0)?.minimum(&equals(1.0)?)?)
}

pub(super) fn is_finite(values: &Tensor) -> Result<Tensor> {
    values.abs()?.le(f32::MAX)
}

pub(crate) fn survivors(logits: &Tensor) -> Result<Tensor> {
    logits.gt(f32::NEG_INFINITY)
}

/// Removes the tokens outside `mask`.
pub(super) fn keep_only(logits: &Tensor, mask: &Tensor) -> Result<Tensor> {
    where_or(mask, logits, f32::NEG_INFINITY)
}

/// `filtered` in the rows where the column `is_on` is set, and `logits` in the others.
pub(crate) fn only_in_rows(is_on: &Tensor, filtered: &Tensor, logits: &Tensor) -> Result<Tensor> {
    is_on.broadcast_as(logits.shape())?.where_cond(filtered, logits)
}

/// Replaces the finite logits with `edited`, saturating so that they stay finite.
pub(crate) fn edit_finite(logits: &Tensor, edited: &Tensor) -> Result<Tensor> {
    is_finite(logits)?.where_cond(&edited.clamp(f32::MIN, f32::MAX)?, logits)
}

/// `left − right`, which is 0 and not NaN where both are the same infinity. `right` is broadcast.
pub(super) fn difference(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    where_or(&left.broadcast_ne(right)?, &left.broadcast_sub(right)?, 0.0)
}

/// logit − max, which is 0 at the maximum even when that is +∞, and −∞ for removed tokens.
pub(crate) fn below_max(logits: &Tensor) -> Result<Tensor> {
    difference(logits, &logits.max_keepdim(1)?.maximum(f32::MIN)?)
}

/// The least value of each row, as a column. On Metal, candle's own minimum starts from the largest finite
/// number, and so gives that for a row of +∞.
pub(super) fn row_minimum(values: &Tensor) -> Result<Tensor> {
    let has_lower = values.lt(f32::INFINITY)?.max_keepdim(1)?;
    where_or(&has_lower, &values.min_keepdim(1)?, f32::INFINITY)
}

/// The probabilities before they are normalised: 1 for the first rank.
pub(crate) fn weights(logits: &Tensor) -> Result<Tensor> {
    exp_of_depths(&below_max(logits)?)
}

/// The exponential of values up to 0. Fast maths defines none for −∞, so they stop where it is 0.
pub(super) fn exp_of_depths(depths: &Tensor) -> Result<Tensor> {
    depths.maximum(-200f32)?.exp()
}

/// The logarithm of values from 0 up. Fast maths defines none for 0, so that is done apart.
pub(super) fn log_from_zero(values: &Tensor) -> Result<Tensor> {
    where_or(&values.gt(0f32)?, &values.log()?, f32::NEG_INFINITY)
}

/// `0, 1, …` along the columns, as `[1, columns]` in f32, which holds every token id exactly.
pub(crate) fn column_indices(values: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, values.dim(1)? as u32, values.device())?.to_dtype(DType::F32)?.unsqueeze(0)
}

/// The first column where `mask` is set, or the number of columns, as an f32 column.
pub(crate) fn first_set(mask: &Tensor) -> Result<Tensor> {
    let indices = column_indices(mask)?.broadcast_as(mask.shape())?;
    where_or(mask, &indices, mask.dim(1)? as f32)?.min_keepdim(1)
}

/// candle's own `argmax` does not give ties to the lowest index on every device.
pub(crate) fn first_argmax(values: &Tensor) -> Result<Tensor> {
    first_set(&values.broadcast_eq(&values.max_keepdim(1)?)?)
}

/// A mask of the first rank.
pub(super) fn first_rank(logits: &Tensor) -> Result<Tensor> {
    column_indices(logits)?.broadcast_eq(&first_argmax(logits)?)
}

/// Each row as `[blocks, BLOCK]`, padded with zeros.
pub(crate) fn in_blocks(values: &Tensor) -> Result<Tensor> {
    let (rows, columns) = values.dims2()?;
    let blocks = columns.div_ceil(BLOCK);
    values.pad_with_zeros(1, 0, blocks * BLOCK - columns)?.reshape((rows, blocks, BLOCK))
}

/// Each row's sum as a column, taken in blocks so that small terms are not lost.
pub(super) fn blocked_sum(values: &Tensor) -> Result<Tensor> {
    in_blocks(values)?.sum(D::Minus1)?.sum_keepdim(1)
}

/// How much of each row of `mask` is set, as an f32 column.
pub(crate) fn count(mask: &Tensor) -> Result<Tensor> {
    blocked_sum(&mask.to_dtype(DType::F32)?)
}

/// Each value plus all those before it, added as a tree in log₂(columns) passes.
pub(crate) fn running_sums(values: &Tensor) -> Result<Tensor> {
    let columns = values.dim(1)?;
    let mut sums = values.clone();
    for shift in (0..usize::BITS).map(|bit| 1 << bit).take_while(|&shift| shift < columns) {
        sums = (&sums + sums.narrow(1, 0, columns - shift)?.pad_with_zeros(1, shift, 0)?)?;
    }
    Ok(sums)
}

/// The values times a constant.
pub(crate) fn times(values: &Tensor, factor: f32) -> Result<Tensor> {
    values.affine(factor.into(), 0.0)
}

/// `values / divisors`, for positive divisors of any size, which are broadcast.
///
/// Metal's fast division may multiply by the reciprocal, and that of a divisor above 2¹²⁶ is subnormal, so 0.
/// There both sides are quartered first, which changes no quotient.
#[doc(hidden)]
pub fn quotient(values: &Tensor, divisors: &Tensor) -> Result<Tensor> {
    let is_safe = divisors.le(f32::MIN_POSITIVE.recip())?;
    let scale = where_or(&is_safe, &constant(1.0, divisors)?, 0.25)?;
    values.broadcast_mul(&scale)?.broadcast_div(&(divisors * scale)?)
}

/// 1 − e⁻ˣ for x ≥ 0, accurate even where x is tiny.
pub(super) fn one_minus_exp_neg(x: &Tensor) -> Result<Tensor> {
    // Some GPUs' tanh overflows to NaN, long after it has reached 1.
    let tanh = (x.minimum(40f32)? * 0.5)?.tanh()?;
    (&tanh * 2.0)? / (tanh + 1.0)?
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn a_nan_is_found_whatever_a_comparison_with_it_gives() {
        let row = [0.0, -0.0, 1.0, f32::NAN, GONE, f32::INFINITY, 1e-42];
        let logits = tensor(&[row]);
        let nan = tensor(&[row.map(|z| f32::from(z.is_nan()))]).to_dtype(DType::U8).unwrap();
        let always_true = |left: &Tensor, right: &Tensor| left.eq(right)?.maximum(&nan);
        for found in [is_nan(&logits), is_nan_by(&logits, always_true)] {
            assert_eq!(found.unwrap().to_vec2::<u8>().unwrap(), [[0, 0, 0, 1, 0, 0, 0]]);
        }
    }
}
