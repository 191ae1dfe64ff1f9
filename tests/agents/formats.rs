//! Each built-in format allows what its models write, and reads it as they meant it.

use sampling_engine::{Message, ToolFormat, openai};
use serde_json::{Value, json};

use crate::family::{
    FAMILIES, HARMONY, HERMES, KIMI_K2, LLAMA_3, MISTRAL, MISTRAL_ARGS, PYTHONIC, QWEN_XML,
};
use crate::model::{MARK, Model, STOP, Tokens};
use crate::{brew, calls_of, function, with_tea};

#[test]
fn the_tests_have_every_built_in_family() {
    assert_eq!(FAMILIES.map(|family| family.name), ToolFormat::NAMES);
    let error = "hermes2".parse::<ToolFormat>().unwrap_err().to_string();
    assert!(error.contains("hermes2") && error.contains("kimi-k2"), "{error}");
}

#[test]
fn thinking_an_answer_and_calls_are_told_apart_whether_or_not_markers_are_tokens() {
    let calls = [brew(), ("rest".into(), json!({})), brew()];
    for family in FAMILIES {
        for tokens in [family.tokens(), Tokens::new(&[], &[])] {
            let model = family.model_with(tokens, family.format());
            let start = model.start(with_tea(json!({})));
            let thought = family.thought("Tea?");
            let remark = if family.has_calls_alone() { "" } else { "At once." };

            let message =
                model.message(&start, &format!("{thought}{remark}{}", family.calls(&calls)));
            assert_eq!(calls_of(&message), calls, "{}", family.name);
            assert_eq!([&message.thinking, &message.answer], ["Tea?", remark], "{}", family.name);

            let message = model.message(&start, &format!("{thought}{}", family.answer("No.")));
            assert_eq!([&message.thinking, &message.answer], ["Tea?", "No."], "{}", family.name);
        }
    }
}

#[test]
fn every_kind_of_value_is_reported_as_json() {
    let arguments = json!({
        "text": "It's \"hot\" \\ <b>\n}]) 語 ", "digits": "42", "word": "true", "empty": "",
        "whole": -7, "part": 2.5, "on": true, "nothing": null,
        "list": [1, "a]", [false]], "record": {"inner": {"key": "}"}},
    });
    let type_of = |value: &Value| match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let members = arguments.as_object().unwrap().iter();
    let properties: Value =
        members.map(|(key, value)| (key, json!({"type": type_of(value)}))).collect();
    let call = [("note".to_owned(), arguments.clone())];
    for family in FAMILIES {
        let model = family.model();
        let start =
            model.start(json!({"tools": [function("note", json!({"properties": properties}))]}));
        assert_eq!(calls_of(&model.message(&start, &family.calls(&call))), call, "{}", family.name);
    }
}

#[test]
fn nothing_invalid_is_reported_as_a_call_whatever_white_space_comes_first() {
    let faulty = [
        ("boil", json!({"leaf": "Assam"})),
        ("bre", json!({"leaf": "Assam"})),
        ("brew", json!({"cups": 2})),
        ("brew", json!({"cups": "two", "leaf": "Assam"})),
        ("rest", json!({"cups": 2})),
    ];
    for family in FAMILIES {
        let model = family.model();
        let start = model.start(with_tea(json!({})));
        for space in ["", " ", "\n\n"] {
            for (name, arguments) in &faulty {
                let text =
                    format!("{space}{}", family.calls(&[(name.to_string(), arguments.clone())]));
                assert!(model.finds_no_call(&start, &text), "{text:?}");
            }
        }
    }
}

#[test]
fn white_space_around_calls_is_allowed_and_is_no_answer() {
    for family in FAMILIES {
        let model = family.model();
        // Harmony's calls end with a stop token.
        let after = if family.name == HARMONY.name { "" } else { "\n" };
        for choice in ["auto", "required"] {
            let start = model.start(with_tea(json!({"tool_choice": choice})));
            let text = format!("{}\n\n{}{after}", family.thought("Hm."), family.calls(&[brew()]));
            let message = model.message(&start, &text);
            assert_eq!((calls_of(&message), &*message.answer), (vec![brew()], ""), "{text:?}");
        }
    }
}

#[test]
fn a_call_keeps_the_id_that_the_model_gave_it() {
    for (family, ids) in [
        (MISTRAL, [Some("Zq81mmT00"), Some("Zq81mmT01")]),
        (MISTRAL_ARGS, [Some("Zq81mmT00"), Some("Zq81mmT01")]),
        (KIMI_K2, [Some("functions.brew:0"), Some("functions.brew:1")]),
        (HERMES, [None, None]),
    ] {
        let model = family.model();
        let message =
            model.message(&model.start(with_tea(json!({}))), &family.calls(&[brew(), brew()]));
        assert_eq!(Vec::from_iter(message.tool_calls.iter().map(|call| call.id.as_deref())), ids);
    }
}

