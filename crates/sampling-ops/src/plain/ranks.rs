//! The first ranks of each row, with their ids.

use candle_core::{DType, Tensor};
use sampling_params::require;

use super::draw::NO_TOKEN;
use super::prefix::mask_first_ranks;
use super::rows::{
    checked_matrix, column_indices, constant, ids_where, is_nan, remove, running_sums, survivors,
    times, where_or,
};
use crate::Error;
use crate::device::empty;

/// The first ranks of each row, from the likeliest down. Both tensors have the shape of the logits,
/// with the number of ranks as their last dimension.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ranks {
    /// The tokens, as u32. A row with too few survivors ends in [`NO_TOKEN`].
    pub ids: Tensor,
    /// The tokens' logits, as f32. The logit beside [`NO_TOKEN`] is −∞.
    pub logits: Tensor,
}

/// Checks that rows of `logits` can have `count` ranks, and returns the shape of those ranks.
pub(crate) fn shape_of_ranks(logits: &Tensor, count: usize) -> Result<Vec<usize>, Error> {
    let mut shape = logits.dims().to_vec();
    let vocab_size = shape.pop().unwrap_or(0);
    let fits = (1..=vocab_size).contains(&count);
    require!(fits, "the number of ranks", count, "from 1 to the logits' width, {vocab_size}");
    shape.push(count);
    Ok(shape)
}

/// Returns the first `count` ranks of each row, in order. A NaN counts as a removed token.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns, or if `count` is 0 or above the number of columns.
pub fn first_ranks(logits: &Tensor, count: usize) -> Result<Ranks, Error> {
    let matrix = checked_matrix(logits)?;
    let shape = &shape_of_ranks(logits, count)?[..];
    if matrix.dim(0)? == 0 {
        let ids = empty(shape, DType::U32, logits.device())?;
        return Ok(Ranks { ids, logits: empty(shape, DType::F32, logits.device())? });
    }
    let matrix = matrix.to_dtype(DType::F32)?.contiguous()?;
    let [ids, values] = sort_by_rank(leaders(&remove(&matrix, &is_nan(&matrix)?)?, count)?)?;
    let ids = ids_where(&survivors(&values)?, &ids, NO_TOKEN)?;
    Ok(Ranks { ids: ids.reshape(shape)?, logits: values.reshape(shape)? })
}

/// Returns the ids and the logits of each row's first `top` ranks, by ascending id. A place that is
/// not used has a logit of −∞.
///
/// It marks the tokens to list, and takes a running count of the marks. Place j then goes to the
/// first token at which the count is above j. All the places bisect for their tokens at once, one
/// bit of the id at a time, because a scatter would walk the whole row on one GPU thread.
pub(crate) fn leaders(logits: &Tensor, top: usize) -> candle_core::Result<[Tensor; 2]> {
    let (rows, columns) = logits.dims2()?;
    let wanted = constant(top as f32, &logits.narrow(1, 0, 1)?)?;
    let is_listed = mask_first_ranks(logits, &wanted)?.minimum(&survivors(logits)?)?;
    let listed_so_far = running_sums(&is_listed.to_dtype(DType::F32)?)?.contiguous()?;

    let at = |values: &Tensor, ids: &Tensor| values.gather(&ids.to_dtype(DType::U32)?, 1);
    let mut ids = Tensor::zeros((rows, top), DType::F32, logits.device())?;
    let places = column_indices(&ids)?;
    for bit in (0..columns.next_power_of_two().ilog2()).rev() {
        let trial = ids.affine(1.0, (1u32 << bit).into())?.minimum((columns - 1) as f32)?;
        let listed_before = at(&listed_so_far, &(&trial - 1.0)?)?;
        ids = listed_before.broadcast_le(&places)?.where_cond(&trial, &ids)?;
    }
    // A row with fewer than `top` survivors leaves its last places unused.
    let is_used = at(&listed_so_far, &ids)?.broadcast_gt(&places)?;
    let listed = where_or(&is_used, &at(logits, &ids)?, f32::NEG_INFINITY)?;
    Ok([ids, listed])
}

/// Sorts each row's tokens by rank, with a bitonic network that moves each id along with its logit.
///
/// Each turn of the outer loop sorts runs of twice the length, which descend and ascend in turn. Two
/// such neighbours make a bitonic sequence, which the next turn sorts by comparing tokens at ever
/// smaller distances.
fn sort_by_rank([ids, logits]: [Tensor; 2]) -> candle_core::Result<[Tensor; 2]> {
    let (rows, count) = ids.dims2()?;
    // The network needs a power of two, so each row is padded with −∞, which sorts last.
    let length = count.next_power_of_two();
    let mut ids = ids.pad_with_zeros(1, 0, length - count)?;
    let places = column_indices(&ids)?;
    let padded = logits.pad_with_zeros(1, 0, length - count)?;
    let mut logits = where_or(&places.lt(count as f32)?, &padded, f32::NEG_INFINITY)?;

    for run_bits in 1..=length.ilog2() {
        let run_numbers = times(&places, 0.5f32.powi(run_bits as i32))?.floor()?;
        let half_numbers = times(&run_numbers, 0.5)?;
        let descends = half_numbers.eq(&half_numbers.floor()?)?.broadcast_as((rows, length))?;
        for distance in (0..run_bits).rev().map(|bit| 1 << bit) {
            // Each token of the first tensor is compared with the one at its place in the second.
            let pairs = |values: &Tensor| {
                let paired = values.reshape(((), 2, distance))?;
                candle_core::Result::Ok((paired.narrow(1, 0, 1)?, paired.narrow(1, 1, 1)?))
            };
            let (first_id, second_id) = pairs(&ids)?;
            let (first, second) = pairs(&logits)?;
            let wins_tie = first.eq(&second)?.minimum(&first_id.lt(&second_id)?)?;
            let first_leads = first.gt(&second)?.maximum(&wins_tie)?;
            let stays = first_leads.eq(&pairs(&descends)?.0)?;
            let in_order = |first: &Tensor, second: &Tensor| {
                let swapped = [stays.where_cond(first, second)?, stays.where_cond(second, first)?];
                Tensor::cat(&swapped, 1)?.reshape((rows, length))
            };
            ids = in_order(&first_id, &second_id)?;
            logits = in_order(&first, &second)?;
        }
    }
    Ok([ids.narrow(1, 0, count)?.contiguous()?, logits.narrow(1, 0, count)?.contiguous()?])
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn ranks_descend_with_ties_by_id_and_end_where_the_survivors_do() {
        let logits = tensor(&[
            [1.0, f32::INFINITY, 3.0, 1.0, f32::MAX, 1.0],
            [f32::NAN, GONE, 2.0, GONE, 4.0, GONE],
        ]);
        let ranks = first_ranks(&logits, 5).unwrap();
        let ids = [[1, 4, 2, 0, 3], [4, 2, NO_TOKEN, NO_TOKEN, NO_TOKEN]];
        assert_eq!(ranks.ids.to_vec2::<u32>().unwrap(), ids);
        let sorted = [[f32::INFINITY, f32::MAX, 3.0, 1.0, 1.0], [4.0, 2.0, GONE, GONE, GONE]];
        assert_eq!(values(Ok(ranks.logits)), sorted);
    }
}
