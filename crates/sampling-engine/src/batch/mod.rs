//! Which rows of a forward pass each sequence reads.

pub(crate) mod draft;
mod reading;

use std::ops::Range;

use candle_core::Tensor;
use sampling_ops::backend::as_matrix;
use sampling_params::{refuse, require};

use crate::{Error, Sequence};
use draft::Draft;
pub use reading::BatchRow;
pub(crate) use reading::{Layout, Purpose, Reading};

/// The layout of one forward pass over prompts, prompt chunks and decodes, laid end to end.
///
/// Push each sequence with the positions that the model reads, in the order of the model's rows.
/// The batch then knows which rows need logits, before the LM head runs. It borrows nothing: keep
/// one and [`clear`](Self::clear) it at each step, and it will stop allocating.
///
/// ```
/// # use sampling_engine::candle_core::{Device, Tensor};
/// # use sampling_engine::{Batch, Sampler, SamplingParams};
/// let (sampler, params) = (Sampler::new(50), SamplingParams::default());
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
    pub(crate) entries: Vec<Entry>,
    rows: Vec<u32>,
    tokens: u32,
}

/// One sequence's share. A *place* is an index into the batch's needed rows.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// The sequence's length when it was pushed.
    pub(crate) position: usize,
    /// The positions of the prompt tokens that get logprobs.
    scored: Option<Range<usize>>,
    /// The place that predicts the first of them.
    first_place: usize,
    pub(crate) draws_from: Option<usize>,
    /// The same for the row after its negative prompt.
    pub(crate) unconditional_from: Option<usize>,
    /// How many places after that one are for drafted tokens.
    pub(crate) draft_len: usize,
    /// How many tokens the sequence is yet to get before the one that it draws here.
    pub(crate) ahead: usize,
}

impl Entry {
    /// Each scored position, with the place that predicts it.
    pub(crate) fn scored(&self) -> impl Iterator<Item = (usize, usize)> {
        self.scored.clone().into_iter().flatten().zip(self.first_place..)
    }
}

fn is_scored(sequence: &Sequence) -> bool {
    sequence.request().prompt_wants().is_some() && sequence.output().is_empty()
}

impl Batch {
    /// An empty batch, which is valid.
    pub fn new() -> Self {
        Self::default()
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.rows.clear();
        self.tokens = 0;
    }

