//! Time per row on real logits, beside one bare read of the row and the other samplers.
//!
//! ```text
//! cargo bench --bench sampling -- --llama-cpp /path/to/libllama.so
//! cargo bench --bench sampling -- --help
//! ```

mod chart;
mod cold;
mod contestants;
mod drafts;
mod filter_list;
mod filters;
mod generation;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod gpu;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod gpu_filters;
#[cfg(any(feature = "cuda", feature = "metal"))]
mod gpu_settings;
mod growth;
mod head;
mod llama_cpp;
mod logprobs;
mod marks;
#[cfg(feature = "emulator")]
mod passes;
mod peers;
mod read;
mod rivals;
mod share;
mod stages;
mod table;
mod threads;
mod timing;
mod workloads;
mod worst;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use clap::{Parser, ValueEnum};
use runner::model::ModelFlags;

use llama_cpp::LlamaCpp;

/// candle sizes its thread pools from these, once for the process.
const THREAD_VARIABLES: [&str; 2] = ["CANDLE_NUM_THREADS", "RAYON_NUM_THREADS"];

/// Times the sampler, in microseconds per row on one thread unless a table says otherwise.
#[derive(Debug, Parser)]
struct Flags {
    /// The tables to print [default: all but head and share]
    tables: Vec<Part>,
    /// llama.cpp's shared library, to time its sampler chain too
    #[arg(long, value_name = "FILE")]
    llama_cpp: Option<PathBuf>,
    /// Draws the first cold table into this SVG file
    #[arg(long, value_name = "FILE", requires = "llama_cpp")]
    chart: Option<PathBuf>,
    /// The output of benches/gpu/peers.py, to show in the two GPU tables
    #[arg(long, value_name = "FILE")]
    gpu_peers: Option<PathBuf>,
    /// The model of the share table
    #[command(flatten)]
    model: ModelFlags,
    /// Prints this table in this process, whose thread pools are sized for it
    #[arg(long, hide = true)]
    here: Option<Part>,
    /// cargo adds it
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Common settings after a forward pass, beside candle and llama.cpp
    Cold,
    /// The same with warm caches
    Peers,
    /// The rows and settings that leave least to prune
    Worst,
    /// A mixed batch on one thread and on two
    Threads,
    /// Ten times the batch or the history
    Growth,
    /// Each stage alone
    Stages,
    /// Each filter as a tensor op, beside its plain form
    Filters,
    /// What logprobs add
    Logprobs,
    /// What watermarks and guidance add
    Marks,
    /// Drafting with probabilities, and verifying by rejection
    Drafts,
    /// Sampling from hidden states, beside the whole product; it downloads two models
    Head,
    /// Batches on a GPU
    Gpu,
    /// Each kind of setting on a GPU, alone and as the one slow row of a batch
    GpuSettings,
    /// The filters on a GPU
    GpuFilters,
    /// The GPU kernel's loads, counted in the emulator
    Passes,
    /// The sampler's share of a real model's token; it downloads the model
    Share,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    runner::report::exit_code(match flags.here {
        Some(part) => print(part, &flags),
        None => print_each_in_a_process(&flags),
    })
}

fn print_each_in_a_process(flags: &Flags) -> Result<()> {
    let is_asked = |part: &Part| match flags.tables.as_slice() {
        [] => ![Part::Share, Part::Head].contains(part),
        tables => tables.contains(part),
    };
    ensure!(flags.chart.is_none() || is_asked(&Part::Cold), "--chart needs the cold table");
    for part in Part::value_variants().iter().copied().filter(is_asked) {
        let name = part.to_possible_value().context("every table has a name")?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).args(["--here", name.get_name()]);
        match part {
            Part::Share | Part::Head => &mut command,
            Part::Threads => command.envs(THREAD_VARIABLES.map(|name| (name, "2"))),
            _ => command.envs(THREAD_VARIABLES.map(|name| (name, "1"))),
        };
        ensure!(command.status()?.success(), "the {} table failed", name.get_name());
    }
    Ok(())
}

fn print(part: Part, flags: &Flags) -> Result<()> {
    let library = flags.llama_cpp.as_deref().map(LlamaCpp::load).transpose()?;
    let files = [load("xlmr")?, load("smollm2")?];
    let [wide, narrow] = &files;
    match part {
        Part::Cold => {
            let bars = cold::print_table(wide, library.as_ref())?;
            cold::print_table(narrow, library.as_ref())?;
            if library.is_none() {
                println!("\nWithout --llama-cpp, the speed-ups are over candle alone.");
            }
            let Some(path) = &flags.chart else { return Ok(()) };
            std::fs::write(path, chart::draw(wide.dim(1)?, &bars)?)
                .with_context(|| format!("cannot write {path:?}"))
        }
        Part::Peers => files.iter().try_for_each(|file| peers::print_table(file, library.as_ref())),
        Part::Worst => worst::print_table(wide, library.as_ref()),
        Part::Threads => threads::print_table(&files),
        Part::Growth => growth::print_table(wide),
        Part::Marks => marks::print_table(wide),
        Part::Drafts => files.iter().try_for_each(drafts::print_table),
        Part::Head => head::print_tables().and_then(|()| generation::print_table(&flags.model)),
        Part::Stages => stages::print_table(&files),
        Part::Filters => filters::print_tables(wide),
        Part::Logprobs => logprobs::print_table(&files),
        #[cfg(not(any(feature = "cuda", feature = "metal")))]
        Part::Gpu | Part::GpuSettings | Part::GpuFilters => {
            ensure!(flags.gpu_peers.is_none(), "--gpu-peers needs --features cuda or metal");
            println!("\nThe GPU table is skipped: it needs --features cuda or metal.");
            Ok(())
        }
        #[cfg(any(feature = "cuda", feature = "metal"))]
        Part::Gpu => gpu::print_table(wide, flags.gpu_peers.as_deref()),
        #[cfg(any(feature = "cuda", feature = "metal"))]
        Part::GpuSettings => gpu_settings::print_table(wide),
        #[cfg(any(feature = "cuda", feature = "metal"))]
        Part::GpuFilters => gpu_filters::print_table(wide, flags.gpu_peers.as_deref()),
        #[cfg(feature = "emulator")]
        Part::Passes => passes::print_table(&files),
        #[cfg(not(feature = "emulator"))]
        Part::Passes => {
            println!(
                "\nThe table of the GPU kernel's passes is skipped: it needs --features emulator."
            );
            Ok(())
        }
        Part::Share => share::print_table(&flags.model),
    }
}

fn load(file: &str) -> Result<Tensor> {
    let path = format!("tests/data/logits/{file}.safetensors");
    Ok(runner::logits_file::read(path.as_ref())?.to_dtype(DType::F32)?)
}
