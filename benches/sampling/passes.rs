//! How much of each row the GPU kernel loads, counted in the emulator.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::{Sampler, SamplingParams, SamplingPath};
use sampling_ops::backend::take_emulated_loads;

use crate::workloads;

const MOST_PASSES: f64 = 3.0;
const STREAMS: u32 = 8;

pub fn print_table([wide, narrow]: &[Tensor; 2]) -> Result<()> {
    println!(
        "\nThe GPU kernel's loads ÷ the vocabulary, at {} and {} tokens\n",
        wide.dim(1)?,
        narrow.dim(1)?
    );
    println!(
        "| workload                    |  wide | worst | narrow | worst | {MOST_PASSES} passes |"
    );
    println!("|-----------------------------|------:|------:|-------:|------:|----------|");
    for workload in workloads::all()? {
        let params = &workload.params;
        let ((wide, worst_wide), (narrow, worst_narrow)) =
            (passes(params, wide)?, passes(params, narrow)?);
        let is_held =
            params.repetition_penalty.is_none() && params.top_p.is_some() == params.top_k.is_some();
        let verdict = match is_held {
            true if wide.max(narrow) <= MOST_PASSES => "met",
            true => "MISSED",
            false => "",
        };
        println!(
            "| {:<27} | {wide:>5.2} | {worst_wide:>5.2} | {narrow:>6.2} | {worst_narrow:>5.2} | {verdict:<8} |",
            workload.name
        );
    }
    Ok(())
}

/// The mean over the rows, and the most of any row.
fn passes(params: &SamplingParams, logits: &Tensor) -> Result<(f64, f64)> {
    let (rows, vocab_size) = logits.dims2()?;
    let sampler = Sampler::builder(vocab_size).path(SamplingPath::Emulated).build();
    let (mut total, mut worst) = (0.0, 0f64);
    for row in 0..rows {
        let (row, mut sequence) = (logits.get(row)?, sampler.sequence(params, &[])?);
        workloads::history(&row.to_vec1()?)
            .into_iter()
            .try_for_each(|token| sequence.push(token))?;
        for stream in 0..STREAMS {
            sampler.sample(&row, [&sequence.fork(stream)])?.remove(0)?;
        }
        let passes = take_emulated_loads() as f64 / f64::from(STREAMS) / vocab_size as f64;
        (total, worst) = (total + passes, worst.max(passes));
    }
    Ok((total / rows as f64, worst))
}
