//! Getting rows to where a kernel can read them. Most are there already.

use candle_core::{DType, Device, Result, Tensor};
use sampling_params::range::MAX_VOCAB_SIZE;

use crate::Logits;
use crate::device::join_rows;
use crate::logits::Site;
use crate::program::Few;

/// The site of each of `rows`. If they must move, the distinct ones are copied to one tensor.
pub(super) fn of_logits(
    logits: &Logits<'_>,
    rows: &[usize],
    reads_anywhere: bool,
) -> Result<Few<Site>> {
    if rows.iter().any(|&row| row >= logits.rows()) {
        candle_core::bail!("a job reaches outside the logits");
    }
    if logits.can_stay(reads_anywhere) {
        return Ok(rows.iter().map(|&row| logits.site(row)).collect());
    }
    let mut distinct = rows.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    let copy = logits.copy(&distinct)?;
    let site = |&row: &usize| {
        Site::inside(&copy, distinct.partition_point(|&other| other < row) * logits.vocab_size())
    };
    Ok(rows.iter().map(site).collect())
}

/// The site of each of some drafts' `[columns]` rows of probabilities, which can be anywhere and of any dtype.
pub(super) fn of_drafts(
    drafts: &[&Tensor],
    device: &Device,
    reads_anywhere: bool,
) -> Result<Vec<Site>> {
    let readable = |&draft: &&Tensor| {
        if draft.dims1()? > 2 * MAX_VOCAB_SIZE {
            candle_core::bail!("a draft's row reaches outside any vocabulary");
        }
        let draft = match draft.dtype() {
            DType::F32 | DType::BF16 | DType::F16 => draft.clone(),
            _ => draft.to_dtype(DType::F32)?,
        };
        match draft.device().same_device(device) {
            true => draft.contiguous(),
            // Moving a view would move all of its backing storage.
            false => draft.force_contiguous()?.to_device(&Device::Cpu)?.to_device(device),
        }
    };
    let rows: Vec<Tensor> = drafts.iter().map(readable).collect::<Result<_>>()?;
    if reads_anywhere || rows.is_empty() {
        return Ok(rows.iter().map(|row| Site::inside(row, row.layout().start_offset())).collect());
    }
    let (joined, mut end) = (join_rows(&rows)?, 0);
    let site = |row: &Tensor| {
        end += row.elem_count();
        Site::inside(&joined, end - row.elem_count())
    };
    Ok(rows.iter().map(site).collect())
}
