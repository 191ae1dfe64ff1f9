//! OpenAI's responses and streams. Every call of `answer` also checks that the two are equal.

use sampling_engine::openai::CompletionLogprobs;
use serde_json::{Value, json};

use crate::client::{answer, api_of, exchange, streamed};
use crate::family::{FAMILIES, HERMES};
use crate::model::{MARK, Model, STOP, Tokens};
use crate::{brew, tea_tools};

fn chat(mut body: Value) -> Value {
    body["messages"] = json!([{"role": "user", "content": "Tea?"}]);
    body
}

/// The first choice, when the model wants to write `text`.
fn choice(model: &Model, body: Value, text: &str) -> Value {
    answer(model, body, &[model.tokens.ids(text)])["choices"][0].take()
}

fn each<'a>(list: &'a Value, key: &'a str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

#[test]
fn thinking_and_calls_stream_in_every_format() {
    for family in FAMILIES {
        let model = family.model();
        let mut calls = vec![brew(), ("rest".into(), json!({}))];
        calls.truncate(if family.name == "harmony" { 1 } else { 2 });
        let text = format!("{}{}", family.thought("Tea…"), family.calls(&calls));
        let body = chat(json!({"tools": tea_tools(), "logprobs": true, "max_tokens": 900}));
        let whole = choice(&model, body.clone(), &text);
        let message = &whole["message"];
        assert_eq!(
            [&whole["finish_reason"], &message["reasoning"]],
            ["tool_calls", "Tea…"],
            "{}",
            family.name
        );
        assert!(message["content"].is_null());

        let functions = each(&message["tool_calls"], "function");
        assert_eq!(each(&functions, "name"), json!(["brew", "rest"][..calls.len()]));
        let arguments: Value =
            serde_json::from_str(functions[0]["arguments"].as_str().unwrap()).unwrap();
        assert_eq!(arguments, brew().1);
        let id = message["tool_calls"][0]["id"].as_str().unwrap();
        assert!(id == "call_7_0_0" || text.contains(id), "{id}");
        assert_eq!(
            id == "call_7_0_0",
            !["mistral", "mistral-args", "kimi-k2"].contains(&family.name)
        );

        // Wherever a limit cuts the output, the stream still adds up.
        for limit in (1..model.tokens.ids(&text).len()).step_by(7) {
            let mut cut = body.clone();
            cut["max_tokens"] = limit.into();
            assert_eq!(choice(&model, cut, &text)["finish_reason"], "length");
        }
    }
}

#[test]
fn a_calls_arguments_stream_as_they_come_after_its_id_and_name() {
    let model = HERMES.model();
    let body = streamed(&chat(json!({"tools": tea_tools()})));
    let chunks =
        exchange(&api_of(&model), &model, &body, &[model.tokens.ids(&HERMES.calls(&[brew()]))], 0)
            .unwrap();
    let calls: Vec<&Value> =
        chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert_eq!(
        [&calls[0]["id"], &calls[0]["type"], &calls[0]["function"]["name"]],
        ["call_7_0_0", "function", "brew"]
    );
    assert!(
        calls.len() > 10
            && calls[1..].iter().all(|call| call["index"] == 0 && call.get("id").is_none())
    );

    let [earlier @ .., last] = &chunks[..] else { unreachable!() };
    assert!(earlier.iter().all(|chunk| chunk.get("usage") == Some(&Value::Null)));
    assert_eq!((&last["choices"], &last["object"]), (&json!([]), &json!("chat.completion.chunk")));
}

#[test]
fn a_named_call_stops_and_the_start_of_a_required_one_is_no_answer() {
    let model = HERMES.model();
    let call = HERMES.calls(&[brew()]);
    let named = json!({"type": "function", "function": {"name": "brew"}});
    let whole = choice(&model, chat(json!({"tools": tea_tools(), "tool_choice": named})), &call);
    assert_eq!(
        [&whole["finish_reason"], &whole["message"]["tool_calls"][0]["function"]["name"]],
        ["stop", "brew"]
    );

    let cut = choice(
        &model,
        chat(json!({"tools": tea_tools(), "tool_choice": "required", "max_tokens": 5})),
        &call,
    );
    assert_eq!(cut["message"], json!({"role": "assistant", "content": ""}));
}

