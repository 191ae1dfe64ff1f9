//! A server for OpenAI's chat completions and completions, with streaming and continuous batching.
//!
//! ```text
//! cargo run --release --example serve -- --port 8000
//! ```
//!
//! [`http`] admits requests and sends their answers, and [`scheduler`] runs the model for them. `docs/serving.md` walks
//! through both.

mod http;
mod scheduler;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use runner::model::{Model, ModelFlags};
use runner::serving::Engine;

/// Serves one model at /v1/chat/completions, /v1/completions and /v1/models.
#[derive(Debug, Parser)]
struct Flags {
    /// The address to listen on. The server checks no API key, so anyone who can reach it can use it
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// The port to listen on; 0 picks a free one
    #[arg(long, value_name = "N", default_value = "8000")]
    port: u16,
    /// The most prompts that run at once
    #[arg(long, value_name = "N", default_value = "16")]
    max_running: NonZeroUsize,
    /// The most requests that wait besides. A further one gets the status 503
    #[arg(long, value_name = "N", default_value = "64")]
    max_waiting: u32,
    /// The largest body of a request, in bytes. A larger one gets the status 413
    #[arg(long, value_name = "N", default_value = "4194304")]
    max_body_bytes: NonZeroUsize,
    /// The most tokens of an output, if neither its request nor the model's files limit it
    #[arg(long, value_name = "N", default_value = "1024")]
    default_max_tokens: NonZeroUsize,
    /// The most tokens of one prompt that a step reads
    #[arg(long, value_name = "N", default_value = "64")]
    chunk: NonZeroUsize,
    #[command(flatten)]
    model: ModelFlags,
}

fn main() -> ExitCode {
    let announce = |address: SocketAddr| eprintln!("listening on http://{address}");
    runner::report::exit_code(run(&Flags::parse(), announce))
}

/// Serves until the process ends. `announce` is given the address once requests can be answered.
fn run(flags: &Flags, announce: impl FnOnce(SocketAddr)) -> Result<()> {
    // The port is taken first, so that one that is in use is reported before a model is downloaded.
    let address = SocketAddr::new(flags.host, flags.port);
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let model = Arc::new(Model::load(&flags.model)?);
    let api = runner::job::api_of(&model, flags.default_max_tokens.get())?;
    api.sampler()
        .warm_up(&model.network.device)
        .unwrap_or_else(|error| eprintln!("warning: {error}"));

    let (to_scheduler, arrivals) = mpsc::channel();
    let places = flags.max_running.get().saturating_add(flags.max_waiting as usize);
    let server = http::Server::new(
        api.clone(),
        model.clone(),
        to_scheduler,
        places,
        flags.max_body_bytes.get(),
    );
    announce(listener.local_addr()?);
    let http_thread = std::thread::spawn(move || server.run(listener));

    // The scheduler stays on this thread, because a GPU's tensors must be used on the thread that made them.
    let mut engine = Engine::new(&model, api.sampler(), flags.chunk.get());
    scheduler::run(&mut engine, &arrivals, flags.max_running.get());
    http_thread.join().map_err(|_| anyhow!("the HTTP server has panicked"))?
}
