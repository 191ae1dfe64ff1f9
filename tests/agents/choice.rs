//! What `tool_choice` and `parallel_tool_calls` allow, and the finish reasons that they give.

use sampling_engine::openai;
use serde_json::{Value, json};

use crate::family::{FAMILIES, HERMES};
use crate::model::STOP;
use crate::{Call, brew, with_tea};

fn rest() -> Call {
    ("rest".into(), json!({}))
}

fn named(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

fn allowed(mode: &str, name: &str) -> Value {
    json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}})
}

#[test]
fn each_choice_allows_its_outputs_and_no_others() {
    // The flags say whether the output can be an answer, a call of `brew`, one of `rest`, and two calls of `brew`.
    let cases = [
        (json!({"tool_choice": "auto"}), [true, true, true, true]),
        (json!({"tool_choice": "none"}), [true, false, false, false]),
        (json!({"tool_choice": "required"}), [false, true, true, true]),
        (json!({"tool_choice": named("brew")}), [false, true, false, false]),
        (json!({"tool_choice": allowed("auto", "brew")}), [true, true, false, true]),
        (json!({"tool_choice": allowed("required", "rest")}), [false, false, true, false]),
        (json!({"parallel_tool_calls": false}), [true, true, true, false]),
    ];
    for family in FAMILIES {
        let model = family.model();
        for (request, expected) in &cases {
            let start = model.start(with_tea(request.clone()));
            let can_make = |calls: &[Call]| !model.finds_no_call(&start, &family.calls(calls));
            let found = [
                model.accepts(&start, &family.answer("No tea.")),
                can_make(&[brew()]),
                can_make(&[rest()]),
                can_make(&[brew(), brew()]),
            ];
            assert_eq!(found, *expected, "{} with {request}", family.name);
        }
    }
}

#[test]
fn the_finish_reason_is_tool_calls_unless_the_function_was_named() {
    for family in FAMILIES {
        let model = family.model();
        for (choice, reason) in [
            (json!("auto"), "tool_calls"),
            (json!("required"), "tool_calls"),
            (allowed("required", "brew"), "tool_calls"),
            (named("brew"), "stop"),
        ] {
            let start = model.start(with_tea(json!({"tool_choice": choice})));
            let sequence = model.finished(&start, &family.calls(&[brew()])).unwrap();
            let found =
                openai::finish_reason(sequence.finish_reason().unwrap(), &sequence.message());
            assert_eq!(found, reason, "{} with {choice}", family.name);
        }
    }
}

#[test]
fn a_request_with_no_stop_token_ends_with_its_one_call() {
    let model = HERMES.model();
    let start = model.start(with_tea(json!({"tool_choice": named("brew"), "stop_token_ids": []})));
    assert!(model.write(&start, &HERMES.calls(&[brew()])).finish_reason().is_some());
}

#[test]
fn a_choice_of_a_tool_that_is_not_offered_is_refused() {
    let model = HERMES.model();
    for choice in [named("boil"), allowed("auto", "boil")] {
        let error = model.try_start(STOP, with_tea(json!({"tool_choice": choice}))).unwrap_err();
        assert!(error.to_string().contains("tool_choice") && error.to_string().contains("boil"));
    }
}
