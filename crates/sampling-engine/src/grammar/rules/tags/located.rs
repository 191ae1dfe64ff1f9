//! Reading the values of a structural tag, with errors that say where a fault is.

use std::fmt::Display;

use serde_json::Value;

use crate::grammar::rules::Times;
use crate::grammar::rules::tokens::{token_with_id, token_with_text};
use crate::vocabulary::TokenTable;

/// A JSON value, with its path in the document so that an error can name it.
pub(super) struct Located<'a> {
    pub(super) value: &'a Value,
    /// The path has a form such as `format.tags[0].begin`.
    path: String,
}

impl<'a> Located<'a> {
    pub(super) fn new(value: &'a Value, path: &str) -> Self {
        Self { value, path: path.into() }
    }

    /// Fails if this object has a key that is not `type` and not among `known`, so that none is silently ignored. A key
    /// whose value is null counts as missing.
    pub(super) fn check_keys(&self, known: &[&str]) -> Result<(), String> {
        for (key, value) in self.value.as_object().into_iter().flatten() {
            if key != "type" && !value.is_null() && !known.contains(&key.as_str()) {
                return Err(self.at(key).fault(format!(
                    "it is not supported; the keys here are {}",
                    known.join(", ")
                )));
            }
        }
        Ok(())
    }

    /// Fails if this object has a `type` other than `expected`. It need not have one.
    pub(super) fn check_type(&self, expected: &str) -> Result<(), String> {
        let kind = self.at("type");
        if kind.value.is_null() || kind.value == expected {
            return Ok(());
        }
        Err(kind.fault(format!("expected {expected}")))
    }

    /// Returns the member `key` of this object. A missing member is `null`.
    pub(super) fn at(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: format!("{}.{key}", self.path) }
    }

    /// Returns the message for a fault in this value.
    pub(super) fn fault(&self, cause: impl Display) -> String {
        format!("{}: {cause}", self.path)
    }

    pub(super) fn text(&self) -> Result<&'a str, String> {
        self.value.as_str().ok_or_else(|| self.fault("expected a text"))
    }

    /// Reads a boolean, which is `default` if it is missing.
    pub(super) fn flag(&self, default: bool) -> Result<bool, String> {
        match self.value {
            Value::Bool(flag) => Ok(*flag),
            Value::Null => Ok(default),
            _ => Err(self.fault("expected true or false")),
        }
    }

    /// Reads a list that is not empty.
    pub(super) fn items(&self) -> Result<Vec<Self>, String> {
        let Some(items) = self.value.as_array().filter(|items| !items.is_empty()) else {
            return Err(self.fault("expected a list of at least one"));
        };
        let locate = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        Ok(items.iter().enumerate().map(locate).collect())
    }

    /// Reads a list that can be empty or missing.
    pub(super) fn any_items(&self) -> Result<Vec<Self>, String> {
        let is_empty = self.value.is_null() || self.value.as_array().is_some_and(Vec::is_empty);
        if is_empty { Ok(Vec::new()) } else { self.items() }
    }

    /// Reads a limit, which is `None` if it is missing.
    pub(super) fn limit(&self) -> Result<Option<u32>, String> {
        if self.value.is_null() {
            return Ok(None);
        }
        let limit = self.value.as_u64().and_then(|limit| i32::try_from(limit).ok());
        limit
            .map(|limit| Some(limit as u32))
            .ok_or_else(|| self.fault(format!("expected a number from 0 to {}", i32::MAX)))
    }

    /// Reads a token, given by its id, by its text, or as a format of the type `token`.
    pub(super) fn token(&self, table: &TokenTable) -> Result<u32, String> {
        let token = match self.value {
            Value::Object(_) => {
                self.check_type("token")?;
                self.check_keys(&["token"])?;
                return self.at("token").token(table);
            }
            Value::String(text) => token_with_text(text, table),
            other => other
                .as_u64()
                .ok_or("expected a token's id or text".into())
                .and_then(|id| token_with_id(id, table)),
        };
        token.map_err(|cause| self.fault(cause))
    }

    pub(super) fn tokens(&self, table: &TokenTable) -> Result<Vec<u32>, String> {
        self.any_items()?.iter().map(|item| item.token(table)).collect()
    }

    /// Reads one text or a list of texts. A missing value is an empty list.
    pub(super) fn texts(&self) -> Result<Vec<&'a str>, String> {
        match self.value {
            Value::String(text) => Ok(vec![text]),
            _ => self.any_items()?.iter().map(Self::text).collect(),
        }
    }

    /// Reads the `min` and `max` of a `repeat` format. A `max` of -1 means no upper limit.
    pub(super) fn times(&self) -> Result<Times, String> {
        let count = |key: &str| u32::try_from(self.value[key].as_u64()?).ok();
        if let Some(fewest) = count("min") {
            if self.value["max"] == -1 {
                return Ok(Times { fewest, most: None });
            }
            if let Some(most) = count("max")
                && most >= fewest
            {
                return Ok(Times { fewest, most: Some(most) });
            }
        }
        Err(self.fault("expected a min of at least 0, and a max of at least that or -1"))
    }
}
