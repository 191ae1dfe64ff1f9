//! Getting rows to where a kernel can read them. Most rows are read in place, and the rest are
//! copied.
//!
//! A [`Site`] is the place of one row. A kernel that `reads_anywhere` takes the address of each
//! row, so its rows can be in any number of tensors. Any other kernel gets one buffer for all the
//! logits, and one for all the drafts.

use candle_core::{DType, Device, Result, Tensor};
use sampling_params::range::MAX_VOCAB_SIZE;

use crate::Logits;
use crate::device::join_rows;
use crate::logits::Site;
use crate::program::Few;

/// Returns the site of each of `rows`. If the kernel cannot read them in place, each distinct row
/// is copied once, into one new tensor.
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
        let row_in_copy = distinct.partition_point(|&other| other < row);
        Site::inside(&copy, row_in_copy * logits.vocab_size())
    };
    Ok(rows.iter().map(site).collect())
}

/// Returns the site on `device` of each draft's `[columns]` row of probabilities. A row can come
/// from any device and have any dtype.
pub(super) fn of_drafts(
    drafts: &[&Tensor],
    device: &Device,
    reads_anywhere: bool,
) -> Result<Vec<Site>> {
    let rows: Vec<Tensor> =
        drafts.iter().map(|draft| readable_draft(draft, device)).collect::<Result<_>>()?;
    if reads_anywhere || rows.is_empty() {
        return Ok(rows.iter().map(|row| Site::inside(row, row.layout().start_offset())).collect());
    }
    let joined = join_rows(&rows)?;
    let mut sites = Vec::with_capacity(rows.len());
    let mut start = 0;
    for row in &rows {
        sites.push(Site::inside(&joined, start));
        start += row.elem_count();
    }
    Ok(sites)
}

/// Returns a draft's row as a contiguous tensor on `device`, in a dtype that the kernel reads. A row
/// that is already so is not copied.
fn readable_draft(draft: &Tensor, device: &Device) -> Result<Tensor> {
    if draft.dims1()? > 2 * MAX_VOCAB_SIZE {
        candle_core::bail!("a draft's row reaches outside any vocabulary");
    }
    let draft = match draft.dtype() {
        DType::F32 | DType::BF16 | DType::F16 => draft.clone(),
        _ => draft.to_dtype(DType::F32)?,
    };
    if draft.device().same_device(device) {
        draft.contiguous()
    } else {
        // The row is copied out first, because moving a view would move all of its backing storage.
        draft.force_contiguous()?.to_device(&Device::Cpu)?.to_device(device)
    }
}
