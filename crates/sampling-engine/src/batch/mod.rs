//! Which rows of a forward pass each sequence reads.

pub(crate) mod draft;
pub(crate) mod draft_row;
mod reading;

use std::ops::Range;

use candle_core::Tensor;
use sampling_ops::backend::as_matrix;
use sampling_params::{refuse, require};

use crate::{Error, Sequence};
use draft::Draft;
pub use reading::BatchRow;
pub(crate) use reading::{CallKind, FittedBatch, Reading};

/// The layout of one forward pass over prompts, prompt chunks and decodes, laid end to end.
///
/// Push each sequence with the positions that the model reads, in the order of the model's rows.
/// The batch then knows which rows need logits, before the LM head runs. A batch borrows nothing: keep
/// one and [`clear`](Self::clear) it at each step, and it will stop allocating. A method that returns
/// an error leaves the batch unchanged.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Batch, Sampler, SamplingParams};
/// let sampler = Sampler::new(50);
/// let params = SamplingParams::default();
/// let mut sequences = [sampler.sequence(&params, &[1; 9])?, sampler.sequence(&params, &[2; 3])?];
///
/// let mut batch = Batch::new();
/// batch.push(&sequences[0], 0..4)?; // the first chunk of a long prompt
/// batch.push(&sequences[1], 0..3)?; // a whole prompt
/// assert_eq!(batch.rows(), [6]);
///
/// let hidden = Tensor::randn(0f32, 1.0, (7, 16), &Device::Cpu)?; // from your model
/// let embedding = Tensor::randn(0f32, 1.0, (64, 16), &Device::Cpu)?;
/// let logits = sampler.project(&batch.select(&hidden)?, &embedding, None)?;
/// let rows = sampler.step_batch(&logits, &batch, &mut sequences, &[])?;
/// assert!(rows[0].clone()?.sample.is_none() && rows[1].clone()?.sample.is_some());
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// An entry for each sequence, in the order pushed.
    pub(crate) entries: Vec<Entry>,
    /// The model's rows whose logits are needed, ascending.
    rows: Vec<u32>,
    /// How many rows the model has, idle ones included.
    tokens: u32,
}

/// The rows of a batch that one sequence reads. A *place* is an index into the batch's needed rows.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The sequence's length when it was pushed.
    pub(crate) position: usize,
    /// The positions of the prompt tokens that get logprobs. `None` if the sequence's prompt is not being scored.
    scored: Option<Range<usize>>,
    /// The place that predicts the first scored token. The places of the other scored tokens follow it.
    first_place: usize,
    /// The place that the sequence draws from. `None` if the model does not read the sequence to its end.
    pub(crate) draws_from: Option<usize>,
    /// The place of the draw's unconditional row, for guidance. `None` if the batch has no such row.
    pub(crate) unconditional_from: Option<usize>,
    /// How many tokens the sequence's draft has. A place for each follows `draws_from`, and `unconditional_from` too.
    pub(crate) draft_len: usize,
    /// How many tokens the sequence is yet to get before the one that it draws here.
    pub(crate) ahead: usize,
}

impl Entry {
    /// The position of each scored token, paired with the place that predicts it.
    pub(crate) fn scored(&self) -> impl Iterator<Item = (usize, usize)> {
        self.scored.clone().unwrap_or_default().zip(self.first_place..)
    }
}

/// Whether a sequence's prompt gets logprobs when the model reads it, which it does until there is any output.
fn is_prompt_scored(sequence: &Sequence) -> bool {
    sequence.request().prompt_wants().is_some() && sequence.output().is_empty()
}

impl Batch {
    /// Makes an empty batch. It is valid to give one to a sampler.
    pub fn new() -> Self {
        Self::default()
    }

