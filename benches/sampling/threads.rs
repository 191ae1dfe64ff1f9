//! Batches with mixed settings and with watermarks, on one thread and on two.

use std::hint::black_box;

use anyhow::Result;
use candle_core::Tensor;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::contestants::{self, mixed_batch, with_values};
use crate::table::{Table, number, verdict};
use crate::timing::{Contestant, race_on};
use crate::{read, workloads};

const LEAST_SCALING: f64 = 1.7;
/// What timing noise can hide, when two times should be equal.
const NOISE: f64 = 0.05;

/// Each watermark, with the top-k 40 that they all follow here.
const MARKS: [(&str, &str); 3] = [
    ("green list", "watermarking_config: {hashing_key: 42}"),
    ("SynthID", "watermarking_config: {ngram_len: 5, keys: [1, 2, 3, 4, 5, 6, 7, 8]}"),
    ("keyed draw", "watermark_config: {key: 42}"),
];
const MARKED_ROWS: usize = 64;

/// candle's pool has two threads in this process.
pub fn print_table(files: &[Tensor; 2]) -> Result<()> {
    let table = Table::start(
        "Microseconds per batch of mixed settings: one thread, then two of rayon's or of candle's",
        "batch",
        &["one", "rayon", "scaling", "candle's", "scaling", "a read's", "targets"],
    );
    let pool = |threads: usize| ThreadPoolBuilder::new().num_threads(threads).build();
    let (one, two) = (pool(1)?, pool(2)?);
    for (logits, rows) in files.iter().flat_map(|logits| [(logits, 256), (logits, 1)]) {
        let (batch, vocab_size) = (workloads::batch_of(rows, logits)?, logits.dim(1)?);
        let [serial, rayon, candle, serial_read, rayon_read] = with_values(&batch, |values| {
            let read = || -> Contestant<'_> {
                Box::new(|| {
                    values.par_chunks(vocab_size).for_each(|row| _ = black_box(read::maximum(row)));
                    Ok(())
                })
            };
            let ours = || mixed_batch(&batch);
            race_on([
                (Some(&one), ours()?),
                (Some(&two), ours()?),
                (None, ours()?),
                (Some(&one), read()),
                (Some(&two), read()),
            ])
        })?;
        let (scalings, read_scaling) =
            ([serial / rayon, serial / candle], serial_read / rayon_read);
        let least = if rows == 1 { 1.0 - NOISE } else { LEAST_SCALING.min(read_scaling) };
        table.line(
            &format!("{rows} × {vocab_size}"),
            &[
                number(serial, 1),
                number(rayon, 1),
                number(scalings[0], 2),
                number(candle, 1),
                number(scalings[1], 2),
                number(read_scaling, 2),
                verdict(scalings.iter().all(|&scaling| scaling >= least)),
            ],
        );
    }
    print_table_of_marks(&files[0], &one, &two)
}

/// A watermarked batch must gain as much from a second thread as the same batch without the mark.
fn print_table_of_marks(logits: &Tensor, one: &ThreadPool, two: &ThreadPool) -> Result<()> {
    let batch = workloads::batch_of(MARKED_ROWS, logits)?;
    let table = Table::start(
        &format!(
            "Microseconds per batch of {MARKED_ROWS} × {} at top-k 40, on one thread and on two",
            batch.dim(1)?
        ),
        "watermark",
        &["one", "two", "scaling", "unmarked", "target"],
    );
    let plain = [workloads::parse("top_k: 40")?];
    for (name, mark) in MARKS {
        let marked = [workloads::parse(&format!("top_k: 40\n{mark}"))?];
        let [serial, parallel, plain_serial, plain_parallel] = race_on([
            (Some(one), contestants::batch(&batch, &marked)?),
            (Some(two), contestants::batch(&batch, &marked)?),
            (Some(one), contestants::batch(&batch, &plain)?),
            (Some(two), contestants::batch(&batch, &plain)?),
        ])?;
        let scaling = serial / parallel;
        let plain_scaling = plain_serial / plain_parallel;
        let is_met = scaling >= LEAST_SCALING.min(plain_scaling * (1.0 - NOISE));
        let cells = [
            number(serial, 1),
            number(parallel, 1),
            number(scaling, 2),
            number(plain_scaling, 2),
            verdict(is_met),
        ];
        table.line(name, &cells);
    }
    Ok(())
}
