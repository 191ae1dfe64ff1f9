//! The largest values of each row in order, by a bitonic sorting network.
//!
//! candle's own sort fails at vocabulary sizes on GPUs, and a network needs only element-wise
//! minima and maxima. Each value starts as a sorted *run* of length 1, and runs are merged in pairs
//! until each row has one.
//!
//! A descending run followed by an ascending one is a *bitonic* sequence. The element-wise maxima
//! and minima of its two halves are again bitonic, and no maximum is below any minimum. So
//! splitting a bitonic sequence like that, over and over, sorts it.
//!
//! The runs are the columns of a `[length, runs]` tensor, so that every comparison is between two
//! contiguous halves. Sorting a whole row takes about log₂²(vocab) / 2 passes.

use candle_core::{DType, Device, Result, Tensor};

use super::rows::{constant, indices, times};

/// Returns the `count` largest logits of each row in descending order, or all of them if the row
/// has fewer.
pub(super) fn largest(logits: &Tensor, count: usize) -> Result<Tensor> {
    let (rows, columns) = logits.dims2()?;
    let count = count.min(columns);
    // The network needs a power of two, so each row is padded with −∞, which sorts last.
    let padding = columns.next_power_of_two() - columns;
    let mut values = logits.t()?.contiguous()?;
    if padding > 0 {
        let removed = constant(f32::NEG_INFINITY, &values.narrow(0, 0, padding)?)?;
        values = Tensor::cat(&[values, removed.contiguous()?], 0)?;
    }

    // Run `column * rows + row` starts with that one logit.
    let mut runs = values.reshape((1, ()))?;
    while runs.dim(1)? > rows {
        runs = merge_pairs(&runs, count)?;
    }
    runs.narrow(0, 0, count)?.t()?.contiguous()
}

/// Merges each run in the first half of `runs` with the run at the same place in the second half,
/// which comes from the same row of logits.
///
/// The merged runs are twice as long, unless the runs already have `count` values or more. Then
/// only the larger half of each merged run is kept.
fn merge_pairs(runs: &Tensor, count: usize) -> Result<Tensor> {
    let length = runs.dim(0)?;
    let pairs = runs.dim(1)? / 2;
    let select =
        |values: &Tensor, places: &Tensor| values.index_select(&places.to_dtype(DType::U32)?, 0);
    // After the reshape, the even rows hold the first run of each pair, and the odd rows its
    // partner. The first run, followed by its partner reversed, is a bitonic sequence.
    let even_places = times(&indices(length, runs.device())?, 2.0)?;
    let odd_places_reversed = even_places.affine(-1.0, (2 * length as u32 - 1).into())?;
    let places = Tensor::cat(&[even_places, odd_places_reversed], 0)?;
    let mut bitonic = select(&runs.reshape((2 * length, pairs))?, &places)?;
    if length >= count {
        let (upper, lower) = halves(&bitonic)?;
        bitonic = upper.maximum(&lower)?;
    }

    // Each split halves the sequences and lays the halves side by side, until each has one value.
    let length = bitonic.dim(0)?;
    while bitonic.dim(0)? > 1 {
        let (upper, lower) = halves(&bitonic)?;
        bitonic = Tensor::cat(&[upper.maximum(&lower)?, upper.minimum(&lower)?], 1)?;
    }
    // The first split decided the highest bit of a value's place in its run, but that bit is the
    // lowest of its position now, and so on. Reversing the bits puts the values in order.
    select(&bitonic.reshape((length, pairs))?, &bit_reversed_indices(length, runs.device())?)
}

/// Returns each index below `length`, a power of two, with its bits in reverse order.
///
/// An index is a high part and a low byte, and reversing it reverses each and swaps the two. So
/// only the reversed bytes are uploaded.
fn bit_reversed_indices(length: usize, device: &Device) -> Result<Tensor> {
    let low_length = length.min(256);
    let high_length = length / low_length;
    let reverse = |at: usize| at.reverse_bits().unbounded_shr(usize::BITS - low_length.ilog2());
    let low =
        Tensor::from_iter((0..low_length).map(|at| (reverse(at) * high_length) as f32), device)?;
    if high_length == 1 {
        return Ok(low);
    }
    bit_reversed_indices(high_length, device)?.unsqueeze(1)?.broadcast_add(&low)?.flatten_all()
}

/// Splits `values` along its first dimension into the first half and the second.
fn halves(values: &Tensor) -> Result<(Tensor, Tensor)> {
    let half = values.dim(0)? / 2;
    Ok((values.narrow(0, 0, half)?, values.narrow(0, half, half)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Generator;

    #[test]
    fn the_network_agrees_with_a_plain_sort() {
        let noise = Generator::new(1, 0, 0, 16);
        for columns in (1..20).chain([127, 128, 129, 1500]) {
            let values: Vec<f32> =
                (0..3 * columns).map(|at| (noise.word(at) % 999) as f32).collect();
            let columns = columns as usize;
            let logits = Tensor::from_slice(&values, (3, columns), &crate::test_device()).unwrap();
            for count in [1, 3, 100, columns] {
                let sorted = |row: &[f32]| {
                    let mut row = row.to_vec();
                    row.sort_by(|a, b| b.total_cmp(a));
                    row.truncate(count);
                    row
                };
                let expected: Vec<Vec<f32>> = values.chunks(columns).map(sorted).collect();
                assert_eq!(largest(&logits, count).unwrap().to_vec2::<f32>().unwrap(), expected);
            }
        }
    }
}
