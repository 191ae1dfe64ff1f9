//! How each type of parameter is read from a document and written to one.

use std::collections::BTreeMap;

use super::range;
use crate::ParamsError;
use crate::document::value::Value;

pub(crate) trait Field: Sized {
    /// Checks the type only; `name` is the key as the user spelt it.
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError>;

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

/// Null means "not set".
pub(crate) fn read_nullable<T: Field>(name: &str, value: &Value) -> Result<Option<T>, ParamsError> {
    (*value != Value::Null).then(|| T::read(name, value)).transpose()
}

impl Field for bool {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Bool(flag) => Ok(*flag),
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
            // JSON has no other way to write an infinity.
            Value::Text(text) => text.parse().ok().filter(|number: &f32| !number.is_finite()),
            _ => None,
        };
        number.ok_or_else(|| ParamsError::invalid(name, value, "a number"))
    }

    fn write(&self) -> Value {
        let text = self.to_string();
        // Through text, 0.8 is written as 0.8 and not as 0.800000011920929.
        match text.parse::<f64>() {
            _ if !self.is_finite() => Value::Text(text),
            Ok(short) if short as f32 == *self => Value::Float(short),
            _ => Value::Float(f64::from(*self)),
        }
    }
}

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
        match name {
            "top_k" if value.as_integer() == Some(-1) => Ok(0),
            _ => integer(name, value, range::COUNT.description),
        }
    }

    fn write(&self) -> Value {
        Value::Integer(*self as i128)
    }
}

/// A version of mirostat.
impl Field for u8 {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        integer(name, value, range::MIROSTAT_VERSION.description)
    }

    fn write(&self) -> Value {
        Value::Integer((*self).into())
    }
}

impl Field for String {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value {
            Value::Text(text) => Ok(text.clone()),
            _ if ["grammar", "negative_prompt", "reasoning_end", "reasoning_start", "regex"]
                .contains(&name) =>
            {
                Err(ParamsError::invalid(name, value, "text in quotes"))
            }
            _ => Err(ParamsError::invalid(&format!("an entry in {name}"), value, "text in quotes")),
        }
    }

    fn write(&self) -> Value {
        Value::Text(self.clone())
    }
}

/// A token id.
impl Field for u32 {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        // The name is built only for the error: lists of ids can be long.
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
            Value::Text(_) if name == "stop" => Ok(vec![T::read(name, value)?]),
            _ => Err(ParamsError::invalid(name, value, "a list")),
        }
    }

    fn write(&self) -> Value {
        Value::List(self.iter().map(T::write).collect())
    }

    fn check_ids(&self, name: &'static str, vocab_size: usize) -> Result<(), ParamsError> {
        self.iter().try_for_each(|item| item.check_ids(name, vocab_size))
    }
}

/// A list of two.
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
        self.0.check_ids(name, vocab_size)
    }
}

/// A token id as the key of a map. JSON and TOML keys are always text.
pub(crate) fn token_key(name: &str, key: &Value) -> Result<u32, ParamsError> {
    let parsed = match key {
        Value::Text(text) => text.trim().parse().ok().map(Value::Integer),
        _ => None,
    };
    u32::read(name, parsed.as_ref().unwrap_or(key))
}

/// A number for each of some tokens.
impl Field for BTreeMap<u32, f32> {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let Value::Map(entries) = value else {
            return Err(ParamsError::invalid(name, value, "a map of token ids to numbers"));
        };
        let mut numbers = Self::new();
        for (key, number) in entries {
            let id = token_key(name, key)?;
            if numbers.insert(id, f32::read(&format!("{name}[{id}]"), number)?).is_some() {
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
        self.keys().try_for_each(|id| id.check_ids(name, vocab_size))
    }
}
