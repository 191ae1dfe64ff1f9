//! The forms of `tool_choice`.

mod common;

use common::{check, layered};
use sampling_params::Dialect::{LlamaCpp, Native, OpenAi};
use sampling_params::{SamplingParams, ToolChoice};
use serde_json::{Value, json};

fn request(choice: Value) -> String {
    json!({"tool_choice": choice}).to_string()
}

fn flat(mode: Value, tools: Value) -> String {
    request(json!({"type": "allowed_tools", "mode": mode, "tools": tools}))
}

#[test]
fn allowed_tools_are_read_in_both_forms_and_written_in_the_nested_one() {
    for (mode, is_required) in [("auto", false), ("required", true)] {
        let tools = json!([{"type": "function", "function": {"name": "lamp"}}]);
        let nested =
            json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}});
        let flat = flat(json!(mode), json!([{"type": "function", "name": "lamp"}]));
        for text in [request(nested.clone()), flat] {
            for dialect in [Native, OpenAi, LlamaCpp] {
                check(&[(dialect, &text)], json!({"tool_choice": nested}), &[]);
            }
            let expected = ToolChoice::Allowed { names: vec!["lamp".into()], is_required };
            assert_eq!(layered(&[(Native, &text)]).params.tool_choice, Some(expected));
        }
    }
}

#[test]
fn an_allowed_tool_that_is_no_function_is_left_out() {
    let none = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}});
    let custom = json!({"type": "custom", "name": "lamp"});
    for (dialect, tools, warnings) in [
        (OpenAi, json!([]), &[][..]),
        (Native, json!([custom]), &[]),
        (OpenAi, json!([custom]), &["the entry of type \"custom\""]),
        (OpenAi, json!([{"type": "mcp"}, custom]), &["each of 2 entries"]),
    ] {
        check(&[(dialect, &flat(Value::Null, tools))], json!({"tool_choice": none}), warnings);
    }
}

#[test]
fn malformed_allowed_tools_are_refused() {
    for (text, start) in [
        (flat(json!("none"), json!([])), "the mode of tool_choice is \"none\""),
        (flat(json!("auto"), Value::Null), "the list of tools in tool_choice is null"),
        (flat(json!("auto"), json!([{"type": "function"}])), "a tool in tool_choice is"),
        (flat(json!("auto"), json!(["lamp"])), "a tool in tool_choice is \"lamp\""),
    ] {
        let error = SamplingParams::parse(&text, OpenAi).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn any_is_required_in_a_dialect() {
    check(&[(OpenAi, "tool_choice: any")], json!({"tool_choice": "required"}), &[]);
    assert!(SamplingParams::parse("tool_choice: any", Native).is_err());
}

#[test]
fn a_choice_of_another_type_only_warns() {
    let text = request(json!({"type": "custom", "name": "lamp"}));
    check(&[(OpenAi, &text)], json!({"tool_choice": null}), &["a tool_choice of type"]);
}
