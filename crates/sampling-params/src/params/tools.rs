//! The value of `tool_choice`.

use super::field::Field;
use super::records::map;
use crate::document::value::Value;
use crate::{ParamsError, refuse};

/// The `type` of a choice that narrows the list of tools, and the key that holds its details.
const ALLOWED_TOOLS: &str = "allowed_tools";
const FUNCTION: &str = "function";

/// Says whether the model calls a tool. A document writes it as OpenAI's requests do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model can write text, and then tool calls.
    #[default]
    Auto,
    /// The model writes only tool calls, and at least one.
    Required,
    /// The model writes no tool call.
    None,
    /// The model calls the function of this name, once.
    Function(String),
    /// The model can call only some of the tools. This is OpenAI's `allowed_tools`.
    Allowed {
        /// The names of the functions that the model can call. The list can be empty.
        names: Vec<String>,
        /// If this is true the choice is like [`Required`](Self::Required), and otherwise like
        /// [`Auto`](Self::Auto).
        is_required: bool,
    },
}

impl Field for ToolChoice {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        if let Some(details) = allowed_tools(value) {
            return read_allowed(name, details);
        }
        if let Some(function) = function_name(value) {
            return Ok(Self::Function(function.into()));
        }
        let expected = r#"auto, required, none, {"type": "function", "function": {"name": …}}, or a map of the type allowed_tools"#;
        let mut plain = [Self::Auto, Self::Required, Self::None].into_iter();
        plain
            .find(|choice| choice.write() == *value)
            .ok_or_else(|| ParamsError::invalid(name, value, expected))
    }

    fn write(&self) -> Value {
        match self {
            Self::Auto => Value::Text("auto".into()),
            Self::Required => Value::Text("required".into()),
            Self::None => Value::Text("none".into()),
            Self::Function(name) => write_function(name),
            Self::Allowed { names, is_required } => {
                let mode = if *is_required { Self::Required } else { Self::Auto };
                let tools = Value::List(names.iter().map(|name| write_function(name)).collect());
                map([
                    ("type", Value::Text(ALLOWED_TOOLS.into())),
                    (ALLOWED_TOOLS, map([("mode", mode.write()), ("tools", tools)])),
                ])
            }
        }
    }
}

/// If `choice` has the type `allowed_tools`, returns the map that holds its `mode` and `tools`. A chat
/// request has them under `allowed_tools`, and a Responses request beside the type.
pub(crate) fn allowed_tools(choice: &Value) -> Option<&Value> {
    let is_allowed = matches!(choice.get("type"), Some(Value::Text(kind)) if kind == ALLOWED_TOOLS);
    is_allowed.then(|| choice.get(ALLOWED_TOOLS).unwrap_or(choice))
}

/// Returns the `type` of a tool or of a choice, if it has one that is not `function`.
pub(crate) fn other_type(tool: &Value) -> Option<&Value> {
    tool.get("type").filter(|kind| !matches!(kind, Value::Text(kind) if kind == FUNCTION))
}

/// Reads the `mode` and `tools` of an `allowed_tools`, and leaves out the tools that are no functions.
fn read_allowed(name: &str, details: &Value) -> Result<ToolChoice, ParamsError> {
    let is_required = match details.get("mode").unwrap_or(&Value::Null) {
        Value::Null => false,
        Value::Text(mode) if mode == "auto" => false,
        Value::Text(mode) if mode == "required" => true,
        other => refuse!(&format!("the mode of {name}"), other, "auto or required"),
    };
    let tools = match details.get("tools").unwrap_or(&Value::Null) {
        Value::List(tools) => tools,
        other => refuse!(&format!("the list of tools in {name}"), other, "a list"),
    };
    let mut names = Vec::new();
    for tool in tools.iter().filter(|tool| other_type(tool).is_none()) {
        let Some(function) = function_name(tool) else {
            refuse!(&format!("a tool in {name}"), tool, "a map with a function's name")
        };
        names.push(function.into());
    }
    Ok(ToolChoice::Allowed { names, is_required })
}

/// Returns a function's name, which is either under `function` or directly in the map.
fn function_name(tool: &Value) -> Option<&str> {
    match tool.get(FUNCTION).unwrap_or(tool).get("name") {
        Some(Value::Text(name)) => Some(name),
        _ => None,
    }
}

fn write_function(name: &str) -> Value {
    map([
        ("type", Value::Text(FUNCTION.into())),
        (FUNCTION, map([("name", Value::Text(name.into()))])),
    ])
}
