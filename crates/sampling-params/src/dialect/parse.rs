//! The public functions that read a document or a request's body in some dialect.

use super::Dialect;
use crate::document::body;
use crate::{Format, Layer, ParamsError, Parsed, SamplingParams};

impl SamplingParams {
    /// Reads and validates a JSON, YAML or TOML document, or an Ollama Modelfile. Its first line
    /// shows which it is.
    ///
    /// `null` means "not set", `40.0` is an integer, and a byte order mark is ignored.
    /// To combine several documents, use [`Layer`].
    ///
    /// # Errors
    ///
    /// Fails if the document is malformed or past a limit, a key is repeated, a key is unknown in
    /// the native dialect, a value has the wrong type or is out of range, or two settings exclude
    /// each other.
    pub fn parse(text: &str, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::parse(text, dialect)?.resolve()
    }

    /// Reads and validates a document whose format is known. Unlike [`parse`](Self::parse), it does
    /// not tell the format from the first line.
    ///
    /// ```
    /// # use sampling_params::{Dialect, Format, SamplingParams};
    /// assert!(SamplingParams::parse_as(r#"{"top_k": 5}"#, Dialect::OpenAi, Format::Json).is_ok());
    /// assert!(SamplingParams::parse_as("top_k: 5", Dialect::OpenAi, Format::Json).is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the document is not valid in `format` or is past a limit, a key is repeated, a key
    /// is unknown in the native dialect, a value has the wrong type or is out of range, or two
    /// settings exclude each other.
    pub fn parse_as(text: &str, dialect: Dialect, format: Format) -> Result<Parsed, ParamsError> {
        Layer::parse_as(text, dialect, format)?.resolve()
    }

    /// Reads the JSON body of a request. The values of keys that are not settings, such as a chat's
    /// `messages`, are skipped, and count towards no limit.
    ///
    /// ```
    /// # use sampling_params::{Dialect, SamplingParams};
    /// let body = serde_json::json!({"messages": [{"content": "a".repeat(20 << 20)}], "top_k": 5});
    /// let parsed = SamplingParams::parse_body(&body.to_string(), Dialect::OpenAi)?;
    /// assert_eq!(parsed, SamplingParams::from_body(&body, Dialect::OpenAi)?);
    /// # Ok::<(), sampling_params::ParamsError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the text is not a JSON object with no comments, its settings are past a limit, a key
    /// is repeated, a key is unknown in the native dialect, a value has the wrong type or is out of
    /// range, or two settings exclude each other.
    pub fn parse_body(text: &str, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::parse_body(text, dialect)?.resolve()
    }

    /// Reads and validates the settings in a request's body that has been parsed already. The
    /// values of keys that are not settings are skipped, and count towards no limit.
    ///
    /// # Errors
    ///
    /// Fails if the body is not an object, its settings are past a limit, a key is unknown in the
    /// native dialect, a value has the wrong type or is out of range, or two settings exclude each
    /// other.
    pub fn from_body(body: &serde_json::Value, dialect: Dialect) -> Result<Parsed, ParamsError> {
        Layer::from_body(body, dialect)?.resolve()
    }
}

impl Layer {
    /// Reads a JSON, YAML or TOML document, or an Ollama Modelfile, as one layer. The dialect's
    /// defaults are not filled in until [`resolve`](Self::resolve).
    ///
    /// # Errors
    ///
    /// Fails if the document is malformed or past a limit, a key is repeated, a key is unknown in
    /// the native dialect, a value has the wrong type or is out of range, or one setting is given
    /// in two forms, such as two grammars. The other checks of values against each other are left
    /// to `resolve`.
    pub fn parse(text: &str, dialect: Dialect) -> Result<Self, ParamsError> {
        dialect.read(text, None)
    }

    /// Reads a document whose format is known, as one layer. The dialect's defaults are not filled
    /// in until [`resolve`](Self::resolve).
    ///
    /// # Errors
    ///
    /// Fails if the document is not valid in `format` or is past a limit, a key is repeated, a key
    /// is unknown in the native dialect, a value has the wrong type or is out of range, or one
    /// setting is given in two forms, such as two grammars. The other checks of values against each
    /// other are left to `resolve`.
    pub fn parse_as(text: &str, dialect: Dialect, format: Format) -> Result<Self, ParamsError> {
        dialect.read(text, Some(format))
    }

    /// Reads the JSON body of a request as one layer, skipping the values of keys that are not
    /// settings. The dialect's defaults are not filled in until [`resolve`](Self::resolve).
    ///
    /// # Errors
    ///
    /// Fails if the text is not a JSON object with no comments, its settings are past a limit, a
    /// key is repeated, a key is unknown in the native dialect, a value has the wrong type or is
    /// out of range, or one setting is given in two forms, such as two grammars. The other checks
    /// of values against each other are left to `resolve`.
    pub fn parse_body(text: &str, dialect: Dialect) -> Result<Self, ParamsError> {
        dialect.read_value(body::from_text(text, &|key| dialect.reads(key))?)
    }

    /// Reads a request's body that has been parsed already as one layer, skipping the values of
    /// keys that are not settings. The dialect's defaults are not filled in until
    /// [`resolve`](Self::resolve).
    ///
    /// # Errors
    ///
    /// Fails if the body is not an object, its settings are past a limit, a key is unknown in the
    /// native dialect, a value has the wrong type or is out of range, or one setting is given in
    /// two forms, such as two grammars. The other checks of values against each other are left to
    /// `resolve`.
    pub fn from_body(body: &serde_json::Value, dialect: Dialect) -> Result<Self, ParamsError> {
        dialect.read_value(body::from_value(body, &|key| dialect.reads(key))?)
    }
}
