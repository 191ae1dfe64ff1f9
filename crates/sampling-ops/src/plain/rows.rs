//! The tensor idioms that the filters share.
//!
//! Inside a filter, logits are a contiguous f32 matrix of shape `[rows, vocab]`. A *column* is a
//! tensor of shape `[rows, 1]`, with one value for each row. A *mask* is a u8 tensor of zeros and
//! ones, so `minimum` is its logical and, and `maximum` its logical or.
//!
//! candle compiles its Metal kernels with *fast maths*, which leaves many results undefined for
//! NaN, infinities and subnormal numbers. Several helpers here exist to stay clear of those cases.

use candle_core::{D, DType, Device, Result, Tensor};
use sampling_params::range;

use crate::device::empty;
use crate::{BLOCK, Error};

/// Checks a caller's logits, runs `filter` on them as an f32 matrix, and restores their shape.
///
/// `filter` sees each NaN as a removed token, and the NaN is put back afterwards. That is needed
/// because, under fast maths, a comparison or a clamp may do anything with a NaN.
pub(super) fn filter_rows(
    logits: &Tensor,
    filter: impl FnOnce(&Tensor) -> std::result::Result<Tensor, Error>,
) -> std::result::Result<Tensor, Error> {
    let matrix = checked_matrix(logits)?;
    if matrix.dim(0)? == 0 {
        return Ok(empty(logits.shape(), DType::F32, logits.device())?);
    }
    let matrix = matrix.to_dtype(DType::F32)?.contiguous()?;
    let is_nan = is_nan(&matrix)?;
    let filtered = filter(&remove(&matrix, &is_nan)?)?;
    Ok(is_nan.where_cond(&matrix, &filtered)?.reshape(logits.shape())?)
}

/// Checks a caller's logits, and returns a view of them as `[rows, vocab]`, in their own dtype.
pub(crate) fn checked_matrix(logits: &Tensor) -> std::result::Result<Tensor, Error> {
    let (_, vocab_size) = check_logits(logits)?;
    range::check_vocab_size(vocab_size)?;
    let logits = logits.detach();
    Ok(if logits.rank() == 1 { logits.unsqueeze(0)? } else { logits })
}

/// Refuses a tensor of token ids that is neither u32 nor i64.
pub(super) fn check_ids_dtype(ids: &Tensor) -> std::result::Result<(), Error> {
    match ids.dtype() {
        DType::U32 | DType::I64 => Ok(()),
        found => Err(Error::DType { name: "ids", found, expected: "u32 or i64" }),
    }
}

/// Checks that the argument `name` is on the device of `logits`.
pub(crate) fn check_device(
    name: &'static str,
    argument: &Tensor,
    logits: &Tensor,
) -> std::result::Result<(), Error> {
    if argument.device().same_device(logits.device()) {
        return Ok(());
    }
    let lhs = logits.device().location();
    let rhs = argument.device().location();
    Err(candle_core::Error::DeviceMismatchBinaryOp { lhs, rhs, op: name }.into())
}

/// Checks the dtype and shape of a caller's logits, and returns their numbers of rows and columns.
pub(super) fn check_logits(logits: &Tensor) -> std::result::Result<(usize, usize), Error> {
    Error::check_logits_dtype(logits.dtype())?;
    match *logits.dims() {
        [columns] => Ok((1, columns)),
        [rows, columns] => Ok((rows, columns)),
        _ => Err(Error::shape("logits", logits.dims(), "[vocab] or [rows, vocab]".to_owned())),
    }
}

/// Checks that a table that was made from this many `outputs` has one for all the rows of `logits`, or one for each.
pub(crate) fn check_output_count(
    outputs: usize,
    logits: &Tensor,
) -> std::result::Result<(), Error> {
    let rows = logits.dim(0)?;
    let fits = outputs == 1 || outputs == rows;
    sampling_params::require!(
        fits,
        "the number of outputs",
        outputs,
        "1, or one for each of the {rows} row(s)"
    );
    Ok(())
}

