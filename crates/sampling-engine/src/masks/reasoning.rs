//! The thinking that can come before an answer, and its budget.

use sampling_params::{ParamsError, SamplingParams, range, require};

use crate::vocabulary::TokenTable;

/// Each step compares the marker with the output's end, so it is kept short.
const LONGEST_MARKER: usize = 256;

#[derive(Debug)]
pub(crate) struct Reasoning {
    /// The tokens that end the thinking. Without any, there is no thinking.
    marker: Vec<u32>,
    budget: usize,
}

impl Reasoning {
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
        vocab_size: usize,
    ) -> Result<Self, ParamsError> {
        const FIELD: &str = "reasoning_end";
        let marker = match &params.reasoning_end {
            Some(text) => {
                table.ok_or_else(|| ParamsError::no_vocabulary(FIELD))?.encode(FIELD, text)?
            }
            None => params.reasoning_end_token_ids.clone().unwrap_or_default(),
        };
        marker.iter().try_for_each(|&id| range::check_token(FIELD, id, vocab_size))?;
        let length = marker.len();
        require!(
            length <= LONGEST_MARKER,
            "the number of tokens in reasoning_end",
            length,
            "at most {LONGEST_MARKER}"
        );
        Ok(Self { marker, budget: params.filled().thinking_budget })
    }

    pub(crate) fn marker(&self) -> &[u32] {
        &self.marker
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.budget < usize::MAX
    }

    /// Where the answer starts in `output`, or `None` if it is still thinking.
    pub(crate) fn answer_start(&self, output: &[u32]) -> Option<usize> {
        (0..=output.len()).find(|&end| self.ends(&output[..end]))
    }

    pub(crate) fn ends(&self, output: &[u32]) -> bool {
        output.ends_with(&self.marker)
    }

    /// Which of the marker's tokens must follow `thinking`, if the budget is spent. A marker that
    /// the model has begun is completed.
    pub(crate) fn forced_place(&self, thinking: &[u32]) -> Option<usize> {
        let mut begun = (0..self.marker.len()).rev().filter(|_| thinking.len() >= self.budget);
        begun.find(|&place| thinking.ends_with(&self.marker[..place]))
    }
}
