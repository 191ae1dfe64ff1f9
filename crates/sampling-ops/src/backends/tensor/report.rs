//! Logprobs, ranks and the first ranks, as parts of records.

use candle_core::{DType, Result, Tensor};

use super::steps;
use crate::filters::entropy::entropy;
use crate::filters::prefix::first_ranks;
use crate::filters::rows::{column_indices, constant, count, running_sums, survivors, where_or};
use crate::filters::softmax::{Softmax, log_softmax};
use crate::filters::{self, PerRow};
use crate::program::{Choice, Job, Listing, View};

/// The jobs' logits at each point of the way.
pub(super) struct Views {
    /// The model's own logits, repaired if the jobs ask for that.
    pub(super) raw: Tensor,
    /// The logits after the masks and the bias.
    pub(super) masked: Tensor,
    /// The logits after every stage but a greedy choice.
    pub(super) sampled: Tensor,
    /// The logits after a greedy choice too.
    pub(super) staged: Tensor,
    /// The logits after the selector, from which the token was drawn.
    pub(super) last: Tensor,
    /// A column that is set where a row has a token.
    pub(super) is_good: Tensor,
}

impl Views {
    /// The columns of the records that follow the token. `tokens` is an f32 column.
    pub(super) fn report(&self, tokens: &Tensor, jobs: &[Job<'_>]) -> Result<Vec<Tensor>> {
        let ids = tokens.to_dtype(DType::U32)?.contiguous()?;
        let mut parts = self.rest_of_header(&ids, jobs)?;

        let listings: Vec<Listing<'_>> = jobs.iter().filter_map(|job| job.wants.listing).collect();
        if let Some(listing) = listings.first() {
            let listed = if listing.view != View::Processed && !listing.is_normalized {
                self.raw.clone()
            } else {
                self.in_views(
                    &listings.iter().map(|listing| listing.view).collect::<Vec<_>>(),
                    jobs,
                )?
            };
            parts.extend(list(&where_or(&self.is_good, &listed, 0.0)?, &ids, &listings)?);
        }

        let entropy_views: Vec<View> = jobs.iter().filter_map(|job| job.wants.entropy).collect();
        if !entropy_views.is_empty() {
            let measured = self.in_views(&entropy_views, jobs)?;
            parts.push(entropy(&where_or(&self.is_good, &measured, 0.0)?)?);
        }

        if jobs[0].wants.survivors {
            let is_listed = if jobs[0].is_greedy() {
                column_indices(&self.last)?.broadcast_eq(tokens)?
            } else {
                survivors(&self.last)?
            };
            parts.push(is_listed.to_dtype(DType::F32)?);
        }
        Ok(parts)
    }

    /// The header's columns after the token: the three logprobs of the tokens `ids`, and a standing that is left at 0.
    fn rest_of_header(&self, ids: &Tensor, jobs: &[Job<'_>]) -> Result<Vec<Tensor>> {
        let logprobs = |logits: &Tensor| log_softmax(logits)?.contiguous()?.gather(ids, 1);
        let job = &jobs[0];
        let unused = Tensor::zeros(ids.shape(), DType::F32, ids.device())?;
        let mut parts = vec![unused; crate::program::record::HEADER - 2];
        match job.choice {
            Choice::Plain => {}
            Choice::Mirostat { renormalize: true, .. } => parts[0] = logprobs(&self.last)?,
            _ => parts[0] = logprobs(&self.staged)?,
        }
        if job.wants.raw_logprob {
            parts[1] = logprobs(&self.raw)?;
        }
        if job.wants.untruncated_logprob {
            let places =
                (0..job.steps.len()).filter(|&place| job.steps[place].precedes_truncation());
            parts[2] = logprobs(&steps::run(&self.masked, jobs, places)?)?;
        }
        Ok(parts)
    }

    /// Each job's row in its own view. The views are all raw, or all processed.
    fn in_views(&self, views: &[View], jobs: &[Job<'_>]) -> Result<Tensor> {
        match views[0] {
            View::Processed if jobs[0].is_greedy() => Ok(self.sampled.clone()),
            View::Processed => Ok(self.last.clone()),
            View::Raw { .. } => rescaled(&self.raw, views),
        }
    }
}

/// Each raw row at the temperature of its view, and cut to the view's nucleus.
fn rescaled(raw: &Tensor, views: &[View]) -> Result<Tensor> {
    let logits = filters::resolve_infinities(raw)?;
    if views.iter().all(|&view| view == View::RAW) {
        return Ok(logits);
    }
    let values = views.iter().filter_map(|&view| match view {
        View::Raw { temperature, top_p } => Some((temperature, top_p)),
        View::Processed => None,
    });
    let (temperatures, masses): (Vec<f32>, Vec<f32>) = values.unzip();
    let logits = filters::temperature(&logits, &PerRow::new(&temperatures, raw.device())?)?;
    Ok(filters::top_p(&logits, &PerRow::new(&masses, raw.device())?, None)?)
}

/// The listings all have one shape.
fn list(logits: &Tensor, tokens: &Tensor, listings: &[Listing<'_>]) -> Result<Vec<Tensor>> {
    let Listing { is_normalized, top, named, .. } = listings[0];
    let own = logits.gather(tokens, 1)?;
    let (mut max, mut log_mass) = (own.zeros_like()?, own.zeros_like()?);
    if is_normalized {
        (max, log_mass) = (logits.max_keepdim(1)?, Softmax::of(logits)?.log_total()?);
    }
    let rank = count(&logits.broadcast_ge(&own)?)?;
    let mut parts = vec![own, rank, max, log_mass];
    if !named.is_empty() {
        let ids = listings.iter().flat_map(|listing| listing.named).copied();
        let ids = Tensor::from_iter(ids, logits.device())?.reshape((listings.len(), ()))?;
        parts.push(logits.gather(&ids, 1)?);
    }
    if top > 0 {
        parts.extend(leaders(logits, top)?);
    }
    Ok(parts)
}

/// The ids and the logits of the first `top` ranks, by ascending id.
fn leaders(logits: &Tensor, top: usize) -> Result<[Tensor; 2]> {
    let (rows, columns) = logits.dims2()?;
    let wanted = constant(top as f32, &logits.narrow(1, 0, 1)?)?;
    let is_listed =
        first_ranks(&logits.minimum(f32::MAX)?, &wanted)?.minimum(&survivors(logits)?)?;
    let listed_so_far = running_sums(&is_listed.to_dtype(DType::F32)?)?.contiguous()?;

    // Place j goes to the first token by which more than j are listed. All places bisect for theirs
    // at once, since a scatter would walk the whole row on one GPU thread.
    let at = |values: &Tensor, ids: &Tensor| values.gather(&ids.to_dtype(DType::U32)?, 1);
    let mut ids = Tensor::zeros((rows, top), DType::F32, logits.device())?;
    let places = column_indices(&ids)?;
    for bit in (0..columns.next_power_of_two().ilog2()).rev() {
        let trial = ids.affine(1.0, (1u32 << bit).into())?.minimum((columns - 1) as f32)?;
        let listed_before = at(&listed_so_far, &(&trial - 1.0)?)?;
        ids = listed_before.broadcast_le(&places)?.where_cond(&trial, &ids)?;
    }
    let is_used = at(&listed_so_far, &ids)?.broadcast_gt(&places)?;
    let listed = where_or(&is_used, &at(logits, &ids)?, f32::NEG_INFINITY)?;
    Ok([ids, listed])
}
