//! A request's result as JSON.

use sampling_engine::watermark::Detection;
use sampling_engine::{Completion, FinishReason, Logprobs, RowError, Sequence, ToolCall};
use serde_json::{Value, json};

use crate::serving::Request;

/// The prompt, the completions, and whatever logprobs were asked for. A request that failed has
/// an `error`, and its sequences as far as they got.
pub fn to_json(request: &Request) -> Value {
    let finished = request.group.completions().iter().map(completion);
    let choices: Vec<Value> =
        finished.chain(request.group.running().map(|sequence| choice(sequence, []))).collect();
    line(&request.prompt, choices, request.prompt_logprobs.as_deref(), request.error.as_ref())
}

/// As [`to_json`], from the parts.
pub fn line(
    prompt: &[u32],
    choices: Vec<Value>,
    prompt_logprobs: Option<&[Logprobs]>,
    error: Option<&RowError>,
) -> Value {
    let mut line = json!({"prompt": prompt, "choices": choices});
    if let Some(scored) = prompt_logprobs {
        add_prompt_logprobs(&mut line, scored);
    }
    if let Some(error) = error {
        line["error"] = json!(error.to_string());
    }
    line
}

fn add_prompt_logprobs(line: &mut Value, scored: &[Logprobs]) {
    // Nothing predicts the first token.
    let per_token = |key: &str| {
        [Value::Null]
            .into_iter()
            .chain(scored.iter().map(|logprobs| json!(logprobs)[key].take()))
            .collect()
    };
    line["prompt_logprobs"] = per_token("logprob");
    if scored.iter().any(|logprobs| !logprobs.top.is_empty()) {
        line["prompt_top_logprobs"] = per_token("top");
    }
    if scored.iter().any(|logprobs| !logprobs.named.is_empty()) {
        line["prompt_named_logprobs"] = per_token("named");
    }
}

fn completion(completion: &Completion) -> Value {
    let mut choice = choice(completion.sequence(), completion.logprobs());
    if let Some(score) = completion.score() {
        choice["score"] = json!(score);
    }
    choice
}

/// One entry of `choices`.
pub fn choice<'a>(sequence: &Sequence, logprobs: impl IntoIterator<Item = &'a Logprobs>) -> Value {
    let mut choice = json!({
        "tokens": sequence.output(),
        "text": sequence.text(),
        "finish_reason": sequence.finish_reason().map(FinishReason::as_str),
    });
    match sequence.finish_reason() {
        Some(FinishReason::StopString(text)) => choice["stop_reason"] = json!(text),
        Some(FinishReason::Loop) => choice["stop_reason"] = json!("loop"),
        Some(FinishReason::Repetition) => choice["stop_reason"] = json!("repetition"),
        _ => {}
    }
    let message = sequence.message();
    if !message.thinking.is_empty() {
        choice["thinking"] = json!(message.thinking);
        choice["answer"] = json!(message.answer);
    }
    if !message.tool_calls.is_empty() {
        choice["tool_calls"] = message.tool_calls.iter().map(tool_call).collect();
    }
    let logprobs: Vec<&Logprobs> = logprobs.into_iter().collect();
    if !logprobs.is_empty() {
        choice["logprobs"] = json!(logprobs);
    }
    if let Some(sum) = sequence.cumulative_logprob().filter(|_| !sequence.output().is_empty()) {
        // JSON has no −∞.
        choice["cumulative_logprob"] = json!(if sum.is_finite() { sum } else { -9999.0 });
    }
    choice
}

/// One entry of `tool_calls`. It has an `id` only if the model wrote one.
fn tool_call(call: &ToolCall) -> Value {
    let mut entry = json!({"name": call.name, "arguments": call.arguments});
    if let Some(id) = &call.id {
        entry["id"] = json!(id);
    }
    entry
}

/// What a watermark's detector found.
pub fn detection(found: &Detection) -> Value {
    let Detection { scored, hits, score, p_value, watermarked, .. } = found;
    json!({"scored": scored, "hits": hits, "score": score, "p_value": p_value, "watermarked": watermarked})
}
