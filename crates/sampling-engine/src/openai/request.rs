//! The body of a request for a chat completion or a completion.

use sampling_params::{RequestBody, refuse, require};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ApiError;
use super::prompt::{Input, quote};
use crate::{ParamsError, Warning};

/// The keys of OpenAI and vLLM that would change the prompt or the response, and that nothing here acts on. Each gives a
/// warning, unless the server [takes](Request::take) it.
#[rustfmt::skip]
const NOT_ACTED_ON: &[&str] = &[
    "add_generation_prompt", "add_special_tokens", "audio", "chat_template", "chat_template_kwargs",
    "continue_final_message", "detokenize", "documents", "include_reasoning", "input", "instructions",
    "mm_processor_kwargs", "modalities", "previous_response_id", "prompt_embeds", "reasoning", "reasoning_effort",
    "return_token_ids", "return_tokens_as_token_ids", "spaces_between_special_tokens", "suffix",
    "truncate_prompt_tokens", "truncation", "verbosity", "web_search_options",
];

/// The kind of answer that a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Endpoint {
    /// `/v1/chat/completions`, whose requests have `messages`.
    Chat,
    /// `/v1/completions`, whose requests have a `prompt`.
    Completions,
}

impl Endpoint {
    /// The key that holds a request's prompt.
    pub(super) fn prompt_key(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Completions => "prompt",
        }
    }
}

/// A request's body, which has been read once: its settings, its prompts, and how it wants its response. Give it to
/// [`Api::start`](super::Api::start).
#[derive(Clone, Debug)]
pub struct Request {
    /// Whether the response is a stream of chunks.
    pub stream: bool,
    /// The name of the model that the request asks for.
    pub model: Option<String>,
    pub(super) endpoint: Endpoint,
    /// Whether a stream ends with a chunk that has the usage.
    pub(super) includes_usage: bool,
    /// The prompts. There is at least one.
    pub(super) inputs: Vec<Input>,
    pub(super) body: RequestBody,
    /// The warnings about keys that are no settings.
    warnings: Vec<Warning>,
}

impl Request {
    /// Reads the body of a request to `endpoint`. With `None`, the body says which it is for, by having `messages` or a
    /// `prompt`.
    ///
    /// # Errors
    ///
    /// The body is not a JSON object in UTF-8, it lacks its endpoint's prompt, or a value has a wrong type or is out of
    /// range.
    pub fn parse(body: &[u8], endpoint: impl Into<Option<Endpoint>>) -> Result<Self, ApiError> {
        let text = str::from_utf8(body)
            .map_err(|error| ApiError::new(400, format!("the body is not UTF-8: {error}")))?;
        let mut body = RequestBody::parse(text).map_err(|error| match error {
            ParamsError::Syntax { message, .. } => {
                ApiError::new(400, format!("the body cannot be read as a JSON object: {message}"))
            }
            ParamsError::Repeated { ref item, .. } if error.parameter() == Some(item) => {
                ApiError::of_param(item, format!("the body has {item} more than once"))
            }
            other => other.into(),
        })?;
        let (endpoint, inputs) = read_inputs(&mut body, endpoint.into())?;
        let mut request = Self {
            stream: false,
            model: None,
            endpoint,
            includes_usage: false,
            inputs,
            body,
            warnings: Vec::new(),
        };
        request.model = request.take("model")?;
        request.stream = request.take("stream")?.unwrap_or(false);
        request.read_stream_options()?;
        Ok(request)
    }

    /// The endpoint that the request is for.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Takes the value of a key that your server acts on itself, such as `chat_template_kwargs`. The key
    /// then gives no warning. The result is `None` if the key is missing or null, or is one that this module reads.
    ///
    /// # Errors
    ///
    /// The value is no `T`.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ApiError> {
        let Some(json) = self.body.take(key) else { return Ok(None) };
        match serde_json::from_str(json.get()) {
            Ok(value) => Ok(Some(value)),
            Err(error) => {
                // serde's message repeats the value, and then says what it expected and where. Only the middle is news.
                let message = error.to_string();
                let expected =
                    message.rsplit_once("expected ").map_or("of another form", |(_, rest)| rest);
                refuse!(
                    key,
                    quote(json),
                    "{}",
                    expected.split(" at line ").next().unwrap_or(expected)
                )
            }
        }
    }

    fn read_stream_options(&mut self) -> Result<(), ApiError> {
        let Some(options) = self.take::<Map<String, Value>>("stream_options")? else {
            return Ok(());
        };
        require!(self.stream, "stream_options", "set", "left out unless stream is true");
        for (key, value) in options {
            match (key.as_str(), value) {
                (_, Value::Null | Value::Bool(false)) => {}
                ("include_usage", Value::Bool(true)) => self.includes_usage = true,
                ("include_usage", other) => {
                    refuse!("stream_options.include_usage", quote(other), "true or false")
                }
                // One warning is enough to show that the map has keys with no effect.
                _ if self.warnings.is_empty() => {
                    self.warnings
                        .push(Warning::Unsupported(format!("stream_options.{}", quote(&key))));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The warnings about the keys that are no settings, and that nobody has taken.
    pub(super) fn warnings(&self) -> impl Iterator<Item = Warning> {
        let left = self
            .body
            .others
            .iter()
            .map(|(key, _)| key)
            .filter(|key| NOT_ACTED_ON.contains(&key.as_str()));
        self.warnings.iter().cloned().chain(left.cloned().map(Warning::Unsupported))
    }
}

/// Takes the prompts out of `body`, and returns them with the endpoint that they are for.
fn read_inputs(
    body: &mut RequestBody,
    endpoint: Option<Endpoint>,
) -> Result<(Endpoint, Vec<Input>), ParamsError> {
    match (body.take("messages"), body.take("prompt"), endpoint) {
        (Some(messages), None, None | Some(Endpoint::Chat)) => {
            require!(!body.echoes(), "echo", true, "false in a request with messages");
            Ok((Endpoint::Chat, vec![Input::read_messages(&messages)?]))
        }
        (None, Some(prompt), None | Some(Endpoint::Completions)) => {
            Ok((Endpoint::Completions, Input::read_prompts(&prompt)?))
        }
        (Some(_), Some(_), _) => {
            refuse!("prompt", "set", "left out, as a request has either messages or a prompt")
        }
        (_, _, Some(endpoint)) => {
            refuse!(endpoint.prompt_key(), "missing", "set in a request to this endpoint")
        }
        (_, _, None) => {
            refuse!("messages", "missing", "set, as a request has either messages or a prompt")
        }
    }
}
