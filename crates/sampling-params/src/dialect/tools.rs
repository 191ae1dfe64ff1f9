//! The keys with which servers' requests ask for tool calls.

use super::reader::{KeyReader, KeyedValue};
use crate::document::value::Value;
use crate::params::tools::{allowed_tools, other_type};
use crate::{ParamsError, ToolChoice, Warning};

/// Reads OpenAI's `tools` and `tool_choice`, or else their older names. Clients often send the
/// older names beside the newer ones, so that gives no warning.
pub(super) fn read(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let tools = reader.take("tools").or(reader.take("functions"));
    if let Some(tools) = tools
        && !tools.value.is_empty()
    {
        reader.state("tools", &tools)?;
    }
    if let Some(choice) = reader.take("tool_choice").or(reader.take("function_call")) {
        read_choice(reader, &choice)?;
    }
    reader.copy(&["parallel_tool_calls"])
}

/// Reads a `tool_choice`, and warns about any part of it that names a tool other than a function.
fn read_choice(reader: &mut KeyReader, choice: &KeyedValue) -> Result<(), ParamsError> {
    // Mistral's API writes `any` for `required`.
    if choice.value == Value::Text("any".into()) {
        reader.layer.stated.tool_choice = Some(ToolChoice::Required);
        return Ok(());
    }
    if let Some(details) = allowed_tools(&choice.value) {
        warn_of_other_tools(reader, details);
    } else if let Some(kind) = other_type(&choice.value) {
        reader.warn(Warning::Unsupported(format!("a tool_choice of type {kind}")));
        return Ok(());
    }
    reader.state("tool_choice", choice)
}

/// Warns if the `details` of an `allowed_tools` list tools that are no functions. They share one
/// warning, because the list can be long.
fn warn_of_other_tools(reader: &mut KeyReader, details: &Value) {
    let Some(Value::List(tools)) = details.get("tools") else { return };
    let mut kinds = tools.iter().filter_map(other_type);
    let Some(first) = kinds.next() else { return };
    let entries = match kinds.count() {
        0 => format!("the entry of type {first} in allowed_tools"),
        more => {
            format!("each of {} entries in allowed_tools with a type such as {first}", more + 1)
        }
    };
    reader.warn(Warning::Unsupported(entries));
}
