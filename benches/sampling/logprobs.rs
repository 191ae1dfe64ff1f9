//! What logprobs add to a draw.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::SamplingParams;

use crate::contestants::{fused, with_values};
use crate::read;
use crate::table::ReadsTable;
use crate::timing::{mean_over_rows, race};
use crate::workloads::parse;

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
    let title = format!("What logprobs add, at {} and {} tokens", wide.dim(1)?, narrow.dim(1)?);
    let table = ReadsTable::start(&title, "settings", MOST_ADDED_READS);
    for (name, settings, added, is_held) in LINES {
        let (without, with) = (parse(settings)?, parse(&format!("{settings}\n{added}"))?);
        let time_row = |row: &Tensor| {
            let draw = |params: &SamplingParams| fused(params, row.clone(), &[]);
            with_values(row, |values| {
                race([draw(&without)?, draw(&with)?, read::contestant(values)])
            })
        };
        let measure = |logits: &Tensor| {
            mean_over_rows(logits, time_row)
                .map(|[without, with, read]| (with - without, (with - without) / read))
        };
        table.line(name, measure(wide)?, measure(narrow)?, is_held);
    }
    Ok(())
}
