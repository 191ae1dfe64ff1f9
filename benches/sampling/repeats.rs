//! DRY and the n-gram ban on the histories that make a naive search quadratic.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use sampling_engine::{Dialect, RowEdits, SamplingParams};

use crate::contestants::fused;
use crate::timing::race;

/// So small that the history is nearly all of the work.
const VOCAB_SIZE: usize = 256;
const LENGTHS: [usize; 2] = [10_000, 100_000];
/// Ten times the history may take this many times as long: 10 is linear, and 100 quadratic.
const MOST_GROWTH: f64 = 13.0;

pub fn print_table() -> Result<()> {
    println!("\nOne step after a repetitive history, with {VOCAB_SIZE} tokens in the row\n");
    println!("| settings                    | period |  10,000 | 100,000 | growth | linear |");
    println!("|-----------------------------|-------:|--------:|--------:|-------:|--------|");
    let row = Tensor::zeros(VOCAB_SIZE, DType::F32, &Device::Cpu)?;
    for settings in ["dry_multiplier: 0.8", "no_repeat_ngram_size: 3", "no_repeat_ngram_size: 5000"]
    {
        let params = SamplingParams::parse(settings, Dialect::Native)?.params;
        for period in [1, 7] {
            let after = |length: usize| {
                let history: Vec<u32> = (0..period).cycle().take(length).collect();
                fused(&params, row.clone(), &history, RowEdits::new())
            };
            let [short, long] = race([after(LENGTHS[0])?, after(LENGTHS[1])?])?;
            let growth = long / short;
            let verdict = if growth <= MOST_GROWTH { "met" } else { "MISSED" };
            println!(
                "| {settings:<27} | {period:>6} | {short:>7.1} | {long:>7.1} | {growth:>5.1}× | {verdict:<6} |"
            );
        }
    }
    Ok(())
}
