//! Time per row on real logits, beside candle's `LogitsProcessor` and one bare read of the row.
//!
//! ```text
//! cargo bench --bench sampling
//! ```

mod read;
mod timing;
mod workloads;

use std::hint::black_box;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};
use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use sampling_engine::Sampler;

use timing::{Contestant, race};
use workloads::Workload;

const FILES: [&str; 2] = ["xlmr", "smollm2"];
/// The vocabulary size at which the speed targets are set.
const TARGET_VOCAB_SIZE: usize = 250_002;
/// candle sizes its thread pools from these.
const THREAD_VARIABLES: [&str; 2] = ["CANDLE_NUM_THREADS", "RAYON_NUM_THREADS"];

fn main() -> Result<ExitCode> {
    if THREAD_VARIABLES.iter().any(|name| std::env::var(name).as_deref() != Ok("1")) {
        // Changing this process's own environment would take `unsafe`.
        let status = Command::new(std::env::current_exe()?)
            .envs(THREAD_VARIABLES.map(|name| (name, "1")))
            .status()?;
        return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    println!("Microseconds per row on one thread, averaged over each file's rows.");
    for file in FILES {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("tests/data/logits/{file}.safetensors"));
        let logits = runner::logits_file::read(&path)?;
        print_table(file, &logits.to_dtype(DType::F32)?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn print_table(file: &str, logits: &Tensor) -> Result<()> {
    let (rows, vocab_size) = logits.dims2()?;
    println!("\n{file}: {rows} rows of {vocab_size} tokens\n");
    println!(
        "| workload                    |  fused |   read | reads |   candle | speed-up | target     |   bf16 |    f16 |"
    );
    println!(
        "|-----------------------------|-------:|-------:|------:|---------:|---------:|------------|-------:|-------:|"
    );
    for workload in workloads::all()? {
        let mut means = [0.0; 5];
        for row in 0..rows {
            let times = time_row(
                &workload,
                &Tensor::new(logits.get(row)?.to_vec1::<f32>()?, &Device::Cpu)?,
            )?;
            means.iter_mut().zip(times).for_each(|(mean, time)| *mean += time / rows as f64);
        }
        let [fused, read, candle, bf16, f16] = means;
        let (reads, speed_up) = (fused / read, candle / fused);
        let target = match workload.target_speed_up.filter(|_| vocab_size == TARGET_VOCAB_SIZE) {
            Some(target) => {
                format!("{target}× {}", if speed_up >= target { "met" } else { "MISSED" })
            }
            None => String::new(),
        };
        println!(
            "| {:<27} | {fused:>6.1} | {read:>6.1} | {reads:>5.2} | {candle:>8.1} | {speed_up:>7.1}× \
             | {target:<10} | {bf16:>6.1} | {f16:>6.1} |",
            workload.name
        );
    }
    Ok(())
}

fn time_row(workload: &Workload, row: &Tensor) -> Result<[f64; 5]> {
    // The very memory that the samplers read: a copy could be aligned or cached differently.
    let (storage, _) = row.storage_and_layout();
    let Storage::Cpu(CpuStorage::F32(values)) = &*storage else {
        bail!("the row is not f32 on the CPU");
    };
    let history = workloads::history(values);
    let bare_read: Contestant<'_> = Box::new(|| {
        black_box(read::maximum(black_box(values)));
        Ok(())
    });
    race([
        fused(workload, row.clone(), &history)?,
        bare_read,
        workload.candle(row, &history),
        fused(workload, row.to_dtype(DType::BF16)?, &history)?,
        fused(workload, row.to_dtype(DType::F16)?, &history)?,
    ])
}

/// The public call, with new noise each time.
fn fused(workload: &Workload, row: Tensor, history: &[u32]) -> Result<Contestant<'static>> {
    let sampler = Sampler::new(row.elem_count());
    let mut sequence = sampler.sequence(&workload.params, &[])?;
    history.iter().try_for_each(|&token| sequence.push(token))?;
    Ok(Box::new(move || {
        sequence.set_stream(sequence.stream().wrapping_add(1));
        black_box(sampler.sample(&row, [&sequence])?.remove(0)?);
        Ok(())
    }))
}
