//! One line of the input, and its line of the output.

use anyhow::{Context, Result, ensure};
use runner::job::Job;
use runner::model::Model;
use sampling_engine::openai::{self, Api, ApiError, Response};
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

/// A line whose request is running.
pub struct Line {
    pub job: Job,
    /// The keys that its result has whatever happens.
    heading: Value,
}

impl Line {
    /// Starts the request of the line with this `number`. The error is that line's whole result.
    pub fn start(line: &[u8], number: usize, api: &Api, model: &Model) -> Result<Self, Value> {
        let mut heading = json!({"line": number});
        let body =
            unwrap(line, &mut heading).map_err(|error| ApiError::new(400, format!("{error:#}")));
        let job = body.and_then(|body| {
            let mut request = openai::Request::parse(body.as_bytes(), None)?;
            // A result is one line, so it is never a stream.
            request.stream = false;
            Job::start(api, model, request)
        });
        match job {
            Ok(Job { responder, prompts }) => {
                heading["warnings"] =
                    responder.warnings().iter().map(ToString::to_string).collect();
                Ok(Self { job: Job { responder: responder.with_id(number), prompts }, heading })
            }
            Err(error) => Err(failure(heading, &error)),
        }
    }

    /// The line's result, if the engine's last step has finished or failed its request.
    pub fn result(&mut self) -> Option<Value> {
        match self.job.news() {
            Ok(mut news) => news.pop().map(|response| self.success(&response)),
            Err(error) => Some(failure(self.heading.clone(), &error)),
        }
    }

    /// The response, with the keys that `generate --json` prints wherever OpenAI has none of those names.
    fn success(&self, response: &Response) -> Value {
        let mut result = json!(response);
        let mut answers: Vec<Value> =
            self.job.prompts.iter().map(runner::answer::to_json).collect();
        let has_no_tokens = result["usage"]["completion_tokens"] == 0;
        let mut choices = result["choices"].as_array_mut().into_iter().flatten();
        for (answer, prompt) in answers.iter_mut().zip(&self.job.prompts) {
            answer["seed"] = prompt.seed.into();
            let mut own_choices = answer["choices"].take();
            // `echo` with a limit of 0 draws one token, which the response leaves out.
            if has_no_tokens {
                own_choices = vec![json!({"tokens": []}); prompt.group.completions().len()].into();
            }
            for (own, choice) in own_choices.as_array().into_iter().flatten().zip(&mut choices) {
                add_missing(choice, own);
                // With several prompts, each choice says which is its own.
                if self.job.prompts.len() > 1 {
                    add_missing(choice, answer);
                }
            }
        }
        if let [answer] = &answers[..] {
            // A chat's response has `prompt_logprobs` too, but in another shape than `generate`'s.
            if let Some(scored) = answer.get("prompt_logprobs") {
                result["prompt_logprobs"] = scored.clone();
            }
            add_missing(&mut result, answer);
        }
        add_missing(&mut result, &self.heading);
        result
    }
}

/// Returns the body in a line, and puts its `custom_id` in `heading`.
fn unwrap<'a>(line: &'a [u8], heading: &mut Value) -> Result<&'a str> {
    let line = str::from_utf8(line).context("the line is not UTF-8")?;
    ensure!(line.trim_start().starts_with('{'), "the line is not a JSON object");
    let envelope: Envelope<'_> =
        serde_json::from_str(line).context("the line is not valid JSON")?;
    if !envelope.custom_id.is_null() {
        heading["custom_id"] = envelope.custom_id;
    }
    Ok(envelope.body.map_or(line, RawValue::get))
}

/// The result of a line that has failed.
fn failure(mut heading: Value, error: &ApiError) -> Value {
    heading["error"] = error.message.as_str().into();
    heading["status"] = error.status.into();
    heading["param"] = json!(error.param);
    heading
}

/// Copies each entry of the map `from` that is not null, and whose key the map `to` lacks.
fn add_missing(to: &mut Value, from: &Value) {
    for (key, value) in from.as_object().into_iter().flatten() {
        if to.get(key).is_none() && !value.is_null() {
            to[key] = value.clone();
        }
    }
}
