//! Submitting with the tokens written into a tensor of the caller's.
//!
//! A CUDA graph reads its input from the address that it was captured with. So a runner with graphs needs each step's
//! tokens in that same tensor, and not in a new one.

use candle_core::{DType, Tensor};
use sampling_params::require;

use super::super::call::Call;
use super::{Pending, PendingBatch, PendingDraft, PendingGroups};
use crate::speculation::Drafter;
use crate::{Batch, Error, Group, Logits, RowEdits, Sampler, Sequence};

impl Sampler {
    /// Queues a draw as [`submit`](Self::submit) does, and has the device write the tokens into `tokens`.
    ///
    /// `tokens` must be a contiguous u32 tensor on the logits' device. It can have any shape, and more elements than
    /// there are tokens, as the input of a graph for a padded batch has. Only its first elements are written, and
    /// [`Pending::tokens`] is a view of those.
    ///
    /// ```
    /// # use sampling_engine::candle_core::{DType, Device, Tensor};
    /// # use sampling_engine::{Sampler, SamplingParams};
    /// # let (sampler, device) = (Sampler::new(4), Device::Cpu);
    /// let greedy = SamplingParams::builder().temperature(0.0).build()?;
    /// let sequences = [sampler.sequence(&greedy, &[1])?];
    /// let input = Tensor::zeros((2, 1), DType::U32, &device)?; // what the graph reads
    ///
    /// let logits = Tensor::new(&[[0f32, 1.0, 0.0, 5.0]], &device)?;
    /// let pending = sampler.submit_into(&logits, &sequences, &[], &input)?;
    /// assert_eq!(input.to_vec2::<u32>()?, [[3], [0]]);
    /// # drop(pending);
    /// # Ok::<(), sampling_engine::candle_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails as [`submit`](Self::submit) does, or if `tokens` is not such a tensor.
    pub fn submit_into<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
        tokens: &Tensor,
    ) -> Result<Pending, Error> {
        self.call(logits.into(), edits)?.writing_into(tokens).submit(sequences)
    }

    /// Queues a batch as [`submit_batch`](Self::submit_batch) does, and writes its tokens into `tokens` as
    /// [`submit_into`](Self::submit_into) does.
    ///
    /// # Errors
    ///
    /// Fails as those two do.
    pub fn submit_batch_into<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        sequences: impl IntoIterator<Item = &'a Sequence>,
        edits: &[RowEdits<'_>],
        tokens: &Tensor,
    ) -> Result<PendingBatch, Error> {
        self.call(logits.into(), edits)?.writing_into(tokens).submit_batch(batch, sequences)
    }

    /// Queues a step of each group as [`submit_groups`](Self::submit_groups) does, and writes its tokens into `tokens`
    /// as [`submit_into`](Self::submit_into) does.
    ///
    /// # Errors
    ///
    /// Fails as those two do.
    pub fn submit_groups_into<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a Group>,
        edits: &[RowEdits<'_>],
        tokens: &Tensor,
    ) -> Result<PendingGroups, Error> {
        self.call(logits.into(), edits)?.writing_into(tokens).submit_groups(batch, groups)
    }

    /// Queues a token for each drafter as [`submit_draft`](Self::submit_draft) does, and writes those into `tokens` as
    /// [`submit_into`](Self::submit_into) does.
    ///
    /// # Errors
    ///
    /// Fails as those two do.
    pub fn submit_draft_into<'a, 'l>(
        &self,
        logits: impl Into<Logits<'l>>,
        drafters: impl IntoIterator<Item = &'a Drafter>,
        ahead: usize,
        tokens: &Tensor,
    ) -> Result<PendingDraft, Error> {
        self.call(logits.into(), &[])?.writing_into(tokens).submit_draft(drafters, ahead)
    }
}

impl<'a> Call<'a, '_> {
    fn writing_into(self, tokens: &'a Tensor) -> Self {
        Self { tensor_for_tokens: Some(tokens), ..self }
    }

    /// Returns the part of the caller's tensor that takes `count` tokens, as a vector. It is `None` if the caller has
    /// given no tensor.
    pub(super) fn target_for(&self, count: usize) -> Result<Option<Tensor>, Error> {
        const FIELD: &str = "the tensor for the tokens";
        let Some(tensor) = self.tensor_for_tokens else { return Ok(None) };
        let (dtype, device) = (tensor.dtype(), self.logits.device());
        require!(dtype == DType::U32, FIELD, format_args!("in {}", dtype.as_str()), "in u32");
        require!(
            tensor.device().same_device(device),
            FIELD,
            format_args!("on {:?}", tensor.device()),
            "on the logits' device, {device:?}"
        );
        require!(
            tensor.is_contiguous(),
            FIELD,
            format_args!("a view with the strides {:?}", tensor.stride()),
            "contiguous"
        );
        require!(
            tensor.elem_count() >= count,
            FIELD,
            format_args!("of the shape {:?}", tensor.dims()),
            "of at least {count} elements, one for each token"
        );
        Ok(Some(tensor.flatten_all()?.narrow(0, 0, count)?))
    }
}
