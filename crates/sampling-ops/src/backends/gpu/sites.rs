//! Getting rows to where a kernel can read them. Most rows are read in place, and the rest are
//! copied.
//!
//! A [`Site`] is the place of one row. A kernel that `reads_anywhere` takes the address of each
//! row, so its rows can be in any number of tensors. Any other kernel gets one buffer for all the
//! logits, one for all the drafts, and one for all the second rows that are not among the logits.

use candle_core::{DType, Device, Result, Tensor};
use sampling_params::range::MAX_VOCAB_SIZE;

use super::launch::JobRows;
use crate::Logits;
use crate::device::join_rows;
use crate::logits::Site;
use crate::program::{Few, Job, SecondRow};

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

/// Returns the site on `device` of each of some `[columns]` rows, such as drafts' probabilities. A row can
/// come from any device and have any dtype.
fn of_vectors(vectors: &[Tensor], device: &Device, reads_anywhere: bool) -> Result<Vec<Site>> {
    let rows: Vec<Tensor> =
        vectors.iter().map(|row| readable(row, device)).collect::<Result<_>>()?;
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

/// Returns a row as a contiguous tensor on `device`, in a dtype that the kernel reads. A row that is
/// already so is not copied.
fn readable(row: &Tensor, device: &Device) -> Result<Tensor> {
    if row.dims1()? > 2 * MAX_VOCAB_SIZE {
        candle_core::bail!("a row reaches outside any vocabulary");
    }
    let row = match row.dtype() {
        DType::F32 | DType::BF16 | DType::F16 => row.clone(),
        _ => row.to_dtype(DType::F32)?,
    };
    if row.device().same_device(device) {
        row.contiguous()
    } else {
        // The row is copied out first, because moving a view would move all of its backing storage.
        row.force_contiguous()?.to_device(&Device::Cpu)?.to_device(device)
    }
}

/// The sites of all the rows that some jobs read.
pub(super) struct JobSites {
    /// Each job's own row, and after those the second rows that are among the logits.
    in_batch: Few<Site>,
    separate: Vec<Site>,
    drafts: Vec<Site>,
}

impl JobSites {
    pub(super) fn new(logits: &Logits<'_>, jobs: &[Job<'_>], reads_anywhere: bool) -> Result<Self> {
        let mut in_batch: Few<usize> = jobs.iter().map(|job| job.row).collect();
        let mut separate = Vec::new();
        for job in jobs {
            match job.second_row {
                Some(SecondRow::InBatch(row)) => in_batch.push(row),
                Some(SecondRow::Separate(row)) => {
                    separate.push(row.flatten_all()?.narrow(0, 0, logits.vocab_size())?);
                }
                None => {}
            }
        }
        let drafts: Vec<Tensor> = jobs.iter().filter_map(Job::draft).cloned().collect();
        Ok(Self {
            in_batch: of_logits(logits, &in_batch, reads_anywhere)?,
            separate: of_vectors(&separate, logits.device(), reads_anywhere)?,
            drafts: of_vectors(&drafts, logits.device(), reads_anywhere)?,
        })
    }

    /// Returns the rows of each job in turn. `jobs` must be those that the sites were found for.
    pub(super) fn rows_of<'s>(&'s self, jobs: &'s [Job<'_>]) -> impl Iterator<Item = JobRows<'s>> {
        let (own_rows, second_rows) = self.in_batch.split_at(jobs.len());
        // Only the jobs that have such a row have a site in these lists, so each of them takes the next one.
        let mut second_rows = second_rows.iter();
        let mut separate = self.separate.iter();
        let mut drafts = self.drafts.iter();
        jobs.iter().zip(own_rows).map(move |(job, own)| JobRows {
            number: job.row,
            own,
            second: job.second_row.and_then(|second| match second {
                SecondRow::InBatch(_) => second_rows.next(),
                SecondRow::Separate(_) => separate.next(),
            }),
            draft: job.draft().and_then(|draft| Some((drafts.next()?, draft.elem_count()))),
        })
    }
}
