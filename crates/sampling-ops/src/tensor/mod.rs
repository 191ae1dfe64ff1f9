//! Plans run through the [`filters`](crate::filters), on the logits' own device.

mod draw;
mod steps;

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};

use candle_core::{DType, Result, Tensor};
use sampling_params::plan::Step;

use crate::batch::{Backend, Job, Outcome, packed};
use crate::filters::rows::{constant, first_set, is_nan, survivors, where_or};

/// Plain tensor ops, with one read-back for the whole batch.
#[derive(Clone, Copy, Debug)]
pub struct TensorOps;

impl Backend for TensorOps {
    fn draw(&self, logits: &Tensor, jobs: &[Job<'_>]) -> Result<Vec<Outcome>> {
        Ok(self.filter_and_draw(logits, jobs)?.1)
    }

    fn filter_and_draw(&self, logits: &Tensor, jobs: &[Job<'_>]) -> Result<(Tensor, Vec<Outcome>)> {
        let raw = select_rows(logits, jobs.iter().map(|job| job.row))?;
        let filtered = run_plans(&raw, jobs)?;

        let first_nan = first_set(&is_nan(&raw)?)?;
        let is_clean = first_nan.eq(raw.dim(1)? as f32)?;
        let has_token = survivors(&filtered)?.max_keepdim(1)?;
        let status = where_or(
            &has_token,
            &constant(packed::DRAWN as f32, &first_nan)?,
            packed::NO_TOKEN as f32,
        )?;
        let status = where_or(&is_clean, &status, packed::NAN as f32)?;

        // A bad row draws from zeros, so that no index is out of range on the device.
        let tokens = draw::race(&where_or(&is_clean.minimum(&has_token)?, &filtered, 0.0)?, jobs)?;
        let outcomes = Tensor::cat(&[status, is_clean.where_cond(&tokens, &first_nan)?], 1)?;
        Ok((filtered, packed::read(&outcomes.to_dtype(DType::U32)?)?))
    }
}

/// The given rows as contiguous f32.
fn select_rows(logits: &Tensor, rows: impl Iterator<Item = usize>) -> Result<Tensor> {
    let rows = Tensor::from_iter(rows.map(|row| row as u32), logits.device())?;
    logits.detach().contiguous()?.index_select(&rows, 0)?.to_dtype(DType::F32)
}

/// Runs rows whose plans have the same stages in the same order together, so that no row pays
/// for another's stages. Row `i` of `logits` belongs to job `i`.
fn run_plans(logits: &Tensor, jobs: &[Job<'_>]) -> Result<Tensor> {
    let mut groups: HashMap<Vec<Discriminant<Step>>, Vec<usize>> = HashMap::new();
    for (index, job) in jobs.iter().enumerate() {
        groups.entry(job.plan.steps.iter().map(discriminant).collect()).or_default().push(index);
    }

    let mut filtered = Vec::with_capacity(groups.len());
    for members in groups.values() {
        let group: Vec<Job<'_>> = members.iter().map(|&index| jobs[index]).collect();
        filtered.push(steps::run(select_rows(logits, members.iter().copied())?, &group)?);
    }
    let mut places = vec![0; jobs.len()];
    for (place, &index) in groups.values().flatten().enumerate() {
        places[index] = place;
    }
    select_rows(&Tensor::cat(&filtered, 0)?, places.into_iter())
}
