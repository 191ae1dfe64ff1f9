//! The LM head and sampling together, on real weights and states, with cold caches and all threads.

use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor};
use runner::files::ModelFiles;
use sampling_engine::{Head, Logits, Sampler, SamplingParams, Sequence};

use crate::contestants::sequence_after;
use crate::table::{Table, number, times, verdict};
use crate::workloads;

/// Each model's name in the test data, its id on the Hub, and the name of its head.
const MODELS: [(&str, &str, &str); 2] = [
    ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "model.embed_tokens.weight"),
    ("gpt2", "openai-community/gpt2", "wte.weight"),
];
/// Each form of the weights, with the speed-ups that it aims for: greedy, after top-k or min-p, with no cut, and after
/// top-p alone. bf16 is left out, because candle cannot multiply such matrices on the CPU.
const FORMS: [(GgmlDType, [f64; 4]); 5] = [
    (GgmlDType::F32, [5.5, 5.0, 4.5, 3.5]),
    (GgmlDType::F16, [2.3, 2.3, 1.7, 1.7]),
    (GgmlDType::Q8_0, [2.0, 1.8, 1.7, 1.2]),
    (GgmlDType::Q6K, [1.7, 1.5, 1.4, 1.0]),
    (GgmlDType::Q4K, [LEAST_SPEED_UP; 4]),
];
/// No request may take more than a tenth longer than it does on the plain product.
const LEAST_SPEED_UP: f64 = 1.0 / 1.1;
/// How many calls are timed for one state, and for a batch.
const CALLS: (usize, usize) = (32, 5);

pub fn print_tables() -> Result<()> {
    let evictor = Evictor(vec![1.0; 64 << 20]);
    for (name, id, tensor) in MODELS {
        let model = Model::load(name, id, tensor)?;
        for (form, targets) in FORMS {
            print_table(&format!("{name}, {form:?}"), &model, form, targets, &evictor)?;
        }
    }
    print_building()
}

/// Stands in for the rest of a model, whose weights push the head's out of the caches.
struct Evictor(Vec<f32>);

impl Evictor {
    /// Returns what `call` gives with cold caches, and how many µs it takes.
    fn time<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        black_box(self.0.iter().step_by(16).sum::<f32>());
        let started = Instant::now();
        Ok((call()?, 1e6 * started.elapsed().as_secs_f64()))
    }
}

/// A real head in f32, with hidden states that its model has made.
struct Model {
    weights: Tensor,
    states: Tensor,
    vocab_size: usize,
}

impl Model {
    fn load(name: &str, id: &str, tensor: &str) -> Result<Self> {
        let load = |path: &Path, tensor: &str| {
            let mut tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
            tensors.remove(tensor).with_context(|| format!("{tensor} is missing"))
        };
        let weights = load(&ModelFiles::open(id)?.require("model.safetensors")?, tensor)?;
        Ok(Self {
            vocab_size: weights.dim(0)?,
            weights: weights.to_dtype(DType::F32)?,
            states: load(format!("tests/data/hidden/{name}.safetensors").as_ref(), "hidden")?,
        })
    }
}

/// A model's head in one form, as candle's product, with hidden states that fit it.
struct Stored {
    plain: QMatMul,
    /// The weights that the form stands for, in f32.
    exact: Tensor,
    states: Tensor,
}

impl Stored {
    fn new(model: &Model, form: GgmlDType) -> Result<Self> {
        if let GgmlDType::F32 | GgmlDType::F16 = form {
            let dtype = if form == GgmlDType::F16 { DType::F16 } else { DType::F32 };
            let weights = model.weights.to_dtype(dtype)?;
            return Ok(Self {
                exact: weights.to_dtype(DType::F32)?,
                plain: QMatMul::Tensor(weights),
                states: model.states.to_dtype(dtype)?,
            });
        }
        // candle has its fast kernels only for rows that divide by 16 and a width that divides by 256.
        let pad = |tensor: &Tensor, dim: usize, multiple: usize| {
            let len = tensor.dim(dim)?;
            tensor.pad_with_zeros(dim, 0, len.next_multiple_of(multiple) - len)
        };
        let padded = pad(&pad(&model.weights, 0, 16)?, 1, 256)?;
        let weights = Arc::new(QTensor::quantize(&padded, form)?);
        Ok(Self {
            exact: weights.dequantize(&Device::Cpu)?,
            plain: QMatMul::QTensor(weights),
            states: pad(&model.states, 1, 256)?,
        })
    }
}

/// One line of a table.
struct Request {
    name: String,
    params: SamplingParams,
    batch: usize,
    least_speed_up: f64,
}

