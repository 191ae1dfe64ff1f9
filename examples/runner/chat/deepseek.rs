//! Past tool calls in the templates of DeepSeek V3, R1 and V3.1.
//!
//! Those templates join a call's arguments to a text, and so fail on the object that other templates expect. The
//! earliest of them also skip the calls of a message unless its content is none. Mended copies take an object, and would
//! quote a text twice, so a conversation is changed only as far as its template turns out to need.

use minijinja::Error;
use serde_json::{Value, json};

use super::jinja;

const CALL_MARKER: &str = "<｜tool▁call▁begin｜>";

/// Whether `source` is one of DeepSeek's templates, and a message in `variables` has calls.
pub(super) fn has_calls(source: &str, variables: &Value) -> bool {
    let mut messages = variables["messages"].as_array().into_iter().flatten();
    source.contains(CALL_MARKER) && messages.any(is_with_calls)
}

/// Renders the conversation in the first form whose calls the template writes.
pub(super) fn render(source: &str, mut variables: Value) -> Result<String, Error> {
    let mut rendered = jinja::render(source, &variables);
    for change in [write_arguments_as_text, make_empty_content_null] {
        if rendered.as_ref().is_ok_and(|text| text.contains(CALL_MARKER)) {
            break;
        }
        let messages = variables["messages"].as_array_mut().into_iter().flatten();
        for message in messages.filter(|message| is_with_calls(message)) {
            change(message)?;
        }
        rendered = jinja::render(source, &variables);
    }
    rendered
}

fn is_with_calls(message: &Value) -> bool {
    message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty())
}

fn write_arguments_as_text(message: &mut Value) -> Result<(), Error> {
    for call in message["tool_calls"].as_array_mut().into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && !arguments.is_string()
        {
            // `tojson` has Python's spaces, which are those that the model writes.
            *arguments = jinja::render("{{ it | tojson }}", &json!({"it": arguments}))?.into();
        }
    }
    Ok(())
}

fn make_empty_content_null(message: &mut Value) -> Result<(), Error> {
    if message["content"].is_null() || message["content"] == "" {
        message["content"] = Value::Null;
    }
    Ok(())
}
