//! The LM head and sampling together, on real weights and states, with cold caches and all threads.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor};
use runner::files::ModelFiles;
use sampling_engine::{Head, Sampler, Sequence};

use crate::contestants::sequence_after;
use crate::table::{Table, number, times, verdict};
use crate::workloads;

const MODELS: [(&str, &str, &str); 2] = [
    ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "model.embed_tokens.weight"),
    ("gpt2", "openai-community/gpt2", "wte.weight"),
];
const STATES: usize = 16;

pub fn print_tables() -> Result<()> {
    let other_weights = vec![1f32; 64 << 20];
    let cold = |call: &mut dyn FnMut() -> Result<()>| -> Result<f64> {
        black_box(other_weights.iter().step_by(16).sum::<f32>());
        let started = Instant::now();
        call().map(|()| 1e6 * started.elapsed().as_secs_f64())
    };
    for (name, model, tensor) in MODELS {
        let load = |path: &std::path::Path, tensor: &str| {
            candle_core::safetensors::load(path, &Device::Cpu)?
                .remove(tensor)
                .context("a tensor is missing")
        };
        let stored = load(&ModelFiles::open(model)?.require("model.safetensors")?, tensor)?
            .to_dtype(DType::F32)?;
        let states = load(format!("tests/data/hidden/{name}.safetensors").as_ref(), "hidden")?;
        let (sampler, q8) = (
            Sampler::new(stored.dim(0)?),
            QMatMul::from_qtensor(QTensor::quantize(&stored, GgmlDType::Q8_0)?)?,
        );
        let history = workloads::history(
            &states.narrow(0, 0, 1)?.matmul(&stored.t()?)?.flatten_all()?.to_vec1()?,
        );
        // candle cannot multiply bf16 matrices on the CPU.
        for (dtype, targets) in [(DType::F32, [4.0, 3.0]), (DType::F16, [2.3, 1.7])] {
            let (weights, started) = (stored.to_dtype(dtype)?, Instant::now());
            let head = Head::new(&weights, None)?;
            let title =
                format!("{name}, {dtype:?}: the head is built in {:.0?}", started.elapsed());
            let table = Table::start(
                &title,
                "workload",
                &[
                    "head",
                    "matmul",
                    "q8_0",
                    "speed-up",
                    "over q8_0",
                    "logits",
                    "at least",
                    "target",
                ],
            );
            let mut rows: Vec<_> = workloads::all()?
                .into_iter()
                .map(|load| (load.name.to_owned(), load.params, 1))
                .collect();
            rows.push((
                "greedy, with logprobs".to_owned(),
                workloads::parse("temperature: 0\nlogprobs: 5")?,
                1,
            ));
            let chat = rows[5].1.clone();
            rows.extend(
                [4, 16, 48].map(|batch| (format!("chat, batch {batch}"), chat.clone(), batch)),
            );
            for (workload, params, batch) in rows {
                let (first, before) = (sequence_after(&sampler, &params, &history)?, head.counts());
                let mut rounds: [Vec<f64>; 3] = Default::default();
                for at in 0..if batch == 1 { STATES } else { 3 } {
                    let wide = states.narrow(0, if batch == 1 { 4 * at } else { at }, batch)?;
                    let hidden = wide.to_dtype(dtype)?;
                    let sequences: Vec<Sequence> =
                        (0..batch).map(|row| first.fork((at * batch + row) as u32)).collect();
                    let draw = |logits: sampling_engine::Logits<'_>| {
                        sampler
                            .sample_with(logits, &sequences, &[])?
                            .into_iter()
                            .try_for_each(|row| row.map(drop).map_err(anyhow::Error::from))
                    };
                    rounds[0].push(cold(&mut || draw(head.logits(&hidden)?))?);
                    rounds[1].push(cold(&mut || draw((&hidden.matmul(&weights.t()?)?).into()))?);
                    rounds[2].push(cold(&mut || draw(Into::into(&q8.forward(&wide)? as &Tensor)))?);
                }
                let [ours, plain, quantised] = rounds.map(|mut times| {
                    times.sort_by(f64::total_cmp);
                    times[times.len() / 2]
                });
                let computed = (head.counts().logits - before.logits)
                    / (head.counts().rows - before.rows).max(1);
                let is_uncut =
                    !params.is_greedy() && params.top_k.is_none() && params.min_p.is_none();
                let least = if batch == 1 && params.logprobs.is_none() {
                    targets[usize::from(is_uncut)]
                } else {
                    f64::NAN
                };
                let target =
                    if least.is_nan() { String::new() } else { verdict(plain / ours >= least) };
                #[rustfmt::skip]
                table.line(&workload, &[
                    number(ours, 0), number(plain, 0), number(quantised, 0), times(plain / ours), times(quantised / ours),
                    computed.to_string(), number(least, 1), target,
                ]);
            }
        }
    }
    Ok(())
}