    /// The model's next rows are for these `positions` of `sequence`: at least one.
    ///
    /// It draws a token if they reach its end. With `prompt_logprobs`, the prompt tokens that they
    /// predict are scored, unless it already has output.
    ///
    /// # Errors
    ///
    /// `positions` is empty or goes past the sequence, or the batch would have 2³² rows. After an error
    /// of any of its methods, a batch is unchanged.
    pub fn push(&mut self, sequence: &Sequence, positions: Range<usize>) -> Result<(), Error> {
        let position = sequence.position();
        let (is_inside, shown) =
            (!positions.is_empty() && positions.end <= position, format_args!("{positions:?}"));
        require!(
            is_inside,
            "positions",
            shown,
            "at least one of the sequence's positions, 0..{position}"
        );
        let first_row = self.tokens;
        self.skip(positions.len())?;

        let scored =
            is_scored(sequence).then(|| positions.start + 1..position.min(positions.end + 1));
        let first_place = self.rows.len();
        self.rows.extend((first_row..).take(scored.as_ref().map_or(0, Range::len)));
        let draws_from = (positions.end == position).then_some(self.rows.len());
        self.rows.extend(draws_from.map(|_| self.tokens - 1));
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

    /// As [`push`](Self::push), and then a row for each token of `draft`, for
    /// [`Sampler::verify`](crate::Sampler::verify).
    ///
    /// # Errors
    ///
    /// As `push`, or the draft has tokens and `positions` do not reach the sequence's end.
    pub fn push_draft(
        &mut self,
        sequence: &Sequence,
        positions: Range<usize>,
        draft: &Draft,
    ) -> Result<(), Error> {
        let (draft_len, end) = (draft.tokens().len(), sequence.position());
        let (fits, shown) = (draft_len == 0 || positions.end == end, format_args!("{positions:?}"));
        require!(fits, "positions", shown, "a range that ends at {end}, where the draft starts");
        let tokens = self.tokens_after(positions.len().saturating_add(draft_len))?;
        self.push(sequence, positions)?;
        self.rows.extend(self.tokens..tokens);
        self.tokens = tokens;
        self.entries.last_mut().into_iter().for_each(|entry| entry.draft_len = draft_len);
        Ok(())
    }

    /// The model's next rows are for these `positions` of the
    /// [unconditional tokens](Sequence::unconditional_tokens_from) of `sequence`, which was pushed last.
    /// If they reach the end, a row follows for each token of its draft.
    ///
    /// A sequence with a `guidance_scale` can draw only in a batch in which both of its rows reach their ends.
    ///
    /// # Errors
    ///
    /// The sequence has no `guidance_scale` or was not pushed last, `positions` is empty or goes past those tokens,
    /// or the batch would have 2³² rows.
    pub fn push_unconditional(
        &mut self,
        sequence: &Sequence,
        positions: Range<usize>,
    ) -> Result<(), Error> {
        let Some(end) = sequence.unconditional_position() else {
            refuse!("guidance_scale", "1", "another value, for a sequence with unconditional rows")
        };
        let Some(draft_len) = self
            .entries
            .last()
            .filter(|it| it.position == sequence.position())
            .map(|it| it.draft_len)
        else {
            refuse!(
                "a sequence with unconditional rows",
                "another one",
                "the one that was pushed last"
            )
        };
        let (is_inside, shown) =
            (!positions.is_empty() && positions.end <= end, format_args!("{positions:?}"));
        require!(
            is_inside,
            "positions",
            shown,
            "at least one of the unconditional positions, 0..{end}"
        );
        let needed = if positions.end == end { 1 + draft_len } else { 0 };
        self.skip(positions.len() + needed.saturating_sub(1))?;
        let place = (needed > 0).then_some(self.rows.len());
        self.rows.extend(self.tokens - needed as u32..self.tokens);
        self.entries.last_mut().into_iter().for_each(|entry| entry.unconditional_from = place);
        Ok(())
    }

    /// The model's next row is for a token that `sequence` does not have yet: the last of `steps` that have
    /// been [submitted](crate::Sampler::submit_batch) and not committed. It draws the one after those.
    ///
    /// [`Sampler::check_ahead`](crate::Sampler::check_ahead) says whether the sequence's settings allow
    /// that. If they do not, its row fails.
    ///
    /// # Errors
    ///
    /// `steps` is 0 or would take the sequence to 2³² tokens, or the batch would have 2³² rows.
    pub fn push_ahead(&mut self, sequence: &Sequence, steps: usize) -> Result<(), Error> {
        let (position, first_place) = (sequence.position(), self.rows.len());
        let most = (u32::MAX as usize).saturating_sub(position);
        require!((1..=most).contains(&steps), "steps", steps, "from 1 to {most}");
        self.skip(1)?;
        self.rows.push(self.tokens - 1);
        let draws_from = Some(first_place);
        self.entries.push(Entry {
            position,
            scored: None,
            first_place,
            draws_from,
            unconditional_from: None,
            draft_len: 0,
            ahead: steps,
        });
        Ok(())
    }

    /// `sequence` takes no rows of its own, and reads those of the sequence pushed before it.
    /// This suits forks, and requests with one prompt and different settings.
    ///
    /// # Errors
    ///
    /// The batch is empty, or `sequence` asks for prompt logprobs and that one does not, or is not as long.
    pub fn push_shared(&mut self, sequence: &Sequence) -> Result<(), Error> {
        const FIELD: &str = "a sequence that shares rows";
        let Some(owner) = self.entries.last() else {
            refuse!(FIELD, "first", "after the one that has them")
        };
        let (position, is_scored) = (sequence.position(), is_scored(sequence));
        if is_scored && (owner.scored.is_none() || owner.position != position) {
            let expected = "after one that asks for them too, for the same prompt";
            refuse!(FIELD, "asking for prompt_logprobs", "{expected}");
        }
        let scored = owner.scored.clone().filter(|_| is_scored);
        self.entries.push(Entry { position, scored, draft_len: 0, ..*owner });
        Ok(())
    }

    /// The model's next `rows` rows are idle or padding. They are never read.
    ///
    /// # Errors
    ///
    /// The batch would have 2³² rows.
    pub fn skip(&mut self, rows: usize) -> Result<(), Error> {
        self.tokens = self.tokens_after(rows)?;
        Ok(())
    }

    fn tokens_after(&self, rows: usize) -> Result<u32, Error> {
        let total = rows.saturating_add(self.tokens());
        u32::try_from(total)
            .or_else(|_| refuse!("the batch's number of rows", total, "at most {}", u32::MAX))
    }

    /// How many rows the model has, idle ones included.
    pub fn tokens(&self) -> usize {
        self.tokens as usize
    }

    /// The rows whose logits are needed, ascending.
    pub fn rows(&self) -> &[u32] {
        &self.rows
    }

    /// The needed rows of the model's `[tokens, width]` or `[batch, time, width]` hidden states.
    ///
    /// # Errors
    ///
    /// `hidden` has another shape, or not as many rows as the batch.
    pub fn select(&self, hidden: &Tensor) -> Result<Tensor, Error> {
        let matrix = as_matrix("hidden", hidden)?;
        if matrix.dim(0)? != self.tokens() {
            let expected = format!("{} row(s), as the batch has", self.tokens);
            return Err(Error::shape("hidden", hidden.dims(), expected));
        }
        Ok(match self.rows[..] {
            [] => matrix.narrow(0, 0, 0)?,
            [first, ..] if self.rows.last() == Some(&(first + self.rows.len() as u32 - 1)) => {
                matrix.narrow(0, first as usize, self.rows.len())?
            }
            _ => {
                matrix.contiguous()?.index_select(&Tensor::new(self.rows(), matrix.device())?, 0)?
            }
        })
    }
}