#[test]
fn a_familys_other_spellings_are_calls_too() {
    let arguments = brew().1;
    for (family, text) in [
        (LLAMA_3, format!(r#"<|python_tag|>{{"name": "brew", "parameters": {arguments}}}"#)),
        (LLAMA_3, format!("{:#}", json!({"type": "function", "name": "brew", "parameters": arguments}))),
        (HERMES, format!("<tool_call>{}</tool_call>", json!({"name": "brew", "arguments": arguments}))),
        (MISTRAL, format!("[TOOL_CALLS] {}", json!([{"name": "brew", "arguments": arguments}]))),
        (MISTRAL_ARGS, format!("[TOOL_CALLS]brew[ARGS]{arguments}")),
        (PYTHONIC, r#"<|python_start|>[brew(leaf="Assam",cups=2)]<|python_end|>"#.into()),
        (HARMONY, format!(" to=functions.brew<|channel|>commentary json<|message|>{arguments}<|call|>")),
        (
            QWEN_XML,
            "<tool_call><function=brew><parameter=leaf>Assam</parameter><parameter=cups>2</parameter></function></tool_call>".into(),
        ),
    ] {
        let model = family.model();
        assert_eq!(calls_of(&model.message(&model.start(with_tea(json!({}))), &text)), [brew()]);
    }
}

#[test]
fn an_answer_that_starts_like_a_call_is_kept_whole() {
    for (family, text) in [
        (LLAMA_3, r#" {"name": "Ada"}"#),
        (LLAMA_3, r#"{"name": "brewer", "age": 3}"#),
        (LLAMA_3, "{"),
        (PYTHONIC, "[1] brew(leaf='x')"),
        (PYTHONIC, "[brewing] takes time"),
        (HERMES, "a <tool_cal"),
        (MISTRAL_ARGS, "It writes [‸TOOL_CALLS] first."),
    ] {
        let model = family.model();
        let message = model.message(&model.start(with_tea(json!({}))), text);
        assert_eq!((message.answer, message.tool_calls), (text.replace('‸', ""), vec![]));
    }
}

#[test]
fn a_marker_inside_a_json_string_is_text() {
    let model = HERMES.model();
    let call = [("brew".to_owned(), json!({"leaf": "</tool_call><tool_call></think>"}))];
    let start = model.start(with_tea(json!({})));
    assert_eq!(calls_of(&model.message(&start, &HERMES.calls(&call))), call);

    let answer = r#""Write <tool_call> and <think> first.""#;
    let start = model.start(with_tea(json!({"json_schema": {"type": "string"}})));
    assert_eq!(model.message(&start, answer).answer, answer);
}

#[test]
fn beside_a_schema_the_output_is_calls_or_an_answer_that_fits() {
    let schema =
        json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]});
    for family in FAMILIES {
        let model = family.model();
        let start = model.start(with_tea(json!({"json_schema": schema})));
        for answer in [r#"{"name": "Ada"}"#, r#"{"name": "brew"}"#] {
            // The schema ends the output before Harmony's closing marker.
            let text = family.answer(answer).replace("<|return|>", "");
            assert_eq!(model.message(&start, &text).answer, answer, "{}", family.name);
        }
        assert_eq!(calls_of(&model.message(&start, &family.calls(&[brew()]))), [brew()]);
        assert!(!model.accepts(&start, &family.answer("Ada")), "{}", family.name);
    }
}

#[test]
fn tools_ban_no_token_in_free_text_and_hide_no_stop_string() {
    let model = HERMES.model();
    for choice in ["auto", "none"] {
        for skips in [false, true] {
            let request = with_tea(json!({"tool_choice": choice, "skip_special_tokens": skips}));
            let expected = if skips { "ab".into() } else { format!("a{MARK}b") };
            assert_eq!(
                model.message(&model.start(request.clone()), &format!("a{MARK}b")).answer,
                expected
            );

            let mut request = request;
            request["stop"] = json!([MARK]);
            let stopped = model.write(&model.start(request), &format!("a{MARK}"));
            assert!(stopped.finish_reason().is_some() && stopped.text() == "a");
        }
    }
}

#[test]
fn a_call_that_is_cut_short_is_no_answer_and_no_reason_to_call() {
    for family in FAMILIES {
        let model = family.model();
        let ids = model.tokens.ids(&family.calls(&[brew()]));
        for length in 1..ids.len() {
            let request = with_tea(json!({"max_tokens": length, "tool_choice": "required"}));
            let mut sequence = model.start(request);
            assert!(model.draw(&mut sequence, &ids[..length]));
            let message = sequence.message();
            assert_eq!(message.answer, "", "{:?}", sequence.text());
            assert_eq!(
                openai::finish_reason(sequence.finish_reason().unwrap(), &message),
                "length"
            );
        }
    }

    let model = HERMES.model();
    let text = HERMES.calls(&[brew()]);
    let start = model.start(with_tea(json!({"stop": ["Assam"]})));
    let stopped = model.write(&start, &text[..text.find("Assam").unwrap() + 5]);
    let message = stopped.message();
    assert!(!message.tool_calls[0].is_whole());
    assert_eq!(openai::finish_reason(stopped.finish_reason().unwrap(), &message), "stop");
}

#[test]
fn harmony_has_channels_without_tools_and_a_remark_before_a_call() {
    let model = HARMONY.model();
    let text = format!("{}{}", HARMONY.thought("Hm."), HARMONY.answer("Yes."));
    for skips in [false, true] {
        let message = model.message(&model.start(json!({"skip_special_tokens": skips})), &text);
        assert_eq!([message.thinking, message.answer], ["Hm.", "Yes."]);
    }
    let remark = "<|channel|>commentary<|message|>At once.<|end|><|start|>assistant";
    let text = format!("{remark}{}", HARMONY.calls(&[brew()]));
    let message = model.message(&model.start(with_tea(json!({}))), &text);
    assert_eq!((calls_of(&message), &*message.answer), (vec![brew()], "At once."));
}

#[test]
fn skipping_special_tokens_hides_no_marker_from_the_message_or_its_reader() {
    for family in FAMILIES {
        let model = family.model();
        let mut sequence = model.start(with_tea(json!({"skip_special_tokens": true})));
        let mut reader = sequence.reader();
        let mut streamed = Message::default();
        for id in model.tokens.ids(&format!("{}{}", family.thought("Hm."), family.calls(&[brew()])))
        {
            streamed.extend(reader.read(&model.offer(&mut sequence, id).unwrap().text));
        }
        assert_eq!(
            (calls_of(&streamed), &*streamed.thinking),
            (vec![brew()], "Hm."),
            "{}",
            family.name
        );
        assert_eq!(streamed, sequence.message());
    }
}

#[test]
fn a_chat_template_gives_the_format_and_the_thinking_markers() {
    let template = r#"{{ m.content.split('</think>') | last }}<tool_call><function={{ f }}><parameter={{ k }}>"#;
    let model = Model::new(QWEN_XML.tokens(), |builder| builder.chat_template(template));
    let text = format!("<think>Hm.</think>{}", QWEN_XML.calls(&[brew()]));
    let message = model.message(&model.start(with_tea(json!({}))), &text);
    assert_eq!((calls_of(&message), &*message.thinking), (vec![brew()], "Hm."));
}

#[test]
fn a_reader_goes_on_after_a_length_limit_is_raised() {
    let call = [("brew".to_owned(), json!({"leaf": "茶"}))];
    for family in FAMILIES {
        let model = family.model();
        let calls = format!("{}{}", family.thought("Hm."), family.calls(&call));
        // An answer's text is held back where it looks like a marker, and then turns out to be none.
        for (text, answer) in
            [(calls, None), (family.answer("<th [b <tool_c {."), Some("<th [b <tool_c {."))]
        {
            let ids = model.tokens.ids(&format!("{text}{STOP}"));
            for limit in 1..ids.len() - 1 {
                let mut sequence = model.start(with_tea(json!({"max_tokens": limit})));
                let mut reader = sequence.reader();
                let mut streamed = Message::default();
                for (count, &id) in (1..).zip(&ids) {
                    model.draw(&mut sequence, &[id]);
                    streamed.extend(sequence.new_parts(&mut reader));
                    if count == limit {
                        assert_eq!(sequence.new_parts(&mut reader), []);
                        sequence.set_params(model.start(with_tea(json!({}))).params()).unwrap();
                    }
                }
                match answer {
                    Some(answer) => assert_eq!(streamed.answer, answer, "{}", family.name),
                    None => assert_eq!(streamed.tool_calls, sequence.message().tool_calls),
                }
                assert!(answer.is_some() || calls_of(&streamed) == call);
            }
        }
    }
}

#[test]
fn a_second_call_is_as_binding_as_the_first() {
    for family in FAMILIES.into_iter().filter(|family| !family.added.is_empty()) {
        let model = family.model();
        let text = family.calls(&[brew(), ("rest".into(), json!({}))]);
        let last_opening = family.added.iter().filter_map(|marker| {
            text[..text.rfind("rest").unwrap()]
                .rfind(marker)
                .filter(|_| !marker.contains("sep"))
                .map(|at| at + marker.len())
        });
        let begun = &text[..last_opening.max().unwrap()];
        assert!(!model.accepts(&model.start(with_tea(json!({}))), &format!("{begun}?")), "{begun}");
    }
}

#[test]
fn a_special_token_that_only_opens_calls_is_no_answer_when_the_output_is_cut() {
    for (family, marker) in [(LLAMA_3, "<|python_tag|>"), (PYTHONIC, "<|python_start|>")] {
        let model = family.model();
        let cut = model.write(&model.start(with_tea(json!({"max_tokens": 1}))), marker);
        assert_eq!(cut.message(), Message::default());
    }
}

#[test]
fn harmony_keeps_its_own_thinking_and_can_mark_an_answer_as_json() {
    let model = Model::new(HARMONY.tokens(), |builder| {
        builder.thinking_markers("<think>", "</think>").tool_format(ToolFormat::HARMONY)
    });
    let text =
        format!("{}<|channel|>final <|constrain|>json<|message|>[1]", HARMONY.thought("Hm."));
    let message = model.message(&model.start(json!({})), &text);
    assert_eq!([message.thinking, message.answer], ["Hm.", "[1]"]);
}
