//! A server and a client of OpenAI's API in a few lines, around a model that writes what a test tells it to.

use candle_core::{Device, Tensor};
use sampling_engine::openai::{Api, ApiError, Prompt, Request};
use sampling_engine::speculation::Draft;
use sampling_engine::{Batch, Group, Layer, SamplingParams};
use serde_json::{Value, json};

use crate::model::{Model, STOP};

pub fn api_of(model: &Model) -> Api {
    let defaults =
        SamplingParams::builder().stop_token_ids(model.stop_tokens.clone()).temperature(0.0);
    let api = Api::new(model.sampler.clone(), "scripted").unwrap();
    api.defaults(Layer::from(defaults.build().unwrap())).default_max_tokens(300)
}

/// Everything that is sent for `body`. Sample `i` would write `scripts[i]` and stop, and its second choice is always "z".
/// With a `draft_length`, its script is drafted too.
pub fn exchange(
    api: &Api,
    model: &Model,
    body: &Value,
    scripts: &[Vec<u32>],
    draft_length: usize,
) -> Result<Vec<Value>, ApiError> {
    let request = Request::parse(body.to_string().as_bytes(), None)?;
    let (responder, mut groups) = api.start(request, |prompt| match prompt {
        Prompt::Text(text) => Ok(model.tokens.ids(text)),
        Prompt::Chat { .. } => Ok(model.tokens.ids(STOP)),
    })?;
    let mut responder = responder.with_id(7);
    let mut sent = Vec::new();
    while !responder.is_finished() {
        let mut batch = Batch::new();
        let mut drafts = Vec::new();
        let mut rows = Vec::new();
        for (number, sequence) in
            groups.iter().flat_map(|group| group.running_numbers().zip(group.running()))
        {
            let script = &scripts[number % scripts.len()];
            let rest = script.get(sequence.output().len()..).unwrap_or_default();
            let drafted =
                rest.iter().copied().take(if sequence.takes_drafts() { draft_length } else { 0 });
            let draft = Draft::new(drafted);
            let start = if sequence.output().is_empty() { 0 } else { sequence.position() - 1 };
            batch.push_draft(sequence, start..sequence.position(), &draft).unwrap();
            for position in start + 1..=sequence.position() + draft.tokens().len() {
                let place = position.saturating_sub(sequence.prompt().len());
                let mut row = vec![0f32; model.sampler.vocab_size()];
                row[usize::from(b'z')] = 5.0;
                row[*script.get(place).unwrap_or(&model.stop_tokens[0]) as usize] = 9.0;
                rows.push(row);
            }
            drafts.push(draft);
        }
        let logits = Tensor::new(rows, &Device::Cpu).unwrap();
        let steps = match draft_length {
            0 => model.sampler.step_groups(&logits, &batch, &mut groups, &[])?,
            _ => model.sampler.verify_groups(&logits, &batch, &mut groups, &drafts, &[])?,
        };
        for (index, step) in steps.into_iter().enumerate() {
            for response in responder.read(index, &groups[index], step)? {
                sent.push(serde_json::from_str(&response.to_string()).unwrap());
            }
        }
    }
    assert!(groups.iter().all(Group::is_finished));
    Ok(sent)
}

/// The whole response to `body`, after a check that its stream adds up to the same, with drafts and without.
pub fn answer(model: &Model, body: Value, scripts: &[Vec<u32>]) -> Value {
    let api = api_of(model);
    let [whole] = &exchange(&api, model, &body, scripts, 0).unwrap()[..] else {
        panic!("not one response")
    };
    for draft_length in [0, 5] {
        let chunks = exchange(&api, model, &streamed(&body), scripts, draft_length).unwrap();
        assert_eq!(json!(add_up(&chunks)), whole["choices"], "{body}");
        assert_eq!(chunks.last().unwrap()["usage"], whole["usage"]);
    }
    whole.clone()
}

pub fn streamed(body: &Value) -> Value {
    let mut body = body.clone();
    body["stream"] = true.into();
    body["stream_options"] = json!({"include_usage": true});
    body
}

/// The choices that a client makes of a stream.
fn add_up(chunks: &[Value]) -> Vec<Value> {
    let mut choices: Vec<Value> = Vec::new();
    for piece in chunks.iter().flat_map(|chunk| chunk["choices"].as_array().unwrap()) {
        let index = piece["index"].as_u64().unwrap() as usize;
        choices.resize(choices.len().max(index + 1), json!({}));
        assert!(
            choices[index]["finish_reason"].is_null(),
            "a chunk follows the end of choice {index}"
        );
        append(&mut choices[index], piece);
    }
    for choice in &mut choices {
        let Some(mut message) = choice.as_object_mut().unwrap().remove("delta") else { continue };
        message["content"] = message["content"].take();
        for call in
            message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
        {
            call.as_object_mut().unwrap().remove("index");
        }
        choice["message"] = message;
    }
    choices
}

/// Joins texts and lists as OpenAI's client does. An entry with the index of an earlier one adds to that.
fn append(to: &mut Value, piece: &Value) {
    match (to, piece) {
        (Value::String(text), Value::String(more)) => *text += more,
        (Value::Object(map), Value::Object(more)) => {
            for (key, value) in more {
                append(map.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(list), Value::Array(more)) => {
            for entry in more {
                match entry["index"].as_u64().and_then(|index| list.get_mut(index as usize)) {
                    Some(earlier) => append(earlier, entry),
                    None => list.push(entry.clone()),
                }
            }
        }
        (_, Value::Null) => {}
        (to, _) => *to = piece.clone(),
    }
}
