//! A draw that has been queued on a device.

use candle_core::{Device, Result, Tensor};

use crate::batch::Outcome;

/// Jobs whose tokens are a tensor already. Dropping it is safe.
pub struct Submitted {
    /// `[jobs]` in u32. A job that fails has token 0.
    pub tokens: Tensor,
    /// Waits for each job's outcome.
    pub wait: Box<dyn FnOnce() -> Result<Vec<Outcome>> + Send>,
}

impl Submitted {
    /// For jobs that have run.
    pub fn done(outcomes: Vec<Outcome>, device: &Device) -> Result<Self> {
        let tokens = outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |drawn| drawn.token));
        Ok(Self { tokens: Tensor::from_iter(tokens, device)?, wait: Box::new(|| Ok(outcomes)) })
    }
}

/// `known`, with its gaps filled in turn from the device's `queued` tokens.
pub fn merge_tokens(known: &[Option<u32>], queued: &Tensor) -> Result<Tensor> {
    if known.iter().all(Option::is_none) {
        return Ok(queued.clone());
    }
    let mut next = known.len() as u32..;
    let places = (0..)
        .zip(known)
        .map(|(place, token)| token.map_or_else(|| next.next().unwrap_or(0), |_| place));
    let places = Tensor::from_iter(places, queued.device())?;
    let known = Tensor::from_iter(known.iter().map(|token| token.unwrap_or(0)), queued.device())?;
    Tensor::cat(&[&known, queued], 0)?.index_select(&places, 0)
}
