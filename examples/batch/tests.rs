//! The whole program, on a tiny model with random weights and one letter for each token.

use serde_json::json;

use super::*;

const TINY_LLAMA: &str = "tests/data/tiny-llama";

/// The results, in the order of their lines.
fn batch(requests: &[u8], arguments: &[&str]) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, requests).unwrap();
    let start = ["batch", file.path().to_str().unwrap(), "--model", TINY_LLAMA];
    let mut out = Vec::new();
    run(&Flags::parse_from([&start, arguments].concat()), &mut out).unwrap();
    let mut results: Vec<Value> = str::from_utf8(&out)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    results.sort_by_key(|result| result["line"].as_u64());
    results
}

#[test]
fn results_do_not_depend_on_the_batch_or_the_chunks() {
    let requests = [
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "b c d e f"}]}], "temperature": 1, "seed": 1}),
        json!({"prompt": "z y x w v u t", "temperature": 1.2, "n": 2, "best_of": 4, "seed": 2, "max_tokens": 5}),
        json!({"custom_id": "beams", "body": {"prompt": [4, 5, 6], "use_beam_search": true, "n": 3, "max_tokens": 7}}),
        json!({"prompt": "q", "temperature": 2, "stop": ["a", "e"], "seed": 3}),
    ];
    let file = requests.map(|request| request.to_string()).join("\r\n");
    let tokens = |arguments: &[&str]| -> Vec<Vec<Value>> {
        let of = |result: &Value| {
            assert_eq!((result.get("error"), &result["warnings"]), (None, &json!([])));
            result["choices"]
                .as_array()
                .unwrap()
                .iter()
                .map(|choice| choice["tokens"].clone())
                .collect()
        };
        batch(file.as_bytes(), arguments).iter().map(of).collect()
    };
    let alone = tokens(&["--max-running", "1"]);
    assert_eq!(alone.iter().map(Vec::len).collect::<Vec<_>>(), [1, 2, 3, 1]);
    assert_eq!(tokens(&["--max-running", "3", "--chunk", "2"]), alone);
}

#[test]
fn a_bad_request_fails_alone() {
    let faults: [(&[u8], &str); 10] = [
        (b"not json", "not a JSON object"),
        (b"{\"prompt\": \"\xff\"}", "not UTF-8"),
        (br#"{"custom_id": 7, "prompt": "b", "top_p": 2}"#, "top_p is 2.0"),
        (br#"{"prompt": "b", "n": 129}"#, "n is 129, but must be at most 128"),
        (br#"{"prompt": [4, 4000]}"#, "token id 4000"),
        (br#"{"prompt": ["b", "c"]}"#, "a text or a list of token ids"),
        (br#"{"prompt": ""}"#, "the prompt has 0 tokens"),
        (br#"{"messages": [{"role": "user", "content": 3}]}"#, "content must be a text"),
        (br#"{"temperature": 1}"#, "either messages or a prompt"),
        (br#"{"prompt": "b", "allowed_token_ids": [4], "banned_token_ids": [4]}"#, "no token"),
    ];
    let mut file = faults.map(|(line, _)| line).join(&b'\n');
    file.extend(b"\n\n{\"prompt\": \"b\", \"allowed_token_ids\": [7], \"max_tokens\": 2}\n");
    let results = batch(&file, &[]);
    for ((_, message), result) in faults.iter().zip(&results) {
        assert!(result["error"].as_str().unwrap().contains(message), "{result}");
    }
    assert_eq!(results[2]["custom_id"], 7);
    assert_eq!(
        (&results[10]["line"], &results[10]["choices"][0]["text"]),
        (&json!(12), &json!("ee"))
    );
}

#[test]
fn results_are_openais_responses() {
    let requests = [
        json!({"messages": [{"role": "user", "content": "b"}], "logprobs": true, "top_logprobs": 2, "max_tokens": 2, "allowed_token_ids": [7, 8]}),
        json!({"prompt": "b c d", "echo": true, "logprobs": 1, "max_tokens": 0}),
    ];
    let results = batch(requests.map(|request| request.to_string()).join("\n").as_bytes(), &[]);
    let [chat, echo] = [0, 1].map(|line| &results[line]["choices"][0]);
    assert_eq!(
        [&results[0]["object"], &results[1]["object"]],
        ["chat.completion", "text_completion"]
    );
    assert_eq!(chat["message"]["content"], chat["text"]);
    assert_eq!(chat["logprobs"]["content"][1]["top_logprobs"].as_array().unwrap().len(), 2);
    assert_eq!([&echo["text"], &echo["finish_reason"]], ["b c d", "length"]);
    assert_eq!(results[1]["usage"]["completion_tokens"], 0);
    let scores = echo["logprobs"]["token_logprobs"].as_array().unwrap();
    assert!(
        scores[0].is_null()
            && scores[1].is_number()
            && json!(scores.len()) == results[1]["usage"]["prompt_tokens"]
    );
}
