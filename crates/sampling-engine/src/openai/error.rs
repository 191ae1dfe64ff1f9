//! Errors in the shape of OpenAI's.

use serde_json::{Value, json};

use crate::{Error, ParamsError, RowError};

/// The status of a request that is at fault itself.
const BAD_REQUEST: u16 = 400;
/// The status of a fault in the server or its model.
const SERVER_ERROR: u16 = 500;

/// Why a request has no answer, as its client is to be told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct ApiError {
    /// The HTTP status. It is from 400 to 499 if the request is at fault, and otherwise 500 or more.
    pub status: u16,
    /// What is wrong.
    pub message: String,
    /// The key of the request that is at fault, or a path from it, such as `messages[1].content`.
    pub param: Option<String>,
    /// OpenAI's name for this kind of fault, if clients look for one. A prompt that is too long has
    /// `context_length_exceeded`.
    pub code: Option<&'static str>,
}

impl ApiError {
    /// Makes an error of your server's own, such as one with the status 413 for a body that is too large.
    pub fn new(status: u16, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None }
    }

    /// Makes the error for a request whose key `param` is at fault.
    pub(super) fn of_param(param: &str, message: impl ToString) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(BAD_REQUEST, message) }
    }

    /// The body of the error's response. If a stream has begun already, send this as its last event.
    pub fn to_json(&self) -> Value {
        let kind =
            if self.status < SERVER_ERROR { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<ParamsError> for ApiError {
    fn from(error: ParamsError) -> Self {
        Self { param: error.parameter().map(str::to_owned), ..Self::new(BAD_REQUEST, &error) }
    }
}

impl From<RowError> for ApiError {
    /// A request is at fault if its grammar fails or its masks leave no token. Any other fault is the server's.
    fn from(error: RowError) -> Self {
        let is_requests_fault = matches!(error, RowError::Constraint { .. } | RowError::NoToken);
        Self::new(if is_requests_fault { BAD_REQUEST } else { SERVER_ERROR }, error)
    }
}

impl From<Error> for ApiError {
    /// A call that fails as a whole is never one request's fault.
    fn from(error: Error) -> Self {
        Self::new(SERVER_ERROR, error)
    }
}
