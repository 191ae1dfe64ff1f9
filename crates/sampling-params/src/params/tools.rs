//! The parameters of tool calls and structural tags.

use super::field::Field;
use super::records::map;
use crate::document::value::Value;
use crate::{ParamsError, refuse};

/// JSON as text, which keeps the order of a schema's properties. A document can hold it either way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JsonText(String);

impl JsonText {
    /// The text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for JsonText {
    fn from(json: String) -> Self {
        Self(json)
    }
}

impl From<&str> for JsonText {
    fn from(json: &str) -> Self {
        Self(json.to_owned())
    }
}

impl Field for JsonText {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Text(json) => Ok(Self(json.clone())),
            Value::Map(_) | Value::List(_) => serde_json::to_string(value)
                .map(Self)
                .or_else(|error| refuse!(name, value, "what JSON can hold ({error})")),
            _ => refuse!(name, value, "a map, a list, or one as JSON text"),
        }
    }

    fn write(&self) -> Value {
        Value::Text(self.0.clone())
    }
}

/// Whether the model calls a tool. It is written as in OpenAI's requests.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// It can write text, and then calls.
    #[default]
    Auto,
    /// It writes only calls, at least one.
    Required,
    /// It writes no call.
    None,
    /// It calls this function, once.
    Function(String),
}

impl Field for ToolChoice {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        if let Some(Value::Text(function)) = value.get("function").unwrap_or(value).get("name") {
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
