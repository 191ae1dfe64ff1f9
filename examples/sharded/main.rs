//! Generates text with the LM head split by columns between MPI ranks.
//!
//! ```text
//! cargo build --release --features mpi --example sharded
//! mpirun -n 2 target/release/examples/sharded --prompt "Why is the sky blue?" --temperature 0.7
//! ```

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use clap::Parser;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use runner::flags::{PromptFlags, SamplingFlags};
use runner::generation;
use runner::model::{Model, ModelFlags};
use runner::serving::{Engine, PROMPT_CHUNK};
use sampling_engine::sharded::{Mpi, ShardedSampler, Traffic};
use sampling_ops::backend::empty;

/// Generates text under mpirun. Every rank runs the whole model but only its own columns of the
/// LM head. Rank 0 prints the text, and the bytes exchanged on stderr.
#[derive(Debug, Parser)]
struct Flags {
    #[command(flatten)]
    prompts: PromptFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let universe = match mpi::initialize().context("cannot start MPI") {
        Ok(universe) => universe,
        Err(error) => return runner::report::exit_code(Err(error)),
    };
    let result = run(&flags, universe.world());
    if result.is_err() {
        // Finalising would wait for ranks that may be waiting for this one.
        std::mem::forget(universe);
    }
    runner::report::exit_code(result)
}

fn run(flags: &Flags, world: SimpleCommunicator) -> Result<()> {
    let (rank, ranks) = (world.rank() as usize, world.size() as usize);
    let settings = flags.sampling.layer()?;
    // Rank 0 goes first, so that only one rank downloads.
    let early = (rank == 0).then(|| Model::load(&flags.model)).transpose()?;
    world.barrier();
    let model = early.map_or_else(|| Model::load(&flags.model), Ok)?;
    let mut parsed = model.resolve(settings)?;

    let width = model.llama()?.head().dim(0)?;
    ensure!(
        ranks <= width,
        "there are {ranks} ranks, but must be at most the LM head's {width} columns"
    );
    let columns = width * rank / ranks..width * (rank + 1) / ranks;
    let head = model.llama()?.head().narrow(0, columns.start, columns.len())?.t()?;
    let sampler = model.sampler().build();
    let mut sharded = ShardedSampler::new(sampler.clone(), Mpi(world), columns)?;

    let mut requests = generation::requests(
        &flags.prompts,
        |prompt| model.encode(prompt),
        &mut parsed,
        |params, prompt| sharded.group(params, prompt),
    )?;
    if rank == 0 {
        runner::report::settings(&parsed, requests[0].seed);
    }

    let mut engine = Engine::new(&model, &sampler, PROMPT_CHUNK);
    let mut out: Box<dyn Write> =
        if rank == 0 { Box::new(io::stdout().lock()) } else { Box::new(io::sink()) };
    let (before, mut steps, mut rows) = (sharded.traffic(), 0, 0);
    let own_logits = |hidden: &Tensor| match hidden.dim(0)? {
        0 => Ok(empty((0, head.dim(1)?), hidden.dtype(), hidden.device())?),
        _ => Ok(hidden.matmul(&head)?),
    };
    generation::answer(&model, &flags.prompts, &mut requests, &mut out, |requests| {
        engine.step_with(requests, own_logits, |logits, batch, groups| {
            (steps, rows) = (steps + 1, rows + batch.rows().len());
            sharded.step_groups(logits, batch, groups, &[])
        })
    })?;
    if rank == 0 {
        engine.timing.report();
        let gathered_bytes =
            rows * size_of::<f32>() * model.vocab_size.div_ceil(ranks) * (ranks - 1);
        report_traffic(before, sharded.traffic(), steps, gathered_bytes);
    }
    runner::serving::check_all(&requests)
}

fn report_traffic(before: Traffic, after: Traffic, steps: usize, gathered_bytes: usize) {
    let per_step = |total: u64| total as f64 / steps as f64;
    eprintln!(
        "each rank received {:.0} bytes in {:.1} rounds per step, where whole f32 rows would be {:.0}; {} row(s) were gathered whole",
        per_step(after.bytes_received - before.bytes_received),
        per_step(after.rounds - before.rounds),
        per_step(gathered_bytes as u64),
        after.gathered_rows,
    );
}
