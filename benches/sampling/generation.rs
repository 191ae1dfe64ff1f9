//! A whole model's tokens a second, with a `Head` and without one.

use std::time::Instant;

use anyhow::Result;
use candle_core::quantized::GgmlDType;
use runner::files::ModelFiles;
use runner::model::{Model, ModelFlags};
use runner::serving::{Engine, PROMPT_CHUNK, Request};

use crate::table::{Table, number, times};
use crate::workloads;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TOKENS: usize = 128;
const ROUNDS: usize = 5;

pub fn print_table(flags: &ModelFlags) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let gguf = folder.path().join("model.gguf");
    runner::gguf::writing::write(&ModelFiles::open(MODEL)?, GgmlDType::Q8_0, &gguf)?;

    let title = format!("Tokens a second of {MODEL}");
    let table = Table::start(&title, "weights", &["with Head", "without", "gain"]);
    for (name, model) in [("f32 safetensors", MODEL), ("Q8_0 GGUF", &gguf.display().to_string())] {
        let flags = flags.for_model(model);
        let models = [Model::load_with(&flags, true)?, Model::load_with(&flags, false)?];
        let mut speeds = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (model, speeds) in models.iter().zip(&mut speeds) {
                speeds.push(tokens_a_second(model)?);
            }
        }
        let [with, without] = speeds.map(crate::head::median);
        table.line(name, &[number(with, 1), number(without, 1), times(with / without)]);
    }
    Ok(())
}

/// The speed of one answer, after its prompt and its first token.
fn tokens_a_second(model: &Model) -> Result<f64> {
    let sampler = model.sampler().build();
    let settings =
        format!("seed: 1\ntemperature: 0.8\ntop_k: 40\ntop_p: 0.95\nmax_tokens: {}", TOKENS + 1);
    let mut request = Request::new(
        &sampler,
        &workloads::parse(&settings)?,
        &model.encode("Tell a long story.")?,
    )?;
    let mut engine = Engine::new(model, &sampler, PROMPT_CHUNK);
    engine.step([&mut request])?;
    let started = Instant::now();
    while request.is_running() {
        engine.step([&mut request])?;
    }
    Ok((engine.timing.tokens - 1) as f64 / started.elapsed().as_secs_f64())
}
