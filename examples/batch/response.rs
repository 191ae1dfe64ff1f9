//! A finished request as OpenAI's response. The keys that `generate --json` prints are there too.

use runner::model::Model;
use runner::serving::Request;
use sampling_engine::openai::{self, ChatLogprobs, CompletionLogprobs};
use sampling_engine::{Completion, Vocabulary};
use serde_json::{Value, json};

pub enum Kind {
    Chat,
    Completion {
        /// The prompt's text, if that was asked for.
        echo: Option<String>,
        /// `max_tokens` was 0, which the sampler reads as 1. That token is left out.
        only_echoes: bool,
    },
}

pub fn to_json(request: &Request, kind: &Kind, id: &str, model: &Model) -> Value {
    let (mut response, completions) =
        (runner::answer::to_json(request), request.group.completions());
    for (index, completion) in completions.iter().enumerate() {
        let choice = &mut response["choices"][index];
        choice["index"] = index.into();
        match kind {
            Kind::Chat => {
                add_message(choice, completion, &format!("{id}_{index}"), &*model.vocabulary)
            }
            Kind::Completion { echo, only_echoes } => add_text(
                choice,
                completion,
                request,
                echo.as_deref(),
                *only_echoes,
                &*model.vocabulary,
            ),
        }
    }
    let (prefix, object) = match kind {
        Kind::Chat => ("chatcmpl", "chat.completion"),
        Kind::Completion { .. } => ("cmpl", "text_completion"),
    };
    let sequences = || {
        completions
            .iter()
            .map(Completion::sequence)
            .filter(|_| !matches!(kind, Kind::Completion { only_echoes: true, .. }))
    };
    let written: usize = sequences().map(|sequence| sequence.output().len()).sum();
    let thought: usize = sequences().map(|sequence| sequence.thinking_tokens()).sum();
    response["id"] = format!("{prefix}-{id}").into();
    response["object"] = object.into();
    response["created"] = jiff::Timestamp::now().as_second().into();
    response["model"] = model.name.as_str().into();
    response["usage"] = json!({
        "prompt_tokens": request.prompt.len(),
        "completion_tokens": written,
        "total_tokens": request.prompt.len() + written,
        "completion_tokens_details": {"reasoning_tokens": thought},
    });
    response
}

fn add_message(choice: &mut Value, completion: &Completion, id: &str, vocabulary: &dyn Vocabulary) {
    let sequence = completion.sequence();
    let message = sequence.message();
    let has_content = message.tool_calls.is_empty() || !message.answer.is_empty();
    choice["message"] =
        json!({"role": "assistant", "content": has_content.then_some(&message.answer)});
    if !message.thinking.is_empty() {
        choice["message"]["reasoning"] = message.thinking.as_str().into();
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().enumerate().map(|(number, call)| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            // A chat template expects the model's own id back in the next turn.
            let call_id = call.id.clone().unwrap_or_else(|| format!("call_{id}_{number}"));
            json!({"id": call_id, "type": "function", "function": function})
        });
        choice["message"]["tool_calls"] = calls.collect();
    }
    choice["finish_reason"] =
        json!(sequence.finish_reason().map(|reason| openai::finish_reason(reason, &message)));
    choice["logprobs"] = json!(
        sequence.params().logprobs.map(|_| ChatLogprobs::new(completion.logprobs(), vocabulary))
    );
}

fn add_text(
    choice: &mut Value,
    completion: &Completion,
    request: &Request,
    echo: Option<&str>,
    only_echoes: bool,
    vocabulary: &dyn Vocabulary,
) {
    let sequence = completion.sequence();
    let text = if only_echoes {
        *choice = json!({"index": choice["index"], "tokens": [], "finish_reason": "length"});
        String::new()
    } else {
        sequence.text().to_string()
    };
    choice["text"] = format!("{}{text}", echo.unwrap_or_default()).into();
    let echoed = echo.and(request.prompt_logprobs.as_deref()).unwrap_or_default();
    let first = echo.map(|_| request.prompt[0]);
    let logprobs = CompletionLogprobs::new(
        first,
        echoed.iter().chain(completion.logprobs().filter(|_| !only_echoes)),
        vocabulary,
    );
    choice["logprobs"] = json!(sequence.params().logprobs.map(|_| logprobs));
}
