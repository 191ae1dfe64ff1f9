//! Working out what jobs want to know about their tokens, as the columns of their
//! [records](crate::program::record).

use candle_core::{DType, Result, Tensor};

use super::steps;
use crate::plain::entropy::entropy;
use crate::plain::ranks::leaders;
use crate::plain::rows::{column_indices, count, survivors, where_or};
use crate::plain::softmax::{Softmax, log_softmax};
use crate::plain::{self, PerRow};
use crate::program::op::Slot;
use crate::program::record::HEADER;
use crate::program::{Choice, Job, Listing, View};

/// The columns of a record's header that the caller fills in, which are the status and the token.
const LEADING_COLUMNS: usize = 2;

/// The jobs' logits at each point of the way from the model to the draw.
pub(super) struct Views {
    /// The model's own logits, repaired if the jobs ask for that.
    pub(super) raw: Tensor,
    /// The logits after the masks and the bias.
    pub(super) masked: Tensor,
    /// The logits after every stage but a greedy choice.
    pub(super) sampled: Tensor,
    /// The logits after every stage, including a greedy choice.
    pub(super) staged: Tensor,
    /// The logits after the selector, from which the token was drawn.
    pub(super) last: Tensor,
    /// A column that is set where a row has a token. The other rows are replaced with zeros before
    /// they are searched, so that no index is out of range on the device.
    pub(super) is_good: Tensor,
}

impl Views {
    /// Returns the parts of the records that follow the token, in order. `tokens` is an f32 column.
    pub(super) fn report(&self, tokens: &Tensor, jobs: &[Job<'_>]) -> Result<Vec<Tensor>> {
        let ids = tokens.to_dtype(DType::U32)?.contiguous()?;
        let mut parts = self.rest_of_header(&ids, jobs)?;

        let listings: Vec<Listing<'_>> = jobs.iter().filter_map(|job| job.wants.listing).collect();
        if let Some(listing) = listings.first() {
            let listed = if listing.view != View::Processed && !listing.is_normalized {
                self.raw.clone()
            } else {
                let views: Vec<View> = listings.iter().map(|listing| listing.view).collect();
                self.in_views(&views, jobs)?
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

    /// Returns the header's columns after the token: the three logprobs of the tokens `ids`, and a
    /// standing that is left at 0.
    fn rest_of_header(&self, ids: &Tensor, jobs: &[Job<'_>]) -> Result<Vec<Tensor>> {
        let logprobs = |logits: &Tensor| log_softmax(logits)?.contiguous()?.gather(ids, 1);
        let job = &jobs[0];
        let unused = Tensor::zeros(ids.shape(), DType::F32, ids.device())?;
        let mut parts = vec![unused; HEADER - LEADING_COLUMNS];
        let part_of = |slot: Slot| slot as usize - LEADING_COLUMNS;
        match job.choice {
            Choice::Plain => {}
            Choice::Mirostat { renormalize: true, .. } => {
                parts[part_of(Slot::Learnt)] = logprobs(&self.last)?
            }
            _ => parts[part_of(Slot::Learnt)] = logprobs(&self.staged)?,
        }
        if job.wants.raw_logprob {
            parts[part_of(Slot::Raw)] = logprobs(&self.raw)?;
        }
        if job.wants.untruncated_logprob {
            let places =
                (0..job.steps.len()).filter(|&place| job.steps[place].precedes_truncation());
            let untruncated = steps::run(&self.masked, jobs, places)?;
            parts[part_of(Slot::Untruncated)] = logprobs(&untruncated)?;
        }
        Ok(parts)
    }

    /// Returns each job's row in that job's own view. The views must be all raw, or all processed.
    fn in_views(&self, views: &[View], jobs: &[Job<'_>]) -> Result<Tensor> {
        match views[0] {
            View::Processed if jobs[0].is_greedy() => Ok(self.sampled.clone()),
            View::Processed => Ok(self.last.clone()),
            View::Raw { .. } => rescaled(&self.raw, views),
        }
    }
}

/// Returns each raw row at the temperature of its view, and cut to the view's nucleus.
fn rescaled(raw: &Tensor, views: &[View]) -> Result<Tensor> {
    let logits = plain::resolve_infinities(raw)?;
    if views.iter().all(|&view| view == View::RAW) {
        return Ok(logits);
    }
    let values = views.iter().filter_map(|&view| match view {
        View::Raw { temperature, top_p } => Some((temperature, top_p)),
        View::Processed => None,
    });
    let (temperatures, masses): (Vec<f32>, Vec<f32>) = values.unzip();
    let logits = plain::temperature(&logits, &PerRow::new(&temperatures, raw.device())?)?;
    Ok(plain::top_p(&logits, &PerRow::new(&masses, raw.device())?, None)?)
}

/// Returns the parts of the records that hold the listings. `tokens` is a u32 column. The listings
/// must agree on whether they are normalised, and on their numbers of ranks and of named tokens.
fn list(logits: &Tensor, tokens: &Tensor, listings: &[Listing<'_>]) -> Result<Vec<Tensor>> {
    let Listing { is_normalized, top, named, .. } = listings[0];
    let own = logits.gather(tokens, 1)?;
    // A normaliser of two zeros leaves the logits as they are.
    let max = if is_normalized { logits.max_keepdim(1)? } else { own.zeros_like()? };
    let log_mass =
        if is_normalized { Softmax::of(logits)?.log_total()? } else { own.zeros_like()? };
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