/// [Checks](check_table) a table that has a value for each token, and broadcasts it to the shape of
/// `logits`.
pub(super) fn per_token(
    name: &'static str,
    table: &Tensor,
    dtype: DType,
    logits: &Tensor,
) -> std::result::Result<Tensor, Error> {
    check_table(name, table, dtype, logits)?;
    Ok(table.broadcast_as(logits.shape())?)
}

/// Checks that a table has `dtype`, a value for each token of the matrix `logits`, and either one
/// row or one for each row. Errors call the table `name`.
pub(crate) fn check_table(
    name: &'static str,
    table: &Tensor,
    dtype: DType,
    logits: &Tensor,
) -> std::result::Result<(), Error> {
    if table.dtype() != dtype {
        return Err(Error::DType { name, found: table.dtype(), expected: dtype.as_str() });
    }
    let (rows, vocab_size) = logits.dims2()?;
    let dims = table.dims();
    if dims != [vocab_size] && dims != [1, vocab_size] && dims != [rows, vocab_size] {
        let expected = format!("[{vocab_size}] or [{rows}, {vocab_size}], to fit the logits");
        return Err(Error::Shape { name, found: dims.to_vec(), expected });
    }
    check_device(name, table, logits)
}

/// Returns `value` in the shape of `like`, as a broadcast that does not allocate that shape.
pub(crate) fn constant(value: f32, like: &Tensor) -> Result<Tensor> {
    Tensor::new(value, like.device())?.broadcast_as(like.shape())
}

/// Returns `values` where `mask` is set, and `otherwise` elsewhere. The mask may be a column.
pub(crate) fn where_or(mask: &Tensor, values: &Tensor, otherwise: f32) -> Result<Tensor> {
    mask.broadcast_as(values.shape())?.where_cond(values, &constant(otherwise, values)?)
}

/// Returns the f32 `ids` as u32 where `mask` is set, and `otherwise` elsewhere.
pub(super) fn ids_where(mask: &Tensor, ids: &Tensor, otherwise: u32) -> Result<Tensor> {
    let otherwise = Tensor::new(otherwise, ids.device())?.broadcast_as(ids.shape())?;
    mask.where_cond(&ids.to_dtype(DType::U32)?, &otherwise)
}

/// Returns a mask of the NaNs, which is right even under fast maths.
pub(crate) fn is_nan(logits: &Tensor) -> Result<Tensor> {
    if logits.device().is_metal() {
        is_nan_by(logits, |left, right| left.eq(right))
    } else {
        logits.ne(logits)
    }
}

/// Finds the NaNs with the comparison `equal`, which a test can replace.
///
/// Under fast maths, a comparison with NaN may be always false or always true. A NaN shows either
/// way: it differs from itself, or it equals both 0 and 1.
fn is_nan_by(
    logits: &Tensor,
    equal: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let equals = |value: f32| equal(logits, &constant(value, logits)?);
    let equals_itself = equal(logits, logits)?;
    let equals_zero_and_one = equals(0.0)?.minimum(&equals(1.0)?)?;
    // On masks, a ≤ b means "not a, or b".
    equals_itself.le(&equals_zero_and_one)
}

/// Returns a mask of the values that are not infinite.
pub(super) fn is_finite(values: &Tensor) -> Result<Tensor> {
    values.abs()?.le(f32::MAX)
}

/// Returns a mask of the tokens that have not been removed.
pub(crate) fn survivors(logits: &Tensor) -> Result<Tensor> {
    logits.gt(f32::NEG_INFINITY)
}

/// Removes the tokens inside `mask`.
pub(super) fn remove(logits: &Tensor, mask: &Tensor) -> Result<Tensor> {
    mask.where_cond(&constant(f32::NEG_INFINITY, logits)?, logits)
}

/// Removes the tokens outside `mask`.
pub(super) fn keep_only(logits: &Tensor, mask: &Tensor) -> Result<Tensor> {
    where_or(mask, logits, f32::NEG_INFINITY)
}

