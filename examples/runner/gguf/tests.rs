//! The tokenizers and templates of small GGUF files.

use candle_core::quantized::gguf_file::{self, Value};
use serde_json::json;
use tokenizers::Tokenizer;

use super::Gguf;
use crate::chat::ChatTemplate;

fn texts(texts: &[&str]) -> Value {
    Value::Array(texts.iter().map(|&text| Value::String(text.to_owned())).collect())
}

/// A file with `<s>`, `<end_of_turn>`, `<think>` and then these `tokens`, whose scores fall from first to last.
fn file_with(tokens: &[&str], texts_by_key: &[(&str, &str)], others: Vec<(&str, Value)>) -> Gguf {
    let tokens = [&["<s>", "<end_of_turn>", "<think>"], tokens].concat();
    let types = [3, 3, 4].into_iter().chain(std::iter::repeat(1)).take(tokens.len());
    let mut metadata = vec![
        ("ggml.tokens", texts(&tokens)),
        ("ggml.token_type", Value::Array(types.map(Value::I32).collect())),
        (
            "ggml.scores",
            Value::Array((0..tokens.len()).map(|id| Value::F32(-(id as f32))).collect()),
        ),
        ("ggml.bos_token_id", Value::U32(0)),
    ];
    metadata.extend(texts_by_key.iter().map(|&(key, text)| (key, Value::String(text.to_owned()))));
    metadata.extend(others);
    let keys = Vec::from_iter(metadata.iter().map(|(key, _)| format!("tokenizer.{key}")));
    let metadata =
        Vec::from_iter(keys.iter().zip(&metadata).map(|(key, (_, value))| (key.as_str(), value)));
    let mut file = tempfile::NamedTempFile::new().unwrap();
    gguf_file::write(&mut file, &metadata, &[]).unwrap();
    Gguf::open(file.path()).unwrap()
}

/// The tokens of `text`, and the text that they decode to.
fn split(file: &Gguf, text: &str) -> (String, String) {
    let tokenizer: Tokenizer = file.tokenizer().unwrap().to_string().parse().unwrap();
    let encoding = tokenizer.encode(text, true).unwrap();
    (encoding.get_tokens().join(" "), tokenizer.decode(encoding.get_ids(), true).unwrap())
}

#[test]
fn sentencepiece_joins_by_score_and_falls_back_to_bytes() {
    let tokens = ["bc", "ab", "▁a", "▁", "a", "b", "c", "<0x21>"];
    let file = file_with(&tokens, &[("ggml.model", "llama")], Vec::new());
    assert_eq!(split(&file, "abc ab!"), ("<s> ▁a bc ▁ ab <0x21>".into(), "abc ab!".into()));

    let flags =
        ["ggml.add_space_prefix", "ggml.add_bos_token"].map(|key| (key, Value::Bool(false)));
    let file = file_with(&tokens, &[("ggml.model", "llama")], flags.into());
    assert_eq!(
        split(&file, "a<think>c<end_of_turn>"),
        ("a <think> c <end_of_turn>".into(), "a<think>c".into())
    );
}

#[test]
fn a_byte_level_tokenizer_splits_by_the_rule_that_the_file_names() {
    let with_rule = |rule: &str| {
        let merges = vec![("ggml.merges", texts(&["1 1", "11 11", "Ġ a"]))];
        file_with(
            &["1", "11", "1111", "Ġ", "a", "Ġa"],
            &[("ggml.model", "gpt2"), ("ggml.pre", rule)],
            merges,
        )
    };
    for (rule, tokens) in [
        ("gpt-2", "a 1111 Ġa"),
        ("smollm", "a 1 1 1 1 Ġa"),
        ("qwen2", "a 1 1 1 1 Ġa"),
        ("llama-bpe", "<s> a 11 1 1 Ġa"),
    ] {
        assert_eq!(split(&with_rule(rule), "a1111 a"), (tokens.into(), "a1111 a".into()), "{rule}");
    }
    assert!(with_rule("tekken").tokenizer().unwrap_err().to_string().contains("\"tekken\""));
}

#[test]
fn the_tokens_that_pad_a_vocabulary_are_left_out() {
    let types = Value::Array([3, 3, 4, 5, 1, 5].map(Value::I32).into());
    let file = file_with(
        &["<unused0>", "a", "[PAD5]"],
        &[("ggml.model", "llama")],
        vec![("ggml.token_type", types)],
    );
    assert_eq!(file.tokenizer().unwrap()["model"]["vocab"].as_object().unwrap().len(), 5);
}

#[test]
fn the_template_and_the_stop_tokens_come_from_the_file() {
    let template = [("chat_template", "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")];
    let file = file_with(&["a"], &template, vec![("ggml.eos_token_id", Value::U32(3))]);
    let text = ChatTemplate::in_gguf(&file).unwrap().render(&json!([{"content": "x"}]), None);
    assert_eq!(text.unwrap(), "<s>xa");
    assert_eq!(file.stop_tokens(), [1, 3]);
}
