//! A caller's own mask and bias for one row of one step.

use candle_core::Tensor;
use sampling_params::{ParamsError, range, require};

use crate::{Error, Logits};

/// What to do to one row at one step, on top of its request's settings. Nothing is copied.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{RowEdits, Sampler, SamplingParams};
/// let sampler = Sampler::new(4);
/// let sequence = sampler.sequence(&SamplingParams::builder().temperature(0.0).build()?, &[])?;
/// let logits = Tensor::new(&[9f32, 2., 1., 0.], &Device::Cpu)?;
///
/// let edits = RowEdits::new().bitmask(&[0b0110]).bias(&[(2, 5.0)]);
/// assert_eq!(sampler.sample_with(&logits, [&sequence], &[edits])?.remove(0)?.token, 2);
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RowEdits<'a> {
    pub(crate) bitmask: Option<&'a [u32]>,
    pub(crate) bias: &'a [(u32, f32)],
    pub(crate) unconditional: Option<&'a Tensor>,
}

impl<'a> RowEdits<'a> {
    /// No edits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows only the tokens whose bits are set: bit `id % 32` of word `id / 32`, as llguidance and
    /// xgrammar lay them out. It must cover the vocabulary; bits past it are ignored.
    pub fn bitmask(mut self, words: &'a [u32]) -> Self {
        self.bitmask = Some(words);
        self
    }

    /// Adds to the logits of some tokens, in any order. A bias is finite, or −∞ to ban; those of
    /// one token add up.
    pub fn bias(mut self, biases: &'a [(u32, f32)]) -> Self {
        self.bias = biases;
        self
    }

    /// The row of logits after the negative prompt, for a request with a `guidance_scale`. A
    /// [`Batch`](crate::Batch::push_unconditional) can name one of its own rows instead.
    pub fn unconditional(mut self, logits: &'a Tensor) -> Self {
        self.unconditional = Some(logits);
        self
    }

    /// Whether there is no edit at all.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bitmask.is_none() && self.bias.is_empty() && self.unconditional.is_none()
    }

    #[inline]
    pub(crate) fn check_count(edits: &[Self], sequences: usize) -> Result<(), Error> {
        if edits.is_empty() || edits.len() == sequences {
            return Ok(());
        }
        let expected = format!("[{sequences}], one for each sequence, or empty");
        Err(Error::shape("edits", &[edits.len()], expected))
    }

    pub(crate) fn validate(&self, vocab_size: usize) -> Result<(), ParamsError> {
        let needed = vocab_size.div_ceil(32);
        let words = self.bitmask.map_or(needed, <[u32]>::len);
        require!(
            words >= needed,
            "the bitmask's length",
            words,
            "at least {needed}, to cover {vocab_size} tokens"
        );
        if let Some(row) = self.unconditional {
            let fits = Logits::from(row).checked(vocab_size).is_ok_and(|logits| logits.rows() == 1);
            let found = format_args!("{:?} in {}", row.dims(), row.dtype().as_str());
            require!(
                fits,
                "the unconditional row",
                found,
                "one row of at least {vocab_size} logits in f32, bf16 or f16"
            );
        }
        for &(id, bias) in self.bias {
            range::check_token("the step's bias", id, vocab_size)?;
            if !range::BIAS.contains(bias) {
                range::BIAS.check(&format!("the step's bias for token {id}"), bias)?;
            }
        }
        Ok(())
    }
}
