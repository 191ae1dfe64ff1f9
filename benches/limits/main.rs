//! What a stranger's request can cost under `untrusted_limits`, and what grammars and tools cost.
//!
//! `cargo bench --bench limits [-- NAME]` runs the lines whose names have NAME in them.

mod grammars;
mod guided;
mod search;
mod tools;
mod workload;

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Tensor;
use peak_alloc::PeakAlloc;
use sampling_engine::{Dialect, Sampler, SamplingParams};
use workload::{PROMPT, WIDTH};

#[global_allocator]
static MEMORY: PeakAlloc = PeakAlloc;

const MOST_MS: f64 = 50.0;
const MOST_MIB: f64 = 64.0;
const MIB: f64 = (1 << 20) as f64;
/// A request is stepped until it fails or ends, or for this long.
const PATIENCE: Duration = Duration::from_millis(1500);

fn main() -> Result<()> {
    let filter =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let sampler = workload::sampler()?;
    let mut requests = Vec::new();
    for found in search::costliest(&sampler, 1) {
        requests.push((found.name, serde_json::to_string(&found.params)?));
    }
    requests.extend(
        grammars::costliest().into_iter().map(|(name, body)| (name.into(), body.to_string())),
    );
    requests.retain(|(name, _)| name.contains(&filter));

    if !requests.is_empty() {
        println!(
            "{WIDTH} tokens, after a prompt of {PROMPT}. Times are in ms, and memory is the peak in MiB.\n"
        );
        println!(
            "| request | samples | admission | steps | slowest step | its estimate | memory | its estimate | ends | target |\n\
             |---|---:|---:|---:|---:|---:|---:|---:|---|---|"
        );
    }
    let row = workload::row()?;
    for (name, body) in requests {
        print_line(&sampler, &name, &body, &row)?;
    }
    if "a guided step".contains(&filter) {
        guided::print_table()?;
    }
    if "many tools".contains(&filter) {
        tools::print_table()?;
    }
    Ok(())
}

/// Admits a request and steps it, and prints what that took.
fn print_line(sampler: &Sampler, name: &str, body: &str, row: &Tensor) -> Result<()> {
    let prompt = workload::prompt();
    let params = SamplingParams::parse_body(body, Dialect::Native)?.params;
    let sample_count = params.beam_width.max(params.n).unwrap_or(1);
    let estimate = sampler.cost(&params, &prompt)?;
    drop(params);

    let before = MEMORY.current_usage();
    MEMORY.reset_peak_usage();
    let started = Instant::now();
    let group = workload::admit(sampler, body, &prompt);
    let admission = 1e3 * started.elapsed().as_secs_f64();
    let (mut steps, mut slowest) = (0, 0f64);
    let end = group.and_then(|mut group| {
        while !group.is_finished() && started.elapsed() < PATIENCE {
            let stepping = Instant::now();
            let stepped = workload::step(sampler, &mut group, row);
            steps += 1;
            slowest = slowest.max(1e3 * stepping.elapsed().as_secs_f64());
            stepped?;
        }
        Ok(if group.is_finished() { "finished" } else { "goes on" })
    });
    let mib = MEMORY.peak_usage().saturating_sub(before) as f64 / MIB;
    let end = end.unwrap_or_else(|error| {
        eprintln!("{name}: {error}");
        if steps == 0 { "refused" } else { "fails alone" }
    });
    let verdict = if slowest <= MOST_MS && mib <= MOST_MIB { "met" } else { "MISSED" };
    let (estimated_ms, estimated_mib) = (estimate.work as f64 / 1e6, estimate.bytes as f64 / MIB);
    println!(
        "| {name} | {sample_count} | {admission:.0} | {steps} | {slowest:.1} | {estimated_ms:.0} | {mib:.0} | {estimated_mib:.0} | {end} | {verdict} |"
    );
    Ok(())
}
