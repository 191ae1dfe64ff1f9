//! Each architecture, as safetensors and as a GGUF file, against transformers on tiny models with random weights.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::quantized::GgmlDType;
use clap::Parser;
use sampling_engine::{Dialect, SamplingParams};
use serde_json::Value;
use tempfile::TempDir;

use super::*;
use crate::files::ModelFiles;
use crate::model::{Model, ModelFlags};
use crate::network::{Body, Output};
use crate::serving::{Engine, Request};

const NAMES: [&str; 5] = ["gemma3", "mistral", "qwen2", "qwen3", "smollm3"];

/// A folder with the tiny model of this name, the tiny Llama's tokenizer, and the model again as `model.gguf`.
fn folder_of(name: &str, dtype: GgmlDType) -> TempDir {
    let folder = TempDir::new().unwrap();
    let own = ["config.json", "model.safetensors"].map(|file| data_of(name).join(file));
    let borrowed = ["tokenizer.json", "tokenizer_config.json"]
        .map(|file| Path::new("tests/data/tiny-llama").join(file));
    for path in own.iter().chain(&borrowed) {
        fs::copy(path, folder.path().join(path.file_name().unwrap())).unwrap();
    }
    let files = ModelFiles::open(folder.path().to_str().unwrap()).unwrap();
    crate::gguf::writing::write(&files, dtype, &folder.path().join("model.gguf")).unwrap();
    folder
}

fn data_of(name: &str) -> PathBuf {
    Path::new("tests/data/tiny-models").join(name)
}

fn load(path: &Path, wants_head: bool) -> Result<Model> {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        model: ModelFlags,
    }
    let flags = Flags::parse_from(["", "--cpu", "--model", path.to_str().unwrap()]);
    Model::load_with(&flags.model, wants_head)
}

/// Gives `cache` these `tokens`, and returns the logits of the last of them.
fn last_logits(model: &Model, cache: &mut Cache, tokens: &[u32]) -> Vec<f32> {
    let Body::Stock(stock) = &model.network.body else { panic!("it is the runner's own Llama") };
    let mut rows = stock.forward(vec![(tokens, cache)], &[tokens.len() as u32 - 1]).unwrap();
    if let Output::Weights(weights) = &model.network.output {
        rows = rows.matmul(&weights.t().unwrap()).unwrap();
    }
    rows.to_vec2().unwrap().remove(0)
}

#[test]
fn logits_are_those_of_transformers_through_forks_and_truncations() {
    for name in NAMES {
        let folder = folder_of(name, GgmlDType::F32);
        let expected = candle_core::safetensors::load(
            data_of(name).join("expected.safetensors"),
            &Device::Cpu,
        )
        .unwrap();
        let tokens: Vec<u32> = expected["tokens"].to_dtype(DType::U32).unwrap().to_vec1().unwrap();
        let logits: Vec<Vec<f32>> = expected["logits"].to_vec2().unwrap();
        for file in ["", "model.gguf"] {
            let model = load(&folder.path().join(file), false).unwrap();
            // The quantised Qwen 3 has its rotations in f16, and the quantised SmolLM3 rounds its own head to 8 bits.
            let is_rounded = !file.is_empty() && ["qwen3", "smollm3"].contains(&name);
            let tolerance = if is_rounded { 0.05 } else { 1e-3 };
            let check = |cache: &mut Cache, end: usize| {
                let ours = last_logits(&model, cache, &tokens[cache.tokens()..end]);
                let errors =
                    ours.iter().zip(&logits[end - 1]).map(|(ours, theirs)| (ours - theirs).abs());
                let error = errors.fold(0.0, f32::max);
                assert!(error < tolerance && ours.len() == 32, "{name} {file} at {end}: {error}");
            };

            let mut cache = Cache::default();
            check(&mut cache, 5);
            check(&mut cache, 12);
            check(&mut cache, 13);
            let mut fork = cache.clone();
            check(&mut cache, 14);
            last_logits(&model, &mut fork, &[3]);
            check(&mut cache, 20);
            cache.truncate(17);
            check(&mut cache, 24);
            check(&mut Cache::default(), 1);
        }
    }
}

