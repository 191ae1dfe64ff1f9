//! Each kind of setting on a GPU, alone and as the one slow row of a batch, with the card's cache cold.

use anyhow::Result;
use candle_core::{DType, Tensor};
use sampling_engine::{Sampler, SamplingParams, Sequence};
use sampling_ops::{is_stand_in, test_device};

use crate::contestants::sequence_after;
use crate::gpu::{Clock, WIDTH, median};
use crate::table::{Table, number, times};
use crate::workloads;

/// The size of the batch, in which all the rows but one have `QUICK`.
const BATCH: usize = 256;
const QUICK: &str = "temperature: 0.8";

/// The settings that are timed after the workloads of [`workloads::all`].
const FURTHER_SETTINGS: [(&str, &str); 13] = [
    ("T 1, logprobs 5", "logprobs: 5"),
    ("T 1.5, top-p 0.95", "temperature: 1.5\ntop_p: 0.95"),
    ("top-k 300", "top_k: 300"),
    ("top-k 5000", "top_k: 5000"),
    ("top-n-sigma 1", "top_n_sigma: 1"),
    ("typical 0.9", "typical_p: 0.9"),
    ("dynamic temperature", "dynatemp_min: 0.5\ndynatemp_max: 1.5"),
    ("mirostat 2", "mirostat: 2"),
    ("XTC", "xtc_probability: 1\nxtc_threshold: 0.1"),
    ("tail-free 0.95", "tfs: 0.95"),
    ("green list", "watermarking_config: {hashing_key: 5}"),
    ("SynthID, 9 keys", "watermarking_config: {ngram_len: 5, keys: [1, 2, 3, 4, 5, 6, 7, 8, 9]}"),
    ("keyed draw", "watermark_config: {key: 5}"),
];

/// `real` has at least `WIDTH` columns.
pub fn print_table(real: &Tensor) -> Result<()> {
    let real = real.narrow(1, 0, WIDTH)?.contiguous()?;
    let (device, clock) = (test_device(), Clock::new()?);
    let sampler = Sampler::builder(WIDTH).strict_gpu(true).build();
    let time = |logits: &Tensor, sequences: &[Sequence]| {
        median(|| {
            let (time, pending) =
                clock.on_device(|| Ok(sampler.submit(logits, sequences, &[])?))?;
            pending.wait(sequences)?.into_iter().try_for_each(|row| row.map(drop))?;
            Ok(time)
        })
    };
    let sequence_for = |params: &SamplingParams, row: usize| {
        let history = workloads::history(&real.get(row)?.to_vec1()?);
        sequence_after(&sampler, params, &history)
    };

    // On a stand-in nothing is timed, and the batch is only large enough to have each kind of row.
    let (batch, rows) = if is_stand_in() { (2, 1) } else { (BATCH, real.dim(0)?) };
    let logits = workloads::batch_of(batch, &real)?.to_dtype(DType::BF16)?.to_device(&device)?;
    let quick = sequence_for(&workloads::parse(QUICK)?, 0)?;
    let quick: Vec<Sequence> = (0..batch as u32).map(|stream| quick.fork(stream)).collect();
    let all_quick = time(&logits, &quick)?;

    let table = Table::start(
        &format!(
            "Median microseconds on the device for {WIDTH} bf16 logits on {:?}, with a cold cache. The batch has \
             the worst real row under the setting, and {} rows at T 0.8",
            device.location(),
            batch - 1
        ),
        "setting",
        &["best row", "worst row", "batch", "÷ all at T 0.8"],
    );
    let mut timed: Vec<(&str, SamplingParams)> =
        workloads::all()?.into_iter().map(|workload| (workload.name, workload.params)).collect();
    for (name, settings) in FURTHER_SETTINGS {
        timed.push((name, workloads::parse(settings)?));
    }
    for (name, params) in timed {
        let mut alone = Vec::new();
        for row in 0..rows {
            alone.push((time(&logits.narrow(0, row, 1)?, &[sequence_for(&params, row)?])?, row));
        }
        alone.sort_by(|a, b| a.0.total_cmp(&b.0));
        let ((best, _), (worst, worst_row)) = (alone[0], alone[rows - 1]);
        let mut mixed = quick.clone();
        mixed[worst_row] = sequence_for(&params, worst_row)?;
        let together = time(&logits, &mixed)?;
        table.line(
            name,
            &[number(best, 1), number(worst, 1), number(together, 1), times(together / all_quick)],
        );
    }
    Ok(())
}
