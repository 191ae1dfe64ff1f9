//! The row that a token was drawn from, as the CPU kernel keeps it for a draft.

use std::sync::Arc;

use candle_core::{Device, Tensor};

use crate::Error;
use crate::simd;

/// The logits that a token was drawn from, in the form that is cheapest to keep. Clones share them.
#[derive(Clone, Debug)]
pub struct KeptRow(Arc<Logits>);

#[derive(Debug)]
struct Logits {
    vocab_size: usize,
    /// The survivors' ids, ascending. `None` means that `values` has every token, with −∞ for the removed ones.
    ids: Option<Vec<u32>>,
    values: Vec<f32>,
}

impl KeptRow {
    /// Keeps a row in which only the tokens `ids` survive, with these `logits`.
    pub(crate) fn listed(ids: Vec<u32>, logits: Vec<f32>, vocab_size: usize) -> Self {
        Self(Arc::new(Logits { vocab_size, ids: Some(ids), values: logits }))
    }

    /// Keeps a row that has a logit for every token.
    pub(crate) fn whole(logits: Vec<f32>) -> Self {
        Self(Arc::new(Logits { vocab_size: logits.len(), ids: None, values: logits }))
    }

    /// Returns the row's softmax, as a `[vocab]` tensor on the CPU.
    ///
    /// # Errors
    ///
    /// Fails if candle cannot make the tensor.
    pub fn probabilities(&self) -> Result<Tensor, Error> {
        let Logits { vocab_size, ids, values } = &*self.0;
        let level = simd::level::current();
        let mut probabilities = values.clone();
        simd::exp::softmax(level, &mut probabilities, simd::max(level, values));
        if let Some(ids) = ids {
            let of_survivors = std::mem::replace(&mut probabilities, vec![0.0; *vocab_size]);
            for (&id, probability) in ids.iter().zip(of_survivors) {
                probabilities[id as usize] = probability;
            }
        }
        Ok(Tensor::from_vec(probabilities, *vocab_size, &Device::Cpu)?)
    }
}