#[test]
fn a_gemma_scales_its_attention_as_its_config_says() {
    let folder = folder_of("gemma3", GgmlDType::F32);
    let path = folder.path().join("config.json");
    let mut config: Value = crate::files::read_json(&path).unwrap();
    config["query_pre_attn_scalar"] = 24.into();
    fs::write(path, config.to_string()).unwrap();

    let expected = candle_core::safetensors::load(
        data_of("gemma3").join("expected.safetensors"),
        &Device::Cpu,
    )
    .unwrap();
    let tokens: Vec<u32> = expected["tokens"].to_dtype(DType::U32).unwrap().to_vec1().unwrap();
    let ours = last_logits(&load(folder.path(), false).unwrap(), &mut Cache::default(), &tokens);
    let theirs: Vec<f32> = expected["last_logits_with_scalar_24"].to_vec1().unwrap();
    approx::assert_abs_diff_eq!(ours[..], theirs[..], epsilon = 1e-3);
}

/// The JSON of these requests' results, when they run as one batch.
fn results(model: &Model, settings: &[&str]) -> Vec<Value> {
    let sampler = model.sampler().build();
    let request = |settings: &&str| {
        let settings = format!("seed: 1\nmax_tokens: 6\n{settings}");
        let params = SamplingParams::parse(&settings, Dialect::Native).unwrap().params;
        Request::new(&sampler, &params, &model.encode("b c d").unwrap()).unwrap()
    };
    let mut requests: Vec<Request> = settings.iter().map(request).collect();
    let mut engine = Engine::new(model, &sampler, 4);
    while requests.iter().any(Request::is_running) {
        engine.step(&mut requests).unwrap();
    }
    crate::serving::check_all(&requests).unwrap();
    let tokens = |request| {
        let mut line = crate::answer::to_json(request);
        line["choices"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .map(|choice| choice["tokens"].take())
            .collect()
    };
    requests.iter().map(tokens).collect()
}

#[test]
fn a_request_gets_the_same_tokens_alone_in_a_batch_and_through_a_head() {
    let settings = [
        "n: 2",
        "beam_width: 3",
        "prompt_logprobs: 1",
        "guidance_scale: 2",
        "banned_strings: [ee]",
    ];
    // SmolLM3's loader holds stdout, which two tests cannot do at once. The other test has that model.
    for name in NAMES.into_iter().filter(|&name| name != "smollm3") {
        let folder = folder_of(name, GgmlDType::F32);
        for file in ["", "model.gguf"] {
            let [plain, with_head] = [false, true]
                .map(|wants_head| load(&folder.path().join(file), wants_head).unwrap());
            let hides_states = name == "gemma3" || (name == "mistral" && file.is_empty());
            assert_eq!(matches!(with_head.network.output, Output::Logits), hides_states);
            let alone = settings.map(|settings| results(&plain, &[settings]).remove(0));
            assert_eq!(results(&with_head, &settings), alone, "{name} {file}");
        }
    }
}

#[test]
fn a_faulty_gguf_file_is_refused_with_its_fault() {
    let folder = folder_of("qwen3", GgmlDType::Q8_0);
    let path = folder.path().join("model.gguf");
    assert_eq!(
        results(&load(&path, true).unwrap(), &["min_tokens: 6"])[0][0].as_array().unwrap().len(),
        6
    );

    let bytes = fs::read(&path).unwrap();
    let error_with = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        format!("{:#}", load(&path, true).err().unwrap())
    };
    assert!(error_with(&bytes[..bytes.len() - 100]).contains("it is cut short"));
    assert!(error_with(b"<html>").contains("it is no GGUF file"));
    let as_qwen2 = bytes.windows(5).enumerate().filter(|(_, word)| word == b"qwen3").fold(
        bytes.clone(),
        |mut bytes, (at, _)| {
            bytes[at + 4] = b'2';
            bytes
        },
    );
    assert!(error_with(&as_qwen2).contains("its attention.key_length is 16"));
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert!(
        error_with(&bytes)
            .contains("needs a tokenizer.json beside it, because it has no tokenizer")
    );
    assert!(
        load(Path::new("none.gguf"), true)
            .err()
            .unwrap()
            .to_string()
            .contains("is neither a file nor")
    );
}