/// The shared workloads at batch 1 with their `targets`, and then requests on which bounds gain less or nothing.
fn requests(targets: [f64; 4]) -> Result<Vec<Request>> {
    let mut requests = Vec::new();
    for load in workloads::all()? {
        let params = load.params;
        let least_speed_up = match targets {
            [greedy, ..] if params.is_greedy() => greedy,
            [_, cut, ..] if params.top_k.is_some() || params.min_p.is_some() => cut,
            [.., top_p] if params.top_p.is_some() => top_p,
            [.., uncut, _] => uncut,
        };
        requests.push(Request { name: load.name.to_owned(), params, batch: 1, least_speed_up });
    }
    let chat = requests.last().context("there are no workloads")?.params.clone();
    let mut add = |name: &str, params, batch| {
        let name = name.to_owned();
        requests.push(Request { name, params, batch, least_speed_up: LEAST_SPEED_UP });
    };
    add("greedy, with logprobs", workloads::parse("temperature: 0\nlogprobs: 5")?, 1);
    add("T 2, top-p 0.95", workloads::parse("temperature: 2\ntop_p: 0.95")?, 1);
    for batch in [4, 16, 48] {
        add(&format!("chat, batch {batch}"), chat.clone(), batch);
    }
    add("logprobs, batch 4", workloads::parse("temperature: 0\nlogprobs: 5")?, 4);
    Ok(requests)
}

fn print_table(
    title: &str,
    model: &Model,
    form: GgmlDType,
    targets: [f64; 4],
    evictor: &Evictor,
) -> Result<()> {
    let Stored { plain, exact, states } = Stored::new(model, form)?;
    let make_head = || match &plain {
        QMatMul::QTensor(weights) => Head::from_quantized(weights.clone(), None),
        QMatMul::Tensor(weights) | QMatMul::TensorF16(weights) => Head::new(weights, None),
    };
    let exact_logits = states.to_dtype(DType::F32)?.matmul(&exact.t()?)?;
    let history = workloads::history(&exact_logits.get(0)?.to_vec1()?[..model.vocab_size]);
    let sampler = Sampler::new(model.vocab_size);
    let headings = ["head", "candle", "speed-up", "of means", "logits", "at least", "target"];
    let table = Table::start(title, "workload", &headings);

    for Request { name, params, batch, least_speed_up } in requests(targets)? {
        // A new head has no record of how its bounds did on the last request.
        let head = make_head()?;
        let first = sequence_after(&sampler, &params, &history)?;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for call in 0..if batch == 1 { CALLS.0 } else { CALLS.1 } {
            let hidden = states.narrow(0, 2 * call, batch)?;
            let sequences: Vec<Sequence> =
                (0..batch).map(|row| first.fork((call * batch + row) as u32)).collect();
            let draw = |logits: Logits<'_>| -> Result<Vec<u32>> {
                let rows = sampler.sample_with(logits, &sequences, &[])?;
                rows.into_iter().map(|row| Ok(row?.token)).collect()
            };
            let (tokens, time) = evictor.time(|| draw(head.logits(&hidden)?))?;
            ours.push(time);
            theirs.push(evictor.time(|| draw((&plain.forward(&hidden)?).into()))?.1);
            let expected = draw((&exact_logits.narrow(0, 2 * call, batch)?).into())?;
            ensure!(tokens == expected, "{name}: the head gave {tokens:?}, and not {expected:?}");
        }

        let of_means = theirs.iter().sum::<f64>() / ours.iter().sum::<f64>();
        let (ours, theirs) = (median(ours), median(theirs));
        let logits = head.counts().logits / head.counts().rows;
        let cells = [
            number(ours, 0),
            number(theirs, 0),
            times(theirs / ours),
            times(of_means),
            logits.to_string(),
            number(least_speed_up, 1),
            verdict(theirs / ours >= least_speed_up),
        ];
        table.line(&name, &cells);
    }
    Ok(())
}

/// Prints what it takes to build a head of the size that Qwen 3's smallest model has.
fn print_building() -> Result<()> {
    const SHAPE: (usize, usize) = (150_000, 1024);
    let headings = ["ms", "bytes a weight", "target"];
    let table = Table::start("Building a head of 150,000 × 1,024", "weights", &headings);
    let weights = Tensor::rand(-1f32, 1.0, SHAPE, &Device::Cpu)?;
    for form in [GgmlDType::Q8_0, GgmlDType::Q6K, GgmlDType::Q5K, GgmlDType::Q4_0] {
        let quantized = Arc::new(QTensor::quantize(&weights, form)?);
        let started = Instant::now();
        let head = Head::from_quantized(quantized, None)?;
        let ms = 1e3 * started.elapsed().as_secs_f64();
        let bytes = head.copy_bytes() as f64 / weights.elem_count() as f64;
        let cells = [number(ms, 0), number(bytes, 3), verdict(ms < 1e3 && bytes <= 0.6)];
        table.line(&format!("{form:?}"), &cells);
    }
    Ok(())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
