//! How much of each row the GPU kernel loads, counted in the emulator.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::{Sampler, SamplingParams, SamplingPath};
use sampling_ops::backend::take_emulated_work;

use crate::contestants::sequence_after;
use crate::table::{Table, number, verdict};
use crate::workloads;

const STREAMS: u32 = 8;

pub fn print_table([wide, narrow]: &[Tensor; 2]) -> Result<()> {
    let sizes = format!("{} and {} tokens", wide.dim(1)?, narrow.dim(1)?);
    let table = Table::start(
        &format!("The GPU kernel's loads ÷ the vocabulary, at {sizes}"),
        "workload",
        &["wide", "worst", "narrow", "worst", "limit", "wide"],
    );
    for workload in workloads::all()? {
        let params = &workload.params;
        let ((wide, worst_wide), (narrow, worst_narrow)) =
            (passes(params, wide)?, passes(params, narrow)?);
        let limit = if params.top_p.is_some() && params.top_k.is_none() { 1.5 } else { 1.15 };
        let mut cells =
            [wide, worst_wide, narrow, worst_narrow, limit].map(|it| number(it, 2)).to_vec();
        cells.push(verdict(worst_wide <= limit));
        table.line(workload.name, &cells);
    }
    Ok(())
}

/// The mean over the rows, and the most of any row.
fn passes(params: &SamplingParams, logits: &Tensor) -> Result<(f64, f64)> {
    let (rows, vocab_size) = logits.dims2()?;
    let sampler = Sampler::builder(vocab_size).path(SamplingPath::Emulated).build();
    let (mut total, mut worst) = (0.0, 0f64);
    for row in 0..rows {
        let row = logits.get(row)?;
        let sequence = sequence_after(&sampler, params, &workloads::history(&row.to_vec1()?))?;
        for stream in 0..STREAMS {
            sampler.sample(&row, [&sequence.fork(stream)])?.remove(0)?;
        }
        let passes = take_emulated_work().loads as f64 / f64::from(STREAMS) / vocab_size as f64;
        (total, worst) = (total + passes, worst.max(passes));
    }
    Ok((total / rows as f64, worst))
}
