//! Whole batches on a GPU, with the device synchronised after each call.

use std::hint::black_box;

use anyhow::Result;
use candle_core::{DType, Tensor};
use sampling_engine::{Sampler, SamplingPath, Sequence};

use crate::rivals::Candle;
use crate::table::{Table, number, times};
use crate::timing::{Contestant, race};
use crate::workloads::{self, Workload};

const WIDTH: usize = 131_072;

/// `real` has at least `WIDTH` columns.
pub fn print_table(real: &Tensor) -> Result<()> {
    let device = sampling_ops::test_device();
    if device.is_cpu() {
        println!("\nThe GPU table is skipped: it needs --features cuda or metal, and a device.");
        return Ok(());
    }
    let real = real.narrow(1, 0, WIDTH)?.contiguous()?;
    let history = workloads::history(&real.get(0)?.to_vec1()?);
    let table = Table::start(
        &format!("Microseconds per batch of {WIDTH} bf16 logits on {:?}", device.location()),
        "workload",
        &["batch", "kernel", "copy", "copies", "host", "candle", "speed-up"],
    );
    for workload in workloads::all()? {
        for batch in [1, 32, 256] {
            let logits =
                workloads::batch_of(batch, &real)?.to_dtype(DType::BF16)?.to_device(&device)?;
            let [kernel, copy, host, candle] = time_batch(&workload, &logits, &history)?;
            let mut cells = vec![batch.to_string()];
            cells.extend([kernel, copy, kernel / copy, host, candle].map(|it| number(it, 1)));
            cells.push(times(candle / kernel));
            table.line(workload.name, &cells);
        }
    }
    Ok(())
}

fn time_batch(workload: &Workload, logits: &Tensor, history: &[u32]) -> Result<[f64; 4]> {
    let rows: Vec<Tensor> =
        (0..logits.dim(0)?).map(|row| logits.get(row)).collect::<Result<_, _>>()?;
    let ours = |path: SamplingPath| -> Result<Contestant<'_>> {
        let sampler = Sampler::builder(WIDTH).path(path).build();
        let first = sampler.sequence(&workload.params, history)?;
        let sequences: Vec<Sequence> =
            (0..rows.len() as u32).map(|stream| first.fork(stream)).collect();
        Ok(Box::new(move || {
            black_box(sampler.sample(logits, &sequences)?);
            anyhow::ensure!(
                path == SamplingPath::Host || sampler.row_counts().cpu == 0,
                "the kernel did not run"
            );
            Ok(())
        }))
    };
    let copy: Contestant<'_> = Box::new(|| Ok(logits.copy().map(drop)?));
    let mut processors: Vec<Contestant<'_>> =
        rows.iter().map(|row| Candle::new(&workload.params).contestant(row, history)).collect();
    let candle: Contestant<'_> =
        Box::new(move || processors.iter_mut().try_for_each(|processor| processor()));

    race([ours(SamplingPath::Fused)?, copy, ours(SamplingPath::Host)?, candle].map(
        |mut contestant| -> Contestant<'_> {
            Box::new(move || contestant().and_then(|()| Ok(logits.device().synchronize()?)))
        },
    ))
}