/// Returns `filtered` in the rows where the column `is_on` is set, and `logits` in the other rows.
pub(crate) fn only_in_rows(is_on: &Tensor, filtered: &Tensor, logits: &Tensor) -> Result<Tensor> {
    is_on.broadcast_as(logits.shape())?.where_cond(filtered, logits)
}

/// Replaces the finite logits with `edited`, clamped so that they stay finite. Infinite logits are
/// left as they are, so an edit never removes a token or brings one back.
pub(crate) fn edit_finite(logits: &Tensor, edited: &Tensor) -> Result<Tensor> {
    is_finite(logits)?.where_cond(&edited.clamp(f32::MIN, f32::MAX)?, logits)
}

/// Returns `left − right`, with 0 and not NaN where both are the same infinity. `right` is
/// broadcast.
pub(super) fn difference(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    where_or(&left.broadcast_ne(right)?, &left.broadcast_sub(right)?, 0.0)
}

/// Returns each token's *depth*, which is its logit less the row's maximum.
///
/// The depth is 0 at the maximum, even when that is +∞. It is −∞ for a removed token, even in a row
/// with no survivor.
pub(crate) fn below_max(logits: &Tensor) -> Result<Tensor> {
    difference(logits, &logits.max_keepdim(1)?.maximum(f32::MIN)?)
}

/// Returns the least value of each row, as a column.
///
/// On Metal, candle's own minimum starts from the largest finite number, and so gives that number
/// for a row of +∞. This function gives +∞.
pub(super) fn row_minimum(values: &Tensor) -> Result<Tensor> {
    let has_lower = values.lt(f32::INFINITY)?.max_keepdim(1)?;
    where_or(&has_lower, &values.min_keepdim(1)?, f32::INFINITY)
}

/// Returns each token's *weight*, exp(logit − max), which is its probability before it is
/// normalised. The first rank weighs 1.
pub(crate) fn weights(logits: &Tensor) -> Result<Tensor> {
    exp_of_depths(&below_max(logits)?)
}

/// Returns the exponential of values that are at most 0.
///
/// Fast maths defines no exponential of −∞, so the values are first raised to −200, whose
/// exponential is also 0 in f32.
pub(super) fn exp_of_depths(depths: &Tensor) -> Result<Tensor> {
    depths.maximum(-200f32)?.exp()
}

/// Returns the logarithm of values that are at least 0. Fast maths defines no logarithm of 0, so −∞
/// is put in for it.
pub(super) fn log_from_zero(values: &Tensor) -> Result<Tensor> {
    where_or(&values.gt(0f32)?, &values.log()?, f32::NEG_INFINITY)
}

/// Returns `0, 1, …` along the columns of `values`, with shape `[1, columns]`. The dtype is f32,
/// which holds every token id exactly.
pub(crate) fn column_indices(values: &Tensor) -> Result<Tensor> {
    indices(values.dim(1)?, values.device())?.unsqueeze(0)
}

/// Returns `0, 1, …` up to `count`, as an f32 vector.
///
/// candle's `arange` makes its values on the host. So only one block of them is uploaded, and a
/// longer run is each block's start plus each place in a block.
pub(super) fn indices(count: usize, device: &Device) -> Result<Tensor> {
    let places = Tensor::arange(0f32, count.min(BLOCK) as f32, device)?;
    if count <= BLOCK {
        return Ok(places);
    }
    let starts = times(&indices(count.div_ceil(BLOCK), device)?, BLOCK as f32)?;
    starts.unsqueeze(1)?.broadcast_add(&places)?.flatten_all()?.narrow(0, 0, count)
}

/// Returns, as an f32 column, the first index in each row at which `mask` is set. A row with
/// nothing set gets the number of columns.
pub(crate) fn first_set(mask: &Tensor) -> Result<Tensor> {
    let indices = column_indices(mask)?.broadcast_as(mask.shape())?;
    where_or(mask, &indices, mask.dim(1)? as f32)?.min_keepdim(1)
}

