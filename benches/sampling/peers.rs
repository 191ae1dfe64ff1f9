//! Common settings, beside candle's `LogitsProcessor`.

use anyhow::Result;
use candle_core::{DType, Tensor};
use sampling_engine::RowEdits;

use crate::contestants::{fused, with_values};
use crate::read;
use crate::timing::{mean_over_rows, race};
use crate::workloads::{self, Workload};

/// The vocabulary size at which the speed targets are set.
const TARGET_VOCAB_SIZE: usize = 250_002;

pub fn print_table(file: &str, logits: &Tensor) -> Result<()> {
    let (rows, vocab_size) = logits.dims2()?;
    println!("\n{file}: {rows} rows of {vocab_size} tokens\n");
    println!(
        "| workload                    |  fused |   read | reads |   candle | speed-up | target     |   bf16 |    f16 |"
    );
    println!(
        "|-----------------------------|-------:|-------:|------:|---------:|---------:|------------|-------:|-------:|"
    );
    for workload in workloads::all()? {
        let [fused, read, candle, bf16, f16] =
            mean_over_rows(logits, |row| time_row(&workload, row))?;
        let (reads, speed_up) = (fused / read, candle / fused);
        let target = match workload.target_speed_up.filter(|_| vocab_size == TARGET_VOCAB_SIZE) {
            Some(target) => {
                format!("{target}× {}", if speed_up >= target { "met" } else { "MISSED" })
            }
            None => String::new(),
        };
        println!(
            "| {:<27} | {fused:>6.1} | {read:>6.1} | {reads:>5.2} | {candle:>8.1} | {speed_up:>7.1}× \
             | {target:<10} | {bf16:>6.1} | {f16:>6.1} |",
            workload.name
        );
    }
    Ok(())
}

fn time_row(workload: &Workload, row: &Tensor) -> Result<[f64; 5]> {
    with_values(row, |values| {
        let history = workloads::history(values);
        let in_dtype =
            |dtype: DType| fused(&workload.params, row.to_dtype(dtype)?, &history, RowEdits::new());
        race([
            in_dtype(DType::F32)?,
            read::contestant(values),
            workload.candle(row, &history),
            in_dtype(DType::BF16)?,
            in_dtype(DType::F16)?,
        ])
    })
}
