//! The network against transformers, on a tiny model with random weights.

use std::fs;
use std::path::Path;

use approx::assert_abs_diff_eq;
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::network::Body;
use crate::source::Source;

const TINY_LLAMA: &str = "tests/data/tiny-llama";

/// The tiny model, with `changes` written over its configuration.
fn load(changes: &Value) -> anyhow::Result<Llama> {
    let folder = tempfile::tempdir()?;
    for file in fs::read_dir(TINY_LLAMA)? {
        let file = file?;
        fs::copy(file.path(), folder.path().join(file.file_name()))?;
    }
    let config_path = folder.path().join("config.json");
    let mut config: serde_json::Map<String, Value> = crate::files::read_json(&config_path)?;
    config.extend(changes.as_object().unwrap().clone());
    fs::write(config_path, json!(config).to_string())?;

    let source = Source::open(folder.path().to_str().unwrap())?;
    match source.network(DType::F32, &sampling_ops::test_device(), false)?.body {
        Body::Llama(llama) => Ok(llama),
        Body::Stock(_) => panic!("a Llama has the runner's own network"),
    }
}

#[test]
fn logits_match_transformers_in_chunks_beside_another_sequence() {
    #[derive(Deserialize)]
    struct Case {
        config: Value,
        tokens: Vec<u32>,
        logits: Vec<f32>,
    }
    for line in fs::read_to_string(Path::new(TINY_LLAMA).join("expected.jsonl")).unwrap().lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let llama = load(&case.config).unwrap();
        let (mut cache, mut other) = (KvCache::default(), KvCache::default());
        let mut read =
            |tokens| llama.forward(&mut [(&[5, 6], &mut other), (tokens, &mut cache)]).unwrap();
        read(&case.tokens[..30]);
        read(&case.tokens[30..39]);
        let logits = read(&case.tokens[39..]).matmul(&llama.head().t().unwrap()).unwrap();
        let logits = logits.to_vec2::<f32>().unwrap();
        assert_abs_diff_eq!(logits[2][..], case.logits[..], epsilon = 1e-3);
    }
}

#[test]
fn other_models_are_refused_by_name() {
    for (changes, message) in [
        (json!({"model_type": "gpt2"}), "its model_type is \"gpt2\", but must be one of"),
        (json!({"quantization_config": {}}), "it is quantised"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "its rope type is \"longrope\""),
        (json!({"num_key_value_heads": 0}), "num_attention_heads is 4"),
    ] {
        let error = load(&changes).err().unwrap().root_cause().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}
