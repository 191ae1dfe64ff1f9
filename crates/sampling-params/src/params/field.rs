//! How each type of parameter is read from a document and written to one.

use std::collections::BTreeMap;

use super::range;
use crate::ParamsError;
use crate::document::value::Value;

/// A type that a parameter, or a part of one, can have.
pub(crate) trait Field: Sized {
    /// Reads a value, checking only its type. `name` is the key as the user spelt it.
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError>;

    /// Writes the value in a form that `read` accepts.
    fn write(&self) -> Value;

    /// Checks the parts of a value that has several, such as a watermark's map. The range of a
    /// plain number is declared with its parameter, and is not checked here.
    fn validate(&self) -> Result<(), ParamsError> {
        Ok(())
    }

    /// Refuses any token id in the value that is past the vocabulary.
    fn check_ids(&self, _name: &'static str, _vocab_size: usize) -> Result<(), ParamsError> {
        Ok(())
    }
}

/// Reads a value for which null means "not set".
pub(crate) fn read_nullable<T: Field>(name: &str, value: &Value) -> Result<Option<T>, ParamsError> {
    if *value == Value::Null {
        return Ok(None);
    }
    T::read(name, value).map(Some)
}

impl Field for bool {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Bool(flag) => Ok(*flag),
            // This switch's name is easily mistaken for that of a watermark's settings.
            _ if name == "watermarking" => {
                Err(ParamsError::invalid(name, value.without_numbers(), "true or false"))
            }
            _ => Err(ParamsError::invalid(name, value, "true or false")),
        }
    }

    fn write(&self) -> Value {
        Value::Bool(*self)
    }
}

impl Field for f32 {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let number = match value {
            Value::Integer(integer) => Some(*integer as f32),
            Value::Float(float) => Some(*float as f32),
            // Text is accepted only for an infinity or NaN, which JSON has no other way to write.
            Value::Text(text) => text.parse().ok().filter(|number: &f32| !number.is_finite()),
            _ => None,
        };
        number.ok_or_else(|| ParamsError::invalid(name, value, "a number"))
    }

    fn write(&self) -> Value {
        let text = self.to_string();
        if !self.is_finite() {
            return Value::Text(text);
        }
        // Widening by way of text writes 0.8 as 0.8, and not as 0.800000011920929.
        match text.parse::<f64>() {
            Ok(short) if short as f32 == *self => Value::Float(short),
            _ => Value::Float(f64::from(*self)),
        }
    }
}

/// Reads a whole number that fits `T`. The error says that the value must be `expected`.
pub(super) fn integer<T: TryFrom<i128>>(
    name: &str,
    value: &Value,
    expected: &str,
) -> Result<T, ParamsError> {
    let integer = value.as_integer().and_then(|integer| T::try_from(integer).ok());
    integer.ok_or_else(|| ParamsError::invalid(name, value, expected))
}

impl Field for usize {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        // Other engines turn top-k off with -1, so a document may do that too.
        if name == "top_k" && value.as_integer() == Some(-1) {
            return Ok(0);
        }
        integer(name, value, range::COUNT.description)
    }

    fn write(&self) -> Value {
        Value::Integer(*self as i128)
    }
}

/// The only `u8` among the parameters is mirostat's version, so the error describes that.
impl Field for u8 {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        integer(name, value, range::MIROSTAT_VERSION.description)
    }

    fn write(&self) -> Value {
        Value::Integer((*self).into())
    }
}

/// The parameters that are a single text. Under any other name, a text is an entry in a list.
const SINGLE_TEXTS: [&str; 6] = [
    "grammar",
    "negative_prompt",
    "reasoning_end",
    "reasoning_start",
    "regex",
    "thinking_budget_message",
];

impl Field for String {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        if let Value::Text(text) = value {
            return Ok(text.clone());
        }
        let field =
            if SINGLE_TEXTS.contains(&name) { name } else { &format!("an entry in {name}") };
        Err(ParamsError::invalid(field, value, "text in quotes"))
    }

    fn write(&self) -> Value {
        Value::Text(self.clone())
    }
}

/// Every `u32` among the parameters is a token id.
impl Field for u32 {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        // The field's name is built only for the error, because a list of ids can be long.
        value.as_integer().and_then(|id| id.try_into().ok()).ok_or_else(|| {
            let expected = "a whole number from 0 to 4294967295";
            ParamsError::invalid(&format!("a token id in {name}"), value, expected)
        })
    }

    fn write(&self) -> Value {
        Value::Integer((*self).into())
    }

    fn check_ids(&self, name: &'static str, vocab_size: usize) -> Result<(), ParamsError> {
        range::check_token(name, *self, vocab_size)
    }
}

impl<T: Field> Field for Vec<T> {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::List(items) => items.iter().map(|item| T::read(name, item)).collect(),
            // OpenAI's `stop` is either one text or a list.
            Value::Text(_) if name == "stop" => Ok(vec![T::read(name, value)?]),
            _ => Err(ParamsError::invalid(name, value, "a list")),
        }
    }

    fn write(&self) -> Value {
        Value::List(self.iter().map(T::write).collect())
    }

    fn check_ids(&self, name: &'static str, vocab_size: usize) -> Result<(), ParamsError> {
        for item in self {
            item.check_ids(name, vocab_size)?;
        }
        Ok(())
    }
}

/// A pair is written as a list of two.
impl<A: Field, B: Field> Field for (A, B) {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::List(pair) if pair.len() == 2 => {
                Ok((A::read(name, &pair[0])?, B::read(name, &pair[1])?))
            }
            _ => Err(ParamsError::invalid(&format!("a pair in {name}"), value, "a list of two")),
        }
    }

    fn write(&self) -> Value {
        Value::List(vec![self.0.write(), self.1.write()])
    }

    fn check_ids(&self, name: &'static str, vocab_size: usize) -> Result<(), ParamsError> {
        // No parameter has a token id in the second half of a pair.
        self.0.check_ids(name, vocab_size)
    }
}

/// Reads a token id that is the key of a map. It may be text, as JSON and TOML keys always are.
pub(crate) fn token_key(name: &str, key: &Value) -> Result<u32, ParamsError> {
    if let Value::Text(text) = key
        && let Ok(id) = text.trim().parse()
    {
        return u32::read(name, &Value::Integer(id));
    }
    u32::read(name, key)
}

/// A map of this type gives a number, such as a bias, to each of some token ids.
impl Field for BTreeMap<u32, f32> {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let Value::Map(entries) = value else {
            return Err(ParamsError::invalid(name, value, "a map of token ids to numbers"));
        };
        let mut numbers = Self::new();
        for (key, number) in entries {
            let id = token_key(name, key)?;
            let number = f32::read(&format!("{name}[{id}]"), number)?;
            if numbers.insert(id, number).is_some() {
                return Err(ParamsError::repeated(name, format!("token id {id}")));
            }
        }
        Ok(numbers)
    }

    fn write(&self) -> Value {
        let entry = |(id, number): (&u32, &f32)| (Value::Text(id.to_string()), number.write());
        Value::Map(self.iter().map(entry).collect())
    }

    fn check_ids(&self, name: &'static str, vocab_size: usize) -> Result<(), ParamsError> {
        for id in self.keys() {
            id.check_ids(name, vocab_size)?;
        }
        Ok(())
    }
}
