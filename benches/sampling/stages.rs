//! Each mask, stage and selector alone, followed by the draw.

use anyhow::Result;
use candle_core::Tensor;
use sampling_engine::{Generator, RowEdits, SamplingParams};

use crate::contestants::{edited, with_values};
use crate::table::ReadsTable;
use crate::timing::{mean_over_rows, race};
use crate::{read, workloads};

const MOST_READS: f64 = 15.0;
const BITMASK: &str = "bitmask, half set";

/// Each line's name and settings, and whether it is held to `MOST_READS`.
const LINES: [(&str, &str, bool); 25] = [
    ("the draw alone", "", true),
    (BITMASK, "", true),
    ("no-repeat 3-gram", "no_repeat_ngram_size: 3", true),
    ("penalties", "repetition_penalty: 1.1\nfrequency_penalty: 0.1\npresence_penalty: 0.1", true),
    ("DRY 0.8", "dry_multiplier: 0.8", true),
    ("temperature 0.8", "temperature: 0.8", true),
    ("dynamic T 0.5 to 1.5", "dynatemp_min: 0.5\ndynatemp_max: 1.5", true),
    ("top-nσ 1", "top_n_sigma: 1", true),
    ("top-nσ 3", "top_n_sigma: 3", true),
    ("top-h 0.4", "top_h: 0.4", true),
    ("top-k 40", "top_k: 40", true),
    ("top-p 0.95", "top_p: 0.95", true),
    ("top-a 0.2", "top_a: 0.2", true),
    ("min-p 0.05", "min_p: 0.05", true),
    ("tail-free 0.95", "tfs: 0.95", false),
    ("top-k 40, tail-free 0.95", "top_k: 40\ntfs: 0.95", true),
    ("η 0.0009", "eta_cutoff: 0.0009", true),
    ("ε 0.0003", "epsilon_cutoff: 0.0003", true),
    ("typical 0.95", "typical_p: 0.95", true),
    ("smoothing 0.3, curve 1.5", "smoothing_factor: 0.3\nsmoothing_curve: 1.5", true),
    ("XTC, always", "xtc_probability: 1", true),
    ("mirostat 1", "mirostat: 1", true),
    ("mirostat 2", "mirostat: 2", true),
    ("adaptive-p 0.5", "adaptive_target: 0.5", false),
    ("min-p 0.05, adaptive-p 0.5", "min_p: 0.05\nadaptive_target: 0.5", true),
];

pub fn print_table([wide, narrow]: &[Tensor; 2]) -> Result<()> {
    let title = format!("Each stage alone, at {} and {} tokens", wide.dim(1)?, narrow.dim(1)?);
    let table = ReadsTable::start(&title, "stage", MOST_READS);
    for (name, settings, is_held) in LINES {
        let params = workloads::parse(settings)?;
        let measure = |logits: &Tensor| {
            let times = mean_over_rows(logits, |row| time_row(&params, row, name == BITMASK));
            times.map(|[time, read]| (time, time / read))
        };
        table.line(name, measure(wide)?, measure(narrow)?, is_held);
    }
    Ok(())
}

fn time_row(params: &SamplingParams, row: &Tensor, is_masked: bool) -> Result<[f64; 2]> {
    with_values(row, |values| {
        // It ends as it starts, so that there is a repeat to find.
        let mut history = workloads::history(values);
        history.extend_from_within(..4);
        let noise = Generator::new(2, 0, 0, Generator::FIRST_FREE_PURPOSE);
        let words: Vec<u32> =
            (0..values.len().div_ceil(32) as u32).map(|at| noise.word(at)).collect();
        let edits = is_masked.then(|| RowEdits::new().bitmask(&words));
        race([edited(params, row.clone(), &history, edits)?, read::contestant(values)])
    })
}
