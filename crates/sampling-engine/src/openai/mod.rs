//! OpenAI's chat completions and completions, from a request's body to its response. A server adds HTTP, a model and a
//! scheduler.
//!
//! 1. [`Request::parse`] reads a body.
//! 2. [`Api::start`] makes a [`Group`](crate::Group) for each of its prompts, and a [`Responder`].
//! 3. [`Responder::read`] takes each step of those groups, and returns what there is to send.
//!
//! Each of them fails with an [`ApiError`], which has a status and OpenAI's shape. `docs/serving.md` has a whole program, and
//! `docs/openai.md` describes the responses.

mod api;
mod choice;
mod echo;
mod error;
mod logprobs;
mod message;
mod model;
mod prompt;
mod request;
mod responder;
mod response;
mod tally;

pub use api::Api;
pub use error::ApiError;
pub use logprobs::{ChatLogprobs, CompletionLogprobs, TokenLogprob, TokenLogprobs};
pub use message::finish_reason;
pub use prompt::Prompt;
pub use request::{Endpoint, Request};
pub use responder::Responder;
pub use response::Response;
