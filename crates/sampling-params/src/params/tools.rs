//! The value of `tool_choice`.

use super::field::Field;
use super::records::map;
use crate::ParamsError;
use crate::document::value::Value;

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
}

impl Field for ToolChoice {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        // A function's name is either under `function` or directly in the map.
        let function = value.get("function").unwrap_or(value);
        if let Some(Value::Text(function)) = function.get("name") {
            return Ok(Self::Function(function.clone()));
        }
        let expected = r#"auto, required, none, or {"type": "function", "function": {"name": …}}"#;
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
            Self::Function(name) => map([
                ("type", Value::Text("function".into())),
                ("function", map([("name", name.write())])),
            ]),
        }
    }
}
