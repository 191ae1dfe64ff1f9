//! The whole program, on the conformance cases and on requests with faults.

use std::fs;

use super::*;

fn inspect(file: &Path, arguments: &[&str]) -> String {
    let flags =
        Flags::try_parse_from([&["inspect", file.to_str().unwrap()], arguments].concat()).unwrap();
    let mut out = Vec::new();
    run(&flags, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn inspect_text(requests: &str, arguments: &[&str]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, requests).unwrap();
    inspect(file.path(), arguments)
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn holds(key: &str, wanted: &Value, answer: &Value) -> bool {
    let got = &answer[key];
    match (key, wanted.as_array().map(Vec::as_slice)) {
        ("error" | "warnings", Some(words @ [_, ..])) => {
            words.iter().all(|word| got.to_string().to_lowercase().contains(word.as_str().unwrap()))
        }
        ("kept", Some([low, high])) => (low.as_u64()..=high.as_u64()).contains(&got.as_u64()),
        ("top", Some(pairs)) => pairs.iter().all(|pair| {
            let p = pair[1].as_f64().unwrap();
            let listed = got.as_array().into_iter().flatten().find(|listed| listed[0] == pair[0]);
            listed.is_some_and(|listed| (listed[1].as_f64().unwrap() - p).abs() <= 3e-4 + 1e-3 * p)
        }),
        ("top_logprobs", Some(pairs)) => {
            let is_close = |(got, pair): (&Value, &Value)| {
                got[0] == pair[0]
                    && (got[1].as_f64().unwrap() - pair[1].as_f64().unwrap()).abs() < 1e-5
            };
            got.as_array()
                .is_some_and(|got| got.len() == pairs.len() && got.iter().zip(pairs).all(is_close))
        }
        ("logprob" | "mirostat_mu", _) => {
            got.as_f64().is_some_and(|mu| (mu - wanted.as_f64().unwrap()).abs() < 1e-5)
        }
        _ => got == wanted,
    }
}

/// These files spell their logits out, and the others have real rows of 49,152 or 250,002.
const FILES_OF_SMALL_VOCABULARIES: [&str; 2] = ["edges.jsonl", "presets.jsonl"];

/// The cases of the files whose names `is_chosen`: alone and batched, each on a thread of its own.
fn assert_the_conformance_cases_pass(flags: &[&str], is_chosen: fn(&str) -> bool) {
    // This fails in a GPU build with no GPU, where the program would go on with the CPU.
    sampling_ops::test_device();
    let mut files: Vec<_> = fs::read_dir("tests/data/cases").unwrap().flatten().collect();
    files.retain(|file| is_chosen(file.file_name().to_str().unwrap()));
    assert!(!files.is_empty());
    let check = |arguments: Vec<&str>| {
        for file in files.iter().map(|entry| entry.path()) {
            let cases = json_lines(&fs::read_to_string(&file).unwrap());
            let answers = json_lines(&inspect(&file, &arguments));
            assert_eq!(answers.len(), cases.len());
            for (case, answer) in cases.iter().zip(&answers) {
                assert_eq!(answer["id"], case["id"]);
                for (key, wanted) in case["expect"].as_object().unwrap() {
                    assert!(
                        holds(key, wanted, answer),
                        "{arguments:?}: wanted {key} {wanted} in {answer}"
                    );
                }
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| check([flags, &["--json"]].concat()));
        check([flags, &["--json", "--batch"]].concat());
    });
}

#[test]
fn the_conformance_cases_pass_on_the_fused_path() {
    assert_the_conformance_cases_pass(&["--path=fused"], |_| true);
}

#[test]
fn the_conformance_cases_pass_on_the_host_path() {
    assert_the_conformance_cases_pass(&["--path=host"], |_| true);
}

#[test]
fn the_conformance_cases_pass_on_the_tensor_path_with_small_vocabularies() {
    assert_the_conformance_cases_pass(&["--path=tensor"], |name| {
        FILES_OF_SMALL_VOCABULARIES.contains(&name)
    });
}

#[test]
fn the_conformance_cases_pass_on_the_tensor_path_with_real_rows() {
    assert_the_conformance_cases_pass(&["--path=tensor"], |name| {
        !FILES_OF_SMALL_VOCABULARIES.contains(&name)
    });
}

#[test]
fn a_faulty_request_fails_alone() {
    let faults = [
        ("not json", "line 1 is not a request"),
        (r#"{"id": 1}"#, "missing field `logits`"),
        (r#"{"logits": [1, "x"]}"#, r#"a logit is "x""#),
        (r#"{"logits": []}"#, "vocab_size is 0"),
        (r#"{"logits": [1, 2], "vocab_size": 3}"#, "2 column(s)"),
        (r#"{"logits": {"file": "missing.safetensors"}}"#, "missing.safetensors"),
        (r#"{"logits": [1, 2], "dialect": "klingon"}"#, r#"dialect is "klingon""#),
        (r#"{"logits": [1, 2], "params": {}, "params_file": "x"}"#, "not both"),
        (r#"{"logits": [1, 2], "params": {"max_tokens": 1}, "output": [0]}"#, "already finished"),
        (r#"{"logits": [1, 2], "draws": 4000000000}"#, "draws is 4000000000"),
    ];
    let requests =
        faults.map(|(line, _)| line).join("\r\n") + "\n\n" + r#"{"id": "fine", "logits": [0, 90]}"#;
    let answers = json_lines(&inspect_text(&requests, &["--json", "--batch"]));
    for ((_, message), answer) in faults.iter().zip(&answers) {
        assert!(answer["error"].as_str().unwrap().contains(message), "{answer}");
    }
    assert_eq!(answers[1]["id"], 1);
    assert_eq!(answers[faults.len()]["token"], 1);
}

#[test]
fn dtype_rounds_the_logits() {
    let request = r#"{"logits": [1.0, 1.002], "params": {"temperature": 0}}"#;
    let token = |dtype| {
        json_lines(&inspect_text(request, &["--json", "--dtype", dtype]))[0]["token"].take()
    };
    assert_eq!(["f32", "f16", "bf16"].map(token), [1, 1, 0]);
}

#[test]
fn the_view_shows_what_each_stage_kept() {
    let params = r#"{"banned_token_ids": [0], "top_k": 2, "temperature": 0, "temperature_last": true, "seed": 1}"#;
    let view =
        inspect_text(&format!(r#"{{"id": "a", "logits": [0, 0, 0, 0], "params": {params}}}"#), &[]);
    let lines: Vec<String> =
        view.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines[2..6],
        [
            "the model 4 0 at 25.00%",
            "masks and bias 3 1 at 33.33%",
            "top_k 2 2 1 at 50.00%",
            "greedy 1 1 at 100.00%"
        ]
    );
    assert_eq!(
        lines[7..9],
        [format!("1 100.00% {} ← drawn", "█".repeat(40)), "drew token 1 with seed 1".into()]
    );
}

#[test]
fn tools_give_a_warning_only_if_a_call_is_demanded() {
    for (choice, is_warned) in [("auto", false), ("required", true)] {
        let params = json!({"tools": [{"name": "f"}], "tool_choice": choice});
        let view = inspect_text(&json!({"logits": [0, 0], "params": params}).to_string(), &[]);
        assert_eq!(view.contains("warning"), is_warned, "{view}");
    }
}

#[test]
fn the_view_shows_the_selector_and_the_samplers_own_warnings() {
    let request = r#"{"logits": [0, 0], "params": {"dry_multiplier": 1, "mirostat": 2}}"#;
    let view = inspect_text(request, &[]);
    for part in ["warning: dry_sequence_breakers", "  dry  ", "  mirostat 2  ", "μ is now 10.400"]
    {
        assert!(view.contains(part), "{view}");
    }
    assert!(!view.contains("masks"), "{view}");
}
