//! Each filter on a GPU with its cache cold, beside its plain form and PyTorch.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Tensor};
use sampling_ops::{is_stand_in, test_device};

use crate::filter_list::{self, Form, Listed};
use crate::gpu::{Clock, WIDTH, median, read_peers};
use crate::table::{Table, number, times};
use crate::workloads;

const BATCHES: [usize; 2] = [1, 32];

/// `real` has at least `WIDTH` columns.
pub fn print_table(real: &Tensor, peers: Option<&Path>) -> Result<()> {
    let peers = peers.map(read_peers).transpose()?.unwrap_or_default();
    // A stand-in would take minutes over the plain forms of whole rows.
    let width = if is_stand_in() { 600 } else { WIDTH };
    let real = real.narrow(1, 0, width)?.contiguous()?;
    let history = workloads::history(&real.get(0)?.to_vec1()?);
    let clock = Clock::new()?;
    let upload = |batch: usize| -> Result<Tensor> {
        Ok(workloads::batch_of(batch, &real)?.to_dtype(DType::BF16)?.to_device(&test_device())?)
    };
    let time =
        |form: &Form, logits: &Tensor| median(|| Ok(clock.on_device(|| Ok(form(logits)?))?.0));
    if is_stand_in() {
        let logits = upload(1)?;
        for filter in filter_list::all(&logits, &history)? {
            time(&filter.fast, &logits)?;
            time(&filter.plain, &logits)?;
        }
        println!(
            "\nOn the stand-in driver each filter ran once on a short row, and nothing was timed."
        );
        return Ok(());
    }

    let title = format!(
        "Median microseconds per batch of {WIDTH} bf16 logits on {:?}, by the device's clock, with a cold cache",
        test_device().location()
    );
    let table = Table::start(
        &title,
        "filter",
        &["batch", "to f32", "ours", "plain", "PyTorch", "speed-up"],
    );
    let widen: Form = Box::new(|logits| Ok(logits.to_dtype(DType::F32)?));
    for batch in BATCHES {
        let logits = upload(batch)?;
        let widening = time(&widen, &logits)?;
        for Listed { name, fast, plain } in filter_list::all(&logits, &history)? {
            let ours = time(&fast, &logits)?;
            let pytorch = peers.get(&(name.to_owned(), batch, "PyTorch filter".to_owned()));
            let figures = [widening, ours, time(&plain, &logits)?, *pytorch.unwrap_or(&f64::NAN)];
            let mut cells = vec![batch.to_string()];
            cells.extend(figures.map(|figure| number(figure, 1)));
            cells.push(pytorch.map(|pytorch| times(pytorch / ours)).unwrap_or_default());
            table.line(name, &cells);
        }
    }
    Ok(())
}