    /// Empties the batch, and keeps its memory for the next step.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.rows.clear();
        self.tokens = 0;
    }

    /// Records that the model's next rows are for these `positions` of `sequence`.
    ///
    /// The sequence draws a token if the positions reach its end. If it has `prompt_logprobs` and no output yet, the
    /// prompt tokens that these rows predict are scored.
    ///
    /// # Errors
    ///
    /// `positions` is empty or goes past the sequence's end, or the batch would have 2³² rows.
    pub fn push(&mut self, sequence: &Sequence, positions: Range<usize>) -> Result<(), Error> {
        let position = sequence.position();
        require!(
            !positions.is_empty() && positions.end <= position,
            "positions",
            format_args!("{positions:?}"),
            "at least one of the sequence's positions, 0..{position}"
        );
        let first_row = self.tokens;
        self.skip(positions.len())?;

        let first_place = self.rows.len();
        let mut scored = None;
        if is_prompt_scored(sequence) {
            // Each row predicts the token at the next position, and the prompt's last row predicts none of the prompt.
            let predicted = positions.start + 1..position.min(positions.end + 1);
            self.rows.extend((first_row..).take(predicted.len()));
            scored = Some(predicted);
        }
        let mut draws_from = None;
        if positions.end == position {
            draws_from = Some(self.rows.len());
            self.rows.push(self.tokens - 1);
        }
        self.entries.push(Entry {
            position,
            scored,
            first_place,
            draws_from,
            unconditional_from: None,
            draft_len: 0,
            ahead: 0,
        });
        Ok(())
    }

    /// Records that the model's next rows are for these `positions` of `sequence`, and then for each token of
    /// `draft`. Give a batch with drafts to [`Sampler::verify`](crate::Sampler::verify) or
    /// [`Sampler::verify_groups`](crate::Sampler::verify_groups).
    ///
    /// # Errors
    ///
    /// - `positions` is empty or goes past the sequence's end.
    /// - The draft has tokens, and `positions` does not reach the sequence's end.
    /// - The batch would have 2³² rows.
    pub fn push_draft(
        &mut self,
        sequence: &Sequence,
        positions: Range<usize>,
        draft: &Draft,
    ) -> Result<(), Error> {
        let draft_len = draft.tokens().len();
        let end = sequence.position();
        require!(
            draft_len == 0 || positions.end == end,
            "positions",
            format_args!("{positions:?}"),
            "a range that ends at {end}, where the draft starts"
        );
        // The total is checked first, so that nothing can fail after `push` has changed the batch.
        let tokens = self.tokens_after(positions.len().saturating_add(draft_len))?;
        self.push(sequence, positions)?;
        self.rows.extend(self.tokens..tokens);
        self.tokens = tokens;
        if let Some(entry) = self.entries.last_mut() {
            entry.draft_len = draft_len;
        }
        Ok(())
    }

    /// Records that the model's next rows are for these `positions` of the
    /// [unconditional tokens](Sequence::unconditional_tokens_from) of `sequence`, which must be the one pushed last.
    /// If the positions reach the end of those tokens, a row follows for each token of the sequence's draft.
    ///
    /// A sequence with a `guidance_scale` can draw only in a batch in which the model reads both its own tokens and
    /// its unconditional tokens to their ends.
    ///
    /// # Errors
    ///
    /// - The sequence has no `guidance_scale`, or was not pushed last.
    /// - `positions` is empty or goes past the unconditional tokens.
    /// - The batch would have 2³² rows.
    pub fn push_unconditional(
        &mut self,
        sequence: &Sequence,
        positions: Range<usize>,
    ) -> Result<(), Error> {
        let Some(end) = sequence.unconditional_position() else {
            refuse!("guidance_scale", "1", "another value, for a sequence with unconditional rows")
        };
        // A batch does not hold its sequences, so it can only recognise one by its length.
        let own_entry = self.entries.last().filter(|entry| entry.position == sequence.position());
        let Some(&Entry { draft_len, .. }) = own_entry else {
            refuse!(
                "a sequence with unconditional rows",
                "another one",
                "the one that was pushed last"
            )
        };
        require!(
            !positions.is_empty() && positions.end <= end,
            "positions",
            format_args!("{positions:?}"),
            "at least one of the unconditional positions, 0..{end}"
        );

        let mut unconditional_from = None;
        if positions.end == end {
            self.skip(positions.len() + draft_len)?;
            // The needed rows are that of the last position, and those of the drafted tokens.
            let needed = 1 + draft_len as u32;
            unconditional_from = Some(self.rows.len());
            self.rows.extend(self.tokens - needed..self.tokens);
        } else {
            self.skip(positions.len())?;
        }
        if let Some(entry) = self.entries.last_mut() {
            entry.unconditional_from = unconditional_from;
        }
        Ok(())
    }

    /// Records that the model's next row is for a token that `sequence` does not have yet: the last of `steps` that
    /// have been [submitted](crate::Sampler::submit_batch) and not committed. The sequence draws the token after
    /// those.
    ///
    /// [`Sampler::check_ahead`](crate::Sampler::check_ahead) says whether the sequence's settings let it run ahead,
    /// and `docs/needs.md` lists the settings that do not. The row of a sequence with such a setting fails.
    ///
    /// # Errors
    ///
    /// `steps` is 0 or would take the sequence to 2³² tokens, or the batch would have 2³² rows.
    pub fn push_ahead(&mut self, sequence: &Sequence, steps: usize) -> Result<(), Error> {
        self.push_all_ahead(&[sequence], steps)
    }

    /// Pushes each of `sequences` this many `steps` ahead, or none of them if any cannot be.
    pub(crate) fn push_all_ahead(
        &mut self,
        sequences: &[&Sequence],
        steps: usize,
    ) -> Result<(), Error> {
        let longest = sequences.iter().map(|sequence| sequence.position()).max().unwrap_or(0);
        let most = (u32::MAX as usize).saturating_sub(longest);
        require!((1..=most).contains(&steps), "steps", steps, "from 1 to {most}");
        let first_row = self.tokens;
        self.skip(sequences.len())?;
        for (row, sequence) in (first_row..).zip(sequences) {
            let place = self.rows.len();
            self.rows.push(row);
            self.entries.push(Entry {
                position: sequence.position(),
                scored: None,
                first_place: place,
                draws_from: Some(place),
                unconditional_from: None,
                draft_len: 0,
                ahead: steps,
            });
        }
        Ok(())
    }

    /// Adds a sequence that takes no rows of its own, and reads those of the sequence pushed before it.
    /// This suits forks, and requests with one prompt and different settings.
    ///
    /// # Errors
    ///
    /// - The batch has no sequence yet.
    /// - `sequence` asks for prompt logprobs, and the sequence before it does not, or has another length.
    pub fn push_shared(&mut self, sequence: &Sequence) -> Result<(), Error> {
        const FIELD: &str = "a sequence that shares rows";
        let Some(owner) = self.entries.last() else {
            refuse!(FIELD, "first", "after the one that has them")
        };
        let position = sequence.position();
        let mut scored = None;
        if is_prompt_scored(sequence) {
            // The rows that predict the prompt are among the needed ones only if their owner scores them too.
            require!(
                owner.scored.is_some() && owner.position == position,
                FIELD,
                "asking for prompt_logprobs",
                "after one that asks for them too, for the same prompt"
            );
            scored = owner.scored.clone();
        }
        self.entries.push(Entry { position, scored, draft_len: 0, ..*owner });
        Ok(())
    }

    /// Records that the model's next `rows` rows are idle or padding. The sampler never reads them.
    ///
    /// # Errors
    ///
    /// The batch would have 2³² rows.
    pub fn skip(&mut self, rows: usize) -> Result<(), Error> {
        self.tokens = self.tokens_after(rows)?;
        Ok(())
    }

    /// How many rows the model would have with `rows` more. Row numbers are u32, so a total past that is refused.
    fn tokens_after(&self, rows: usize) -> Result<u32, Error> {
        let total = rows.saturating_add(self.tokens());
        let Ok(tokens) = u32::try_from(total) else {
            refuse!("the batch's number of rows", total, "at most {}", u32::MAX)
        };
        Ok(tokens)
    }

    /// How many rows the model has, idle ones included.
    pub fn tokens(&self) -> usize {
        self.tokens as usize
    }

    /// The model's rows whose logits are needed, ascending.
    pub fn rows(&self) -> &[u32] {
        &self.rows
    }

    /// Picks the needed rows out of the model's `[tokens, width]` or `[batch, time, width]` hidden states.
    ///
    /// # Errors
    ///
    /// `hidden` has another shape or not as many rows as the batch, or its device fails.
    pub fn select(&self, hidden: &Tensor) -> Result<Tensor, Error> {
        let matrix = as_matrix("hidden", hidden)?;
        if matrix.dim(0)? != self.tokens() {
            let expected = format!("{} row(s), as the batch has", self.tokens);
            return Err(Error::shape("hidden", hidden.dims(), expected));
        }
        let Some(&first) = self.rows.first() else { return Ok(matrix.narrow(0, 0, 0)?) };
        let count = self.rows.len();
        // Consecutive rows can be a view of the hidden states, which copies nothing.
        let are_consecutive = self.rows[count - 1] == first + count as u32 - 1;
        if are_consecutive {
            return Ok(matrix.narrow(0, first as usize, count)?);
        }
        let matrix = matrix.contiguous()?;
        let indices = Tensor::new(self.rows(), matrix.device())?;
        Ok(matrix.index_select(&indices, 0)?)
    }
}
