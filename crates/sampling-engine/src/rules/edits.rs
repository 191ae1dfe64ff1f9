//! A caller's own mask, bias or token for one row of one step.

use candle_core::Tensor;
use sampling_params::{ParamsError, range, require};

use crate::{Error, Logits};

/// What to do to one row at one step, on top of its request's settings. The edits borrow their data, and copy nothing.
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
    /// The tokens that may be drawn, with one bit for each. `None` allows them all.
    pub(crate) bitmask: Option<&'a [u32]>,
    /// Token ids with the biases to add to their logits, in any order.
    pub(crate) bias: &'a [(u32, f32)],
    /// The logits after the negative prompt, for classifier-free guidance.
    pub(crate) unconditional: Option<&'a Tensor>,
    /// The token that the step takes in place of drawing one.
    pub(crate) token: Option<u32>,
}

impl<'a> RowEdits<'a> {
    /// Returns edits that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows only the tokens whose bits are set: bit `id % 32` of word `id / 32`, as llguidance and
    /// xgrammar lay them out. The bitmask must cover the vocabulary, and any further bits are ignored.
    pub fn bitmask(mut self, words: &'a [u32]) -> Self {
        self.bitmask = Some(words);
        self
    }

    /// Adds biases to the logits of some tokens, which can be listed in any order. A bias must be
    /// finite, or −∞ to ban the token. Several biases for one token add up.
    pub fn bias(mut self, biases: &'a [(u32, f32)]) -> Self {
        self.bias = biases;
        self
    }

    /// Gives the row of logits after the negative prompt, for a request with a `guidance_scale`. A
    /// [`Batch`](crate::Batch::push_unconditional) can name one of its own rows instead.
    pub fn unconditional(mut self, logits: &'a Tensor) -> Self {
        self.unconditional = Some(logits);
        self
    }

    /// Has the step take this token of the vocabulary in place of drawing one, so that a given output can be replayed.
    /// The sample has the text, logprobs and finish reason that it would have if the token had been drawn.
    ///
    /// The token is taken even if the request's masks or stages remove it, or if it completes a banned string. Its row
    /// fails if a grammar refuses it, if the sequence is a beam, or if the sequence's draft has another rule than
    /// [`Match`](crate::speculation::Acceptance::Match).
    pub fn token(mut self, token: u32) -> Self {
        self.token = Some(token);
        self
    }

    /// Whether there is no edit at all.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bitmask.is_none()
            && self.bias.is_empty()
            && self.unconditional.is_none()
            && self.token.is_none()
    }

    /// Checks that a call has edits for each of its `sequences`, or for none of them.
    #[inline]
    pub(crate) fn check_count(edits: &[Self], sequences: usize) -> Result<(), Error> {
        if edits.is_empty() || edits.len() == sequences {
            return Ok(());
        }
        let expected = format!("[{sequences}], one for each sequence, or empty");
        Err(Error::shape("edits", &[edits.len()], expected))
    }

    /// Checks that the edits fit a vocabulary of this size, and that each bias is in range.
    pub(crate) fn validate(&self, vocab_size: usize) -> Result<(), ParamsError> {
        if let Some(words) = self.bitmask {
            let needed = vocab_size.div_ceil(32);
            require!(
                words.len() >= needed,
                "the bitmask's length",
                words.len(),
                "at least {needed}, to cover {vocab_size} tokens"
            );
        }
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
        if let Some(token) = self.token {
            range::check_token("the step's token", token, vocab_size)?;
        }
        for &(id, bias) in self.bias {
            range::check_token("the step's bias", id, vocab_size)?;
            // Testing the range first saves formatting the field's name for a valid bias.
            if !range::BIAS.contains(bias) {
                range::BIAS.check(&format!("the step's bias for token {id}"), bias)?;
            }
        }
        Ok(())
    }
}
