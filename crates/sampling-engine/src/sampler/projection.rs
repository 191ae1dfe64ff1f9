//! From hidden states to logits.

use candle_core::Tensor;
use sampling_ops::backend::{as_matrix, empty};

use crate::{Error, Sampler};

impl Sampler {
    /// The `[rows, vocab_size]` logits of `[rows, width]` hidden states: their product with a
    /// `[columns, width]` embedding, plus a `[columns]` bias. The padding is never computed.
    ///
    /// # Errors
    ///
    /// The shapes, dtypes or devices do not fit each other or the vocabulary.
    pub fn project(
        &self,
        hidden: &Tensor,
        embedding: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        project(hidden, embedding, bias, self.vocab_size())
    }
}

/// The first `vocab_size` columns of the product.
pub(super) fn project(
    hidden: &Tensor,
    embedding: &Tensor,
    bias: Option<&Tensor>,
    vocab_size: usize,
) -> Result<Tensor, Error> {
    let hidden = as_matrix("hidden", hidden)?;
    let (rows, width) = hidden.dims2()?;
    if !matches!(*embedding.dims(), [columns, found] if columns >= vocab_size && found == width) {
        let expected = format!("[at least {vocab_size}, {width}]");
        return Err(Error::shape("embedding", embedding.dims(), expected));
    }
    if let Some(bias) =
        bias.filter(|bias| !matches!(*bias.dims(), [columns] if columns >= vocab_size))
    {
        return Err(Error::shape("bias", bias.dims(), format!("[at least {vocab_size}]")));
    }
    if rows == 0 || vocab_size == 0 {
        return Ok(empty((rows, vocab_size), hidden.dtype(), hidden.device())?);
    }
    let logits = hidden.contiguous()?.matmul(&embedding.narrow(0, 0, vocab_size)?.t()?)?;
    Ok(match bias {
        Some(bias) => logits.broadcast_add(&bias.narrow(0, 0, vocab_size)?)?,
        None => logits,
    })
}
