//! One line of the input, and its line of the output.

use anyhow::{Context, Result, bail, ensure};
use runner::model::Model;
use runner::serving::Request;
use sampling_engine::{Dialect, Layer, Sampler};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// The wrapper of OpenAI's batch files. A line without a `body` is the body itself.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(default)]
    custom_id: Value,
    #[serde(borrow)]
    body: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Input {
    messages: Option<Vec<Message>>,
    prompt: Option<Value>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Value,
}

pub struct Accepted {
    pub request: Request,
    /// The keys that its result has whatever happens.
    heading: Value,
}

impl Accepted {
    /// The error is the request's whole result.
    pub fn read(
        line: &[u8],
        number: usize,
        model: &Model,
        sampler: &Sampler,
    ) -> Result<Self, Value> {
        let mut heading = json!({"line": number});
        match accept(line, &mut heading, model, sampler) {
            Ok(request) => Ok(Self { request, heading }),
            Err(error) => {
                heading["error"] = json!(format!("{error:#}"));
                Err(heading)
            }
        }
    }

    pub fn result(self) -> Value {
        let mut result = runner::answer::to_json(&self.request);
        for (key, value) in self.heading.as_object().into_iter().flatten() {
            result[key] = value.clone();
        }
        result["seed"] = json!(self.request.seed);
        result
    }
}

fn accept(line: &[u8], heading: &mut Value, model: &Model, sampler: &Sampler) -> Result<Request> {
    let line = str::from_utf8(line).context("the line is not UTF-8")?;
    ensure!(line.trim_start().starts_with('{'), "the line is not a JSON object");
    let envelope: Envelope<'_> =
        serde_json::from_str(line).context("the line is not valid JSON")?;
    if !envelope.custom_id.is_null() {
        heading["custom_id"] = envelope.custom_id;
    }
    let body = envelope.body.map_or(line, RawValue::get);
    let parsed = model.resolve(Layer::parse_body(body, Dialect::OpenAi)?)?;
    heading["warnings"] = parsed.warnings.iter().map(ToString::to_string).collect();

    let input: Input = serde_json::from_str(body).context("cannot read the messages")?;
    let prompt = match (input.messages, input.prompt) {
        (Some(messages), None) => model.encode_chat(
            &messages.into_iter().map(Message::with_plain_text).collect::<Result<_>>()?,
        )?,
        (None, Some(Value::String(text))) => model.encode_text(&text)?,
        (None, Some(ids)) => model.checked(
            Vec::deserialize(ids).context("prompt must be a text or a list of token ids")?,
        )?,
        _ => bail!("a request must have either messages or a prompt"),
    };
    Request::new(sampler, &parsed.params, prompt)
}

impl Message {
    /// Templates expect one text, where a request can have a list of parts.
    fn with_plain_text(self) -> Result<Value> {
        let text: Option<String> = match &self.content {
            Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
            content => content.as_str().map(str::to_owned),
        };
        let text = text.context("a message's content must be a text, or a list of text parts")?;
        Ok(json!({"role": self.role, "content": text}))
    }
}
