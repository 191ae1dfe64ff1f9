//! The green-list watermark, from Kirchenbauer et al., ["A Watermark for Large Language
//! Models"](https://arxiv.org/abs/2301.10226) (2023).

use std::fmt;

use candle_core::{DType, Device, Tensor};
use sampling_params::{GreenList, SamplingParams, range};

use super::rows::{edit_finite, filter_rows, per_token};
use crate::Error;
use crate::device::upload;
use crate::noise::GreenSet;

/// The tokens that are green next in each row, with their bias, for [`green_list`].
#[derive(Clone)]
pub struct GreenTokens {
    /// `[rows, width]`: the bias of each green token, and 0 for the others.
    biases: Tensor,
}

impl GreenTokens {
    /// The green tokens after each history: a prompt, and then the output so far. A single history applies to every row.
    ///
    /// `width` is that of the model's logits with their padding, on which the list depends.
    ///
    /// # Errors
    ///
    /// Fails if `config` is invalid, or if `width` is 0 or above 2²⁴.
    pub fn new(
        config: &GreenList,
        histories: &[impl AsRef<[u32]>],
        width: usize,
        device: &Device,
    ) -> Result<Self, Error> {
        SamplingParams::builder().watermarking_config(config.clone()).build()?;
        range::check_vocab_size(width)?;
        let mut lists = Vec::with_capacity(histories.len());
        for history in histories {
            let history = history.as_ref();
            let last = history.last().filter(|_| history.len() >= config.context_width);
            lists.push(last.map(|&last| (GreenSet::after(config, last, width), config.bias)));
        }
        Ok(Self::of_lists(&lists, width, device)?)
    }

    /// The first `columns` tokens of each row's list, with its bias. A row with no list is not marked.
    pub(crate) fn of_lists(
        lists: &[Option<(GreenSet, f32)>],
        columns: usize,
        device: &Device,
    ) -> candle_core::Result<Self> {
        let mut biases = vec![0f32; lists.len() * columns];
        for (row, list) in biases.chunks_mut(columns).zip(lists) {
            let Some((green, bias)) = *list else { continue };
            green.with_bitmask(|words| {
                for (id, slot) in row.iter_mut().enumerate() {
                    if words[id / 32] >> (id % 32) & 1 == 1 {
                        *slot = bias;
                    }
                }
            });
        }
        Ok(Self { biases: upload(biases, (lists.len(), columns), device)? })
    }

    /// Returns the biases without the columns that the matrix `logits` has dropped as padding.
    pub(crate) fn biases_for(&self, logits: &Tensor) -> candle_core::Result<Tensor> {
        self.biases.narrow(1, 0, logits.dim(1)?.min(self.biases.dim(1)?))
    }
}

/// Shows only the shape, because the tokens would give the key away.
impl fmt::Debug for GreenTokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GreenTokens").field("shape", self.biases.shape()).finish_non_exhaustive()
    }
}

/// Adds the watermark's bias to the green survivors. The logits may have had their padding dropped.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `green` is on another device, is narrower than the logits, or has
/// neither one history nor one for each row.
pub fn green_list(logits: &Tensor, green: &GreenTokens) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let biases = per_token("green", &green.biases_for(logits)?, DType::F32, logits)?;
        Ok(edit_finite(logits, &(logits + biases)?)?)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    fn marked<const N: usize>(
        config: &GreenList,
        histories: &[&[u32]],
        logits: [f32; N],
    ) -> Vec<Vec<f32>> {
        let green = GreenTokens::new(config, histories, 16, &crate::test_device()).unwrap();
        values(green_list(&tensor(&vec![logits; histories.len()]), &green))
    }

    #[test]
    fn the_last_token_chooses_the_list_once_the_history_is_long_enough() {
        let mut config = GreenList::new(42);
        config.context_width = 2;
        let rows = marked(&config, &[&[1, 5], &[2, 5], &[1, 6], &[5]], [0.0; 16]);
        assert_eq!(rows[0].iter().filter(|&&logit| logit == 2.0).count(), 4);
        assert_eq!(rows[0], rows[1]);
        assert_ne!(rows[0], rows[2]);
        assert_eq!(rows[3], [0.0; 16]);
    }

    #[test]
    fn dropping_the_padding_keeps_the_list_and_a_removed_token_stays_removed() {
        let config = GreenList::new(42);
        let whole = marked(&config, &[&[5]], [0.0; 16]);
        assert_eq!(marked(&config, &[&[5]], [0.0; 12])[0], whole[0][..12]);
        assert_eq!(marked(&config, &[&[5]], [GONE; 16]), [[GONE; 16]]);
    }
}
