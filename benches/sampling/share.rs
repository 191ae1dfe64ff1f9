//! The sampler's share of each token of a real model, whose work leaves the caches cold.

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Tensor;
use runner::llama::KvCache;
use runner::model::{Model, ModelFlags};

use crate::rivals::Candle;
use crate::table::{Table, number};
use crate::workloads;

const PROMPT: &str = "Write a long story about a lighthouse.";
const TOKENS: u32 = 64;

pub fn print_table(flags: &ModelFlags) -> Result<()> {
    let model = Model::load(flags)?;
    let (sampler, prompt) = (model.sampler().build(), model.encode(PROMPT)?);
    let table = Table::start(
        &format!("Microseconds per token while generating {TOKENS}, and the sampler's share"),
        "workload",
        &["model", "ours", "share", "candle", "share"],
    );
    for workload in workloads::all()? {
        let mut sequence = sampler.sequence(&workload.params, &prompt)?;
        let ours = generate(&model, &prompt, |row, _| {
            Ok(sampler.step(row, [&mut sequence])?.remove(0)?.token)
        })?;
        let mut processor = Candle::new(&workload.params);
        let candle = generate(&model, &prompt, |row, history| processor.sample(row, history))?;

        let forward = (ours.0 + candle.0) / 2.0;
        let share = |time: f64| format!("{:.2}%", 100.0 * time / (time + forward));
        table.line(
            workload.name,
            &[
                number(forward, 0),
                number(ours.1, 0),
                share(ours.1),
                number(candle.1, 0),
                share(candle.1),
            ],
        );
    }
    Ok(())
}

/// The model's microseconds per token after the prompt, and the sampler's.
fn generate(
    model: &Model,
    prompt: &[u32],
    mut sample: impl FnMut(&Tensor, &[u32]) -> Result<u32>,
) -> Result<(f64, f64)> {
    let (mut tokens, mut cache) = (prompt.to_vec(), KvCache::default());
    model.llama()?.forward(&mut [(&prompt[..prompt.len() - 1], &mut cache)])?;
    let [mut forward, mut sampling] = [Duration::ZERO; 2];
    for _ in 0..TOKENS {
        let started = Instant::now();
        let hidden = model.llama()?.forward(&mut [(&tokens[tokens.len() - 1..], &mut cache)])?;
        let logits = hidden.matmul(&model.llama()?.head().t()?)?.flatten_all()?;
        logits.device().synchronize()?;
        forward += started.elapsed();

        let started = Instant::now();
        tokens.push(sample(&logits, &tokens)?);
        sampling += started.elapsed();
    }
    let per_token = |time: Duration| 1e6 * time.as_secs_f64() / f64::from(TOKENS);
    Ok((per_token(forward), per_token(sampling)))
}
