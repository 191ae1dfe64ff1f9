//! A batch with mixed settings, on one thread and on two.

use std::hint::black_box;

use anyhow::Result;
use candle_core::Tensor;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::contestants::{mixed_batch, with_values};
use crate::table::{Table, number, verdict};
use crate::timing::{Contestant, race_on};
use crate::{read, workloads};

const LEAST_SCALING: f64 = 1.7;
/// What timing noise can hide, when two times should be equal.
const NOISE: f64 = 0.05;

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
    Ok(())
}
