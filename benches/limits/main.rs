//! What a stranger's request can cost under `untrusted_limits`, and what grammars and tools cost.
//!
//! `cargo bench --bench limits [-- NAME]` runs the lines whose names have NAME in them.

mod guided;
mod requests;
mod tools;

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{DType, Tensor};
use peak_alloc::PeakAlloc;
use sampling_engine::{Batch, BoxError, Dialect, Group, Sampler, SamplingParams, Vocabulary};

#[global_allocator]
static MEMORY: PeakAlloc = PeakAlloc;

const WIDTH: usize = 131_072;
const PROMPT: usize = 32_768;
const MOST_TIME: Duration = Duration::from_millis(50);
const MOST_MIB: f64 = 64.0;
/// A request is stepped until it fails or ends, or for this long.
const PATIENCE: Duration = Duration::from_secs(4);

/// Every byte, every string of eight `a` and `b`, and then words.
pub struct Words(pub Vec<Vec<u8>>);

impl Words {
    fn new() -> Self {
        let bits = (0..256)
            .map(|bits| format!("{bits:08b}").replace('0', "a").replace('1', "b").into_bytes());
        let words = (0..).map(|number| requests::word(number, 2 + number % 7).into_bytes());
        Self((0..=u8::MAX).map(|byte| vec![byte]).chain(bits).chain(words).take(WIDTH).collect())
    }
}

impl Vocabulary for Words {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(text.bytes().map(u32::from).collect())
    }
}

fn main() -> Result<()> {
    let filter =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let real = runner::logits_file::read("tests/data/logits/xlmr.safetensors".as_ref())?;
    let row = real.get(0)?.narrow(0, 0, WIDTH)?.to_dtype(DType::F32)?.force_contiguous()?;
    let sampler = Sampler::builder(WIDTH)
        .vocabulary(Words::new())
        .untrusted_limits()
        .grammar_cache(0)
        .build();
    sampler.sequence(&SamplingParams::builder().regex("a").build()?, &[])?.wait_for_grammar()?;

    println!(
        "{WIDTH} tokens, after a prompt of {PROMPT}. Times are in ms, and memory is the peak in MiB.\n"
    );
    println!(
        "| request | admission | steps | slowest step | memory | ends | target |\n|---|---:|---:|---:|---:|---|---|"
    );
    let prompt: Vec<u32> = (0..PROMPT as u32).map(|at| at % 2 * (at * 7 % 997)).collect();
    for (name, body) in
        requests::costliest(WIDTH).into_iter().filter(|(name, _)| name.contains(&filter))
    {
        let (body, before) = (body.to_string(), MEMORY.current_usage());
        MEMORY.reset_peak_usage();
        let started = Instant::now();
        let group = admit(&sampler, &body, &prompt);
        let (admission, mut steps, mut slowest) = (started.elapsed(), 0, Duration::ZERO);
        let end = group.and_then(|mut group| {
            while !group.is_finished() && started.elapsed() < PATIENCE {
                let stepping = Instant::now();
                let stepped = step(&sampler, &mut group, &row);
                (steps, slowest) = (steps + 1, slowest.max(stepping.elapsed()));
                stepped?;
            }
            Ok(if group.is_finished() { "finished" } else { "goes on" })
        });
        let mib = (MEMORY.peak_usage() - before) as f64 / f64::from(1 << 20);
        let end = end.unwrap_or_else(|error| {
            eprintln!("{name}: {error}");
            if steps == 0 { "refused" } else { "fails alone" }
        });
        let verdict = if slowest <= MOST_TIME && mib <= MOST_MIB { "met" } else { "MISSED" };
        let [admission, slowest] = [admission, slowest].map(|time| 1e3 * time.as_secs_f64());
        println!(
            "| {name} | {admission:.0} | {steps} | {slowest:.1} | {mib:.0} | {end} | {verdict} |"
        );
    }
    if "a guided step".contains(&filter) {
        guided::print_table()?;
    }
    if "tools".contains(&filter) {
        tools::print_table()?;
    }
    Ok(())
}

fn admit(sampler: &Sampler, body: &str, prompt: &[u32]) -> Result<Group> {
    let group =
        sampler.group(&SamplingParams::parse_body(body, Dialect::OpenAi)?.params, prompt)?;
    group.running().try_for_each(|sequence| sequence.wait_for_grammar())?;
    Ok(group)
}

/// Every running sequence gets the same row.
fn step(sampler: &Sampler, group: &mut Group, row: &Tensor) -> Result<()> {
    let mut batch = Batch::new();
    group.running().try_for_each(|it| batch.push(it, it.position() - 1..it.position()))?;
    let logits = row.broadcast_as((batch.tokens(), WIDTH))?;
    Ok(sampler.step_groups(&logits, &batch, [group], &[])?.remove(0).map(drop)?)
}
