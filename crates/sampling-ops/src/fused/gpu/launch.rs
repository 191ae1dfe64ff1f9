//! The arguments of one launch, which every platform gets in the same form.
//!
//! The words are the number of jobs and of groups, the dtype and the vocabulary size, and then where
//! each job starts. A job is its row's offset in bytes (two words), its record's offset and length,
//! and its [program](super::program). The output is each job's token, and then the records.

use candle_core::{DType, Result, Tensor};

use super::program::Program;
use crate::batch::{BLOCK, Job};
use crate::fused::Work;
use crate::logits::{Rows, Store};

/// Enough to fill the largest GPUs.
const MOST_GROUPS: usize = 512;
const MOST_SCRATCH_BYTES: usize = 1 << 29;

/// Every offset in `words` is inside the logits, the scratch or the output. The kernels rely on it.
#[cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]
pub(super) struct Launch {
    /// The offsets are from the start of its storage.
    pub(super) logits: Tensor,
    pub(super) words: Vec<u32>,
    pub(super) groups: usize,
    pub(super) scratch_len: usize,
    pub(super) output_len: usize,
}

impl Launch {
    /// `jobs` is not empty.
    pub(super) fn new(rows: &Rows<'_>, jobs: &[Job<'_>], work: Work) -> Result<Self> {
        let vocab_size = rows.vocab_size();
        let in_place = match &rows.store {
            Store::Matrix(matrix) if matrix.stride()[1] == 1 => Some(matrix.clone()),
            _ => None,
        };
        let is_gathered = in_place.is_none();
        let gathered = || rows.gather(&jobs.iter().map(|job| job.row).collect::<Vec<_>>());
        let logits = in_place.map_or_else(gathered, Ok)?;
        let dtype = match logits.dtype() {
            DType::F32 => 0,
            DType::BF16 => 1,
            DType::F16 => 2,
            _ => candle_core::bail!("the fused sampler reads only f32, bf16 and f16"),
        };

        let group_scratch = vocab_size.div_ceil(BLOCK) * (3 + BLOCK);
        let groups =
            jobs.len().min(MOST_GROUPS).min(MOST_SCRATCH_BYTES / size_of::<f32>() / group_scratch);
        let mut words = vec![jobs.len() as u32, groups as u32, dtype, vocab_size as u32];
        words.resize(4 + jobs.len(), 0);
        let mut output_len = jobs.len();
        for (index, job) in jobs.iter().enumerate() {
            let row = if is_gathered { index } else { job.row };
            if row >= logits.dim(0)? || !job.is_within(vocab_size) {
                candle_core::bail!("a job reaches outside the logits");
            }
            let start = logits.layout().start_offset() + row * logits.stride()[0];
            let (bytes, record_len) =
                ((start * logits.dtype().size_in_bytes()) as u64, work.record_len(job, vocab_size));
            words[4 + index] = words.len() as u32;
            words.extend([
                bytes as u32,
                (bytes >> 32) as u32,
                output_len as u32,
                record_len as u32,
            ]);
            output_len += record_len;

            let program = Program { words: &mut words, job, vocab_size };
            match work {
                Work::Draw => program.draw(),
                Work::Filter => program.filter(),
            }
        }
        if u32::try_from(output_len.max(words.len())).is_err() {
            candle_core::bail!(
                "the batch has {output_len} values of output, but a GPU launch can have at most {}",
                u32::MAX
            );
        }
        Ok(Self { logits, words, groups, scratch_len: groups * group_scratch, output_len })
    }
}
