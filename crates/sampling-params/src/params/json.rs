//! The parameters that hold JSON. They keep it as text, which preserves the order of its keys.

use super::field::Field;
use crate::document::value::Value;
use crate::{ParamsError, refuse};

/// A JSON Schema. It is held as text to keep the order of its properties, which the output follows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JsonSchema(String);

impl JsonSchema {
    /// Returns the schema's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for JsonSchema {
    fn from(json: String) -> Self {
        Self(json)
    }
}

impl From<&str> for JsonSchema {
    fn from(json: &str) -> Self {
        Self(json.to_owned())
    }
}

impl Field for JsonSchema {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Text(json) => Ok(Self(json.clone())),
            Value::Map(_) | Value::Bool(true) => match serde_json::to_string(value) {
                Ok(json) => Ok(Self(json)),
                Err(error) => refuse!(name, value, "a schema that JSON can hold ({error})"),
            },
            _ => Err(ParamsError::invalid(name, value, "a JSON Schema, or its text")),
        }
    }

    fn write(&self) -> Value {
        Value::Text(self.0.clone())
    }
}

/// A JSON value, held as text to keep the order of the properties of any schema in it. A settings
/// document can give it as text, or directly as a map or a list.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JsonText(String);

impl JsonText {
    /// Returns the JSON text.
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
            Value::Map(_) | Value::List(_) => match serde_json::to_string(value) {
                Ok(json) => Ok(Self(json)),
                Err(error) => refuse!(name, value, "what JSON can hold ({error})"),
            },
            _ => refuse!(name, value, "a map, a list, or one as JSON text"),
        }
    }

    fn write(&self) -> Value {
        Value::Text(self.0.clone())
    }
}
