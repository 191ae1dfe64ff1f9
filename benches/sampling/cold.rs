//! The call as a runner makes it: a forward pass has emptied the caches, and then written the logits.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use candle_core::{Device, Tensor};
use sampling_engine::Sampler;

use crate::chart::Bars;
use crate::contestants::{sequence_after, survivors, with_values};
use crate::llama_cpp::LlamaCpp;
use crate::read;
use crate::rivals::Candle;
use crate::table::{Table, number, times, verdict};
use crate::workloads::{self, WIDE, Workload};

/// Far more than any CPU's caches hold.
const MODEL_BYTES: usize = 256 << 20;
const ROUNDS: usize = 9;

/// The microseconds of our call, a bare read, candle's call and llama.cpp's.
type Times = [f64; 4];

/// Returns memory that stands for a model's weights.
pub fn model_weights() -> Vec<f32> {
    vec![1f32; MODEL_BYTES / size_of::<f32>()]
}

/// Empties the caches by reading `model`, and then writes a row of logits.
pub fn after_forward_pass(model: &[f32], values: &[f32]) -> Result<Tensor> {
    black_box(model.iter().step_by(16).sum::<f32>());
    Ok(Tensor::new(values, &Device::Cpu)?)
}

/// Returns the times, for the chart.
pub fn print_table(logits: &Tensor, llama_cpp: Option<&LlamaCpp>) -> Result<Vec<Bars>> {
    let (rows, vocab_size) = (logits.to_vec2::<f32>()?, logits.dim(1)?);
    let model = model_weights();
    #[rustfmt::skip]
    let table = Table::start(&format!("Cold, {} rows of {vocab_size} tokens", rows.len()), "workload", &[
        "ours", "candle", "llama.cpp", "speed-up", "its quartiles", "at least", "read", "reads",
        "at most", "targets",
    ]);
    let line = |workload: Workload| {
        // Each round is a mean over the rows.
        let mut rounds = [Times::default(); ROUNDS];
        for row in &rows {
            for (round, times) in
                rounds.iter_mut().zip(time_row(&workload, row, &model, llama_cpp)?)
            {
                round
                    .iter_mut()
                    .zip(times)
                    .for_each(|(mean, time)| *mean += time / rows.len() as f64);
            }
        }
        let quartiles = |of: &dyn Fn(Times) -> f64| {
            let mut values = rounds.map(of);
            values.sort_by(f64::total_cmp);
            [1, 2, 3].map(|quarter| values[quarter * (ROUNDS - 1) / 4])
        };
        let [ours, read, candle, llama] = [0, 1, 2, 3].map(|at| quartiles(&|times| times[at])[1]);
        let [low, speed_up, high] = quartiles(&|[ours, _, candle, llama]| candle.min(llama) / ours);
        let (least_speed_up, most_reads) = workload.cold;
        let (reads, most_reads) =
            (ours / read, if vocab_size == WIDE { most_reads } else { f64::NAN });
        let is_missed = speed_up < least_speed_up || reads > most_reads;
        #[rustfmt::skip]
        table.line(workload.name, &[
            number(ours, 1), number(candle, 0), number(llama, 0), times(speed_up),
            format!("{low:.1} to {high:.1}"), format!("{least_speed_up}×"), number(read, 1),
            number(reads, 2), number(most_reads, 1),
            if is_missed || llama_cpp.is_some() { verdict(!is_missed) } else { "unknown".to_owned() },
        ]);
        Ok(Bars { name: workload.name, times: [ours, llama, candle] })
    };
    workloads::all()?.into_iter().map(line).collect()
}

fn time_row(
    Workload { params, .. }: &Workload,
    values: &[f32],
    model: &[f32],
    llama_cpp: Option<&LlamaCpp>,
) -> Result<Vec<Times>> {
    let cold = |call: &mut dyn FnMut(&Tensor, &[f32]) -> Result<u32>| {
        let row = after_forward_pass(model, values)?;
        with_values(&row, |values| {
            let started = Instant::now();
            black_box(call(&row, values)?);
            Ok(1e6 * started.elapsed().as_secs_f64())
        })
    };
    let (sampler, history) = (Sampler::new(values.len()), workloads::history(values));
    let mut sequence = sequence_after(&sampler, params, &history)?;
    let mut candle = Candle::new(params);
    let kept = survivors(params, &Tensor::new(values, &Device::Cpu)?, &history)?;
    let mut chain =
        llama_cpp.map(|library| library.chain(params, values, &history, kept)).transpose()?;

    let mut rounds = Vec::new();
    for stream in 0..=ROUNDS as u32 {
        sequence.truncate(history.len());
        sequence.set_stream(stream);
        rounds.push([
            cold(&mut |row, _| Ok(sampler.step(row, [&mut sequence])?.remove(0)?.token))?,
            cold(&mut |_, values| Ok(read::maximum(values).to_bits()))?,
            cold(&mut |row, _| candle.sample(row, &history))?,
            match &mut chain {
                Some(chain) => cold(&mut |_, values| Ok(chain.run(values) as u32))?,
                None => f64::NAN,
            },
        ]);
    }
    // The first round grows every contestant's buffers.
    Ok(rounds.split_off(1))
}
