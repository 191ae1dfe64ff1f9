//! No error and no warning shows a watermark's key, however its document is malformed.

use sampling_params::{Dialect, Format, ParamsError, Parsed, SamplingParams};

const DIALECTS: [&str; 10] = [
    "native",
    "hf",
    "openai",
    "aphrodite",
    "llama.cpp",
    "ollama",
    "textgen",
    "kobold",
    "lmstudio",
    "aphrodite-0.6",
];

/// In these documents `§` stands for a key. No mutation splits it, so a leak always shows it whole.
const DOCUMENTS: [&str; 14] = [
    r#"{"top_k": 4, "watermark_config": {"context_width": 4, "key": §}, "top_p": 0.5}"#,
    r#"{"watermarking_config": {"ngram_len": 5, "keys": [§, §], "sampling_table_seed": §}}"#,
    r#"{"watermarking_config": "{\"hashing_key\": §}"}"#,
    r#""{\"watermark_config\": {\"key\": §}}""#,
    "watermark_config: {key: §, algorithm: gumbel}",
    "top_k: 4\nwatermarking_config:\n  bias: 2\n  hashing_key: §\nseed: 1",
    "watermarking_config:\n  ngram_len: 5\n  keys:\n  - §\n  - §\n  sampling_table_seed: §",
    "---\n{top_k: 4, watermarking_config: {ngram_len: 5, keys: [§, §, §]}}",
    "samplers: top_k\n watermarking_config:{keys:[§,§]}",
    "order:\n- top_k\nwatermark_config:\n  key: §",
    "top_k = 4\n[watermark_config]\nprf = 'philox'\nkey = §",
    "watermarking_config = {ngram_len = 5, keys = [§, §]}",
    "watermarking_config.hashing_key = §",
    "FROM x\nPARAMETER top_k 4\nPARAMETER watermark_config.key §",
];

/// Each spelling of a key, with digits that any message which quotes it would have.
const KEYS: [(&str, &str); 5] = [
    ("987654321987", "8765"),
    ("736", "736"),
    ("0xfeed5eed", "feed"),
    ("-98765432198765432198765", "8765"),
    ("298765432198765432198765432198765432198", "8765"),
];

/// The texts that a slip of the hand can add.
const SLIPS: [&str; 17] =
    [" ", "  ", "\n", "\"", "'", ":", "=", ",", "{", "}", "[", "]", "x", "*", "&", "!", "- "];

/// Returns all that the library has to say about `text`, by every way to read it.
fn messages(text: &str) -> Vec<String> {
    let mut results: Vec<Result<Parsed, ParamsError>> = Vec::new();
    let body = serde_json::from_str(text).unwrap_or_default();
    for dialect in DIALECTS.map(|name| name.parse().unwrap()) {
        results.push(SamplingParams::parse(text, dialect));
        results.push(SamplingParams::parse_body(text, dialect));
        results.push(SamplingParams::from_body(&body, dialect));
    }
    for format in [Format::Json, Format::Yaml, Format::Toml, Format::Modelfile] {
        results.push(SamplingParams::parse_as(text, Dialect::Ollama, format));
    }
    let mut messages = Vec::new();
    for result in results {
        match result {
            Ok(parsed) => messages.extend(parsed.warnings.iter().map(|it| format!("{it} {it:?}"))),
            Err(error) => messages.push(format!("{error} {error:?}")),
        }
    }
    let stored = serde_json::from_str::<SamplingParams>(text);
    messages.extend(stored.err().map(|error| error.to_string()));
    messages
}

/// Returns every document that is one slip away from `document`.
fn mutations(document: &str) -> Vec<String> {
    let mut mutations = Vec::new();
    for (at, character) in document.char_indices() {
        let (before, after) = document.split_at(at);
        mutations.push(before.to_owned());
        mutations.push(format!("{before}{}", &after[character.len_utf8()..]));
        if !before.ends_with(|last: char| last.is_alphabetic() || last == '_') {
            mutations.push(after.to_owned());
        }
        // A slip inside a word is like one at its edge.
        if !(character.is_alphabetic() && before.ends_with(char::is_alphabetic)) {
            mutations.extend(SLIPS.map(|slip| format!("{before}{slip}{after}")));
        }
    }
    for line in document.lines() {
        mutations.push(document.replace(line, &format!("{line}\n{line}")));
        mutations.push(document.replace(line, line.trim_start()));
    }
    mutations
}

#[track_caller]
fn assert_hidden(document: &str, (key, sign): (&str, &str)) {
    let text = document.replace('§', key);
    for message in messages(&text) {
        // A parser's message ends with a position, which could have any digits.
        let quoting = message.split(" at line ").next().unwrap();
        assert!(!quoting.contains(sign), "{text:?} gives {message}");
    }
}

#[test]
fn no_slip_in_a_document_shows_its_key() {
    for document in DOCUMENTS {
        // The second form also lacks the spaces that YAML needs after its colons.
        for document in [document.to_owned(), document.replace(": ", ":")] {
            for (mutation, key) in mutations(&document).iter().zip(KEYS.iter().cycle()) {
                assert_hidden(mutation, *key);
            }
            for key in KEYS {
                assert_hidden(&document, key);
            }
        }
    }
}

#[test]
fn a_key_in_the_wrong_shape_or_place_is_not_shown() {
    for document in [
        "§",
        "watermark_config: §",
        "watermark_config: '§'",
        "watermark_config: [§]",
        "watermark_config: {§}",
        "watermark_config: {§: 1, §: 1}",
        "watermark_config: {key: '§'}",
        "watermark_config: {key: 1, algorithm: §}",
        "watermark_config: {key: 1, context_width: {key: §}}",
        "watermarking: §",
        "watermarking_config: {ngram_len: 5, keys: §, §}",
        "watermarking_config: {seeding_scheme: §}",
        "watermarking_config: {greenlist_ratio: §}",
        "structured_outputs: {key:§}",
        "answer_settings: {watermark_config: {key: §}}",
        "§ = 1\n§ = 1",
    ] {
        assert_hidden(document, KEYS[0]);
        assert_hidden(document, KEYS[3]);
    }
}

#[test]
fn errors_still_say_what_is_wrong() {
    for (text, start) in [
        ("watermark_config: {key:42}", r#"watermark_config is a map with "key:<number>", but"#),
        ("watermark_config: {kye: 42}", r#"watermark_config is a map with "kye", but"#),
        ("watermark_config: {key: 42, context_width: 0}", "watermark_config.context_width is 0,"),
        ("watermark_config: {key: 42}\ntop_p: 7", "top_p is 7.0,"),
        ("top_p: '0.5'", r#"top_p is "0.5","#),
        ("top_k: 40 tokens", r#"top_k is "40 tokens","#),
        ("top_k: 40\n  key:42", r#"top_k is "40 key:<number>","#),
        ("top_k2: 40", "unknown parameter top_k2;"),
    ] {
        let error = SamplingParams::parse(text, Dialect::Native).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}
