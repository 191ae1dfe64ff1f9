//! Tool calls and thinking, as the author of a server sees them, for every built-in family of models.

mod api_errors;
mod arguments;
mod choice;
mod client;
mod declared;
mod family;
mod formats;
mod many_tools;
mod model;
mod read_only;
mod responses;
mod thinking;
mod walks;

use sampling_engine::Message;
use serde_json::{Value, json};

fn function(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

/// The tools of most tests. `brew` needs a `leaf`, and `rest` takes nothing.
fn tea_tools() -> Value {
    let properties = json!({"cups": {"type": "integer"}, "leaf": {"type": "string"}});
    json!([
        function("brew", json!({"type": "object", "properties": properties, "required": ["leaf"]})),
        function("rest", json!({"type": "object", "additionalProperties": false})),
    ])
}

/// Adds [`tea_tools`] to a request.
fn with_tea(mut request: Value) -> Value {
    request["tools"] = tea_tools();
    request
}

/// A valid call of one of [`tea_tools`].
fn brew() -> Call {
    ("brew".into(), json!({"cups": 2, "leaf": "Assam"}))
}

/// A function's name and its arguments.
type Call = (String, Value);

fn calls_of(message: &Message) -> Vec<Call> {
    let parse = |text: &str| {
        serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in {text:?}"))
    };
    message.tool_calls.iter().map(|call| (call.name.clone(), parse(&call.arguments))).collect()
}
