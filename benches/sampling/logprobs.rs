//! What logprobs add to a draw.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::{Dialect, RowEdits, SamplingParams};

use crate::contestants::{fused, with_values};
use crate::read;
use crate::timing::{mean_over_rows, race};

const MOST_ADDED_READS: f64 = 6.0;
const TRUNCATED: &str = "temperature: 0.8\ntop_k: 40\ntop_p: 0.95";

/// Each line's name, its settings, what is added to them, and whether that is held to the target.
const LINES: [(&str, &str, &str, bool); 6] = [
    ("greedy, top 5", "temperature: 0", "logprobs: 5", true),
    ("T 0.8, top 5", "temperature: 0.8", "logprobs: 5", true),
    ("top-k and top-p, top 5", TRUNCATED, "logprobs: 5", true),
    ("the same, processed", TRUNCATED, "logprobs: 5\nlogprobs_mode: processed_logprobs", false),
    ("top-k and top-p, top 20", TRUNCATED, "logprobs: 20", false),
    ("top-k and top-p, loop stopper", TRUNCATED, "early_stop_window: 100", false),
];

pub fn print_table([wide, narrow]: &[Tensor; 2]) -> Result<()> {
    println!("\nWhat logprobs add, at {} and {} tokens\n", wide.dim(1)?, narrow.dim(1)?);
    println!(
        "| settings                      |   wide |  reads | narrow |  reads | {MOST_ADDED_READS} reads |"
    );
    println!("|-------------------------------|-------:|-------:|-------:|-------:|---------|");
    for (name, settings, added, is_held) in LINES {
        let parse =
            |text: &str| SamplingParams::parse(text, Dialect::Native).map(|parsed| parsed.params);
        let (without, with) = (parse(settings)?, parse(&format!("{settings}\n{added}"))?);
        let time_row = |row: &Tensor| {
            let draw = |params: &SamplingParams| fused(params, row.clone(), &[], RowEdits::new());
            with_values(row, |values| {
                race([draw(&without)?, draw(&with)?, read::contestant(values)])
            })
        };
        let measure = |logits: &Tensor| {
            mean_over_rows(logits, time_row)
                .map(|[without, with, read]| (with - without, (with - without) / read))
        };
        let (wide, narrow) = (measure(wide)?, measure(narrow)?);
        let verdict = match is_held {
            true if wide.1.max(narrow.1) <= MOST_ADDED_READS => "met",
            true => "MISSED",
            false => "",
        };
        println!(
            "| {name:<29} | {:>6.1} | {:>6.1} | {:>6.1} | {:>6.1} | {verdict:<7} |",
            wide.0, wide.1, narrow.0, narrow.1
        );
    }
    Ok(())
}
