//! The whole pipeline as one candle custom op.

mod cpu;
mod parallel;

use candle_core::{CpuStorage, CustomOp1, Device, Layout, Result, Shape, Tensor};

use crate::batch::{Backend, Drawn, Job, Outcome, RowFault, packed};
use cpu::Source;

/// The fused kernel. It runs on the CPU; logits on another device are copied over first.
#[derive(Clone, Copy, Debug)]
pub struct Fused;

impl Backend for Fused {
    fn draw(&self, logits: &Tensor, jobs: &[Job<'_>]) -> Result<Vec<Outcome>> {
        packed::read(&host_rows(logits)?.apply_op1_no_bwd(&DrawOp { jobs })?)
    }

    fn filter(&self, logits: &Tensor, jobs: &[Job<'_>]) -> Result<(Tensor, Vec<Option<RowFault>>)> {
        let output = host_rows(logits)?.apply_op1_no_bwd(&FilterOp { jobs })?;
        let columns = logits.dim(1)?;
        let filtered = output.narrow(1, 0, columns)?.contiguous()?.to_device(logits.device())?;
        Ok((filtered, packed::read_faults(&output.narrow(1, columns, packed::WIDTH)?)?))
    }
}

/// The logits with each row as one run of host memory: in the usual case, as they are.
fn host_rows(logits: &Tensor) -> Result<Tensor> {
    if !logits.device().is_cpu() {
        // Reading back a view would copy all of its backing storage.
        return logits.force_contiguous()?.to_device(&Device::Cpu);
    }
    match logits.stride() {
        [_, 1] => Ok(logits.clone()),
        _ => logits.contiguous(),
    }
}

struct DrawOp<'a> {
    jobs: &'a [Job<'a>],
}

impl CustomOp1 for DrawOp<'_> {
    fn name(&self) -> &'static str {
        "fused-sampling-draw"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let matrix = Matrix::new(storage, layout)?;
        let mut outcomes = vec![0.0; self.jobs.len() * packed::WIDTH];
        parallel::for_each_job(self.jobs, matrix.columns, &mut outcomes, |job, outcome| {
            outcome.copy_from_slice(&packed::pack(cpu::draw(matrix.row(job.row), job)));
        });
        Ok((CpuStorage::F32(outcomes), (self.jobs.len(), packed::WIDTH).into()))
    }
}

/// A custom op has one output, so each row's outcome follows its logits.
struct FilterOp<'a> {
    jobs: &'a [Job<'a>],
}

impl CustomOp1 for FilterOp<'_> {
    fn name(&self) -> &'static str {
        "fused-sampling-filter"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let matrix = Matrix::new(storage, layout)?;
        let width = matrix.columns + packed::WIDTH;
        let mut output = vec![f32::NEG_INFINITY; self.jobs.len() * width];
        parallel::for_each_job(self.jobs, matrix.columns, &mut output, |job, row| {
            let (logits, outcome) = row.split_at_mut(matrix.columns);
            let written = cpu::write_survivors(matrix.row(job.row), job, logits);
            outcome.copy_from_slice(&packed::pack(written.map(|()| Drawn::default())));
        });
        Ok((CpuStorage::F32(output), (self.jobs.len(), width).into()))
    }
}

/// Rows of logits, borrowed from a tensor's storage.
struct Matrix<'a> {
    elements: Source<'a>,
    offset: usize,
    row_stride: usize,
    columns: usize,
}

impl<'a> Matrix<'a> {
    fn new(storage: &'a CpuStorage, layout: &Layout) -> Result<Self> {
        let elements = match storage {
            CpuStorage::F32(values) => Source::F32(values),
            CpuStorage::BF16(values) => Source::Bf16(values),
            CpuStorage::F16(values) => Source::F16(values),
            _ => candle_core::bail!("the fused sampler reads only f32, bf16 and f16"),
        };
        let (_, columns) = layout.shape().dims2()?;
        Ok(Self {
            elements,
            offset: layout.start_offset(),
            row_stride: layout.stride()[0],
            columns,
        })
    }

    fn row(&self, row: usize) -> Source<'a> {
        let start = self.offset + row * self.row_stride;
        self.elements.slice(start..start + self.columns)
    }
}