#[test]
fn each_prompt_of_a_list_has_its_n_choices_and_usage_counts_them_all() {
    let model = HERMES.model();
    let scripts = ["a<think>b", "abcde"].map(|text| model.tokens.ids(text));
    for prompt in [json!(["x", "yy"]), json!([[120], [121, 121]])] {
        let whole = answer(
            &model,
            json!({"prompt": prompt, "n": 2, "echo": true, "logprobs": 0}),
            &scripts,
        );
        assert_eq!(each(&whole["choices"], "index"), json!([0, 1, 2, 3]));
        assert_eq!(
            each(&whole["choices"], "text"),
            json!(["xa<think>b", "xabcde", "yya<think>b", "yyabcde"])
        );
        let counts =
            ["prompt_tokens", "completion_tokens", "total_tokens"].map(|key| &whole["usage"][key]);
        assert_eq!(counts, [3, 20, 23]);
        assert_eq!(
            [&whole["id"], &whole["object"], &whole["model"]],
            ["cmpl-7", "text_completion", "scripted"]
        );
    }
    let thought = answer(&model, chat(json!({})), &[model.tokens.ids("<think>abc</think>d")]);
    assert_eq!(thought["usage"]["completion_tokens_details"]["reasoning_tokens"], 5);
}

#[test]
fn beams_and_the_best_of_several_come_whole_at_the_end_of_a_stream() {
    let model = HERMES.model();
    let scripts = ["abcd", "ab"].map(|text| model.tokens.ids(text));
    let best = answer(&model, json!({"prompt": "x", "best_of": 2, "logprobs": 1}), &scripts);
    assert_eq!(each(&best["choices"], "text"), json!(["ab"]));
    let beams =
        answer(&model, chat(json!({"use_beam_search": true, "n": 2, "logprobs": true})), &scripts);
    assert_eq!(each(&beams["choices"], "index"), json!([0, 1]));
    assert_eq!(beams["choices"][0]["message"]["content"], "abcd");
}

#[test]
fn echo_with_no_tokens_scores_the_prompt_alone() {
    let model = HERMES.model();
    let whole = answer(
        &model,
        json!({"prompt": "aéz", "echo": true, "logprobs": 1, "max_tokens": 0}),
        &[vec![97]],
    );
    let (only, logprobs) = (&whole["choices"][0], &whole["choices"][0]["logprobs"]);
    assert_eq!([&only["text"], &only["finish_reason"]], ["aéz", "length"]);
    assert_eq!(logprobs["tokens"], json!(["a", "bytes:\\xc3", "bytes:\\xa9", "z"]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 2, 2]));
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    assert_eq!(logprobs["top_logprobs"][3]["z"], logprobs["token_logprobs"][3]);
    assert_eq!(whole["usage"]["completion_tokens"], 0);

    let named = json!({"prompt": "az", "echo": true, "logprob_token_ids": [98], "max_tokens": 0});
    assert!(choice(&model, named, "a")["logprobs"]["top_logprobs"][1]["b"].is_number());
}

#[test]
fn echoed_offsets_pass_over_what_a_tokenizer_adds_drops_or_changes() {
    let mut tokens = Tokens::new(&[], &[]);
    let [one, two] = [b" one", b" two"].map(|word| tokens.word(word));
    let model = Model::new(tokens, |builder| builder);
    let body = json!({"prompt": "One\u{1d} two", "echo": true, "logprobs": 0, "max_tokens": 1})
        .to_string();
    let request = sampling_engine::openai::Request::parse(body.as_bytes(), None).unwrap();
    let (mut responder, mut groups) =
        api_of(&model).start(request, |_| Ok(vec![257, one, two])).unwrap();

    let mut batch = sampling_engine::Batch::new();
    batch.push(groups[0].running().next().unwrap(), 0..3).unwrap();
    let logits =
        candle_core::Tensor::new(vec![vec![0f32; 260]; 3], &candle_core::Device::Cpu).unwrap();
    let given = [sampling_engine::RowEdits::new().token(one)];
    let step = model.sampler.step_groups(&logits, &batch, &mut groups, &given).unwrap().remove(0);
    let only = json!(responder.read(0, &groups[0], step).unwrap()[0])["choices"][0].take();
    assert_eq!(only["text"], "One\u{1d} two one");
    assert_eq!(only["logprobs"]["tokens"], json!([MARK, "one", " two", " one"]));
    assert_eq!(only["logprobs"]["text_offset"], json!([0, 0, 4, 8]));
}

