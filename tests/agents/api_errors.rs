//! Errors in OpenAI's shape, which name the request's own key.

use sampling_engine::openai::{Api, ApiError, Endpoint, Prompt, Request};
use sampling_engine::{ParamsError, RowError, Sampler, SamplingParams};
use serde_json::{Value, json};

use crate::client::{api_of, exchange, streamed};
use crate::family::HERMES;
use crate::model::Model;
use crate::{function, tea_tools};

fn model() -> Model {
    Model::new(HERMES.tokens(), |builder| {
        builder.tool_format(HERMES.format()).untrusted_limits().context_length(400)
    })
}

fn refusal(model: &Model, mut body: Value) -> ApiError {
    if body.get("messages").is_none() && body.get("prompt").is_none() {
        body["prompt"] = "x".into();
    }
    exchange(&api_of(model), model, &body, &[vec![97; 20]], 0)
        .expect_err(&format!("{:.200}", body.to_string()))
}

#[test]
fn param_is_the_requests_own_key_or_a_path_from_it() {
    let model = model();
    let schema = |schema: Value| json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    let message = |message: Value| json!({"messages": [{"role": "user", "content": "a"}, message]});
    for (body, param) in [
        (json!({"temperature": -1}), "temperature"),
        (json!({"stop": [1]}), "stop"),
        (json!({"stop": "s".repeat(5000)}), "stop"),
        (json!({"max_completion_tokens": 0}), "max_completion_tokens"),
        (json!({"logprobs": true, "top_logprobs": 257}), "top_logprobs"),
        (json!({"logprobs": 257}), "logprobs"),
        (json!({"logit_bias": {"x": 1}}), "logit_bias"),
        (json!({"logit_bias": {"9999": 1}}), "logit_bias"),
        (json!({"logit_bias": {"7": "x"}}), "logit_bias[7]"),
        (json!({"thinking_token_budget": -5}), "thinking_token_budget"),
        (json!({"n": 129}), "n"),
        (json!({"n": 33, "use_beam_search": true}), "n"),
        (json!({"n": 2, "beam_width": 2, "mirostat": 2}), "mirostat"),
        (json!({"guided_regex": "a", "guided_choice": ["a"]}), "guided_regex"),
        (json!({"guided_regex": "("}), "guided_regex"),
        (json!({"guided_choice": [""]}), "guided_choice"),
        (
            json!({"structured_outputs": {"grammar": "root ::= other"}}),
            "structured_outputs.grammar",
        ),
        (json!({"response_format": {"type": "yaml"}}), "response_format.type"),
        (json!({"response_format": schema(json!({"type": "nothing"}))}), "response_format"),
        (
            json!({"response_format": schema(json!({"const": "c".repeat(300_000)}))}),
            "response_format",
        ),
        (json!({"functions": [{"name": "a<b"}]}), "functions[0].name"),
        (json!({"tools": [function("f", json!({})), function("f", json!({}))]}), "tools"),
        (json!({"tools": tea_tools(), "function_call": {"name": "other"}}), "function_call"),
        (
            json!({"tools": tea_tools(), "tool_choice": {"type": "allowed_tools", "mode": 1}}),
            "tool_choice",
        ),
        (json!({"stream": "yes"}), "stream"),
        (json!({"model": 5}), "model"),
        (json!({"stream_options": {"include_usage": true}}), "stream_options"),
        (
            json!({"stream": true, "stream_options": {"include_usage": 1}}),
            "stream_options.include_usage",
        ),
        (json!({"stream": true, "prompt_logprobs": 1}), "prompt_logprobs"),
        (json!({"prompt": ["a", 1]}), "prompt"),
        (json!({"prompt": []}), "prompt"),
        (json!({"prompt": ["a", ""]}), "prompt[1]"),
        (json!({"prompt": [[1], [9999]]}), "prompt[1]"),
        (json!({"prompt": ["a", "b"], "n": 65}), "prompt"),
        (json!({"prompt": ["a", "bcd"], "max_total_tokens": 3}), "max_total_tokens"),
        (json!({"prompt": "a", "messages": []}), "prompt"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": "hello"}), "messages"),
        (json!({"messages": [{"role": "user", "content": "a"}], "echo": true}), "echo"),
        (message(json!(7)), "messages[1]"),
        (message(json!({"content": "b"})), "messages[1].role"),
        (message(json!({"role": "user"})), "messages[1].content"),
        (
            message(json!({"role": "user", "content": [{"type": "image_url"}]})),
            "messages[1].content[0]",
        ),
        (message(json!({"role": "assistant", "tool_calls": 5})), "messages[1].tool_calls"),
    ] {
        let error = refusal(&model, body);
        assert_eq!((error.status, error.param.as_deref()), (400, Some(param)), "{error}");
        assert!(error.message.len() < 400, "{error}");
    }
}

#[test]
fn every_parameter_is_the_field_of_its_own_errors() {
    let model = model();
    let long = "a".repeat(300_000);
    let values = [
        json!(-7),
        json!("x"),
        json!(long),
        json!([1.5]),
        json!([""]),
        json!([[]]),
        json!([[[], 1]]),
        json!([long]),
        json!({"a": []}),
    ];
    let mut refused = 0;
    for name in SamplingParams::NAMES {
        for value in &values {
            let settings = json!({*name: value});
            let parsed = SamplingParams::from_body(&settings, sampling_engine::Dialect::Native);
            if let Err(ParamsError::Invalid { field, .. }) =
                parsed.and_then(|parsed| model.sampler.group(&parsed.params, &[1]))
            {
                assert!(field.starts_with(name) && !field.contains(' '), "{name} gave {field:?}");
                refused += 1;
            }
        }
    }
    assert!(refused > 6 * SamplingParams::NAMES.len());
}

#[test]
fn a_body_that_is_no_request_is_refused() {
    for (body, endpoint, message, param) in [
        (&b"\xff"[..], None, "not UTF-8", None),
        (b"", None, "as a JSON object", None),
        (b"[]", None, "as a JSON object", None),
        (
            br#"{"prompt": "a", "prompt": "b"}"#,
            None,
            "the body has prompt more than once",
            Some("prompt"),
        ),
        (br#"{"prompt": "\ud83d"}"#, None, "Unicode", Some("prompt")),
        (br#"{"prompt": "a"}"#, Some(Endpoint::Chat), "missing", Some("messages")),
        (br#"{"prompt": null}"#, Some(Endpoint::Completions), "missing", Some("prompt")),
    ] {
        let error = Request::parse(body, endpoint).unwrap_err();
        assert!(error.message.contains(message), "{error}");
        let expected = json!({"message": error.message, "type": "invalid_request_error", "param": param, "code": null});
        assert_eq!((error.status, error.to_json()), (400, json!({"error": expected})));
    }
    let as_python_writes_it =
        "\u{feff}{\"prompt\": \"Infinity\", \"logit_bias\": {\"1\": -Infinity}, \"stream\": null}";
    let request = Request::parse(as_python_writes_it.as_bytes(), Endpoint::Completions).unwrap();
    let encode = |prompt: Prompt<'_>| Ok(vec![u32::from(prompt == Prompt::Text("Infinity"))]);
    let groups = api_of(&model()).start(request, encode).unwrap().1;
    assert_eq!(groups[0].running().next().unwrap().prompt(), [1]);
}

#[test]
fn a_prompt_past_the_context_has_openais_code_and_a_huge_one_is_not_tokenised() {
    let model = model();
    assert_eq!(
        refusal(&model, json!({"prompt": "a".repeat(400)})).code,
        Some("context_length_exceeded")
    );

    let huge = json!({"messages": [{"role": "user", "content": "a".repeat(20_000)}]}).to_string();
    let error = api_of(&model)
        .start(Request::parse(huge.as_bytes(), None).unwrap(), |_| Ok(vec![1]))
        .unwrap_err();
    assert_eq!(
        (error.code, error.param.as_deref()),
        (Some("context_length_exceeded"), Some("messages"))
    );
}

#[test]
fn a_fault_in_a_step_is_the_requests_or_the_servers() {
    let model = model();
    let no_token = refusal(&model, json!({"allowed_token_ids": [4], "banned_token_ids": [4]}));
    assert_eq!(no_token.status, 400);

    let mut sequence = model.start(json!({}));
    let nan: RowError =
        model.step(&mut sequence, vec![f32::NAN; model.sampler.vocab_size()]).unwrap_err();
    let error = ApiError::from(nan);
    assert_eq!((error.status, &error.to_json()["error"]["type"]), (500, &json!("server_error")));
    assert!(Api::new(Sampler::new(5), "no vocabulary").is_err());
}

#[test]
fn no_error_shows_the_grammar_that_a_setting_was_compiled_to() {
    let model = model();
    let ambiguous = format!("root ::= {}\nx ::= \"a\"*", "x ".repeat(600));
    for (key, grammar) in [
        ("guided_grammar", json!(ambiguous)),
        (
            "guided_json",
            json!({"type": "object", "required": ["secret"], "properties": {"secret": false}}),
        ),
        ("guided_json", json!({"type": "string", "pattern": "(?=a)"})),
        ("guided_regex", json!("((a{100}){100}){100}b{")),
    ] {
        let error = refusal(&model, json!({key: grammar}));
        assert_eq!((error.status, error.param.as_deref()), (400, Some(key)), "{error}");
        assert!(!error.message.contains('\n') && error.message.len() < 400, "{error}");
        assert!(
            ["start:", "<grammar>", "<state>", "%json"]
                .iter()
                .all(|mark| !error.message.contains(mark)),
            "{error}"
        );
    }
}

#[test]
fn a_response_holds_only_so_many_logprobs_and_a_stream_holds_only_its_prompts() {
    let model = model();
    let api = api_of(&model).max_held_logprobs(30);
    let send = |body: &Value| {
        exchange(&api, &model, body, &[vec![97; 20]], 0).map(drop).map_err(|error| error.param)
    };
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "logprobs": true, "top_logprobs": 1});
    assert_eq!(send(&chat), Err(Some("top_logprobs".into())));
    assert_eq!(send(&streamed(&chat)), Ok(()));

    let echo =
        |n: usize| streamed(&json!({"prompt": "abcde", "echo": true, "logprobs": 1, "n": n}));
    assert_eq!([send(&echo(3)), send(&echo(4))], [Ok(()), Err(Some("logprobs".into()))]);
}

#[test]
fn messages_reach_a_template_as_texts_with_their_arguments_parsed_if_they_are_whole() {
    let call = |arguments: Value| json!({"function": {"name": "f", "arguments": arguments}});
    let sent = json!({"messages": [
        {"role": "user", "content": [{"type": "text", "text": "What is"}, {"type": "text", "text": "tea"}]},
        {"role": "assistant", "content": null, "tool_calls": [call(json!("{\"a\": 1}")), call(json!("")), call(json!("{\"c"))]},
    ]});
    let expected = [
        json!({"role": "user", "content": "What is\ntea"}),
        json!({"role": "assistant", "content": "", "tool_calls": [call(json!({"a": 1})), call(json!({})), call(json!("{\"c"))]}),
    ];
    let encode = |prompt: Prompt<'_>| {
        assert_eq!(prompt, Prompt::Chat { messages: &expected, tools: None });
        Ok(vec![1])
    };
    api_of(&model())
        .start(Request::parse(sent.to_string().as_bytes(), None).unwrap(), encode)
        .unwrap();
}

#[test]
fn a_stream_fails_if_its_sequence_loses_what_has_been_sent() {
    let model = model();
    for starts_new_turn in [false, true] {
        let request = Request::parse(br#"{"prompt": "x", "stream": true}"#, None).unwrap();
        let (mut responder, mut groups) = api_of(&model).start(request, |_| Ok(vec![1])).unwrap();
        let mut step = |groups: &mut [sampling_engine::Group]| {
            let mut batch = sampling_engine::Batch::new();
            let sequence = groups[0].running().next().unwrap();
            batch.push(sequence, sequence.position() - 1..sequence.position()).unwrap();
            let logits = vec![0f32; model.sampler.vocab_size()];
            let logits = sampling_engine::Logits::f32(&logits, logits.len());
            let step =
                model.sampler.step_groups(logits, &batch, &mut *groups, &[]).unwrap().remove(0);
            responder.read(0, &groups[0], step).map(drop).map_err(|error| error.status)
        };
        assert_eq!([(); 3].map(|()| step(&mut groups)), [Ok(()); 3]);
        let sequence = groups[0].running_mut().next().unwrap();
        if starts_new_turn {
            sequence.extend_prompt(&[2]).unwrap();
        } else {
            sequence.truncate(1);
        }
        assert_eq!(step(&mut groups), Err(500));
    }
}