/// Returns, as an f32 column, the lowest index at which each row has its maximum. candle's own
/// `argmax` does not give ties to the lowest index on every device.
pub(crate) fn first_argmax(values: &Tensor) -> Result<Tensor> {
    first_set(&values.broadcast_eq(&values.max_keepdim(1)?)?)
}

/// Returns a mask of each row's first rank: the largest logit, or the lowest id among ties.
pub(super) fn first_rank(logits: &Tensor) -> Result<Tensor> {
    column_indices(logits)?.broadcast_eq(&first_argmax(logits)?)
}

/// Reshapes `values` to `[rows, blocks, BLOCK]`, padding each row with zeros.
pub(crate) fn in_blocks(values: &Tensor) -> Result<Tensor> {
    let (rows, columns) = values.dims2()?;
    let blocks = columns.div_ceil(BLOCK);
    values.pad_with_zeros(1, 0, blocks * BLOCK - columns)?.reshape((rows, blocks, BLOCK))
}

/// Returns each row's sum, as a column. Each block is summed first, so that small terms are not
/// lost in a large running total.
pub(super) fn blocked_sum(values: &Tensor) -> Result<Tensor> {
    in_blocks(values)?.sum(D::Minus1)?.sum_keepdim(1)
}

/// Counts the set entries in each row of `mask`, as an f32 column.
pub(crate) fn count(mask: &Tensor) -> Result<Tensor> {
    blocked_sum(&mask.to_dtype(DType::F32)?)
}

/// Returns each value plus all those before it in its row.
///
/// Each pass adds a copy of the sums that is shifted right by the next power of two, which doubles
/// the number of values that each sum covers. So there are log₂(columns) passes.
pub(crate) fn running_sums(values: &Tensor) -> Result<Tensor> {
    let columns = values.dim(1)?;
    let mut sums = values.clone();
    for shift in (0..usize::BITS).map(|bit| 1 << bit).take_while(|&shift| shift < columns) {
        let shifted = sums.narrow(1, 0, columns - shift)?.pad_with_zeros(1, shift, 0)?;
        sums = (&sums + shifted)?;
    }
    Ok(sums)
}

/// Multiplies `values` by an f32 constant.
pub(crate) fn times(values: &Tensor, factor: f32) -> Result<Tensor> {
    values.affine(factor.into(), 0.0)
}

/// Returns `values / divisors`, for positive divisors of any size. The divisors are broadcast.
///
/// Metal's fast division may multiply by the reciprocal. The reciprocal of a divisor above 2¹²⁶ is
/// subnormal, and Metal flushes it to 0. For such a divisor both sides are first divided by 4,
/// which changes no quotient.
///
/// # Errors
///
/// Fails if the two tensors are not both f32 and on one device, or if their shapes do not
/// broadcast.
pub(crate) fn quotient(values: &Tensor, divisors: &Tensor) -> Result<Tensor> {
    if !values.device().is_metal() {
        return values.broadcast_div(divisors);
    }
    let is_safe = divisors.le(f32::MIN_POSITIVE.recip())?;
    let scale = where_or(&is_safe, &constant(1.0, divisors)?, 0.25)?;
    values.broadcast_mul(&scale)?.broadcast_div(&(divisors * scale)?)
}

/// Returns 1 − e⁻ˣ for x ≥ 0.
///
/// Subtracting from 1 would lose the digits of a tiny x, so this uses the identity 1 − e⁻ˣ = 2t /
/// (1 + t) with t = tanh(x / 2).
pub(super) fn one_minus_exp_neg(x: &Tensor) -> Result<Tensor> {
    // On some GPUs tanh overflows to NaN for a large x. It has reached 1 long before this limit.
    let tanh = (x.minimum(40f32)? * 0.5)?.tanh()?;
    (&tanh * 2.0)? / (tanh + 1.0)?
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn indices_count_up_across_blocks() {
        for count in [1, 256, 257, 65_537] {
            let counted = indices(count, &crate::test_device()).unwrap().to_vec1::<f32>().unwrap();
            assert!(counted.into_iter().eq((0..count).map(|index| index as f32)));
        }
    }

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
