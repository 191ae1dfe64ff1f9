//! Logit bias, which adds a fixed amount to the logits of chosen tokens.

use std::collections::HashSet;

use candle_core::{DType, Device, Tensor};
use sampling_params::{ParamsError, range};

use super::rows::{edit_finite, filter_rows, keep_only, per_token, survivors};
use crate::Error;
use crate::device::upload;

/// A tensor of checked biases, with one row for all rows of logits or one for each.
#[derive(Clone, Debug)]
pub struct TokenBias(pub(crate) Tensor);

impl TokenBias {
    /// Builds the biases from each row's `(id, bias)` pairs. A bias is finite, or −∞ to ban its
    /// token. Tokens that are not named get 0.
    ///
    /// # Errors
    ///
    /// Fails if `vocab_size` is 0 or above 2²⁴, if an id is not below it or comes twice in one row,
    /// or if a bias is +∞ or NaN.
    pub fn new(
        rows: &[impl AsRef<[(u32, f32)]>],
        vocab_size: usize,
        device: &Device,
    ) -> Result<Self, Error> {
        range::check_vocab_size(vocab_size)?;
        let mut biases = vec![0f32; rows.len() * vocab_size];
        for (row, pairs) in biases.chunks_mut(vocab_size).zip(rows) {
            let mut given = HashSet::new();
            for &(id, bias) in pairs.as_ref() {
                range::check_token("logit_bias", id, vocab_size)?;
                range::check_bias(id, bias)?;
                if !given.insert(id) {
                    let repeated = ParamsError::repeated("logit_bias", format!("token id {id}"));
                    return Err(repeated.into());
                }
                row[id as usize] = bias;
            }
        }
        Ok(Self(upload(biases, (rows.len(), vocab_size), device)?))
    }
}

/// Adds each token's bias to its logit. A bias never brings back a removed token.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `bias` is on another device, is for another vocabulary size, or has
/// neither one row nor one for each row of logits.
pub fn logit_bias(logits: &Tensor, bias: &TokenBias) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let bias = per_token("logit_bias", &bias.0, DType::F32, logits)?;
        let biased = edit_finite(logits, &(logits + &bias)?)?;
        // `edit_finite` keeps every sum finite, so the bans are applied on their own.
        Ok(keep_only(&biased, &survivors(&bias)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn a_bias_adds_bans_and_saturates() {
        let bias = TokenBias::new(
            &[[(0, 0.5), (1, GONE), (2, 100.0), (3, 3e38)]],
            4,
            &crate::test_device(),
        )
        .unwrap();
        let logits = tensor(&[[1.0, f32::INFINITY, GONE, 3e38]]);
        assert_eq!(values(logit_bias(&logits, &bias)), [[1.5, GONE, GONE, f32::MAX]]);
    }
}
