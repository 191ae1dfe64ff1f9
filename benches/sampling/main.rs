//! Time per row on real logits, beside one bare read of the row.
//!
//! ```text
//! cargo bench --bench sampling            # every table
//! cargo bench --bench sampling -- stages  # or peers, logprobs, repeats, gpu or passes
//! ```

mod contestants;
mod gpu;
mod logprobs;
#[cfg(feature = "emulator")]
mod passes;
mod peers;
mod read;
mod repeats;
mod stages;
mod timing;
mod workloads;

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};
use candle_core::{DType, Tensor};

const FILES: [&str; 2] = ["xlmr", "smollm2"];
const TABLES: [&str; 6] = ["peers", "stages", "logprobs", "repeats", "gpu", "passes"];
/// candle sizes its thread pools from these.
const THREAD_VARIABLES: [&str; 2] = ["CANDLE_NUM_THREADS", "RAYON_NUM_THREADS"];

fn main() -> Result<ExitCode> {
    // cargo adds `--bench`.
    let asked: Vec<String> =
        std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    if let Some(name) = asked.iter().find(|name| !TABLES.contains(&name.as_str())) {
        bail!("the table is {name:?}, but must be one of {}", TABLES.join(", "));
    }
    if THREAD_VARIABLES.iter().any(|name| std::env::var(name).as_deref() != Ok("1")) {
        // Changing this process's own environment would take `unsafe`.
        let status = Command::new(std::env::current_exe()?)
            .args(asked)
            .envs(THREAD_VARIABLES.map(|name| (name, "1")))
            .status()?;
        return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }

    println!("Microseconds per row on one thread, averaged over each file's rows.");
    let is_asked = |table: &str| asked.is_empty() || asked.iter().any(|name| name == table);
    let logits = [load(FILES[0])?, load(FILES[1])?];
    if is_asked("peers") {
        FILES
            .iter()
            .zip(&logits)
            .try_for_each(|(file, logits)| peers::print_table(file, logits))?;
    }
    if is_asked("stages") {
        stages::print_table(&logits)?;
    }
    if is_asked("logprobs") {
        logprobs::print_table(&logits)?;
    }
    if is_asked("repeats") {
        repeats::print_table()?;
    }
    if is_asked("gpu") {
        gpu::print_table(&logits[0])?;
    }
    if is_asked("passes") {
        #[cfg(feature = "emulator")]
        passes::print_table(&logits)?;
        #[cfg(not(feature = "emulator"))]
        println!(
            "\nThe table of the GPU kernel's passes is skipped: it needs --features emulator."
        );
    }
    Ok(ExitCode::SUCCESS)
}

fn load(file: &str) -> Result<Tensor> {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/data/logits/{file}.safetensors"));
    Ok(runner::logits_file::read(&path)?.to_dtype(DType::F32)?)
}
