//! Dropping the columns past the vocabulary, which models add to round up their output size.

use candle_core::{D, Tensor};

use super::rows::check_logits;
use crate::Error;

/// Returns a view of the first `vocab_size` columns. Unlike the other filters, it keeps the dtype.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[1f32, 2., f32::NAN], &Cpu)?;
/// let changed = filters::drop_padding(&logits, 2)?;
/// assert_eq!(changed.to_vec1::<f32>()?, [1., 2.]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[columns]` or `[rows, columns]` tensor of f32, bf16 or f16, or if it
/// has fewer than `vocab_size` columns.
pub fn drop_padding(logits: &Tensor, vocab_size: usize) -> Result<Tensor, Error> {
    let (_, columns) = check_logits(logits)?;
    if columns < vocab_size {
        return Err(Error::TooFewColumns { columns, vocab_size });
    }
    Ok(logits.narrow(D::Minus1, 0, vocab_size)?)
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn padding_goes_whatever_it_holds() {
        let logits = tensor(&[[1.0, 2.0, f32::NAN, 99.0]]);
        assert_eq!(values(drop_padding(&logits, 2)), [[1.0, 2.0]]);
    }
}
