//! The whole program, on a tiny model with random weights and one letter for each token.

use serde_json::json;

use super::*;

const TINY_LLAMA: &str = "tests/data/tiny-llama";

/// The results, in the order of their lines.
fn batch(requests: &[u8], arguments: &[&str]) -> Vec<Value> {
    batch_on(TINY_LLAMA, requests, arguments)
}

fn batch_on(model: &str, requests: &[u8], arguments: &[&str]) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, requests).unwrap();
    let start = ["batch", file.path().to_str().unwrap(), "--model", model];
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
        (br#"{"prompt": ["b", 4]}"#, "or a list of token ids"),
        (br#"{"prompt": ""}"#, "prompt has 0 tokens"),
        (br#"{"messages": [{"role": "user", "content": 3}]}"#, "messages[0].content is 3"),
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
    assert_eq!((&results[2]["status"], &results[2]["param"]), (&json!(400), &json!("top_p")));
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

#[test]
fn each_choice_of_a_list_of_prompts_has_its_own_prompt() {
    let request =
        json!({"prompt": ["b", "c d"], "n": 2, "seed": 1, "max_tokens": 2, "stream": true});
    let result = batch(request.to_string().as_bytes(), &["--max-running", "1"]).remove(0);
    let prompts: Vec<&Value> =
        result["choices"].as_array().unwrap().iter().map(|choice| &choice["prompt"]).collect();
    assert_eq!(json!(prompts), json!([[4], [4], [5, 6], [5, 6]]));
}

const STOP: u32 = 2;
const MISTRAL_CALL: u32 = 29;
const HERMES_CALL: u32 = 30;
const END_OF_THINKING: u32 = 31;

/// Runs `request` on a copy of the tiny model that has this chat template, and whose three spare
/// tokens are two whole calls and `</think>`.
fn result_with_template(template: &str, request: &Value, arguments: &[&str]) -> Value {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(TINY_LLAMA).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = runner::files::read_json(&path).unwrap();
    for (text, id) in [
        ("[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", MISTRAL_CALL),
        (r#"<tool_call>{"name":"f","arguments":{}}</tool_call>"#, HERMES_CALL),
        ("</think>", END_OF_THINKING),
    ] {
        tokenizer["model"]["vocab"][text] = id.into();
    }
    std::fs::write(path, tokenizer.to_string()).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    batch_on(folder.path().to_str().unwrap(), request.to_string().as_bytes(), arguments).remove(0)
}

/// The choice of a request that can only write one of the two calls, whichever its format allows.
fn choice_with_call(template: &str, arguments: &[&str]) -> Value {
    let request = json!({
        "messages": [{"role": "user", "content": "b"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "allowed_token_ids": [MISTRAL_CALL, HERMES_CALL, STOP],
    });
    let mut result = result_with_template(template, &request, arguments);
    assert_eq!(result["choices"][0]["finish_reason"], "tool_calls", "{result}");
    result["choices"][0].take()
}

const MISTRAL_TEMPLATE: &str = "{# [TOOL_CALLS] [ARGS] #}a";

#[test]
fn the_tool_format_is_the_flags_or_else_the_templates_or_else_hermes() {
    for (template, arguments, call) in [
        (MISTRAL_TEMPLATE, &["--tool-format", "hermes"][..], HERMES_CALL),
        ("a", &["--tool-format", "mistral-args"], MISTRAL_CALL),
        (MISTRAL_TEMPLATE, &[], MISTRAL_CALL),
        ("a", &[], HERMES_CALL),
    ] {
        assert_eq!(choice_with_call(template, arguments)["tokens"], json!([call, STOP]));
    }
}

#[test]
fn a_call_keeps_the_models_own_id() {
    let own = choice_with_call(MISTRAL_TEMPLATE, &[]);
    assert_eq!(own["message"]["tool_calls"][0]["id"], "a1b2c3d4e");
    assert_eq!(own["tool_calls"], json!([{"name": "f", "arguments": "{}", "id": "a1b2c3d4e"}]));

    let made_up = choice_with_call("a", &[]);
    assert_eq!(made_up["message"]["tool_calls"][0]["id"], "call_1_0_0");
    assert_eq!(made_up["tool_calls"], json!([{"name": "f", "arguments": "{}"}]));
}

#[test]
fn a_budget_uses_the_templates_thinking_markers_or_else_warns() {
    let request = json!({
        "messages": [{"role": "user", "content": "b"}],
        "reasoning_start": "a",
        "thinking_budget": 0,
        "max_tokens": 1,
    });
    let with_markers = result_with_template("{# </think> #}a", &request, &[]);
    assert_eq!(with_markers["choices"][0]["tokens"], json!([END_OF_THINKING]));
    assert_eq!(with_markers["warnings"], json!([]));

    let warnings = result_with_template("a", &request, &[])["warnings"].to_string();
    assert!(warnings.contains("thinking_budget"), "{warnings}");
}

#[test]
fn a_past_call_reaches_a_template_that_joins_its_arguments_to_a_text() {
    let template = "{% for call in messages[0].tool_calls %}\
        {{ '<｜tool▁call▁begin｜>' + call.function.arguments }}{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": r#"{"k": " b "}"#}});
    let message = json!({"role": "assistant", "content": null, "tool_calls": [call]});
    let request = json!({"messages": [message], "max_tokens": 1});
    let result = result_with_template(template, &request, &[]);
    // The tokenizer splits at white space, and knows only the word "b", whose id is 4.
    assert_eq!(result["prompt"], json!([0, 0, 4, 0]), "{result}");
}

#[test]
fn a_watermark_in_the_models_files_marks_every_request() {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(TINY_LLAMA).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let config = json!({"watermarking_config": {"hashing_key": 7, "bias": 50}}).to_string();
    std::fs::write(folder.path().join("generation_config.json"), &config).unwrap();
    let request = json!({"prompt": [3], "seed": 1, "max_tokens": 30, "ignore_eos": true, "watermarking": false});
    let result =
        batch_on(folder.path().to_str().unwrap(), request.to_string().as_bytes(), &[]).remove(0);

    let tokens: Vec<u32> = serde_json::from_value(result["choices"][0]["tokens"].clone()).unwrap();
    let mark = sampling_engine::SamplingParams::parse(&config, sampling_engine::Dialect::Hf)
        .unwrap()
        .params;
    let found = sampling_engine::watermark::detect(&mark, &tokens, 32).unwrap();
    assert_eq!((found.hits, found.watermarked), (Some(found.scored), Some(true)));
    assert_eq!(result["warnings"].as_array().unwrap().len(), 1, "{result}");
}