#[test]
fn offsets_and_bytes_hold_across_skipped_tokens_broken_characters_and_stop_strings() {
    let model = HERMES.model();
    let script =
        [[model.tokens.ids(&format!("a{MARK}€")), vec![0xA9], model.tokens.ids("bSSTOP")].concat()];
    let text = "a€\u{fffd}bS";
    let whole = answer(
        &model,
        json!({"prompt": "é", "echo": true, "logprobs": 2, "stop": "STOP"}),
        &script,
    );
    assert_eq!(whole["choices"][0]["text"], format!("é{text}"));
    assert_eq!(
        whole["choices"][0]["logprobs"]["text_offset"],
        json!([0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 6, 6, 6, 6])
    );

    let whole =
        choice(&model, chat(json!({"logprobs": true, "top_logprobs": 2})), &format!("a{MARK}€"));
    let entries = &whole["logprobs"]["content"];
    assert_eq!(
        each(entries, "token"),
        json!(["a", MARK, "\u{fffd}", "\u{fffd}", "\u{fffd}", STOP])
    );
    assert_eq!(each(entries, "bytes"), json!([[97], [], [0xE2], [0x82], [0xAC], []]));
    assert_eq!(each(&entries[1]["top_logprobs"], "token"), json!([MARK, "z"]));
}

#[test]
fn a_token_that_a_banned_string_takes_back_is_never_streamed() {
    let model = HERMES.model();
    let whole =
        choice(&model, json!({"prompt": "x", "logprobs": 0, "banned_strings": ["bcd"]}), "abcde");
    assert_eq!(whole["text"], "azcde");
    assert_eq!(whole["logprobs"]["tokens"], json!(["a", "z", "c", "d", "e", STOP]));
}

#[test]
fn a_completions_top_logprobs_have_a_key_for_each_token() {
    let mut tokens = Tokens::new(&[], &[]);
    tokens.pieces.push(b"a".to_vec());
    let model = Model::new(tokens, |builder| builder);
    let mut sequence =
        model.start(json!({"logprobs": 4, "temperature": 0, "logit_bias": {"258": 9}}));
    let mut logits = vec![0.0; 259];
    for (id, logit) in [(0xE8, 4.0), (0xE9, 3.0), (97, 2.0), (258, 1.0)] {
        logits[id] = logit;
    }
    let sample = model.step(&mut sequence, logits).unwrap();
    let logprobs = CompletionLogprobs::new(None, &sample.logprobs, &*model.tokens);
    let top = logprobs.top_logprobs[0].as_ref().unwrap();
    assert_eq!(Vec::from_iter(top.keys()), ["bytes:\\xe8", "bytes:\\xe9", "token_id:97", "a"]);
}

#[test]
fn vllms_prompt_logprobs_and_named_tokens_are_returned() {
    let model = HERMES.model();
    let body =
        json!({"prompt": "xz", "prompt_logprobs": 1, "logprob_token_ids": [98], "max_tokens": 1});
    let only =
        exchange(&api_of(&model), &model, &body, &[vec![97]], 0).unwrap()[0]["choices"][0].take();
    let scored = &only["prompt_logprobs"];
    assert!(scored[0].is_null());
    assert_eq!([&scored[1]["97"]["rank"], &scored[1]["122"]["rank"]], [1, 2]);
    assert_eq!(
        Vec::from_iter(only["logprobs"]["top_logprobs"][0].as_object().unwrap().keys()),
        ["b", "a"]
    );
}

#[test]
fn what_has_no_effect_is_listed_once_unless_the_server_takes_it() {
    let model = HERMES.model();
    let body = json!({"prompt": "x", "suffix": "y", "colour": 1, "return_entropy": true, "model": "other", "user": "u"});
    let chunks = exchange(&api_of(&model), &model, &streamed(&body), &[vec![97, 98]], 0).unwrap();
    let warnings = chunks[0]["warnings"].as_array().unwrap();
    for (warning, key) in warnings.iter().zip(["colour", "suffix", "model", "return_entropy"]) {
        assert!(warning.as_str().unwrap().contains(key), "{warning}");
    }
    assert_eq!(warnings.len(), 4);
    assert!(chunks[1..].iter().all(|chunk| chunk.get("warnings").is_none()));

    let mut request =
        sampling_engine::openai::Request::parse(body.to_string().as_bytes(), None).unwrap();
    assert_eq!((request.take("suffix"), request.take("colour")), (Ok(Some('y')), Ok(Some(1))));
    assert_eq!(api_of(&model).start(request, |_| Ok(vec![1])).unwrap().0.warnings().len(), 2);
}
