//! One line of the input, and its line of the output.

use anyhow::{Context, Result, bail, ensure};
use runner::model::Model;
use runner::serving::Request;
use sampling_engine::{Dialect, Layer, Sampler, Warning};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::response::{self, Kind};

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
    tools: Option<Value>,
    echo: Option<bool>,
    max_tokens: Option<Value>,
    max_completion_tokens: Option<Value>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    #[serde(default)]
    content: Value,
    tool_calls: Option<Vec<Value>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub struct Accepted {
    pub request: Request,
    kind: Kind,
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
            Ok((request, kind)) => Ok(Self { request, kind, heading }),
            Err(error) => {
                heading["error"] = json!(format!("{error:#}"));
                Err(heading)
            }
        }
    }

    pub fn result(self, model: &Model) -> Value {
        let mut result =
            response::to_json(&self.request, &self.kind, &self.heading["line"].to_string(), model);
        for (key, value) in self.heading.as_object().into_iter().flatten() {
            result[key] = value.clone();
        }
        result["seed"] = json!(self.request.seed);
        result
    }
}

fn accept(
    line: &[u8],
    heading: &mut Value,
    model: &Model,
    sampler: &Sampler,
) -> Result<(Request, Kind)> {
    let line = str::from_utf8(line).context("the line is not UTF-8")?;
    ensure!(line.trim_start().starts_with('{'), "the line is not a JSON object");
    let envelope: Envelope<'_> =
        serde_json::from_str(line).context("the line is not valid JSON")?;
    if !envelope.custom_id.is_null() {
        heading["custom_id"] = envelope.custom_id;
    }
    let body = envelope.body.map_or(line, RawValue::get);
    let mut parsed = model.resolve(Layer::parse_body(body, Dialect::OpenAi)?)?;
    // This dialect leaves out the watermark of the model's files, but the sampler has it.
    parsed.warnings.retain(
        |warning| !matches!(warning, Warning::NoEffect { key, .. } if key == "watermarking_config"),
    );
    heading["warnings"] = parsed.warnings.iter().map(ToString::to_string).collect();

    let input: Input = serde_json::from_str(body).context("cannot read the messages")?;
    let is_chat = input.messages.is_some();
    let prompt = match (input.messages, &input.prompt) {
        (Some(messages), None) => model.encode_chat(
            &messages.into_iter().map(Message::for_template).collect::<Result<_>>()?,
            input.tools.as_ref(),
        )?,
        (None, Some(Value::String(text))) => model.encode_text(text)?,
        (None, Some(ids)) => model.checked(
            Vec::deserialize(ids).context("prompt must be a text or a list of token ids")?,
        )?,
        _ => bail!("a request must have either messages or a prompt"),
    };
    let echoes = input.echo == Some(true);
    ensure!(!(is_chat && echoes), "echo is true, but must be false in a request with messages");
    let echo = echoes.then(|| match input.prompt {
        Some(Value::String(text)) => Ok(text),
        _ => model.tokenizer.decode(&prompt, false).map_err(anyhow::Error::from_boxed),
    });
    let only_echoes =
        input.max_completion_tokens.or(input.max_tokens).is_some_and(|limit| limit == 0.0);
    let kind = if is_chat {
        Kind::Chat
    } else {
        Kind::Completion { echo: echo.transpose()?, only_echoes }
    };
    let request = Request::new(sampler, &parsed.params, prompt)?;
    let warnings = parsed.warnings.iter().chain(request.warnings());
    heading["warnings"] = warnings.map(ToString::to_string).collect();
    Ok((request, kind))
}

impl Message {
    /// Templates expect one text where a request can have a list of parts, and most expect a call's arguments as an
    /// object. `ChatTemplate::render` turns those back into text for the templates that do not.
    fn for_template(self) -> Result<Value> {
        let text: Option<String> = match &self.content {
            Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
            Value::Null if self.tool_calls.is_some() => Some(String::new()),
            content => content.as_str().map(str::to_owned),
        };
        let text = text.context("a message's content must be a text, or a list of text parts")?;
        let mut message = Value::Object(self.rest);
        (message["role"], message["content"]) = (self.role.into(), text.into());
        if let Some(mut calls) = self.tool_calls {
            for arguments in
                calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments"))
            {
                if let Value::String(text) = arguments {
                    *arguments = serde_json::from_str(text)
                        .context("a tool call's arguments must be JSON")?;
                }
            }
            message["tool_calls"] = calls.into();
        }
        Ok(message)
    }
}
